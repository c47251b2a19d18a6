"""The support vector machine, through its dual."""

from ._fit import dual, fit
from ._model import Model

__all__ = ["Model", "dual", "fit"]
