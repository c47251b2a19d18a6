"""A first call compiles no more kernels than it does today. Lower a budget when a change earns it."""

import pytest

from benchmarks.first_call import fusions
from jaxopt_lite._jax.backend import IS_JAX_0_10

BUDGETS = {
    ("LBFGS, numeric tol", "eager"): 110,
    ("default settings", "eager"): 245,
    ("default settings", "jit"): 780,
    ("569 variables", "eager"): 705,
    ("L1", "eager"): 275,
    ("root", "eager"): 290,
    ("qp", "eager"): 265,
    ("a nonlinear constraint", "eager"): 495,
    ("risk.fit", "eager"): 250,
    ("svm.fit", "eager"): 190,
}


@pytest.mark.skipif(IS_JAX_0_10, reason="the counts are those of the newest JAX")
@pytest.mark.parametrize(("case", "mode"), BUDGETS)
def test_the_budget_of_fusions(case, mode):
    assert BUDGETS[case, mode] / 2 < fusions(case, mode) <= BUDGETS[case, mode]
