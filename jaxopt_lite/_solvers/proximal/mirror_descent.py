"""Mirror descent, with steps from relative smoothness (Bauschke, Bolte and Teboulle, 2017)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..._core.blocks import Blocks, blocks, whole
from ..._core.problem import Point, Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update, step_size_at
from ..._core.term import Term
from ..._data import checks
from ..._data.arrays import divide, finite_part, largest, or_one, reductions
from ..._data.layout import Layout
from ..._jax.compilation import compiled
from ..._jax.module import PyTree
from ..._jax.tracing import known_value
from ..._problems.composite import Composite
from ...mirror import Entropy, Map
from ...terms import Box
from .backtracking import StepSize

_ENTROPY = Entropy()

_SAFETY = 0.9  # the next step size is this fraction of the largest that the last step's curvature allows
_MIN_CURVATURE = 0.2  # a floor on the relative curvature, so that the step size grows at most 4.5 times a step
_HEADROOM = 32  # below overflow, so that the step size can still be multiplied
_DUAL_PROGRESS = 1e-4  # a larger relative rise in an entry of the dual point counts as progress
_ZERO_ROUNDINGS = 4  # a projected entry below this·eps times the largest is zero


class MirrorState(NamedTuple):
    dual: Array  # the map's gradient at the current point
    trial_dual: Array  # and at the trial
    step: StepSize
    steps: Array


class MirrorDescent(Solver[Composite]):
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
    _terms = "all"

    def __post_init__(self) -> None:
        if not isinstance(self.mirror, Map):
            raise TypeError(f"mirror must be a map object, such as jl.mirror.Entropy(), but got {self.mirror!r}.")
        if self.step is not None:
            checks.assign(self, step=checks.step_or_schedule(self.step))

    @property
    def _monotone(self) -> bool:
        return self.step is None

    def _check_start(self, x0: PyTree, term: PyTree) -> None:
        if not self.mirror._positive:
            return
        name = type(self.mirror).__name__
        for box in jax.tree.leaves(term, is_leaf=lambda node: isinstance(node, Term)):
            lower = known_value(box.lower) if isinstance(box, Box) else None
            if lower is not None and np.any(lower < 0):
                raise ValueError(f"The {name} map keeps x positive, but the Box goes below 0. Use mirror.Euclidean().")
        starts = [known_value(leaf) for leaf in jax.tree.leaves(x0)]
        has_nonpositive = any(start is not None and np.any(start.real <= 0) for start in starts)
        if has_nonpositive and known_value(compiled(_has_avoidable_zero, self.mirror, x0, term)):
            raise ValueError(
                f"The {name} map cannot move an entry away from 0, and x0 has such an entry once it is in the set. "
                "Start with every entry positive, for example at the centre of the simplex."
            )

    def _start(self, problem: Composite, x: Array) -> Point:
        if not self.mirror._positive:
            return super()._start(problem, x)
        # A traced start cannot be refused, so its zeros are lifted just clear of the boundary.
        terms = _blocks(problem)
        x = _project_unless_positive(terms, x)
        lifted = jnp.where(x <= 0, problem.eps * or_one(largest(x)), x)
        return problem.evaluate(_project(self.mirror, terms, lifted))

    def _init(self, problem: Composite, point: Point, warm: MirrorState | None) -> MirrorState:
        dual = _dual(self.mirror, _blocks(problem), point.x)
        if warm is None:
            return MirrorState(dual, dual, StepSize.of(1 / or_one(point.grad_norm)), jnp.int32(0))
        return MirrorState(dual, dual, StepSize.of(warm.step.size), warm.steps)

    def _propose(self, problem: Composite, point: Point, state: MirrorState) -> Proposal:
        size = state.step.size if self.step is None else step_size_at(self.step, state.steps, point.x)
        x, dual = _move(self.mirror, _blocks(problem), point.x, state.dual, point.gradient, size)
        return Proposal(x, state._replace(trial_dual=dual, step=state.step._replace(size=size)))

    def _accepts(self, problem: Composite, state: MirrorState, trial: Trial) -> Array:
        finite = super()._accepts(problem, state, trial)
        if self.step is not None:
            return finite
        curvature, moved = _curvature_and_moved(state, trial)
        return finite & moved & (trial.change <= trial.rounding) & (curvature <= 1)

    def _update(self, problem: Composite, state: MirrorState, trial: Trial) -> Update:
        curvature, moved = _curvature_and_moved(state, trial)
        size = state.step.size
        max_size = jnp.finfo(size.dtype).max / _HEADROOM
        grown = jnp.minimum(size * _SAFETY / jnp.maximum(curvature, _MIN_CURVATURE), max_size)
        next_state = state._replace(dual=state.trial_dual, step=StepSize.of(grown), steps=state.steps + 1)
        # An entry on its way back from near 0 is progress, however small it still is.
        is_rising = jnp.any(state.trial_dual - state.dual > _DUAL_PROGRESS * (abs(state.trial_dual) + 1))
        status = status_if(~moved & (not callable(self.step)), Status.STALLED)
        hidden_progress = self.mirror._positive and is_rising
        return Update(next_state, size, status, hidden_progress=hidden_progress, is_paused=size == 0)

    def _backtrack(self, problem: Composite, state: MirrorState, trial: Trial) -> Update:
        if self.step is not None:
            return super()._backtrack(problem, state, trial)
        step = state.step.after_rejection(trial, *_curvature_and_moved(state, trial))
        return Update(state._replace(step=step), status=step.status)


def _curvature_and_moved(state: MirrorState, trial: Trial) -> tuple[Array, Array]:
    """The step size times the curvature of fun relative to the map's, and whether the trial moved at all.

    The curvature is a ratio of symmetrised Bregman divergences. They need only gradients, which keep their digits near
    a solution where values do not. A move of the dual point counts even if it is below the rounding of ``x``.
    """
    direction = (trial.point.x - trial.origin.x) * divide(1, trial.distance)
    gradient_change = finite_part(trial.point.gradient) - trial.origin.gradient
    dual_change = finite_part(state.trial_dual - state.dual)
    fun_divergence, map_divergence, dual_distance = reductions(
        [gradient_change * direction, dual_change * direction], [abs(dual_change)]
    )
    moved = (trial.distance > 0) | (dual_distance > 0)
    return state.step.size * divide(fun_divergence, map_divergence), moved


def _blocks(problem: Composite) -> Blocks:
    return problem.term if isinstance(problem.term, Blocks) else whole(problem.layout)


def _dual(mirror: Map, terms: Blocks, x: Array) -> Array:
    return terms._join(mirror._dual(block) for _, block in terms._given_parts(x))


def _move(mirror: Map, terms: Blocks, x: Array, dual: Array, gradient: Array, step: Array) -> tuple[Array, Array]:
    moves = [mirror._move(z, d, g, step, term) for term, z, d, g in terms._given_parts(x, dual, gradient)]
    points, duals = zip(*moves, strict=True)
    return terms._join(points), terms._join(duals)


def _project(mirror: Map, terms: Blocks, x: Array) -> Array:
    """The Bregman projection."""
    projected, _ = _move(mirror, terms, x, _dual(mirror, terms, x), jnp.zeros_like(x), jnp.zeros((), x.dtype))
    return projected


def _project_unless_positive(terms: Blocks, x: Array) -> Array:
    """Project each block onto its set, unless it is positive: the Euclidean projection could give that one zeros."""
    return terms._join(jnp.where(jnp.all(part > 0), part, term._into_domain(part)) for term, part in terms._parts(x))


def _has_avoidable_zero(mirror: Map, x0: PyTree, term: PyTree) -> Array:
    """Whether the start has a zero that the set does not force on it."""
    layout = Layout.of(x0)
    terms = blocks(term, x0) or whole(layout)
    x = layout.ravel(x0)
    start = _project_unless_positive(terms, x)
    may_be_positive = _project(mirror, terms, jnp.ones_like(x)) > 0
    threshold = jnp.where(x > 0, 0, _ZERO_ROUNDINGS * jnp.finfo(x.dtype).eps * largest(start))
    return jnp.any(may_be_positive & (start <= threshold))
