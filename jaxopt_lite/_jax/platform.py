"""The one place that decides whether a solve is traced for a CPU, a GPU or a TPU."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import Tracer

_chosen: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)


def platform(arrays: Any = None) -> str:
    """Return the platform set by `tracing_for`, else that of the first committed array, else the default.

    A traced array has no device. So under ``jit`` the answer is that of the default device.
    """
    chosen = _chosen.get()
    if chosen:
        return chosen
    for leaf in jax.tree.leaves(arrays):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, Tracer) and leaf.committed:
            return next(iter(leaf.devices())).platform
    default = jax.default_device.value or jax.default_backend()
    return getattr(default, "platform", default)


def is_cpu() -> bool:
    return platform() == "cpu"


def has_float64(arrays: Any) -> bool:
    """Whether the arrays' device has native float64. A TPU only emulates it."""
    return platform(arrays) != "tpu"


@contextlib.contextmanager
def tracing_for(name: str) -> Iterator[None]:
    """Trace for this platform. A test can name an accelerator, and so run its program on a CPU.

    An accelerator rounds the factors of a matrix product to 10 or 7 bits by default, which stalls a solver. So the
    user's functions get the highest precision there, unless the user has chosen one.
    """
    needs_highest = name != "cpu" and jax.config.jax_default_matmul_precision is None
    token = _chosen.set(name)
    try:
        with jax.default_matmul_precision("highest") if needs_highest else contextlib.nullcontext():
            yield
    finally:
        _chosen.reset(token)
