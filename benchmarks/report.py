"""The options that every suite takes, and the printing of its results."""

import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import jax

FLOAT32_THRESHOLD = 1e-3

Row = dict[str, Any]

OURS = "jaxopt_lite"
PEERS = ("scipy", "optax", "jaxopt", "optimistix")


@dataclass(frozen=True)
class Options:
    """The command line."""

    data: Path
    only: Sequence[str] = ()
    solvers: Sequence[str] = ()
    scale: int = 1  # the factor on the rows, the variables or the members of a batch
    small: bool = False
    all_solvers: bool = False
    float32: bool = False
    verbose: bool = False
    plot: Path | None = None

    def precision(self, solver: str) -> AbstractContextManager[None]:
        """For a run on a collection of problems."""
        return jax.enable_x64(not (self.float32 and is_ours(solver)))

    def threshold(self, solver: str, in_float64: float) -> float:
        """The error up to which such a run is solved."""
        return FLOAT32_THRESHOLD if self.float32 and is_ours(solver) else in_float64

    def wants_problem(self, name: str) -> bool:
        return _matches(name, self.only)

    def wants_solver(self, name: str) -> bool:
        """Whether ``library.Solver`` is asked for, and its library is there."""
        return _matches(name, self.solvers) and (is_ours(name) or version(library(name)) is not None)


@dataclass
class Report:
    """Prints results as they arrive, and keeps them for the JSON file."""

    content: dict[str, Any] = field(default_factory=dict)

    def fact(self, name: str, value: Any) -> None:
        self.content[name] = value
        print(f"{name}: {_format(value)}", flush=True)

    def absent(self, name: str) -> None:
        self.content.setdefault("absent", []).append(name)
        print(f"absent: {name}", flush=True)

    def table(self, title: str, rows: Sequence[Row]) -> None:
        if not rows:
            return
        self.content[title] = rows
        lines = [list(rows[0]), *([_format(value) for value in row.values()] for row in rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        print(f"\n{title}")
        for name, *cells in lines:
            print(" ", name.ljust(widths[0]), *map(str.rjust, cells, widths[1:]), sep="  ")
        print(flush=True)

    def speedups(self, ratios: Mapping[str, Row]) -> None:
        """Tabulate each problem's ratios, with the geometric mean and the minimum of those that exist."""
        if not ratios:
            return
        rows = [{"problem": name} | row for name, row in ratios.items()]
        known = {key: [row[key] for row in rows if row[key] is not None] for key in list(rows[0])[1:]}
        summaries: Row = {"geometric mean": statistics.geometric_mean, "minimum": min}
        for name, summarise in summaries.items():
            rows.append({"problem": name} | {key: summarise(v) if v else None for key, v in known.items()})
        self.table("the best peer's time over ours (above 1, ours is faster)", rows)

    def environment(self) -> None:
        device = jax.devices()[0]
        self.fact("device", f"{device.device_kind} ({platform.machine()} host, {os.cpu_count()} cores)")
        versions = {name: version(name) for name in (OURS, "jax", "numpy", *PEERS)}
        versions["python"] = platform.python_version()
        self.fact("versions", ", ".join(f"{name} {number}" for name, number in versions.items() if number))
        for peer in PEERS:
            if versions[peer] is None:
                self.absent(peer)


def library(solver: str) -> str:
    """Solvers are named ``library.Solver``."""
    return solver.partition(".")[0]


def is_ours(solver: str) -> bool:
    return library(solver) == OURS


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _matches(name: str, parts: Sequence[str]) -> bool:
    return not parts or any(part.lower() in name.lower() for part in parts)


def _format(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.3g}"
    return "-" if value is None else str(value)
