"""What the stochastic solvers share: shuffled batches, and a trial that is a whole epoch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._core.problem import Point, Problem, Trial
from .._core.result import Status
from .._core.solver import Solver, Update
from .._data.arrays import direction, divide, finite_part, norm, or_one, scramble, signs
from .._jax.module import Module
from .._jax.tracing import Traced

T = TypeVar("T")

_SHUFFLE_ROUNDS = 24
_PROBED_BATCHES = 32
_POWER_STEPS = 4


class Batch(NamedTuple):
    loss: Callable[[Array], Array]
    share: float  # of a full batch. Scaling by it gives the rows of a short last batch the same weight as the others
    number: Array  # within the epoch


class Batches(Module):
    """The loss on chosen rows of the data."""

    full: Traced  # (x, the indices of `size` rows) -> their mean loss
    short: Traced | None  # the same for the rows that are left over
    key: Array
    rows: int
    size: int

    @staticmethod
    def of(loss: Callable[[Array, Array], Array], x: Array, key: Array, rows: int, size: int) -> "Batches":
        def traced(size: int) -> Traced:
            return Traced.of(loss, jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((size,), jnp.int32))

        return Batches(traced(size), traced(rows % size) if rows % size else None, key, rows, size)

    @property
    def count(self) -> int:
        return -(-self.rows // self.size)

    def order(self, epoch: Array) -> Array:
        """A random permutation of the rows, by swap-or-not (Hoang, Morris and Rogaway, 2012), which needs no sort."""
        words = jax.random.bits(jax.random.fold_in(self.key, epoch), (2, _SHUFFLE_ROUNDS), jnp.uint32)
        rows = jnp.uint32(self.rows)

        def swap(places: Array, secret: tuple[Array, Array]) -> tuple[Array, None]:
            pivot, salt = secret
            partners = jnp.where(places <= pivot, pivot, pivot + rows) - places
            return jnp.where(scramble(jnp.maximum(places, partners) ^ salt) >> 31, partners, places), None

        return lax.scan(swap, jnp.arange(self.rows, dtype=jnp.uint32), (words[0] % rows, words[1]))[0].astype(jnp.int32)

    def fold(self, order: Array, update: Callable[[T, Batch], T], state: T) -> T:
        """``update`` on each batch in turn."""
        whole, left = divmod(self.rows, self.size)

        def step(index: Array, state: T) -> T:
            indices = lax.dynamic_slice_in_dim(order, index * self.size, self.size, allow_negative_indices=False)
            return update(state, Batch(lambda x: self.full(x, indices), 1.0, index))

        state = lax.scan(lambda s, _: ((s[0] + 1, step(*s)), None), (jnp.int32(0), state), length=whole)[0][1]
        if (short := self.short) is None:
            return state
        return update(state, Batch(lambda x: short(x, order[-left:]), left / self.size, jnp.int32(whole)))

    @property
    def _probed(self) -> int:
        return min(max(self.rows // self.size // _POWER_STEPS, 1), _PROBED_BATCHES)

    @property
    def probing_passes(self) -> float:
        """The cost of `safe_step`, in passes over the data."""
        return self._probed * _POWER_STEPS * self.size / self.rows

    def safe_step(self, order: Array, point: Point) -> Array:
        """One over the largest curvature of a typical batch, but moving ``x`` at most its length, or 1."""

        def steepest(indices: Array) -> Array:
            product = jax.vjp(jax.grad(lambda x: self.full(x, indices)), point.x)[1]
            start = signs(point.x) * (1 + signs(point.x, seed=1) / jnp.arange(2, point.x.size + 2, dtype=point.x.dtype))
            return norm(lax.fori_loop(0, _POWER_STEPS, lambda _, v: product(direction(v))[0], start))

        curvatures = finite_part(lax.map(steepest, order[: self._probed * self.size].reshape(-1, self.size)))
        # A batch adds noise in proportion to its curvature, so that is its weight in the mean.
        typical = jnp.sum(divide(curvatures, jnp.sum(curvatures)) * curvatures)
        return 1 / or_one(jnp.maximum(typical, point.steepness / jnp.maximum(point.extent, 1)))


def checked_key(key: Any) -> Array:
    dtype = getattr(key, "dtype", None)
    if dtype is not None and dtype == jnp.uint32 and key.ndim == 1:
        key = jax.random.wrap_key_data(key)
    elif dtype is None or not jnp.issubdtype(dtype, jax.dtypes.prng_key) or key.ndim:
        raise TypeError(f"key must be one random key, such as jax.random.key(0), but got {key!r}.")
    return key


class Progress(NamedTuple):
    method: Any  # the subclass's own state
    epochs: Array  # tried so far
    step_size: Array  # to report for the last one
    passes: Array  # over the data, and not yet reported


class Stochastic(Solver):
    """A method whose step is an epoch. `minimize_stochastic` hands it its batches."""

    _batches: Any = dataclasses.field(default=None, init=False, repr=False)

    _takes = "all"

    @property
    def _descends(self) -> bool:
        return False

    def _begin(self, problem: Problem, point: Point) -> Any:
        """The method's first state."""
        raise NotImplementedError

    def _epoch(self, problem: Problem, point: Point, state: Progress, order: Array) -> tuple[Array, Any, Any, float]:
        """The point after an epoch, the method's state, the step size and the passes spent."""
        raise NotImplementedError

    def _check(self, problem: Problem, x: Array) -> None:
        if self._batches is None:
            raise TypeError(f"{type(self).__name__} works on batches of data. Use it with minimize_stochastic.")

    def _start(self, problem: Problem, point: Point) -> Progress:
        zero = jnp.zeros_like(point.value)
        return Progress(self._begin(problem, point), jnp.int32(0), zero, zero)

    def _try(self, problem: Problem, point: Point, state: Progress) -> tuple[Trial, Progress]:
        x, method, step_size, passes = self._epoch(problem, point, state, self._batches.order(state.epochs))
        return problem.attempt(x, point), Progress(method, state.epochs + 1, step_size, state.passes % 1 + passes)

    def _accepts(self, problem: Problem, state: Progress, trial: Trial) -> Array:
        return trial.point.finite & jnp.isfinite(trial.point.extent)

    def _advance(self, problem: Problem, point: Point, state: Progress, trial: Trial) -> Update:
        return Update(state, state.step_size, evaluations=state.passes.astype(jnp.int32))

    def _retry(self, problem: Problem, point: Point, state: Progress, trial: Trial) -> Update:
        return Update(state, halt=jnp.int32(Status.NONFINITE), evaluations=state.passes.astype(jnp.int32))
