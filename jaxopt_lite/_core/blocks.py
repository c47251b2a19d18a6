"""A pytree of terms as one term on the flat vector."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .._data.arrays import largest, or_one
from .._data.layout import Layout
from .._jax.module import PyTree, static
from .term import Term


class _Free(Term):
    """The zero term, for variables whose term is None."""

    _is_entrywise = True

    def value(self, x: Array) -> Array:
        return jnp.zeros((), x.dtype)

    def prox(self, x: Array, step: ArrayLike) -> Array:
        return x

    def _into_domain(self, x: Array) -> Array:
        return x

    def _bounds(self, x: Array) -> tuple[Array, Array]:
        return jnp.full_like(x, -jnp.inf), jnp.full_like(x, jnp.inf)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        return gradient

    def _as_given(self) -> None:
        return None


class Blocks(Term):
    """Terms on consecutive blocks of the vector. Each sees its block through a layout of one array."""

    terms: list[Term]
    views: tuple[Layout, ...] = static()

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(term._description for term in self.terms if term._as_given() is not None))

    def _parts(self, *vectors: Array) -> Iterator[Any]:
        """Yield each term with its block of each vector."""
        sizes = [sum(view.sizes) for view in self.views]
        blocks = [map(Layout.unravel, self.views, jax.lax.split(vector, sizes)) for vector in vectors]
        return zip(self.terms, *blocks, strict=True)

    def _given_parts(self, *vectors: Array) -> Iterator[Any]:
        """Yield `_parts` with each term as the user gave it, which is None for a free block."""
        return ((term._as_given(), *rest) for term, *rest in self._parts(*vectors))

    def _join(self, arrays: Any) -> Array:
        return jnp.concatenate(list(map(Layout.ravel, self.views, arrays)))

    def value(self, x: Array) -> Array:
        return functools.reduce(jnp.add, (term.value(block) for term, block in self._parts(x)))

    def prox(self, x: Array, step: ArrayLike) -> Array:
        """The prox of each block. A vector of steps must come from `_common_scale`."""
        pairs = zip(self._parts(x), self._steps(step), strict=True)
        return self._join(term.prox(block, step) for (term, block), step in pairs)

    def _into_domain(self, x: Array) -> Array:
        return self._join(term._into_domain(block) for term, block in self._parts(x))

    def _penalty(self, x: Array) -> Array:
        return functools.reduce(jnp.add, (term._penalty(block) for term, block in self._parts(x))).astype(x.dtype)

    def _gradient_mapping(self, x: Array, gradient: Array, step: Array) -> Array:
        pairs = zip(self._parts(x, gradient), self._steps(step), strict=True)
        return self._join(term._gradient_mapping(*blocks, step) for (term, *blocks), step in pairs)

    @property
    def _has_entrywise_prox(self) -> bool:
        """Whether the prox takes a step of its own for each entry."""
        return all(_takes_vector_step(term, view.zeros()) for term, view in zip(self.terms, self.views, strict=True))

    def _steps(self, step: Any) -> list[Any]:
        if not jnp.ndim(step):
            return [step] * len(self.terms)
        return [steps if _takes_vector_step(term, steps) else jnp.max(steps.real) for term, steps in self._parts(step)]

    def _common_scale(self, scale: Array, x: Array, gradient: Array) -> Array:
        """Equalise the variables' scales within each block whose term couples its variables.

        The common scale is also large enough that a step of ``1/scale²`` moves the block by at most ``‖x‖∞``.
        """

        def of_block(term: Term, scale: Array, x: Array, gradient: Array) -> Array:
            if _takes_vector_step(term, scale):
                return scale
            least_allowed = jnp.sqrt(largest(gradient) / or_one(largest(x)))
            common = jnp.maximum(jnp.max(scale.real), least_allowed)
            return jnp.full_like(scale, common * (1 + 1j) if jnp.iscomplexobj(scale) else common)

        return self._join(of_block(*parts) for parts in self._parts(scale, x, gradient))

    def _bounds(self, x: Array) -> tuple[Array, Array] | None:
        bounds = [term._bounds(block) for term, block in self._parts(x)]
        if any(pair is None for pair in bounds):
            return None
        lower, upper = zip(*bounds, strict=True)
        return self._join(lower), self._join(upper)


def _takes_vector_step(term: Term, block: Array) -> bool:
    return term._is_entrywise and not jnp.iscomplexobj(block)


def blocks(term: PyTree, x: PyTree) -> Blocks | None:
    """Match a tree of terms to the variables. Return None if they are all free."""
    treedef: Any
    terms, treedef = jax.tree.flatten(term, is_leaf=lambda node: node is None or isinstance(node, Term))
    for node in terms:
        if node is not None and not isinstance(node, Term):
            hint = f" Write {node.__name__}(), with brackets." if isinstance(node, type) else ""
            raise TypeError(f"term must be a jl.terms.Term, None, or a pytree of them, but holds {node!r}.{hint}")
    try:
        subtrees = treedef.flatten_up_to(x)
    except (ValueError, TypeError):
        raise ValueError(
            f"The term tree does not match x0: term has the structure {treedef}, and x0 has "
            f"{jax.tree.structure(x)}. Give every branch of x0 a term, or None to leave it free."
        ) from None

    dtype = Layout.of(x).dtype
    terms = [node and node._on_tree(subtree) for node, subtree in zip(terms, subtrees, strict=True)]
    layouts = map(Layout.of, subtrees)
    pairs = [(node, _view(node, part, dtype)) for node, part in zip(terms, layouts, strict=True) if sum(part.sizes)]
    if all(node is None for node, _ in pairs):
        return None
    terms = [_Free() if node is None else node._as_defined()._prepared(view.zeros()) for node, view in pairs]
    return Blocks(terms, tuple(view for _, view in pairs))


def whole(layout: Layout) -> Blocks:
    """Make one free block of all the variables. A single real array keeps its shape."""
    keeps_shape = len(layout.shapes) == 1 and layout.dtypes[0].kind != "c"
    shape = layout.shapes[0] if keeps_shape else (sum(layout.sizes),)
    return Blocks([_Free()], (Layout.of(jax.ShapeDtypeStruct(shape, layout.dtype)),))


def _view(term: Term | None, layout: Layout, dtype: Any) -> Layout:
    """The layout in which a term sees its block: one array keeps its shape, and several are ravelled and joined."""
    size = sum(layout.sizes)
    if term is None:
        return Layout.of(jax.ShapeDtypeStruct((size,), dtype))
    name = type(term).__name__
    several = len(layout.shapes) > 1
    is_complex = {d.kind == "c" for d in layout.dtypes}
    if several and getattr(term, "axis", None) is not None:
        raise ValueError(f"{name} has an axis, so it acts on one array, not several. Give each array its own term.")
    if len(is_complex) > 1:
        raise TypeError(f"{name} cannot act on real and complex arrays jointly. Give each array its own term.")
    if is_complex.pop():
        size //= 2
        dtype = jnp.result_type(dtype, jnp.complex64)
    array = jax.ShapeDtypeStruct((size,) if several else layout.shapes[0], dtype)
    jax.eval_shape(lambda x: term._check(x), array)
    return Layout.of(array)
