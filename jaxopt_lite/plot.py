"""Pictures of runs and models. Each function draws on ``ax``, or on a new figure, and returns the axes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from . import svm
from ._core.result import History, Result
from ._data import checks

try:
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.patches import ConnectionPatch
    from matplotlib.ticker import MaxNLocator
except ModuleNotFoundError as error:
    raise ImportError('jl.plot needs matplotlib: pip install "jaxopt-lite[plot]".') from error

__all__ = ["convergence", "decision_boundary", "path", "trajectory"]

# Okabe and Ito's palette for colour-blind readers, without its yellow and black. Each series has its own marker too.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_MARKERS = "os^DvPX"
_DASHES = ("--", ":", "-.")
_GRID = 200  # points along each axis


def convergence(
    results: Mapping[str, Result],
    *,
    f_star: Any = None,
    x: Literal["steps", "evaluations"] = "steps",
    y: Literal["value", "optimality"] = "value",
    bounds: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw ``value − f_star``, or the optimality, of each run on a log scale. A run that ends at 0 drops to the axis.

    Args:
        results: ``{name: result}``, each solved with ``history=True``.
        f_star: The minimum. None takes the least value that any of the runs reached.
        x: ``"steps"``, or ``"evaluations"``, which is the fairer measure between methods.
        y: ``"value"`` or ``"optimality"``.
        bounds: ``{name: bound}``, drawn in black. A bound is a function of an array of steps, such as one from
            `jaxopt_lite.theory` with its constants filled in, or an array with an entry for each step from 0.
        ax: Where to draw.

    >>> run = jl.minimize(jnp.square, 1.0, solver=jl.GradientDescent(0.25), tol=0, max_steps=9, history=True)
    >>> bound = jl.theory.strongly_convex_bound(range(10), L=4, sigma=2, gap=1)
    >>> ax = jl.plot.convergence({"step 1/4": run}, f_star=0, bounds={"guarantee": bound})
    >>> [line.get_label() for line in ax.lines]
    ['step 1/4', 'guarantee']
    """
    if x not in ("steps", "evaluations") or y not in ("value", "optimality"):
        raise ValueError(f'x must be "steps" or "evaluations", and y "value" or "optimality", but got {x!r} and {y!r}.')
    if bounds is not None and not isinstance(bounds, Mapping):
        raise TypeError(f"bounds must be a dict, as in {{'name': bound}}, but got {type(bounds).__name__}.")
    if bounds and x != "steps":
        raise ValueError('A bound counts steps, not evaluations. Pass x="steps", or no bounds.')
    runs = _histories(results, "history=True")
    if y == "optimality":
        label = "optimality"
        floor = 0.0
    elif f_star is None:
        label = "value − least value seen"
        floor = np.fmin.reduce(np.concatenate([run.value for run in runs.values()]))
    else:
        label = "value − minimum"
        floor = float(checks.scalar("f_star", f_star, np.isfinite, "finite"))
        if all(np.all(run.value < floor) for run in runs.values()):
            raise ValueError(f"f_star={floor} is above every value of every run. Pass the minimum, or None.")

    ax = _axes(ax, x, label)
    ax.set_yscale("log")
    for name, run in runs.items():
        along = np.arange(len(run.value)) if x == "steps" else run.evaluations
        gaps = getattr(run, y) - floor
        style = _style(len(ax.lines))
        shown = np.flatnonzero(np.isfinite(_positive(gaps)))
        ax.plot(along, _positive(gaps), label=name, markevery=0.15 if len(shown) > 1 else None, **style)
        if len(shown) and gaps[-1] <= 0:  # draw a drop to the axis, or the run would seem to stop short of the minimum
            last = shown[-1]
            start = float(along[last]), gaps[last]
            end = float(along[last + 1]), 0
            ax.update_datalim([(end[0], start[1])])
            ax.add_artist(ConnectionPatch(start, end, ax.transData, ax.get_xaxis_transform(), color=style["color"]))
    steps = np.arange(max(len(run.value) for run in runs.values()))
    earlier_bounds = sum(line.get_color() == "black" for line in ax.lines)
    for i, (name, bound) in enumerate((bounds or {}).items(), earlier_bounds):
        heights = _positive(bound(steps) if callable(bound) else bound)
        if heights.ndim != 1:
            raise ValueError(f"The bound {name!r} has shape {heights.shape}. Give it one entry for each step.")
        ax.plot(heights[: len(steps)], label=name, color="black", linestyle=_DASHES[i % len(_DASHES)], linewidth=1.2)
    ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
    return ax


def trajectory(
    fun: Callable[..., Any], results: Mapping[str, Result], args: tuple[Any, ...] = (), *, ax: Axes | None = None
) -> Axes:
    """Draw the iterates of each run over the contours of ``fun``, a function of two variables.

    Args:
        fun: The objective. If it returns more than one number, it is a residual, and ``½‖fun‖²`` is drawn.
        results: ``{name: result}``, each solved with ``history=lambda x: x``. ``x`` is any pytree of two numbers.
        args: The further arguments of ``fun``.
        ax: Where to draw. Limits that you have set on it are kept; otherwise they fit the runs.

    >>> def valley(x):
    ...     return x[0] ** 2 + 10 * x[1] ** 2
    >>> run = jl.minimize(valley, jnp.ones(2), solver=jl.GradientDescent(0.09), tol=1e-2, history=lambda x: x)
    >>> jl.plot.trajectory(valley, {"fixed step": run}).get_xlabel()
    'x[0]'
    """
    runs = _histories(results, "history=lambda x: x")
    example = next(iter(results.values())).x
    leaves = jax.tree.leaves_with_path(example)
    names = [name for keys, leaf in leaves for name in _entries("x" + jax.tree_util.keystr(keys), leaf.shape)]
    if len(names) != 2 or any(jnp.iscomplexobj(leaf) for _, leaf in leaves):
        raise ValueError(f"trajectory draws two real variables, but x has {len(names)} entries. Use convergence.")
    tracks = {}
    for name, run in runs.items():
        recorded = jax.tree.leaves(run.recorded)
        if [a.shape[1:] for a in recorded] != [leaf.shape for _, leaf in leaves]:
            raise ValueError(f"The run {name!r} did not record its iterates. Solve it with history=lambda x: x.")
        tracks[name] = np.column_stack([a.reshape(len(a), -1) for a in recorded])

    def height(point: Any) -> Any:
        parts = zip(jnp.split(point, len(leaves)), leaves, strict=True)
        shaped = [part.reshape(leaf.shape).astype(leaf.dtype) for part, (_, leaf) in parts]
        x = jax.tree.unflatten(jax.tree.structure(example), shaped)
        out = jnp.concatenate([jnp.ravel(a) for a in jax.tree.leaves(fun(x, *args))])
        return out[0] if out.size == 1 else jnp.sum(abs(out) ** 2) / 2

    ax = _axes(ax, *names)
    grid = _grid(ax, np.concatenate(list(tracks.values())))
    heights = np.ma.masked_invalid(jax.jit(jax.vmap(jax.vmap(height)))(grid))
    # Quantiles space the lines evenly on the page, however steep the walls are.
    if heights.count():
        levels = np.unique(np.quantile(heights.compressed(), np.linspace(0.05, 0.97, 14) ** 2))
        ax.contour(*grid.T, heights.T, levels, colors="0.75", linewidths=0.7, linestyles="solid")
    for name, track in tracks.items():
        marker_spacing = None if len(track) <= 60 else 0.05
        ax.plot(*track.T, label=name, linewidth=1.2, markevery=marker_spacing, **_style(len(ax.lines)))
    starts = np.array([track[0] for track in tracks.values()])
    _dots(ax, starts, s=90, c="black", marker="*", zorder=3, label="start")
    ax.legend(fontsize="small")
    return ax


def decision_boundary(model: Any, X: Any, y: Any, *, ax: Axes | None = None) -> Axes:
    """Draw a classifier of two features: the rows, each class's region, and where ``decision_function`` is 0.

    For an SVM, it also draws the margins, where ``decision_function`` is ±1, and rings the support vectors.

    Args:
        model: A classifier from `jaxopt_lite.svm`, `jaxopt_lite.risk` or `jaxopt_lite.estimators`.
        X: The rows that it was fitted on, with two columns.
        y: Their labels.
        ax: Where to draw. Limits that you have set on it are kept; otherwise they fit the rows.

    >>> X, y = [[0, 0], [2, 2], [3, 4]], [0, 1, 1]
    >>> ax = jl.plot.decision_boundary(jl.svm.fit(X, y, C=10), X, y)
    >>> ax.get_legend_handles_labels()[1]
    ['class 0', 'class 1', 'boundary', 'margins', 'support vectors']
    """
    if not hasattr(model, "decision_function"):
        raise TypeError(f"decision_boundary needs a fitted classifier, but got {type(model).__name__}.")
    names = list(getattr(X, "columns", ("feature 0", "feature 1")))
    table_type = type(X)
    named = hasattr(X, "columns") and hasattr(model, "feature_names_in_")

    def rows(points: np.ndarray) -> Any:
        """Restore the column names, since scikit-learn warns if a model that was fitted on them gets an array."""
        return table_type(dict(zip(names, points.T, strict=True))) if named else points

    X = np.asarray(X.toarray() if hasattr(X, "toarray") else X, float)
    y = np.asarray(y)
    if y.ndim != 1 or X.shape != (len(y), 2):
        raise ValueError(f"X must have two columns and y a label for each row, but they are {X.shape} and {y.shape}.")
    final = model[-1] if hasattr(model, "named_steps") else model
    support: Any = getattr(final, "support", getattr(final, "support_", None))
    fitted = getattr(final, "shape_fit_", y.shape)[0]
    if fitted != len(y):
        raise ValueError(f"The model was fitted on {fitted} rows, but X has {len(y)}. Pass its training rows.")
    if isinstance(model, svm.Model) and np.shape(support) != y.shape:
        raise ValueError(f"The model's support has shape {np.shape(support)}. Pass one model, and its training rows.")
    classes = np.unique(y)
    if not np.isin(model.predict(rows(X)), classes).all():
        raise ValueError("The model predicts values that are not in y. Pass a classifier, and its training labels.")

    ax = _axes(ax, *names)
    grid = _grid(ax, X, headroom=0.3)
    predicted = np.asarray(model.predict(rows(grid.reshape(-1, 2)))).reshape(_GRID, _GRID)
    for i, label in enumerate(classes):
        style = _style(i)
        ax.contourf(*grid.T, (predicted == label).T, [0.5, 1.5], colors=[style["color"]], alpha=0.1)
        _dots(ax, X[y == label], s=16, c=style["color"], marker=style["marker"], label=f"class {label}")
    scores = np.asarray(model.decision_function(rows(grid.reshape(-1, 2))))
    if scores.ndim == 1:
        lines = [("boundary", [0], "-")]
        if support is not None:
            lines.append(("margins", [-1, 1], "--"))
        for label, levels, dash in lines:
            ax.contour(*grid.T, scores.reshape(_GRID, _GRID).T, levels, colors="black", linestyles=dash, linewidths=1)
            ax.plot([], [], color="black", linestyle=dash, linewidth=1, label=label)  # contours get no legend entry
    if support is not None:
        _dots(ax, X[np.asarray(support)], s=80, c="none", edgecolors="black", linewidths=0.8, label="support vectors")
    ax.legend(fontsize="small", loc="upper center", ncols=3, columnspacing=1)  # in the strip above the rows
    return ax


def path(models: Any, *, names: Sequence[str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw each coefficient against the penalty's scale, which falls from left to right on a log axis.

    The six coefficients that grow largest are coloured and named, and any others are grey.

    Args:
        models: The result of `jaxopt_lite.risk.path`.
        names: A name for each feature.
        ax: Where to draw.

    >>> X, y = jnp.array([[1.0, 0.0], [0.0, 1.0], [-1.0, -1.0]]), jnp.array([3.0, 1.0, -4.0])
    >>> models = jl.risk.path(X, y, loss=jl.losses.Squared(), penalty=jl.terms.L1())
    >>> jl.plot.path(models, names=["age", "dose"]).get_legend_handles_labels()[1]
    ['age', 'dose']
    """
    if getattr(models, "scales", None) is None or np.ndim(models.scales) != 1:
        raise TypeError("path draws the models of one call of jl.risk.path, which have scales. Pass what it returned.")
    scales = np.asarray(models.scales)
    coef = np.asarray(models.coef)
    features = [f"feature {i}" for i in range(coef.shape[1])] if names is None else list(names)
    if len(features) != coef.shape[1]:
        raise ValueError(f"The models have {coef.shape[1]} features, but got {len(features)} names. Name each one.")
    labels = [label for feature in features for label in _entries(str(feature), coef.shape[2:])]
    coef = coef.reshape(len(scales), -1)
    order = np.argsort(-np.fmax.reduce(abs(coef)), kind="stable")

    ax = _axes(ax, "scale of the penalty", "coefficient")
    for i, column in enumerate(order[: len(_COLOURS)]):
        ax.plot(scales, coef[:, column], label=labels[column], markevery=0.15, **_style(i))
    rest = order[len(_COLOURS) :]
    if len(rest):
        grey_lines = ax.plot(scales, coef[:, rest], color="0.7", linewidth=0.8, zorder=1)
        grey_lines[0].set_label(f"{len(rest)} more")
    ax.set_xscale("log", nonpositive="mask")
    ax.xaxis.set_inverted(True)
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small")
    return ax


def _histories(results: Mapping[str, Result], keyword: str) -> dict[str, History]:
    """Return the rows of history that each run filled, in float64 on the host."""
    if not isinstance(results, Mapping) or not results or not all(isinstance(r, Result) for r in results.values()):
        raise TypeError("results must be a dict of results, as in {'L-BFGS': result}. For a model, use model.result.")
    runs = {}
    for name, result in results.items():
        if result.history is None:
            raise ValueError(f"The run {name!r} has no history. Solve it with {keyword}.")
        if np.ndim(result.steps):
            raise ValueError(f"The run {name!r} is a batch. Pick a member: jax.tree.map(lambda a: a[0], result).")
        rows = slice(int(result.steps) + 1)
        runs[name] = jax.tree.map(lambda a, rows=rows: np.asarray(a)[rows] + np.float64(0), result.history)
    return runs


def _axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    if ax is None:
        ax = pyplot.subplots(figsize=(6, 4), layout="constrained")[1]
    ax.set(xlabel=xlabel, ylabel=ylabel)
    return ax


def _dots(ax: Axes, points: np.ndarray, **style: Any) -> None:
    ax.scatter(points[:, 0], points[:, 1], **style)


def _style(i: int) -> dict[str, Any]:
    return {"color": _COLOURS[i % len(_COLOURS)], "marker": _MARKERS[i % len(_MARKERS)], "markersize": 4}


def _positive(values: Any) -> np.ndarray:
    values = np.asarray(values, float)
    return np.where((values > 0) & (values < np.inf), values, np.nan)


def _entries(name: str, shape: tuple[int, ...]) -> list[str]:
    return [f"{name}{list(index) if index else ''}" for index in np.ndindex(shape)]


def _grid(ax: Axes, points: np.ndarray, headroom: float = 0.12) -> np.ndarray:
    """Return a grid that covers the axes, after fitting to ``points`` any limits that the caller has not set."""
    low = np.nanmin(points, axis=0)
    high = np.nanmax(points, axis=0)
    span = np.where(high > low, high - low, np.maximum(abs(high), 1))
    if ax.get_autoscalex_on():
        ax.set_xlim(low[0] - 0.12 * span[0], high[0] + 0.12 * span[0])
    if ax.get_autoscaley_on():
        ax.set_ylim(low[1] - 0.12 * span[1], high[1] + headroom * span[1])
    return np.stack(np.meshgrid(np.linspace(*ax.get_xlim(), _GRID), np.linspace(*ax.get_ylim(), _GRID)), axis=-1)
