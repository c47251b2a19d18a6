"""The benchmark problems are the published ones."""

import jax
import numpy as np
import pytest
import scipy.optimize

from benchmarks import mgh, nist
from tests.common import DATA, needs_data

NIST_FOLDER = DATA / "nist"


def test_the_collections_are_complete():
    assert (len(mgh.PROBLEMS), len(nist.MODELS)) == (35, 27)


@pytest.mark.parametrize("problem", mgh.PROBLEMS.values(), ids=mgh.PROBLEMS)
def test_scipy_reaches_a_published_minimum(problem):
    fit = scipy.optimize.least_squares(
        jax.jit(problem.residual), problem.x0, "3-point", ftol=1e-14, xtol=1e-14, gtol=1e-14, max_nfev=2000
    )

    minima = [problem.minimum, *problem.local_minima]
    assert np.isclose(2 * fit.cost, minima, rtol=1e-5, atol=1e-15).any()
    assert jax.eval_shape(problem.residual, problem.x0.astype(np.float32)).dtype == np.float32


@needs_data
@pytest.mark.parametrize("name", nist.MODELS)
def test_certified_parameters_give_the_certified_rss(name):
    problem = nist.load(name, NIST_FOLDER)

    # The absolute part is for Lanczos1, whose residual is below the rounding of its 11-digit parameters.
    assert float(jax.jit(problem.value)(problem.certified)) == pytest.approx(problem.rss, rel=1e-8, abs=1e-19)
    assert jax.eval_shape(problem.residual, problem.starts[0].astype(np.float32)).dtype == np.float32


@needs_data
def test_the_parser_reads_each_column():
    problem = nist.load("Misra1a", NIST_FOLDER)

    assert problem.starts.tolist() == [[500, 0.0001], [250, 0.0005]]
    assert problem.standard_deviations.tolist() == [2.7070075241, 7.2668688436e-6]
    assert problem.x.shape == problem.y.shape == (14,)


@pytest.mark.parametrize(("estimate", "digits"), [([1, 2.002], 3), ([1, 2], 11), ([1, np.nan], 0), ([9, 2], 0)])
def test_digits_are_those_of_the_worst_entry(estimate, digits):
    assert nist.digits(estimate, [1, 2]) == pytest.approx(digits)
