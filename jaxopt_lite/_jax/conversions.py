"""Whether a traced function turns an array of integers into floats, or only uses it as indices, seeds or counts."""

from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

_JOINING = frozenset({"concatenate", "select_n", "stack"})
_OF_FIRST_OPERAND = """
    broadcast_in_dim convert_element_type copy dynamic_slice gather pad reduce_max reduce_min reshape rev slice sort
    split squeeze stop_gradient tile transpose unstack
"""
_COPYING = frozenset(_OF_FIRST_OPERAND.split())
LARGEST_WHOLE = 2**24  # up to which float32 holds every whole number


def is_made_float(jaxpr: Jaxpr, place: int) -> bool:
    """Whether entries of this input, an array of integers, are converted to floats while they are still large."""
    return _follow_copies(jaxpr, {jaxpr.invars[place]}) is None


def _follow_copies(jaxpr: Jaxpr, copies: set[Any]) -> set[Any] | None:
    """Extend ``copies`` by every variable that holds their entries. Return None if one is converted to a float."""
    for equation in jaxpr.eqns:
        is_copy = [isinstance(operand, Var) and operand in copies for operand in equation.invars]
        if not any(is_copy):
            continue
        name = equation.primitive.name
        if name == "convert_element_type" and equation.params["new_dtype"].kind == "f":
            return None
        if name in _JOINING or _is_small_shift(equation) or (name in _COPYING and is_copy[0]):
            copies.update(equation.outvars)
        for nested in jaxprs_in_params(equation.params):  # whose inputs are the last operands
            pairs = zip(nested.invars[::-1], is_copy[::-1], strict=False)
            inner = _follow_copies(nested, {variable for variable, is_set in pairs if is_set})
            if inner is None:
                return None
            outputs = zip(equation.outvars, nested.outvars, strict=False)
            copies.update(outer for outer, result in outputs if isinstance(result, Var) and result in inner)
    return copies


def _is_small_shift(equation: JaxprEqn) -> bool:
    """Whether the equation adds or subtracts a constant that is too small to make a timestamp exact in float32."""
    constants = [operand.val for operand in equation.invars if isinstance(operand, Literal)]
    is_shift = equation.primitive.name in ("add", "sub")
    return is_shift and any(abs(int(constant)) < LARGEST_WHOLE for constant in constants)
