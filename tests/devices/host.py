"""One of two processes, each of which loads half the rows. Arguments: the coordinator, this one's rank, a file."""

import sys

import jax
import numpy as np

import jaxopt_lite as jl
from tests.devices.common import FEATURES, WEIGHT, X, Y, logistic


def models(X, y):
    """Every process has all of these numbers."""
    result = jl.minimize(logistic, np.zeros(FEATURES), (X, y, WEIGHT), solver=jl.LBFGS(), tol=1e-10)
    svm = jl.svm.fit(X, y, C=WEIGHT, kernel=jl.kernels.RBF(0.05), tol=1e-9)
    risk = jl.risk.fit(X, y, loss=jl.losses.Logistic(), penalty=jl.terms.SquaredL2(WEIGHT), tol=1e-10)
    scores = {name: model.decision_function(np.eye(FEATURES)) for name, model in [("svm", svm), ("risk", risk)]}
    return {"logistic": result.x, "dual": svm.dual_value, **scores}


if __name__ == "__main__":
    coordinator, rank, output = sys.argv[1:]
    for option in "jax_enable_x64", "jax_disable_most_optimizations":
        jax.config.update(option, True)
    jax.distributed.initialize(
        coordinator, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=coordinator
    )
    rows = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
    data = [jax.make_array_from_process_local_data(rows, np.split(a, 2)[int(rank)]) for a in (X, Y)]
    assert not data[0].is_fully_addressable
    np.savez(output, **models(*data))
