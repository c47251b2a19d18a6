"""Mirror descent, with steps from relative smoothness (Bauschke, Bolte and Teboulle, 2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .._core.blocks import Blocks, blocks, whole
from .._core.problem import Point, Problem, Trial
from .._core.solver import MAX_TRIALS, Solver, Update, cannot_move, checked_step, stalled_if, step_at
from .._core.term import Term
from .._data import checks
from .._data.arrays import divide, finite_part, largest, or_one, reductions
from .._data.layout import Layout
from .._jax.compilation import compiled
from .._jax.module import PyTree
from .._jax.tracing import known_value
from ..mirror import Entropy, Map
from ..terms import Box

_ENTROPY = Entropy()


class Reflection(NamedTuple):
    dual: Array  # the map's gradient at the current point
    tried: Array  # and at the trial
    moved: Array  # whether the trial differs from the current point, if only below the rounding of x
    strain: Array  # the step size times the curvature of fun relative to the map's, on the way to the trial
    step: Array
    steps: Array
    trials: Array  # rejected since the last step


class MirrorDescent(Solver):
    """``x ← argmin ∇fun(x)·z + term(z) + Δ(z, x)/η``, where ``Δ`` is the Bregman divergence of a mirror map.

    Args:
        mirror: A map from `jaxopt_lite.mirror`. It decides which terms are allowed. `Entropy` and `Burg` need a
            start with positive entries, and rescale it onto the set.
        step: A fixed ``η``, or a function from the number of steps taken to ``η``. None backtracks until ``fun`` is
            ``1/η``-smooth relative to the map along the step, and never raises the value.

    >>> fun = lambda x: jnp.sum((x - jnp.array([1.0, 0.5, -1.0])) ** 2)
    >>> print(jl.minimize(fun, jnp.ones(3), solver=jl.MirrorDescent(), term=jl.terms.Simplex()).x.round(2))
    [0.75 0.25 0.  ]
    """

    mirror: Map = _ENTROPY
    step: Any = None

    _max_steps = 100_000
    _takes = "all"

    def __post_init__(self) -> None:
        if not isinstance(self.mirror, Map):
            raise TypeError(f"mirror must be a map object, such as jl.mirror.Entropy(), but got {self.mirror!r}.")
        if self.step is not None:
            checks.assign(self, step=checked_step(self.step))

    @property
    def _descends(self) -> bool:
        return self.step is None

    def _check_inputs(self, x0: PyTree, term: PyTree) -> None:
        if not self.mirror._positive:
            return
        name = type(self.mirror).__name__
        for box in jax.tree.leaves(term, is_leaf=lambda node: isinstance(node, Term)):
            if isinstance(box, Box) and (lower := known_value(box.lower)) is not None and np.any(lower < 0):
                raise ValueError(f"The {name} map keeps x positive, but the Box goes below 0. Use mirror.Euclidean().")
        starts = [known_value(leaf) for leaf in jax.tree.leaves(x0)]
        doubtful = any(start is not None and np.any(start.real <= 0) for start in starts)
        if doubtful and known_value(compiled(_is_stuck, self.mirror, x0, term)):
            raise ValueError(
                f"The {name} map cannot move an entry away from 0, and x0 has such an entry once it is in the set. "
                "Start with every entry positive, for example at the centre of the simplex."
            )

    def _enter(self, problem: Problem, x: Array) -> Array:
        if not self.mirror._positive:
            return problem.enter(x)
        # A traced start cannot be refused, so its zeros are lifted just clear of the boundary.
        terms = _blocks(problem)
        x = _admitted(terms, x)
        return _project(self.mirror, terms, jnp.where(x <= 0, problem.eps * or_one(largest(x)), x))

    def _start(self, problem: Problem, point: Point) -> Reflection:
        dual, zero = _dual(self.mirror, _blocks(problem), point.x), jnp.int32(0)
        return Reflection(dual, dual, jnp.bool_(False), 0 * point.value, 1 / or_one(point.steepness), zero, zero)

    def _try(self, problem: Problem, point: Point, state: Reflection) -> tuple[Trial, Reflection]:
        step = state.step if self.step is None else step_at(self.step, state.steps, point.x)
        x, dual = _move(self.mirror, _blocks(problem), point.x, state.dual, point.gradient, step)
        trial = problem.attempt(x, point)
        # Each divergence is added to its reverse. That leaves only gradients, which outlast values near a solution.
        unit = (x - point.x) * divide(1, trial.distance)
        ours, maps = finite_part(trial.point.gradient) - point.gradient, finite_part(dual - state.dual)
        bend, allowed, shift = reductions([ours * unit, maps * unit], [abs(maps)])
        moved = (trial.distance > 0) | (shift > 0)
        if self.mirror._positive:  # an entry on its way back from near 0 is progress, however small it still is
            trial = trial._replace(short=trial.short & ~jnp.any(dual - state.dual > 1e-4 * (abs(dual) + 1)))
        return trial, state._replace(tried=dual, moved=moved, strain=step * divide(bend, allowed), step=step)

    def _accepts(self, problem: Problem, state: Reflection, trial: Trial) -> Array:
        finite = trial.point.finite & jnp.isfinite(trial.point.extent)
        if self.step is None:
            return finite & state.moved & (trial.change <= trial.rounding) & (state.strain <= 1)
        return finite & (state.moved | callable(self.step) | problem.unrolled)

    def _advance(self, problem: Problem, point: Point, state: Reflection, trial: Trial) -> Update:
        step = jnp.minimum(state.step * 0.9 / jnp.maximum(state.strain, 0.2), jnp.finfo(state.step.dtype).max / 32)
        following = state._replace(dual=state.tried, step=step, steps=state.steps + 1, trials=jnp.int32(0))
        return Update(following, state.step)

    def _retry(self, problem: Problem, point: Point, state: Reflection, trial: Trial) -> Update:
        if self.step is not None:
            return Update(state, halt=cannot_move(trial))
        # A step that rounding swallows whole may just be too short.
        lost = trial.point.finite & ~state.moved
        factor = jnp.where(trial.point.finite, jnp.where(lost, 16, 1 / jnp.clip(state.strain, 2, 100)), 0.1)
        trials = state.trials + jnp.where(lost, MAX_TRIALS // 12, 1)
        return Update(state._replace(step=state.step * factor, trials=trials), halt=stalled_if(trials >= MAX_TRIALS))


def _blocks(problem: Problem) -> Blocks:
    return problem.term if isinstance(problem.term, Blocks) else whole(problem.layout)


def _dual(mirror: Map, terms: Blocks, x: Array) -> Array:
    return terms._join(mirror._dual(block) for _, block in terms._stated_parts(x))


def _move(mirror: Map, terms: Blocks, x: Array, dual: Array, gradient: Array, step: Array) -> tuple[Array, Array]:
    moves = [mirror._move(z, d, g, step, term) for term, z, d, g in terms._stated_parts(x, dual, gradient)]
    return terms._join(move[0] for move in moves), terms._join(move[1] for move in moves)


def _project(mirror: Map, terms: Blocks, x: Array) -> Array:
    """The Bregman projection."""
    return _move(mirror, terms, x, _dual(mirror, terms, x), jnp.zeros_like(x), jnp.zeros((), x.dtype))[0]


def _admitted(terms: Blocks, x: Array) -> Array:
    """Positive blocks as they are, since the Euclidean projection could zero them. The others are projected."""
    return terms._join(jnp.where(jnp.all(part > 0), part, term._enter(part)) for term, part in terms._parts(x))


def _is_stuck(mirror: Map, x0: PyTree, term: PyTree) -> Array:
    """Whether the start has a zero that the set does not force on it."""
    layout = Layout.of(x0)
    terms, x = blocks(term, x0) or whole(layout), layout.ravel(x0)
    admitted, movable = _admitted(terms, x), _project(mirror, terms, jnp.ones_like(x)) > 0
    return jnp.any(movable & (admitted <= jnp.where(x > 0, 0, 4 * jnp.finfo(x.dtype).eps * largest(admitted))))
