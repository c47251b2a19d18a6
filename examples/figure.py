"""Draw the README's figure: ``python examples/figure.py docs/figure.png``. It needs matplotlib and scikit-learn."""

import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import Array
from matplotlib import pyplot
from sklearn.datasets import make_moons

import jaxopt_lite as jl


def rosenbrock(x: Array) -> Array:
    return (1 - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2


@jax.enable_x64(True)
def draw(file: str | Path) -> None:
    figure, (left, middle, right) = pyplot.subplots(1, 3, figsize=(12.5, 3.7), layout="constrained")

    solve = partial(jl.minimize, rosenbrock, jnp.array([-1.2, 1.0]), tol=1e-7, max_steps=60, on_failure="ignore")
    solvers = {"gradient descent": jl.GradientDescent(), "L-BFGS": jl.LBFGS(), "Newton": jl.Newton()}
    runs = {name: solve(solver=solver, history=lambda x: x) for name, solver in solvers.items()}
    jl.plot.trajectory(rosenbrock, runs, ax=left).set_title("One problem, any solver")
    jl.plot.convergence(runs, f_star=0, ax=middle).set_title("Their convergence")

    X, y = make_moons(100, noise=0.17, random_state=0)
    model = jl.svm.fit(X, y, C=10, kernel=jl.kernels.RBF(1.0))
    jl.plot.decision_boundary(model, X, y, ax=right).set_title("A kernel SVM")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    draw(sys.argv[1] if len(sys.argv) > 1 else "figure.png")
