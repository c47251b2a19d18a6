"""Penalties and constraint sets, the ``term`` of ``fun(x) + term(x)``.

Each has ``value(x)`` and ``prox(x, step)``, and a set also has ``project(x)``. Parameters broadcast.
"""

from .._core.term import Term
from ._penalties import L1
from ._sets import Box, BoxHyperplane, NonNegative, Simplex

__all__ = ["L1", "Box", "BoxHyperplane", "NonNegative", "Simplex", "Term"]
