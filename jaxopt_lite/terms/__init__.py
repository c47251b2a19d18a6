"""Penalties and constraint sets, the ``term`` of ``fun(x) + term(x)``.

Each has ``value(x)`` and ``prox(x, step)``, and a set also has ``project(x)``. Parameters broadcast.
"""

from .._core.term import Term
from ._affine import Affine
from ._balls import L1Ball, L2Ball
from ._penalties import L1, ElasticNet, GroupLasso, NuclearNorm, SquaredL2
from ._sets import Box, BoxHyperplane, NonNegative, Simplex

__all__ = [
    "L1",
    "Affine",
    "Box",
    "BoxHyperplane",
    "ElasticNet",
    "GroupLasso",
    "L1Ball",
    "L2Ball",
    "NonNegative",
    "NuclearNorm",
    "Simplex",
    "SquaredL2",
    "Term",
]
