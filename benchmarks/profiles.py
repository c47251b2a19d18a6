"""Performance profiles (Dolan and Moré, 2002), by evaluations."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks.report import is_ours
from benchmarks.trials import Run

FACTORS = np.geomspace(1, 1024, 201)


def profile(runs: Sequence[Run]) -> dict[str, np.ndarray]:
    """Per solver, the share of starts solved within each of ``FACTORS`` times the fewest evaluations."""
    costs: dict[str, list[float]] = {}
    for run in runs:
        costs.setdefault(run.solver, []).append(max(run.evaluations, 1) if run.solved else np.nan)
    fewest = np.fmin.reduce(list(costs.values()))
    return {solver: np.mean(cost / fewest <= FACTORS[:, None], axis=1) for solver, cost in costs.items()}


def draw(groups: Mapping[str, Sequence[Run]], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.5 * len(groups)), layout="constrained")
    for axes, (title, runs) in zip(figure.subplots(len(groups), squeeze=False).flat, groups.items(), strict=True):
        for i, (solver, shares) in enumerate(profile(runs).items()):
            style = "-" if is_ours(solver) else "--" if i < 10 else ":"  # The colours repeat after ten.
            axes.step(FACTORS, shares, style, where="post", label=solver)
        axes.set(title=title, xscale="log", ylim=(0, 1.02), xlabel="evaluations over the fewest", ylabel="solved")
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize="small")
    figure.savefig(file)
