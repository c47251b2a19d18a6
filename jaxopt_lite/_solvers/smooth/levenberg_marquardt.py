"""The Levenberg–Marquardt method, in the trust-region form of Moré (1978)."""

import jax.numpy as jnp
from jax import Array, lax

from ..._core.problem import Point, Trial
from ..._core.solver import Proposal, Update
from ..._data import checks
from ..._data.arrays import divide, finite_part, norm, normalised, sign_pattern, sums
from ..._jax.backend import dot, fits_in_memory
from ..._jax.control import when
from ..._jax.sharding import devices
from ..._jax.short_sums import with_short_sums_written_out
from ..._jax.tracing import operand_sizes
from ..._linalg.equilibration import rough_scale
from ..._linalg.krylov import conjugate_gradients, step_budget
from ..._linalg.operators import columns
from ..._linalg.small import gram_schmidt, jacobi, uses_plain_operations
from ..._linalg.spectrum import EPS_MARGIN, Spectrum
from ..._linalg.triangular import triangle
from ..._problems.composite import Composite
from ..._problems.least_squares import LeastSquares
from ..bounds import zero_where_blocked
from .subproblem import QuadraticModel
from .trust_region import TrustRegion, TrustRegionState, variable_scales

_SMALL_SIZE = 12  # variables
_SMALL_ENTRIES = 2**16  # of the Jacobian
_MAX_DENSE_SIZE = 2000  # up to this many variables, the SVD of a Jacobian costs no more than the steps that it saves
_CHEAP_FLOPS = 2e9  # a factorisation of about a tenth of a second is always worth its exact steps
_SVD_FLOPS = 10  # times n³, for a matrix of order n
_MATRIX_FREE_FLOPS = 4000  # of one step, for each array entry that the residual reads
_PROBES = 8  # from which the norms of the columns are estimated
_FORCING = 0.01  # the relative residual of the Gauss–Newton equations that conjugate gradients aim for


class LevenbergMarquardt(TrustRegion[LeastSquares]):
    """Gauss–Newton steps in a scaled trust region, for `least_squares`. It takes the same bounds as `LBFGS`.

    Steps come from the singular values of the Jacobian, so its condition number is never squared. The residual
    is never evaluated outside the box. Where a dense Jacobian would be slow, the method is matrix-free.

    >>> solver, term = jl.LevenbergMarquardt(), jl.terms.Box(upper=1)
    >>> print(jl.least_squares(lambda x: x - jnp.array([0.5, 2]), jnp.zeros(2), solver=solver, term=term).x.round(3))
    [0.5 1. ]
    """

    _terms = "bounds"
    _first_radius_fraction = 0.03
    _tries_longer_first = True

    def _init(self, problem: LeastSquares, point: Point, warm: TrustRegionState | None) -> TrustRegionState:
        if not isinstance(problem, LeastSquares):
            raise ValueError("LevenbergMarquardt needs residuals. Use it with least_squares, or use Newton or LBFGS.")
        checks.require_memory(
            "LevenbergMarquardt", problem.jacobian_shape(point.x), point.x.dtype, "Use LBFGS or NewtonCG."
        )
        return super()._init(problem, point, warm)

    def _rank(self, problem: LeastSquares, x: Array) -> int:
        return min(problem.jacobian_shape(x))

    def _model(self, problem: LeastSquares, point: Point, state: TrustRegionState) -> QuadraticModel:
        residual, jacobian = _residual_and_jacobian(problem, point)
        scale = variable_scales(norm(jacobian, axis=0), state.model.scale, point)
        free = _free(problem, point)
        model = _diagonalised(problem, jacobian * (free / scale), residual, scale)
        return model._replace(vectors=free[:, None] * model.vectors)

    def _equations(self, problem: LeastSquares, point: Point, scale: Array) -> tuple[Array, Array]:
        residual, jacobian = _residual_and_jacobian(problem, point)
        free = _free(problem, point)
        jacobian *= free / scale
        return dot(jacobian.T, jacobian) + jnp.diag(1 - free), dot(residual, jacobian)


class SmallLevenbergMarquardt(LevenbergMarquardt):
    """The variant for a few variables. One Jacobian gives a trial its value, its gradient and its QR factor."""

    _is_quicker_in_turn = True

    def _init(self, problem: LeastSquares, point: Point, warm: TrustRegionState | None) -> TrustRegionState:
        _, _, factor = _evaluate_and_factor(problem, point.x)
        return super()._init(problem, point, warm)._replace(triangle=factor)

    def _start(self, problem: LeastSquares, x: Array) -> Point:
        x = problem.feasible(x)
        # The same call as in `_init`, so that the compiler keeps only one of the two.
        value, gradient, _ = _evaluate_and_factor(problem, x)
        return Point.of(x, value, gradient)

    def _rank(self, problem: LeastSquares, x: Array) -> int:
        return x.size

    def _propose(self, problem: LeastSquares, point: Point, state: TrustRegionState) -> Proposal:
        x, state, _ = super()._propose(problem, point, state)
        value, gradient, factor = _evaluate_and_factor(problem, x)
        return Proposal(x, state._replace(triangle=factor), (value, gradient))

    def _backtrack(self, problem: Composite, state: TrustRegionState, trial: Trial) -> Update:
        return super()._backtrack(problem, state, trial)._replace(evaluations=trial.point.x.size)

    def _model(self, problem: LeastSquares, point: Point, state: TrustRegionState) -> QuadraticModel:
        factor = state.triangle[:-1]  # the columns of R, where J = QR
        residual = state.triangle[-1]  # Qᵀr
        scale = variable_scales(norm(factor, axis=1), state.model.scale, point)
        free = _free(problem, point)
        u_sigma, vectors = jacobi(factor * (free / scale)[:, None])  # the columns of UΣ and of V in the SVD
        curvatures, slopes = sums([u_sigma**2, u_sigma * residual], 1)
        is_kept = curvatures > (EPS_MARGIN * problem.eps) ** 2 * jnp.max(curvatures)
        curvatures = is_kept * curvatures
        slopes = is_kept * slopes
        return QuadraticModel(scale, curvatures, free[:, None] * vectors.T, slopes, jnp.zeros((), scale.dtype))


def _evaluate_and_factor(problem: LeastSquares, x: Array) -> tuple[Array, Array, Array]:
    """The value, the gradient, and the columns of ``R`` in the QR factorisation of ``[J r]``."""
    residual, jacobian = problem.residual_and_jacobian(x)
    gradient = dot(jacobian.T, problem.weights(residual).slopes)
    weighted_residual, weights = problem.reweighted(residual)
    scale = jnp.append(rough_scale(gradient), 1)[:, None]
    factor = gram_schmidt(jnp.vstack([jacobian.T * weights, weighted_residual]) * (1 / scale)) * scale
    return problem.total(residual), gradient, finite_part(factor)


class MatrixFreeLevenbergMarquardt(LevenbergMarquardt):
    """The variant that minimises over a two-dimensional subspace (Byrd, Schnabel and Shultz, 1988).

    The gradient and the Gauss–Newton step span the subspace. That step comes from conjugate gradients, preconditioned
    by the norms of the Jacobian's columns. If they fail and the Jacobian is small enough, it comes from the SVD.
    """

    def _init(self, problem: LeastSquares, point: Point, warm: TrustRegionState | None) -> TrustRegionState:
        return TrustRegion._init(self, problem, point, warm)

    def _rank(self, problem: LeastSquares, x: Array) -> int:
        return min(2, *problem.jacobian_shape(x))

    def _model(self, problem: LeastSquares, point: Point, state: TrustRegionState) -> QuadraticModel:
        residual, product, transposed_product = problem.linearised_residual(point.x)
        residual, weights = problem.reweighted(residual)
        free = _free(problem, point)
        product = with_short_sums_written_out(product, point.x)
        transposed_product = with_short_sums_written_out(transposed_product, residual)

        def times(v: Array) -> Array:
            return finite_part(weights * product(v))

        def transposed_times(u: Array) -> Array:
            return finite_part(transposed_product(weights * u))

        def add_probe(seed: Array, total: Array) -> Array:
            return jnp.hypot(total, transposed_times(sign_pattern(residual, seed)))

        # For random signs u, the mean of (Jᵀu)² is the diagonal of JᵀJ (Hutchinson, 1989).
        column_norms = lax.fori_loop(0, _PROBES, add_probe, jnp.zeros_like(point.x)) / _PROBES**0.5
        scale = variable_scales(column_norms, state.model.scale, point)
        d = divide(free, column_norms)  # the preconditioner D: solve DJᵀJDv = −Dg, and the step is Dv

        def normal_product(v: Array) -> Array:
            return d * transposed_times(times(d * v))

        def by_factoring(_: Array) -> Array:
            model = _diagonalised(problem, columns(lambda v: times(d * v), d), residual, scale)
            return -dot(model.vectors, divide(model.slopes, model.curvatures))

        budget = step_budget(point.x.size)
        krylov = conjugate_gradients(normal_product, -d * point.gradient, _FORCING, budget, problem.eps)
        is_unsolved = (krylov.steps >= budget) | krylov.flat
        v = when(is_unsolved, by_factoring, krylov.x) if may_be_dense(problem, point.x) else krylov.x

        plane = jnp.stack([normalised(scale * d * v), normalised(free * point.gradient / scale)], axis=1)
        basis = free[:, None] * jnp.linalg.qr(plane).Q
        reduced_jacobian = columns(lambda c: times(dot(basis, c) / scale), basis[0])
        model = _diagonalised(problem, reduced_jacobian, residual, scale)
        return model._replace(vectors=dot(basis, model.vectors))


def variant(problem: LeastSquares, x: Array) -> LevenbergMarquardt:
    """The quickest form of the method for this problem. Only `LevenbergMarquardt` itself can be unrolled."""
    rows, size = problem.jacobian_shape(x)
    if uses_plain_operations(size, _SMALL_SIZE) and rows * size <= _SMALL_ENTRIES and devices(problem) == 1:
        return SmallLevenbergMarquardt()
    is_matrix_free = problem.has_all_modes and not _is_quicker_dense(problem, x)
    return MatrixFreeLevenbergMarquardt() if is_matrix_free else LevenbergMarquardt()


def _is_quicker_dense(problem: LeastSquares, x: Array) -> bool:
    """Whether factoring the Jacobian takes less time than a hundred or so products with it."""
    rows, size = problem.jacobian_shape(x)
    rank = min(rows, size)
    factoring = rows * size * rank + _SVD_FLOPS * rank**3
    products = _MATRIX_FREE_FLOPS * sum(operand_sizes(problem.function.jaxpr))
    return factoring <= max(products, _CHEAP_FLOPS) and fits_in_memory(rows * size, x.dtype)


def may_be_dense(problem: LeastSquares, x: Array) -> bool:
    rows, size = problem.jacobian_shape(x)
    return size <= _MAX_DENSE_SIZE and fits_in_memory(rows * size, x.dtype)


def _diagonalised(problem: LeastSquares, jacobian: Array, residual: Array, scale: Array) -> QuadraticModel:
    """The model ``½‖residual + jacobian·s‖²``."""
    rows, size = jacobian.shape
    augmented = lax.stop_gradient(jnp.column_stack([jacobian, residual]))
    # The SVD of a tall matrix would be slower, and on a GPU it can ask for a square buffer of its height.
    if rows > size:
        augmented = triangle(augmented, devices((problem, residual)))[:size]
    spectrum = Spectrum.of(augmented[:, :-1], problem.eps)
    singular = spectrum.nonzero_values  # the vectors of a singular value near zero are arbitrary
    slopes = singular * dot(augmented[:, -1], spectrum.left)
    return QuadraticModel(scale, singular**2, spectrum.right, slopes, jnp.zeros((), scale.dtype))


def _residual_and_jacobian(problem: LeastSquares, point: Point) -> tuple[Array, Array]:
    residual, jacobian = problem.residual_and_jacobian(point.x)
    residual, weights = problem.reweighted(residual)
    return residual, finite_part(weights[:, None] * jacobian)


def _free(problem: LeastSquares, point: Point) -> Array:
    """The mask of the free variables: 0 where a bound blocks steepest descent, and 1 elsewhere."""
    return zero_where_blocked(problem, point.x, -point.gradient, jnp.ones_like(point.x))
