"""The support vector machine, through its dual."""

from ._fit import dual, fit, fit_one_class, fit_regression
from ._model import Model

__all__ = ["Model", "dual", "fit", "fit_one_class", "fit_regression"]
