"""The nonsmooth part of a problem."""

from abc import abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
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

    _is_entrywise: ClassVar[bool] = False  # whether it is a sum over the entries, so its prox takes a step for each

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
        first, second = self._as_defined(), other._as_defined()
        total = first._plus(second) or second._plus(first)
        if total is None:
            raise ValueError(
                f"{first._description} + {second._description} has no exact prox. Bounds add to bounds, to Simplex, "
                "and to L1, SquaredL2 and ElasticNet, which also add to each other. Put a smooth penalty into fun. "
                "For any other sum, write one of the sets as a jl.Constraint, and pass that as constraints=."
            )
        return total

    # The defaults below need only `value` and `prox`. Built-in terms override them with closed forms.

    def _check(self, x: Array) -> None:
        """Refuse an ``x`` that this term cannot act on."""

    def _bounds(self, x: Array) -> tuple[Array, Array] | None:
        """The lower and upper bounds, shaped like ``x``, if this term is a box."""
        return None

    def _plus(self, other: "Term") -> "Term | None":
        """The sum, if this term knows its prox."""
        return None

    def _on_tree(self, x: PyTree) -> "Term":
        """Ravel and join each parameter that is a pytree like ``x``, in the same way as the arrays of ``x``."""

        def is_subterm(node: Any) -> bool:
            return isinstance(node, Term) and node is not self

        return jax.tree.map(lambda node: node._on_tree(x) if is_subterm(node) else node, self, is_leaf=is_subterm)

    def _prepared(self, x: Array) -> "Term":
        """Precompute any work, such as a factorisation, that every prox on an array like ``x`` needs."""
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
        """``(x − prox(x − step·gradient)) / step``, in a form that is accurate even if the step rounds away."""
        moved = x - step * gradient
        return gradient + (moved - self.prox(moved, step)) / step

    def _as_defined(self) -> "Term":
        """Wrap a term whose ``value`` or ``prox`` is the user's, since inherited closed forms need not hold for it."""
        has_users_method = not is_ours(type(self).value) or not is_ours(type(self).prox)
        return _UserTerm(self) if has_users_method or _redefines_base(self) else self

    def _as_given(self) -> "Term | None":
        """Undo `_as_defined`."""
        return self

    @property
    def _description(self) -> str:
        return type(self).__name__


class _UserTerm(Term):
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
        remark = ", which redefines the methods of its base" if _redefines_base(self.term) else ""
        return self.term._description + remark


def _redefines_base(term: Term) -> bool:
    return redefines(term, "value", "prox", "project")
