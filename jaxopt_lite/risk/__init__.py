"""Regularised risk minimisation: ``min penalty(coef) + mean(loss(X @ coef + intercept, y))``."""

from ._fit import fit, lambda_max, path
from ._model import Model

__all__ = ["Model", "fit", "lambda_max", "path"]
