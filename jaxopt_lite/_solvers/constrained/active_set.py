"""The dual active-set method, for a program with a definite ``P = LLᵀ``.

In the variables ``z = Lᵀx`` the program is a projection on a polyhedron, which `dual_steps` finds. Those steps are far
cheaper than an evaluation by the loop, so one trial takes many. They come in *passes*. A pass starts from the true
residuals at ``x``, so each one after the first is iterative refinement.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ..._certificate.farkas import infeasibility_status
from ..._core.problem import Trial
from ..._core.result import Status, status_if
from ..._core.solver import Proposal, Solver, Update
from ..._data.arrays import clip, gather, norm, or_one
from ..._jax.backend import dot
from ..._jax.control import while_loop
from ..._linalg.spectrum import EPS_MARGIN
from ..._linalg.triangular import inverse_factor
from ..._problems.constrained import KKTPoint
from ..._problems.quadratic import Quadratic, is_well_conditioned
from .dual_steps import Path, Polyhedron, WorkingSet

_MAX_TRIAL_WORK = 2**27  # the entries of matrices that the steps of one trial may read, so that Ctrl-C is heard


class Whitened(NamedTuple):
    """The constraints in the variables ``z``. Any bounds on ``x`` follow the rows of ``A``, as more rows."""

    inverse: Array  # L⁻¹, or NaN if P is singular to working precision
    normals: Array  # of unit norm
    norms: Array  # by which the rows were divided
    lower: Array  # as given
    upper: Array

    @staticmethod
    def of(problem: Quadratic, x: Array) -> "Whitened":
        P, _, A = problem.coefficients
        inverse = inverse_factor(P)
        inverse = jnp.where(is_well_conditioned(P, inverse), inverse, jnp.nan)
        normals = _rows_and_box(problem, dot(A, inverse.T), inverse.T)
        norms = or_one(norm(normals, axis=1))
        lower, upper = problem.objective.box(x)
        lower, upper = _rows_and_box(problem, problem.lower, lower), _rows_and_box(problem, problem.upper, upper)
        return Whitened(inverse, normals / norms[:, None], norms, lower, upper)

    def polyhedron(self, problem: Quadratic, x: Array) -> Polyhedron:
        """The feasible set, with its origin at ``x``."""
        A = problem.function.A
        rows = _rows_and_box(problem, dot(A, x), x)
        magnitudes = _rows_and_box(problem, dot(abs(A), abs(x)), abs(x))
        lower, upper = (self.lower - rows) / self.norms, (self.upper - rows) / self.norms
        return Polyhedron(self.normals, lower, upper, self.lower == self.upper, magnitudes / self.norms)

    def gradient(self, problem: Quadratic, x: Array, working_set: WorkingSet) -> Array:
        """The gradient of the Lagrangian in ``z``."""
        P, q, A = problem.coefficients
        y, of_bounds = jnp.split(working_set.multipliers() / self.norms, [len(A)])
        gradient = dot(P, x) + q + dot(y, A)
        return dot(self.inverse, gradient + of_bounds if of_bounds.size else gradient)

    def moved(self, x: Array, path: Path) -> Array:
        """``x`` at the end of the path, with an exact zero for what is only the path's rounding error."""
        x += dot(path.z, self.inverse)
        rounding = EPS_MARGIN * jnp.finfo(x.dtype).eps * path.length * jnp.max(abs(self.inverse), axis=0)
        return jnp.where(abs(x) <= rounding, 0, x)


class ActiveSetState(NamedTuple):
    program: Whitened
    x: Array  # which may lie outside its bounds, unlike the loop's point
    working_set: WorkingSet
    steps_left: Array
    max_trial_steps: Array
    trial_steps: Array  # that the last trial took
    has_ended: Array
    needs_farkas_test: Array


class ActiveSet(Solver[Quadratic]):
    """The dual active-set method of Goldfarb and Idnani, for `qp` with a positive definite ``P``.

    It starts at the minimum with no constraints, and each step adds a violated constraint or drops one.
    The only terms that it takes are `Box` and `NonNegative`.

    >>> result = jl.qp(jnp.eye(2), [-3, 0], [[1, 1]], upper=1, solver=jl.ActiveSet())
    >>> print(result.x.round(3), result.steps)
    [ 2. -1.] 1
    """

    _terms = "bounds"
    # `_monotone` stays true. The dual value rises at each step, so the last point is the one to report.

    def _init(self, problem: Quadratic, point: KKTPoint, warm: None) -> ActiveSetState:
        x = point.variables
        program = Whitened.of(problem, x)
        step_work = program.inverse.size + program.normals.size
        return ActiveSetState(
            program=program,
            x=jnp.zeros_like(x),
            working_set=WorkingSet.empty(x, program.norms),
            steps_left=jnp.int32(self._max_steps),
            max_trial_steps=jnp.int32(max(_MAX_TRIAL_WORK // step_work, 1)),
            trial_steps=jnp.int32(0),
            has_ended=jnp.bool_(False),
            needs_farkas_test=jnp.bool_(False),
        )

    def _with_budget(self, state: ActiveSetState, max_steps: Any, shows_each_step: bool) -> ActiveSetState:
        max_trial_steps = jnp.int32(1) if shows_each_step else state.max_trial_steps
        return state._replace(steps_left=jnp.int32(max_steps), max_trial_steps=max_trial_steps)

    def _propose(self, problem: Quadratic, point: KKTPoint, state: ActiveSetState) -> Proposal:
        """Make passes until one after the first takes no step."""
        program = state.program
        max_steps = jnp.minimum(state.steps_left, state.max_trial_steps)

        def one_pass(last: _Pass) -> _Pass:
            polyhedron = program.polyhedron(problem, last.x)
            working_set = last.path.working_set
            z, working_set = _newton_step(polyhedron, working_set, program.gradient(problem, last.x, working_set))
            start = last.path._replace(z=z, length=norm(z), working_set=working_set, has_dual_ray=jnp.bool_(False))
            path = polyhedron.project(start, max_steps)
            is_last = (last.passes > 0) & (path.steps == start.steps)
            return _Pass(program.moved(last.x, path), path, last.passes + 1, is_last)

        zero = jnp.zeros_like(point.value)
        path = Path(jnp.zeros_like(state.x), zero, state.working_set, jnp.int32(0), zero, jnp.bool_(False))
        x, path, _, _ = while_loop(lambda last: ~last.is_last, one_pass, _Pass(state.x, path, 0, False))
        state = state._replace(
            x=x,
            working_set=path.working_set,
            trial_steps=jnp.maximum(path.steps, 1),
            has_ended=~path.can_step,
            needs_farkas_test=path.has_dual_ray,
        )
        return Proposal(_primal_dual_point(problem, state), state)

    def _update(self, problem: Quadratic, state: ActiveSetState, trial: Trial) -> Update:
        x_sides, row_sides = _sides(problem, state)
        sides = jnp.concatenate([x_sides, row_sides])
        return Update(
            state._replace(steps_left=state.steps_left - state.trial_steps),
            step_size=trial.distance,
            status=status_if(state.has_ended, Status.STALLED),  # which the rule's check may overrule
            hidden_progress=True,  # in the dual value
            point=problem.with_active_set(trial.point, jnp.stack([sides < 0, sides > 0])),
            steps=state.trial_steps,
        )

    def _backtrack(self, problem: Quadratic, state: ActiveSetState, trial: Trial) -> Update:
        """A trial that is not finite comes from a singular ``P``."""
        return Update(state._replace(needs_farkas_test=jnp.bool_(False)), status=Status.STALLED.value)

    def _needs_fallback(self, state: ActiveSetState) -> Array:
        return state.needs_farkas_test

    def _fall_back(self, problem: Quadratic, point: KKTPoint, state: ActiveSetState) -> Update:
        """Test the dual ray as a proof of infeasibility: 1 on the entering row, and ``−weights`` on the active."""
        program, working_set = state.program, state.working_set
        normal = program.polyhedron(problem, state.x).entering_normal(working_set)
        ray = working_set.with_multipliers(-normal.weights, jnp.ones_like(point.value)).multipliers() / program.norms
        status = infeasibility_status(problem, point, jnp.pad(ray[: problem.lower.size], (problem.size, 0)))
        return Update(state._replace(needs_farkas_test=jnp.bool_(False)), status=status)


class _Pass(NamedTuple):
    x: Array
    path: Path
    passes: Any
    is_last: Any


def _newton_step(polyhedron: Polyhedron, working_set: WorkingSet, gradient: Array) -> tuple[Array, WorkingSet]:
    """Solve the active rows' KKT equations, given the Lagrangian's gradient at 0. Return ``z`` and the multipliers."""
    basis, active = working_set.basis, working_set.active
    lower, upper = gather(polyhedron.lower, active.row_index), gather(polyhedron.upper, active.row_index)
    to_bounds = basis.least_norm_solution(jnp.where(active.side > 0, upper, -lower))
    weights, _, remainder, _ = basis.decompose(gradient + to_bounds)
    multipliers = active.multiplier - weights
    return to_bounds - remainder, working_set.with_multipliers(multipliers, working_set.entering.multiplier)


def _primal_dual_point(problem: Quadratic, state: ActiveSetState) -> Array:
    """``(x, y)``, with active variables exactly on their bounds, and zero for a multiplier of the wrong sign."""
    x_sides, row_sides = _sides(problem, state)
    lower, upper = problem.objective.box(state.x)
    x = jnp.where(x_sides == 0, clip(state.x, lower, upper), jnp.where(x_sides < 0, lower, upper))
    y = (state.working_set.multipliers() / state.program.norms)[: row_sides.size]
    has_wrong_sign = (y * row_sides < 0) & ~problem.is_equation
    return jnp.concatenate([x, jnp.where(has_wrong_sign, 0, y)])


def _sides(problem: Quadratic, state: ActiveSetState) -> tuple[Array, Array]:
    """Return −1 or 1 for each variable on its lower or upper bound, and else 0. Return the same for the rows."""
    row_sides, x_sides = jnp.split(state.working_set.sides, [problem.lower.size])
    return x_sides if x_sides.size else jnp.zeros_like(state.x), row_sides


def _rows_and_box(problem: Quadratic, of_rows: Array, of_variables: Array) -> Array:
    """Join the two, if the variables have bounds."""
    return of_rows if problem.objective.term is None else jnp.concatenate([of_rows, of_variables])
