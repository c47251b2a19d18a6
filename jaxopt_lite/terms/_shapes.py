"""Checks that a term's parameters fit the shape of its variables."""

import dataclasses

import numpy as np
from jax import Array

from .._core.term import Term


def check_axis(term: Term, x: Array, axis: int | None) -> None:
    if axis is not None and not -x.ndim <= axis < x.ndim:
        raise ValueError(f"{type(term).__name__}'s axis is {axis}, but the variables have shape {x.shape}.")


def check_broadcast(term: Term, x: Array) -> None:
    for field in dataclasses.fields(term):
        shape = np.shape(getattr(term, field.name))
        trailing_axes = zip(shape[::-1], x.shape[::-1], strict=False)
        if len(shape) > x.ndim or any(given not in (1, wanted) for given, wanted in trailing_axes):
            raise ValueError(
                f"{type(term).__name__}'s {field.name} has shape {shape}, which does not broadcast to the "
                f"shape {x.shape} of the variables it acts on."
            )
