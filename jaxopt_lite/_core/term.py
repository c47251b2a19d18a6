"""The nonsmooth part of a problem."""

import dataclasses
from abc import abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .._jax.module import Module, PyTree, is_ours, redefines
from .._jax.tracing import call_releasing_constants


class Term(Module):
    """A penalty or a constraint set, known through its value and its prox.

    A subclass declares its parameters as annotated fields and defines those two methods. It is then a
    frozen dataclass and a pytree, and works with every solver that takes all terms, derivatives included.

    >>> class Ridge(jl.terms.Term):
    ...     weight: float
    ...     def value(self, x):
    ...         return self.weight * jnp.sum(x**2) / 2
    ...     def prox(self, x, step):
    ...         return x / (1 + step * self.weight)
    >>> result = jl.minimize(lambda x: (x - 3) ** 2 / 2, 0.0, term=Ridge(2.0))
    >>> round(float(result.x), 3)
    1.0
    """

    _is_entrywise: ClassVar[bool] = False  # whether its prox takes a step for each entry

    @abstractmethod
    def value(self, x: Array) -> Array:
        """The penalty at ``x``; for a set, 0 inside and ``inf`` outside."""
        raise NotImplementedError(f"{type(self).__name__} must define value(self, x).")

    @abstractmethod
    def prox(self, x: Array, step: ArrayLike) -> Array:
        """The ``z`` that minimises ``value(z) + ‖z − x‖² / (2·step)``."""
        raise NotImplementedError(f"{type(self).__name__} must define prox(self, x, step).")

    def __add__(self, other: "Term") -> "Term":
        if not isinstance(other, Term):
            return NotImplemented
        one, other = self._as_defined(), other._as_defined()
        if (total := one._plus(other) or other._plus(one)) is None:
            raise ValueError(
                f"{one._description} + {other._description} has no exact prox. Bounds add to bounds, to Simplex, "
                "and to L1, SquaredL2 and ElasticNet, which also add to each other. Put a smooth penalty into fun. "
                "For any other sum, write one of the sets as a jl.Constraint, and pass that as constraints=."
            )
        return total

    # The methods below follow from those two. Built-in terms override them with sharper forms.

    def _check(self, x: Array) -> None:
        """Refuse an ``x`` that this term cannot act on."""

    def _bounds(self, x: Array) -> tuple[Array, Array] | None:
        """The lower and upper bounds, shaped like ``x``, if this term is a box."""
        return None

    def _plus(self, other: "Term") -> "Term | None":
        """The sum, if this term knows its prox."""
        return None

    def _on_tree(self, x: PyTree) -> "Term":
        """This term with any parameters that are pytrees like ``x`` joined, as the arrays of ``x`` will be."""

        def is_part(node: Any) -> bool:
            return isinstance(node, Term) and node is not self

        return jax.tree.map(lambda node: node._on_tree(x) if is_part(node) else node, self, is_leaf=is_part)

    def _prepared(self, x: Array) -> "Term":
        """This term, with any work that all proxes on arrays like ``x`` share already done."""
        return self

    def _entropic(self, logs: Array) -> tuple[Array, Array] | None:
        """The projection of ``exp(logs)`` in relative entropy, and its logarithm, if this set has one."""
        return None

    def _into_domain(self, x: Array) -> Array:
        """``x``, or its projection if it is outside the domain."""
        return jnp.where(jnp.isfinite(self.value(x)), x, self.prox(x, jnp.finfo(x.dtype).eps))

    def _penalty(self, x: Array) -> Array:
        """The value at an output of the prox, which only rounding can put outside the domain."""
        value = self.value(x)
        return jnp.where(value == jnp.inf, 0, value)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        """``(x − prox(x − step·gradient)) / step``, which stays right when the step is lost in rounding."""
        moved = x - step * gradient
        return gradient + (moved - self.prox(moved, step)) / step

    # What a linear model asks, to choose its variables and its solver. The defaults assume nothing.

    def _by_feature(self) -> "Term":
        """This term on a features × outputs matrix, where a vector of parameters has an entry for each feature."""
        return self

    def _without_ridge(self) -> tuple[Any, "Term | None"]:
        """The weight of a ridge within this term, or None, and what is left of the term without it."""
        return None, self

    def _l1_weight(self) -> Any:
        """If this term is ``Σ weight·|x|`` within bounds, the weight, which may be 0. Otherwise None."""
        return None

    def _domain(self, x: Array) -> tuple[Array, Array] | None:
        """Those bounds."""
        return self._bounds(x)

    def _rescaled(self, scale: Array, shape: tuple[int, ...]) -> "Term | None":
        """This term as a function of ``scale·x``, with a scale for each row. None if it would lose its form."""
        return None

    def _multiplied(self, factor: Array) -> "Term":
        return _Multiple(self, factor)

    def _norm_weight(self) -> Any:
        """If this term is a weighted norm, the weight. Otherwise None."""
        return None

    def _dual_norm(self, gradient: Array) -> Array:
        """Of a weighted norm: its least multiple that holds the penalised entries at zero against this gradient."""
        raise NotImplementedError

    def _as_defined(self) -> "Term":
        """This term, without the closed forms that it inherits if it redefines what they were derived from."""
        is_users = not is_ours(type(self).value) or not is_ours(type(self).prox)
        return _Redefined(self) if is_users or redefines(self, "value", "prox", "project") else self

    def _as_given(self) -> "Term | None":
        """The term as the user gave it."""
        return self

    @property
    def _description(self) -> str:
        return type(self).__name__

    def _with_columns(self) -> "Term":
        """This term with each vector of parameters as a column."""
        return jax.tree.map(lambda a: a[:, None] if jnp.ndim(a) == 1 else a, self)

    def _check_axis(self, x: Array, axis: int | None) -> None:
        if axis is not None and not -x.ndim <= axis < x.ndim:
            raise ValueError(f"{type(self).__name__}'s axis is {axis}, but the variables have shape {x.shape}.")

    def _check_shapes(self, x: Array, *names: str) -> None:
        for name in names or [field.name for field in dataclasses.fields(self)]:
            shape = np.shape(getattr(self, name))
            if len(shape) > x.ndim or any(a not in (1, b) for a, b in zip(shape[::-1], x.shape[::-1], strict=False)):
                raise ValueError(
                    f"{type(self).__name__}'s {name} has shape {shape}, which does not broadcast to the "
                    f"shape {x.shape} of the variables it acts on."
                )


class _Multiple(Term):
    term: Term
    factor: Array

    def value(self, x: Array) -> Array:
        return self.factor * self.term.value(x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return self.term.prox(x, self.factor * step)


class _Redefined(Term):
    """A user's term, known only through its own ``value`` and ``prox``."""

    term: Term

    def value(self, x: Array) -> Array:
        return call_releasing_constants(self.term.value, x)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return call_releasing_constants(self.term.prox, x, step)

    def _check(self, x: Array) -> None:
        self.term._check(x)

    def _as_given(self) -> Term:
        return self.term

    @property
    def _description(self) -> str:
        remark = ", which redefines the methods of its base" if redefines(self.term, "value", "prox", "project") else ""
        return self.term._description + remark
