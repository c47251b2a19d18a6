"""Quadratic and nonlinear programs, against moreau, qpax, jaxopt and SciPy: speed at equal accuracy, and reliability.

Everything is in float64. Ours is the default solver.
"""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.sparse
from jax import Array

import jaxopt_lite as jl
from benchmarks import programs
from benchmarks.hock_schittkowski import PROBLEMS, Problem
from benchmarks.programs import Program
from benchmarks.report import Options, Report, Row, is_ours
from benchmarks.timing import LADDER, Contender, peak_megabytes, race, speedup

ACCURACY, GRADIENT_ACCURACY = 1e-6, 1e-4
QUANTILE = 0.99  # of the errors in a batch, since the derivative of a nearly degenerate member is ill-conditioned
PEER_STEPS, OSQP_STEPS = 200, 4000
PEER_TOLERANCES = 1e-5, 1e-6, 1e-7, 1e-8, 1e-9  # on a collection, each in turn while the peer claims a poor answer
BATCH_STEPS = 20  # of qpax in a race. A batch waits for its slowest member, which may never meet a tight tolerance

# From the kinds of the rows, a program and a tolerance, to the solution and whether the solver claims it.
Method = Callable[[Any, Program, Any], tuple[Any, Any]]


def ours(kinds: Any, program: Program, tol: Any) -> tuple[Array, Array]:
    result = jl.qp(*program, tol=tol)
    return result.x, result.converged


def _one_sided(kinds: Any, program: Program) -> tuple[Any, ...]:
    """``A, b, G, h`` for ``Ax = b`` and ``Gx <= h``."""
    (equations, below, above), (_, _, A, lower, upper) = kinds, program
    return A[equations], upper[equations], jnp.vstack([-A[below], A[above]]), jnp.hstack([-lower[below], upper[above]])


def with_qpax(kinds: Any, program: Program, tol: Any) -> tuple[Array, Array]:
    import qpax

    x, *_, is_claimed, _ = qpax.solve_qp(*program[:2], *_one_sided(kinds, program), solver_tol=tol, max_iter=PEER_STEPS)
    return x, is_claimed


def with_qpax_layer(kinds: Any, program: Program, tol: Any) -> tuple[Array, None]:
    """Its differentiable form, which has no status."""
    import qpax

    settings = {"solver_tol": tol, "target_kappa": tol, "max_iter": BATCH_STEPS}
    return qpax.solve_qp_primal(*program[:2], *_one_sided(kinds, program), **settings), None


def with_jaxopt(kinds: Any, program: Program, tol: Any) -> tuple[Array, Array]:
    import jaxopt

    solver = jaxopt.BoxOSQP(tol=tol, maxiter=OSQP_STEPS, eq_qp_solve="lu")
    found, state = solver.run(params_obj=program[:2], params_eq=program.A, params_ineq=program[3:])
    return found.primal[0], state.status == solver.SOLVED


def with_moreau(given: Program) -> Method:
    """Its default method and tolerances, on the sparsity pattern that the batch shares."""
    import moreau
    import moreau.jax

    def conic(kinds: Any, program: Program) -> tuple[Any, ...]:
        """``P``, and ``A`` and ``b`` for ``b − Ax`` in a cone."""
        A, b, G, h = _one_sided(kinds, program)
        return program.P, jnp.vstack([A, G]), jnp.hstack([b, h])

    kinds = equations, below, above = given.by_kind()
    batch = given if given.q.ndim > 1 else Program(*(a[None] for a in given))
    *matrices, _ = jax.vmap(partial(conic, kinds))(batch)
    of_P, of_A = (scipy.sparse.csr_array(np.any(matrix, axis=0)) for matrix in matrices)
    cones = moreau.Cones(num_zero_cones=len(equations), num_nonneg_cones=len(below) + len(above))
    solver = moreau.jax.Solver(*of_A.shape[::-1], of_P.indptr, of_P.indices, of_A.indptr, of_A.indices, cones)

    def entries(matrix: Array, pattern: Any) -> Array:
        return matrix.ravel() if pattern.nnz == matrix.size else matrix[pattern.nonzero()]

    def method(kinds: Any, program: Program, tol: Any) -> tuple[Array, None]:
        P, A, b = conic(kinds, program)
        return solver.solve(entries(P, of_P), entries(A, of_A), program.q, b).x, None

    return method


def in_scipy(program: Program, tol: float) -> np.ndarray:
    (P, q, A, lower, upper), is_equation = program, program.lower == program.upper
    rows = [scipy.optimize.LinearConstraint(A[kind], lower[kind], upper[kind]) for kind in (is_equation, ~is_equation)]
    settings = {"method": "SLSQP", "tol": tol**2, "options": {"maxiter": PEER_STEPS}}
    return scipy.optimize.minimize(program.value, 0 * q, jac=lambda x: P @ x + q, constraints=rows, **settings).x


METHODS: dict[str, Method] = {"jaxopt_lite.qp": ours, "qpax.solve_qp": with_qpax, "jaxopt.BoxOSQP": with_jaxopt}


def compare(runs: dict[str, Callable[[Any], Any]], truth: Any, accuracy: float, options: Options) -> list[Row]:
    def error(found: Any) -> float:
        errors = np.max(abs(found - truth), axis=-1) / np.max(abs(truth))
        return float(np.quantile(np.nan_to_num(errors, nan=1), QUANTILE))

    jax.clear_caches()  # so that the first call is timed
    contenders = [Contender(name, run, LADDER[2:22:2]) for name, run in runs.items() if options.wants_solver(name)]
    return race(contenders, error, accuracy)


def race_programs(build: Callable[[int], Program], with_gradient: bool, options: Options) -> list[Row]:
    given = build(options.scale)
    kinds, program, is_batch = given.by_kind(), jax.device_put(given), given.q.ndim > 1

    def answer(method: Method, program: Program, tol: Any) -> Array:
        def solution(q: Array) -> Array:
            x, _ = method(kinds, program._replace(q=q), tol)
            return x

        return jax.grad(lambda q: jnp.sum(jnp.sin(solution(q))))(program.q) if with_gradient else solution(program.q)

    def compiled(method: Method) -> Callable[[Any], Array]:
        single = partial(answer, method)
        return partial(jax.jit(jax.vmap(single, (0, None)) if is_batch else single), program)

    methods = METHODS | {"qpax.solve_qp": with_qpax_layer}
    if options.wants_solver("moreau.Solver"):
        methods["moreau.Solver"] = with_moreau(given)
    runs: dict[str, Callable[[Any], Any]] = {name: compiled(method) for name, method in methods.items()}
    if not with_gradient:
        members = [Program(*member) for member in zip(*given, strict=True)] if is_batch else [given]
        runs["scipy.SLSQP"] = lambda tol: np.array([in_scipy(member, tol) for member in members])
    truth = np.asarray(runs["jaxopt_lite.qp"](ACCURACY**2))
    return compare(runs, truth, GRADIENT_ACCURACY if with_gradient else ACCURACY, options)


def race_nonlinear(options: Options) -> list[Row]:
    """Problem 71 of Hock and Schittkowski, with its constraints shifted at random."""
    problem, count = PROBLEMS[71], 1000 * options.scale
    shifts, x0 = np.random.default_rng(0).uniform(-2, 2, (count, 2)), np.array(problem.x0, float)
    functions, box = _for_scipy(problem), jl.terms.Box(problem.lower, problem.upper)

    def solution(shift: Array, tol: Any) -> Array:
        rows = jl.Constraint(problem.rows, shift, shift + problem.row_upper)
        return jl.minimize(problem.objective, x0, constraints=rows, term=box, tol=tol).x

    runs: dict[str, Callable[[Any], Any]] = {
        "jaxopt_lite.minimize": partial(jax.jit(jax.vmap(solution, (0, None))), shifts),
        "scipy.SLSQP": lambda tol: np.array([_slsqp(problem, functions, tol**2, shift).x for shift in shifts]),
    }
    return compare(runs, np.asarray(runs["jaxopt_lite.minimize"](ACCURACY**2)), ACCURACY, options)


def _for_scipy(problem: Problem) -> Callable[[np.ndarray], list[np.ndarray]]:
    """The value, the rows and their derivatives, from one compiled call for each point."""
    parts = problem.objective, jax.grad(problem.objective), problem.rows, jax.jacrev(problem.rows)
    compiled = jax.jit(lambda x: [part(x) for part in parts])
    last: dict[bytes, list[np.ndarray]] = {}

    def functions(x: np.ndarray) -> list[np.ndarray]:
        if (key := x.tobytes()) not in last:
            last.clear()
            last[key] = list(map(np.array, compiled(x)))
        return last[key]

    return functions


def _slsqp(problem: Problem, functions: Any, tol: float, shift: Any = 0) -> Any:
    def rows(kind: str, chosen: np.ndarray) -> dict[str, Any]:
        return {
            "type": kind,
            "fun": lambda x: (functions(x)[2] - shift)[chosen],
            "jac": lambda x: functions(x)[3][chosen],
        }

    x0, is_equation = np.array(problem.x0, float), problem.row_upper == 0
    return scipy.optimize.minimize(
        lambda x: tuple(functions(x)[:2]),
        x0,
        jac=True,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(problem.lower + 0 * x0, problem.upper + 0 * x0),
        constraints=[
            rows(kind, chosen) for kind, chosen in [("eq", is_equation), ("ineq", ~is_equation)] if chosen.any()
        ],
        tol=tol,
        options={"maxiter": 1000},
    )


def _judged(
    solver: str, name: Any, value: float, least: float, violation: float, is_claimed: Any, options: Options
) -> Row:
    threshold = options.threshold(solver, ACCURACY)
    error = abs(value - least) / max(abs(least), 1)
    row = {"solver": solver, "problem": str(name), "error": error, "violation": violation}
    return row | {"solved": bool(error <= threshold and violation <= threshold), "claimed": bool(is_claimed)}


def maros_meszaros(options: Options) -> Iterator[Row]:
    for name, least in programs.optima(options.data).items():
        sparse = programs.maros_meszaros(name, options.data)
        program = sparse._replace(P=sparse.P.toarray(), A=sparse.A.toarray())
        for solver in filter(options.wants_solver, METHODS):
            method = jax.jit(partial(METHODS[solver], program.by_kind()))
            for tol in [None] if is_ours(solver) else PEER_TOLERANCES:
                with options.precision(solver):
                    x, is_claimed = map(np.asarray, method(program, tol))
                row = _judged(solver, name, program.value(x), least, program.violation(x), is_claimed, options)
                if row["solved"] or not is_claimed:
                    break
            yield row
        jax.clear_caches()


def hock_schittkowski(options: Options) -> Iterator[Row]:
    def minimize(solver: Any, problem: Problem) -> tuple[Any, Any]:
        rows, box = jl.Constraint(problem.rows, 0, problem.row_upper), jl.terms.Box(problem.lower, problem.upper)
        result = jl.minimize(problem.objective, np.array(problem.x0, float), constraints=rows, term=box, solver=solver)
        return result.x, result.converged

    def slsqp(problem: Problem) -> tuple[Any, Any]:
        result = _slsqp(problem, _for_scipy(problem), 1e-10)
        return result.x, result.success

    solvers: dict[str, Any] = {
        "jaxopt_lite.InteriorPoint": partial(minimize, None),
        "jaxopt_lite.AugmentedLagrangian": partial(minimize, jl.AugmentedLagrangian()),
        "scipy.SLSQP": slsqp,
    }
    for number, problem in PROBLEMS.items():
        for solver in filter(options.wants_solver, solvers):
            with options.precision(solver):
                found, is_claimed = solvers[solver](problem)
            x = np.asarray(found, float)
            value = float(problem.objective(jnp.asarray(x)))
            yield _judged(solver, number, value, problem.value, problem.violation(x), is_claimed, options)
        jax.clear_caches()


def count_solved(title: str, runs: list[Row], options: Options, report: Report) -> None:
    def summary(solver: str) -> Row:
        own = [run for run in runs if run["solver"] == solver]
        doubtful = [run for run in own if run["claimed"] and not run["solved"]]
        threshold = options.threshold(solver, ACCURACY)
        return {
            "solver": solver,
            "runs": len(own),
            "solved": sum(run["solved"] for run in own),
            "and said so": sum(run["solved"] and run["claimed"] for run in own),
            "claims at another value": sum(run["violation"] <= threshold for run in doubtful),
            "at an infeasible point": sum(not run["violation"] <= threshold for run in doubtful),
        }

    report.table(title, list(map(summary, dict.fromkeys(run["solver"] for run in runs))))
    if options.verbose:
        report.table(f"{title}: misses", [run for run in runs if not (run["solved"] and run["claimed"])])


def matrix_free(report: Report, size: int = 100_000, rows: int = 100) -> None:
    """Smooth a signal, with a bound on the mean square of each of its blocks."""
    signal = np.sin(np.linspace(0, 20, size)) + np.random.default_rng(0).normal(size=size)
    power = jl.Constraint(lambda x, _: jnp.mean(x.reshape(rows, -1) ** 2, axis=1), upper=0.25)

    def misfit(x: Array, signal: Array) -> Array:
        return jnp.sum(jnp.logaddexp(x - signal, signal - x)) + jnp.sum(jnp.diff(x) ** 2)

    for call in ("first call", "second call"):
        start = time.perf_counter()
        result = jl.minimize(misfit, np.zeros(size), (signal,), power)
        outcome = {"status": jl.Status(int(result.status)).name, "seconds": time.perf_counter() - start}
        report.table(
            f"matrix-free, {call}",
            [outcome | {"violation": float(np.asarray(result.violation)), "peak MB": peak_megabytes()}],
        )


def _batch(size: int, scale: int) -> Program:
    return programs.random(1000 * scale, size)


RACES: dict[str, Callable[[Options], list[Row]]] = {
    **{
        f"batch of {size} variables{', with gradients' * with_gradient}": partial(
            race_programs, partial(_batch, size), with_gradient
        )
        for size in (10, 50)
        for with_gradient in (False, True)
    },
    "control": partial(race_programs, lambda _: programs.control(), False),
    "nonlinear batch": race_nonlinear,
}


def run(options: Options, report: Report) -> None:
    warnings.simplefilter("ignore")
    if options.wants_problem("matrix-free"):  # first, for the sake of the peak memory
        matrix_free(report)
    ratios = {}
    for name in filter(options.wants_problem, RACES):
        report.table(name, rows := RACES[name](options))
        ratios[name] = {"warm": speedup(rows), "first call": speedup(rows, "first call ms")}
    report.speedups(ratios)
    if options.wants_problem("Hock and Schittkowski"):
        count_solved("Hock and Schittkowski", list(hock_schittkowski(options)), options, report)
    if options.wants_problem("Maros and Meszaros"):
        if (options.data / "qp").is_dir():
            count_solved("Maros and Meszaros", list(maros_meszaros(options)), options, report)
        else:
            report.absent(str(options.data / "qp"))
