"""Whether a traced function turns an array of integers into floats, or only uses it as indices, seeds or counts."""

from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

_JOINING = frozenset({"concatenate", "select_n", "stack"})
_OF_FIRST_OPERAND = """
    broadcast_in_dim convert_element_type copy dynamic_slice gather pad reduce_max reduce_min reshape rev slice sort
    split squeeze stop_gradient tile transpose unstack
"""
_COPYING = frozenset(_OF_FIRST_OPERAND.split())
_SMALL = 2**24  # Subtracting less than this cannot make a timestamp exact in float32


def is_made_float(jaxpr: Jaxpr, place: int) -> bool:
    """Whether entries of this input, an array of integers, are converted to floats while they are still large."""
    return _follow_copies(jaxpr, {jaxpr.invars[place]}) is None


def _follow_copies(jaxpr: Jaxpr, copies: set[Any]) -> set[Any] | None:
    """Add the variables that hold entries of these. Return None if one is converted to a float."""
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
            if (inner := _follow_copies(nested, {variable for variable, is_set in pairs if is_set})) is None:
                return None
            outputs = zip(equation.outvars, nested.outvars, strict=False)
            copies.update(outer for outer, result in outputs if isinstance(result, Var) and result in inner)
    return copies


def _is_small_shift(equation: JaxprEqn) -> bool:
    constants = [operand.val for operand in equation.invars if isinstance(operand, Literal)]
    return equation.primitive.name in ("add", "sub") and any(abs(int(constant)) < _SMALL for constant in constants)
