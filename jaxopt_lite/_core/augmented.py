"""Constraints as a penalty: the augmented Lagrangian (Rockafellar, 1974), and the violation alone."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from .._data.arrays import inner
from .._jax.module import updated
from .constrained import Constrained
from .minimization import Composite


class Violation(Composite):
    """``½ Σ penalties·excess²``, over the domain of the term."""

    problem: Constrained
    penalties: Array

    @classmethod
    def of(cls, problem: Constrained, *fields: Array) -> Self:
        objective = problem.objective
        return cls(objective.term, objective.layout, updated(problem, scales=None), *fields, eps=problem.eps)

    @property
    def takes_vmap(self) -> bool:
        return self.problem.takes_vmap

    def rows(self, x: Array) -> Array:
        if (problem := self.problem).coupling is None:
            return problem.function(x)
        _, rows = problem.split(jax.grad(problem.coupled)(jnp.pad(x, (0, problem.lower.size))))
        return rows

    def smooth(self, x: Array) -> Array:
        excess = self.problem.excess(self.rows(x))
        return inner(self.penalties * excess, excess) / 2


class Augmented(Violation):
    y: Array

    @property
    def data_size(self) -> int:
        return self.problem.objective.data_size

    def multipliers(self, x: Array) -> Array:
        """Those with which the Lagrangian has the same gradient."""
        return self.penalties * self.problem.excess(self.rows(x) + self.y / self.penalties)

    def smooth(self, x: Array) -> Array:
        y = self.multipliers(x)
        return self.problem.objective.smooth(x) + inner(y / self.penalties, y) / 2
