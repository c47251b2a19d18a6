"""Losses for `jaxopt_lite.risk` and `least_squares`. ``loss(prediction, y)`` gives a value for every row."""

from abc import abstractmethod
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import xlog1py, xlogy

from ._data import checks, tables
from ._data.arrays import as_array, divide
from ._jax.module import Module, redefines
from ._jax.tracing import Traced, known_value

__all__ = [
    "Cauchy",
    "Hinge",
    "Huber",
    "Logistic",
    "Loss",
    "Multinomial",
    "Poisson",
    "SoftL1",
    "Squared",
    "SquaredHinge",
]


_LARGEST_LOG_RATE = 60  # whose exponential float32 can still sum


def _optax() -> Any:
    import optax  # on first use, since it takes longer to import than all of this package

    return optax.losses


class Loss(Module):
    """A smooth loss with parameters. A subclass is a frozen dataclass and a pytree. A plain function works too.

    >>> class LogCosh(jl.losses.Loss):
    ...     width: float
    ...     def __call__(self, prediction, y):
    ...         return jnp.log(jnp.cosh((prediction - y) / self.width))
    >>> print(jl.risk.fit([[0], [1], [2]], [1, 3, 5], loss=LogCosh(2.0)).coef.round(3))
    [2.]
    """

    _couples_outputs: ClassVar[bool] = False  # whether a row's Hessian is diag(p) − ppᵀ, and not diagonal

    @abstractmethod
    def __call__(self, prediction: Any, y: Any) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must define __call__(self, prediction, y).")

    @property
    def _predicts(self) -> str:
        """How a model turns scores into predictions: "score", "rate", "sign" or "largest"."""
        return "score"

    @property
    def _takes_any_labels(self) -> bool:
        """Whether the labels may be of any type, because only their order matters."""
        return False

    def _as_defined(self, y: Any, weights: Any) -> "Loss":
        """Wrap the loss so that only its values are used, unless the closed forms of a built-in one hold for it."""
        return _Function(self)

    def _checked(self, y: Any, weights: Any) -> tuple[Any, Any]:
        """Refuse a ``y`` outside the domain. Return ``y``, and its classes if they are known before tracing."""
        return y, None

    def _encoded(self, y: Array, classes: Any, dtype: Any) -> tuple[Array, Any]:
        """Return ``y`` as floats shaped like the predictions, and its classes. A bad traced target becomes NaN."""
        return y.astype(dtype), classes

    def _values(self, z: Array, y: Array) -> Array:
        """The loss on an encoded ``y``."""
        return self(z, y)

    def _best_constant(self, mean: Array) -> Array:
        """A good constant prediction, given the mean of the encoded ``y``."""
        return jnp.zeros_like(mean)

    def _mean_offset(self, offset: Array, weights: Array) -> Array:
        """The amount by which an offset lowers the best constant. The weights of each column sum to 1."""
        return jnp.sum(weights * offset, axis=0)

    @property
    def _has_rays(self) -> bool:
        return type(self)._recession_gains is not Loss._recession_gains

    def _recession_gains(self, move: Array, y: Array) -> Array | None:
        """Return numbers that are all >= 0 if the loss never rises along the move, and so has no minimum."""
        return None

    def _capped(self, z: Array) -> Array:
        """Cap the scores so that the loss cannot overflow. Only rows with no weight use this."""
        return z

    def _traced(self, y: Array) -> "Loss":
        """Trace the loss on targets like ``y``, so that every array that it closes over becomes a leaf."""
        like = jax.ShapeDtypeStruct(y.shape, y.dtype)
        return _Traced(Traced.of(lambda z, y: self._values(z, y).astype(z.dtype), like, like))


class _Convex(Loss):
    """A convex loss that is bounded below, with the derivatives and the conjugate for Newton and the duality gap."""

    def _best_constant(self, mean: Array) -> Array:
        return mean

    def _as_defined(self, y: Any, weights: Any) -> Loss:
        if not redefines(self, "__call__"):
            return self
        try:
            self._checked(y, weights)
        except ValueError:  # its own __call__ may take targets that its base does not, such as soft labels
            return _Function(self)
        return _Function(self, self)

    def _traced(self, y: Array) -> Loss:
        return self

    def _slopes(self, z: Array, y: Array) -> Array:
        return jax.grad(lambda z: jnp.sum(self._values(z, y)))(z)

    def _curvatures(self, z: Array, y: Array) -> Array:
        """The second derivative in each prediction."""
        _, curvatures = jax.jvp(lambda z: self._slopes(z, y), (z,), (jnp.ones_like(z),))
        return curvatures

    def _conjugate(self, u: Array, y: Array) -> Array:
        """``max over z of u·z − loss(z, y)``, where that is finite."""
        raise NotImplementedError

    def _slack(self, z: Array, y: Array, u: Array) -> Array:
        """The Fenchel–Young slack ``loss(z) + conjugate(u) − u·z >= 0``, which is 0 where ``u`` is the slope."""
        return self._values(z, y) + self._conjugate(u, y) - u * z

    def _with_zero_sum(self, u: Array, y: Array, weights: Array) -> Array:
        """Shrink ``u`` to a weighted sum of 0, the intercept's dual constraint. The conjugate stays finite."""
        positive, negative = (jnp.sum(weights * jnp.maximum(sign * u, 0), axis=0) for sign in (1, -1))
        return u * divide(jnp.minimum(positive, negative), jnp.where(u > 0, positive, negative))


class _OfResidual(_Convex):
    """A function of ``prediction − y``."""

    def _slack(self, z: Array, y: Array, u: Array) -> Array:
        return super()._slack(z - y, jnp.zeros_like(y), u)  # so that large targets do not cancel


class Squared(_OfResidual):
    """``½(prediction − y)²``.

    >>> print(jl.losses.Squared()([3, 1], [1, 1]))
    [2. 0.]
    """

    def __call__(self, prediction: Any, y: Any) -> Array:
        return _optax().l2_loss(as_array(prediction) - jnp.asarray(y))

    def _conjugate(self, u: Array, y: Array) -> Array:
        return u * (u / 2 + y)


class _Robust(Loss):
    """A loss that is about ``½r²`` for residuals ``|r| ≪ delta``, and grows more slowly beyond."""

    delta: Any = 1.0

    def __post_init__(self) -> None:
        checks.assign(self, delta=checks.positive(f"{type(self).__name__}'s delta", self.delta))


class Huber(_Robust, _OfResidual):
    """``½r²`` up to ``|r| = delta`` and ``delta·(|r| − ½·delta)`` beyond, where ``r = prediction − y``.

    >>> print(jl.losses.Huber(delta=1)([0.5, 3], [0, 0]))
    [0.125 2.5  ]
    """

    def __call__(self, prediction: Any, y: Any) -> Array:
        return _optax().huber_loss(as_array(prediction) - jnp.asarray(y), delta=self.delta)

    def _conjugate(self, u: Array, y: Array) -> Array:
        return u * (u / 2 + y)


class SoftL1(_Robust, _OfResidual):
    """``delta²·(√(1 + (r/delta)²) − 1)``, where ``r = prediction − y``: a smooth form of `Huber`.

    >>> print(jl.losses.SoftL1(delta=3)([0, 4], [0, 0]))
    [0. 6.]
    """

    def __call__(self, prediction: Any, y: Any) -> Array:
        r = as_array(prediction) - as_array(y)
        return r * r / (1 + jnp.sqrt(1 + (r / self.delta) ** 2))  # the same, without cancellation

    def _conjugate(self, u: Array, y: Array) -> Array:
        return u * (u / (1 + jnp.sqrt(jnp.maximum(1 - (u / self.delta) ** 2, 0))) + y)


class Cauchy(_Robust):
    """``½·delta²·log(1 + (r/delta)²)``, where ``r = prediction − y``. It all but ignores outliers, and is not convex.

    >>> print(jl.losses.Cauchy(delta=1)([0, 1], [0, 0]).round(3))
    [0.    0.347]
    """

    def __call__(self, prediction: Any, y: Any) -> Array:
        r = as_array(prediction) - as_array(y)
        return self.delta**2 * jnp.log1p((r / self.delta) ** 2) / 2


class Poisson(_Convex):
    """``exp(prediction) − y·prediction``, for counts or rates ``y >= 0``. The prediction is the mean's logarithm.

    >>> print(jl.losses.Poisson()([0, 0], [2, 5]))
    [1. 1.]
    """

    _predicts = "rate"

    def __call__(self, prediction: Any, y: Any) -> Array:
        prediction = as_array(prediction)
        return jnp.exp(prediction) - jnp.asarray(y) * prediction

    def _checked(self, y: Any, weights: Any) -> tuple[Any, Any]:
        known = known_value(y)
        if known is not None and known.min() < 0:
            raise ValueError(f"Poisson needs y >= 0, but y holds {known.min()}. For signed targets use Squared.")
        return y, None

    def _encoded(self, y: Array, classes: Any, dtype: Any) -> tuple[Array, Any]:
        return jnp.where(y >= 0, y.astype(dtype), jnp.nan), None

    def _best_constant(self, mean: Array) -> Array:
        return _log_or_zero(mean)

    def _capped(self, z: Array) -> Array:
        return jnp.minimum(z, _LARGEST_LOG_RATE)

    def _conjugate(self, u: Array, y: Array) -> Array:
        rate = jnp.maximum(u + y, 0)
        return xlogy(rate, rate) - rate

    def _slack(self, z: Array, y: Array, u: Array) -> Array:
        rate = u + y
        excess = z - _log_or_zero(rate)  # this form avoids cancellation for large counts
        return jnp.where(rate > 0, rate * (jnp.expm1(excess) - excess), jnp.exp(z))

    def _mean_offset(self, offset: Array, weights: Array) -> Array:
        return jax.nn.logsumexp(offset, axis=0, b=weights)

    def _recession_gains(self, move: Array, y: Array) -> Array:
        return -jnp.where(y > 0, jnp.abs(move), move)


class _TwoClass(_Convex):
    """A function of the margin ``±prediction``. Called directly, it takes ``y > 0`` as the positive class."""

    _predicts = "sign"

    @property
    def _takes_any_labels(self) -> bool:
        return not redefines(self, "__call__")

    def __call__(self, prediction: Any, y: Any) -> Array:
        prediction = as_array(prediction)
        return self._values(prediction, jnp.where(jnp.asarray(y) > 0, 1, -1).astype(prediction.dtype))

    def _checked(self, y: Any, weights: Any) -> tuple[Any, Any]:
        tables.two_classes(y, weights, type(self).__name__, "For more classes use Multinomial.")
        return y, None

    def _encoded(self, y: Array, classes: Any, dtype: Any) -> tuple[Array, Any]:
        low, high = jax.lax.stop_gradient((jnp.min(y), jnp.max(y)))
        is_valid = (y == low) ^ (y == high)  # false for a third label, or if there is only one
        signs = jnp.where(is_valid, jnp.where(y == high, 1, -1).astype(dtype), jnp.nan)
        return signs, jnp.stack([low, high])


class Logistic(_TwoClass):
    """``log(1 + exp(−y·prediction))`` with the labels as ±1. The prediction is the log-odds of the larger label.

    >>> print(jl.losses.Logistic()([0, 2], [1, 0]).round(3))
    [0.693 2.127]
    """

    def _values(self, z: Array, y: Array) -> Array:
        return jax.nn.softplus(-y * z)

    def _best_constant(self, mean: Array) -> Array:
        return _log_or_zero(1 + mean) - _log_or_zero(1 - mean)

    def _slopes(self, z: Array, y: Array) -> Array:
        return -y * jax.nn.sigmoid(-y * z)

    def _curvatures(self, z: Array, y: Array) -> Array:
        p = jax.nn.sigmoid(-jnp.abs(z))  # the smaller of the two probabilities, which keeps its digits
        return p * (1 - p)

    def _conjugate(self, u: Array, y: Array) -> Array:
        p_wrong = jnp.clip(-y * u, 0, 1)
        return xlogy(p_wrong, p_wrong) + xlog1py(1 - p_wrong, -p_wrong)

    def _recession_gains(self, move: Array, y: Array) -> Array:
        return y * move


class Hinge(_TwoClass):
    """``max(0, 1 − y·prediction)`` with the labels as ±1. With `SquaredL2` it is the linear SVM.

    >>> print(jl.losses.Hinge()([2, 0.5], [1, -1]))
    [0.  1.5]
    """

    def _values(self, z: Array, y: Array) -> Array:
        return _optax().hinge_loss(z, y)

    def _conjugate(self, u: Array, y: Array) -> Array:
        return y * u


class SquaredHinge(_TwoClass):
    """``max(0, 1 − y·prediction)²`` with the labels as ±1. Unlike `Hinge` it takes any penalty.

    >>> print(jl.losses.SquaredHinge()([2, 0.5], [1, -1]))
    [0.   2.25]
    """

    def _values(self, z: Array, y: Array) -> Array:
        return _optax().hinge_loss(z, y) ** 2

    def _conjugate(self, u: Array, y: Array) -> Array:
        return u * (u / 4 + y)


class Multinomial(_Convex):
    """``logsumexp(prediction) − prediction[y]``, with a column of predictions for each class.

    Args:
        n_classes: The labels run from 0 to ``n_classes − 1``. With None the classes are the labels that occur, in
            order, so they must not be traced.

    >>> print(jl.losses.Multinomial()([[0, 0], [2, 0]], [1, 0]).round(3))
    [0.693 0.127]
    """

    n_classes: int | None = None

    _predicts = "largest"
    _couples_outputs = True

    @property
    def _takes_any_labels(self) -> bool:
        return self.n_classes is None and not redefines(self, "__call__")

    def __post_init__(self) -> None:
        if self.n_classes is not None:
            checks.assign(self, n_classes=checks.count("Multinomial's n_classes", self.n_classes, 2))

    def __call__(self, prediction: Any, y: Any) -> Array:
        prediction = as_array(prediction)
        y = jnp.asarray(y)
        values = _optax().softmax_cross_entropy_with_integer_labels(prediction, y.astype(jnp.int32))
        return jnp.where((y >= 0) & (y % 1 == 0), values, jnp.nan)

    def _checked(self, y: Any, weights: Any) -> tuple[Any, Any]:
        if y.ndim != 1:
            raise ValueError(f"Multinomial needs one label a row, but y has shape {y.shape}. Use y.argmax(axis=1).")
        known = known_value(y)
        if known is None:
            if self.n_classes is None:
                raise ValueError("The labels are traced, so they cannot be counted. Use Multinomial(n_classes=...).")
            return y, np.arange(self.n_classes)
        found = np.unique(known)
        bad = found[(found < 0) | (found % 1 != 0) | (found >= (self.n_classes or np.inf))]
        if len(bad):
            wanted = "0 up" if self.n_classes is None else f"0 to {self.n_classes - 1}"
            raise ValueError(f"Multinomial's labels must be whole numbers from {wanted}, but y holds {bad[0]}.")
        if len(found) < 2:
            raise ValueError(f"Multinomial needs at least two classes, but y has only one class: {found}.")
        return y, found if self.n_classes is None else np.arange(self.n_classes)

    def _encoded(self, y: Array, classes: Any, dtype: Any) -> tuple[Array, Any]:
        one_hot = y[:, None] == classes
        return jnp.where(one_hot.any(axis=1, keepdims=True), one_hot.astype(dtype), jnp.nan), classes

    def _values(self, z: Array, y: Array) -> Array:
        # The true class is kept out of the sum, where its 1 would round a small loss away.
        margins = z - jnp.sum(y * z, axis=1, keepdims=True)
        top = jax.lax.stop_gradient(jnp.max(margins, axis=1, keepdims=True))
        wrong = jnp.sum(jnp.exp(margins - top) * (1 - y), axis=1, keepdims=True)
        return top + jnp.log1p(wrong + jnp.expm1(-top))

    def _best_constant(self, mean: Array) -> Array:
        return _log_or_zero(mean) - jnp.mean(_log_or_zero(mean))

    def _slopes(self, z: Array, y: Array) -> Array:
        # Summing the other classes keeps the digits that ``p − 1`` would lose.
        wrong = jax.nn.softmax(z) * (1 - y)
        return wrong - y * jnp.sum(wrong, axis=1, keepdims=True)

    def _curvatures(self, z: Array, y: Array) -> Array:
        p = jnp.abs(self._slopes(z, y))  # or 1 − p, for the true class
        return p * (1 - p)

    def _conjugate(self, u: Array, y: Array) -> Array:
        p = jnp.maximum(u + y, 0)
        return jnp.sum(xlogy(p, p), axis=1, keepdims=True)

    def _slack(self, z: Array, y: Array, u: Array) -> Array:
        return self._values(z, y) + self._conjugate(u, y) - jnp.sum(u * z, axis=1, keepdims=True)

    def _with_zero_sum(self, u: Array, y: Array, weights: Array) -> Array:
        # Mix each row's probabilities u + y with one common distribution, by the least weight that keeps them >= 0.
        excess = jnp.sum(weights * u, axis=0)
        mean = jnp.sum(weights * (u + y), axis=0)
        return u - excess - jnp.max(divide(excess, mean)) * (u + y - mean)

    def _recession_gains(self, move: Array, y: Array) -> Array:
        return jnp.sum(y * move, axis=1, keepdims=True) - move


class _Function(Loss):
    """A user's loss, known only by its values. Its models predict as those of ``kind`` do."""

    function: Any
    kind: Loss = Squared()

    def __call__(self, prediction: Any, y: Any) -> Array:
        values = jnp.asarray(self.function(prediction, y))
        if values.shape not in (prediction.shape, prediction.shape[:1]):
            raise TypeError(
                f"loss(prediction, y) must give a value for each of the {len(y)} rows, but gave shape {values.shape}. "
                "Leave the mean to fit."
            )
        return values

    @property
    def _predicts(self) -> str:
        return self.kind._predicts

    def _checked(self, y: Any, weights: Any) -> tuple[Any, Any]:
        return self.kind._checked(y, weights)

    def _encoded(self, y: Array, classes: Any, dtype: Any) -> tuple[Array, Any]:
        """The function sees ``y`` as it was given, but class numbers are kept one-hot, to have the scores' shape."""
        encoded, classes = self.kind._encoded(y, classes, dtype)
        return (encoded if self._predicts == "largest" else y.astype(dtype)), classes

    def _values(self, z: Array, y: Array) -> Array:
        if self._predicts == "largest":
            return self(z, y.argmax(axis=1)) + 0 * y.sum(axis=1)  # propagates the NaN of a bad label
        return self(z, y)


class _Traced(Loss):
    function: Traced

    def __call__(self, prediction: Any, y: Any) -> Array:
        return self.function(prediction, y)


def _log_or_zero(x: Array) -> Array:
    return jnp.log(jnp.where(x > 0, x, 1))
