"""The models as scikit-learn estimators."""

try:
    from ._cross_validated import LinearClassifierCV, LinearRegressorCV
    from ._linear import LinearClassifier, LinearRegressor
    from ._svm import SVC, SVR, NuSVC, NuSVR, OneClassSVM
except ModuleNotFoundError as error:
    raise ImportError('jl.estimators needs scikit-learn: pip install "jaxopt-lite[estimators]".') from error

__all__ = [
    "SVC",
    "SVR",
    "LinearClassifier",
    "LinearClassifierCV",
    "LinearRegressor",
    "LinearRegressorCV",
    "NuSVC",
    "NuSVR",
    "OneClassSVM",
]
