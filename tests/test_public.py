"""What programs and stored files depend on."""

import pickle

import numpy as np

import jaxopt_lite as jl

# Pickles name these, so each must stay importable from here and keep its fields.
STORED = {
    "jaxopt_lite._core.result.Result": "x value aux optimality steps evaluations status history",
    "jaxopt_lite._core.result.History": "value optimality step_size evaluations recorded",
    "jaxopt_lite.svm._model.Model": "alpha dual_coef intercept dual_value gap result classes kernel _rows _coef",
    "jaxopt_lite.kernels.RBF": "gamma",
    "jaxopt_lite.kernels.Polynomial": "degree gamma coef0",
    "jaxopt_lite.kernels._Function": "function",
}


def test_the_public_names():
    assert {module.__name__.split(".")[-1]: " ".join(sorted(module.__all__)) for module in MODULES} == {
        "jaxopt_lite": "BFGS ConvergenceError ConvergenceWarning GradientDescent Implicit LBFGS LevenbergMarquardt "
        "MirrorDescent Newton NewtonCG ProjectedGradient ProximalGradient Result SGD SVRG Status Unrolled bregman "
        "covariance kernels least_squares line_search minimize minimize_stochastic mirror svm terms theory",
        "terms": "Affine Box BoxHyperplane ElasticNet GroupLasso L1 L1Ball L2Ball NonNegative NuclearNorm Simplex "
        "SquaredL2 Term",
        "mirror": "Burg Entropy Euclidean Map PNorm",
        "theory": "accelerated_bound convex_bound curvature gradient_norm_bound mirror_bound steps_needed "
        "strongly_convex_bound",
        "line_search": "Backtracking Exact Wolfe",
        "kernels": "Kernel Linear Polynomial Precomputed RBF",
        "svm": "Model dual fit fit_regression",
        "estimators": "SVC SVR",
    }


MODULES = jl, jl.terms, jl.mirror, jl.theory, jl.line_search, jl.kernels, jl.svm, jl.estimators


def test_stored_classes_keep_their_paths_and_fields():
    for path, fields in STORED.items():
        module, name = path.rsplit(".", 1)
        assert list(pickle.loads(f"c{module}\n{name}\n.".encode()).__dataclass_fields__) == fields.split()


def test_an_error_survives_pickling_with_its_result():
    error = pickle.loads(pickle.dumps(jl.ConvergenceError("failed", jl.Result(np.ones(2), *[None] * 7))))

    np.testing.assert_array_equal(error.result.x, 1)
