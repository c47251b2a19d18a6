"""What programs and stored files depend on."""

import doctest
import inspect
import io
import operator
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxopt_lite as jl

from . import public

X, Y = np.array([[0.0, 1.0], [1.0, 0.0], [2.0, 3.0], [3.0, 2.0]]), np.array([0, 0, 1, 1])

# Pickles name these, so each must stay importable from here and keep its fields.
STORED = {
    "jaxopt_lite._core.result.Result": "aux evaluations history multipliers optimality status steps value violation x",
    "jaxopt_lite._core.result.History": "evaluations optimality recorded step_size value",
    "jaxopt_lite.svm._model.Model": (
        "_coef _columns _rows alpha classes dual_coef dual_value gap intercept kernel result"
    ),
    "jaxopt_lite.risk._model.Model": "_columns _predicts _slopes classes coef gap intercept result scales",
    "jaxopt_lite.kernels.RBF": "gamma",
    "jaxopt_lite.kernels._Function": "function",
    "jaxopt_lite.losses.Logistic": "",
    "jaxopt_lite.losses.Squared": "",
    "jaxopt_lite.estimators._svm.SVC": (
        "C _kernel break_ties cache_size class_weight class_weight_ classes_ coef0 decision_function_shape degree "
        "dual_coef_ fit_status_ gamma intercept_ kernel max_iter n_features_in_ n_iter_ n_support_ probA_ probB_ "
        "probability random_state shape_fit_ shrinking support_ support_vectors_ tol verbose"
    ),
    "jaxopt_lite.estimators._svm.SVR": (
        "C _kernel cache_size coef0 degree dual_coef_ epsilon fit_status_ gamma intercept_ kernel max_iter "
        "n_features_in_ n_iter_ n_support_ shape_fit_ shrinking support_ support_vectors_ tol verbose"
    ),
    "jaxopt_lite.estimators._svm.NuSVC": (
        "_kernel break_ties cache_size class_weight class_weight_ classes_ coef0 decision_function_shape degree "
        "dual_coef_ fit_status_ gamma intercept_ kernel max_iter n_features_in_ n_iter_ n_support_ nu probA_ probB_ "
        "probability random_state shape_fit_ shrinking support_ support_vectors_ tol verbose"
    ),
    "jaxopt_lite.estimators._svm.NuSVR": (
        "C _kernel cache_size coef0 degree dual_coef_ fit_status_ gamma intercept_ kernel max_iter "
        "n_features_in_ n_iter_ n_support_ nu shape_fit_ shrinking support_ support_vectors_ tol verbose"
    ),
    "jaxopt_lite.estimators._svm.OneClassSVM": (
        "_kernel cache_size coef0 degree dual_coef_ fit_status_ gamma intercept_ kernel max_iter "
        "n_features_in_ n_iter_ n_support_ nu offset_ shape_fit_ shrinking support_ support_vectors_ tol verbose"
    ),
    "jaxopt_lite.estimators._linear.LinearClassifier": (
        "class_weight class_weight_ classes_ coef_ dual_gap_ fit_intercept intercept_ loss max_iter n_features_in_ "
        "n_iter_ penalty solver tol"
    ),
    "jaxopt_lite.estimators._linear.LinearRegressor": (
        "coef_ dual_gap_ fit_intercept intercept_ loss max_iter n_features_in_ n_iter_ penalty solver tol"
    ),
    "jaxopt_lite.estimators._cross_validated.LinearClassifierCV": (
        "class_weight class_weight_ classes_ coef_ cv dual_gap_ fit_intercept intercept_ loss max_iter n_features_in_ "
        "n_iter_ penalty scale_ scales scales_ scores_ scoring solver tol"
    ),
    "jaxopt_lite.estimators._cross_validated.LinearRegressorCV": (
        "coef_ cv dual_gap_ fit_intercept intercept_ loss max_iter n_features_in_ n_iter_ penalty scale_ scales "
        "scales_ scores_ scoring solver tol"
    ),
}

WITHOUT_EXTRAS = """
import sys
sys.modules["matplotlib"] = sys.modules["sklearn"] = None  # so that importing them fails
import jax, scipy
before = set(sys.modules)
import jaxopt_lite as jl
print(*sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names))
for name in "plot", "estimators":
    try:
        getattr(jl, name)
    except ImportError as error:
        print(error)
"""


def test_the_public_names_and_signatures():
    assert list(public.lines()) == Path(__file__).with_name("public.txt").read_text("utf-8").splitlines()


@pytest.mark.parametrize("name", public.exports())
def test_every_public_name_has_a_meaning_and_an_example(name):
    thing = public.exports()[name]
    meaning, *rest = doctest.DocTestParser().parse(thing.__doc__ or "")

    assert meaning.strip()
    assert rest or inspect.ismodule(thing)


def test_stored_models_keep_their_paths_and_fields():
    found = {}

    class Recorder(pickle.Pickler):
        def reducer_override(self, thing):
            if (cls := type(thing)).__module__.startswith("jaxopt_lite"):
                found[f"{cls.__module__}.{cls.__qualname__}"] = " ".join(sorted(vars(thing)))
            return NotImplemented

    kinds = {getattr(jl.estimators, name): name.endswith("CV") for name in jl.estimators.__all__}
    estimators = [(kind(cv=2) if has_folds else kind()).fit(X, Y) for kind, has_folds in kinds.items()]
    models = jl.svm.fit(X, Y, kernel=operator.matmul, max_steps=9, history=True), jl.risk.fit(X, Y)
    Recorder(io.BytesIO()).dump([*models, *estimators])

    assert found == STORED


def test_an_error_survives_pickling_with_its_result():
    error = pickle.loads(pickle.dumps(jl.ConvergenceError("failed", jl.Result(np.ones(2), *[None] * 7))))

    np.testing.assert_array_equal(error.result.x, 1)


def test_importing_loads_no_library_beyond_jax_and_a_missing_extra_is_named():
    root = Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], cwd=root, text=True)
    loaded, plot, estimators = output.splitlines()

    assert set(loaded.split()) <= {"jax", "jaxopt_lite", "numpy"}
    assert "jaxopt-lite[plot]" in plot and "jaxopt-lite[estimators]" in estimators
