"""The end of the first stage for a minimum whose Hessian is too large to factor.

With no inverse, the linearity test measures the model's error in the equilibrated equations. That overlooks an error
along a direction of little curvature, so values must confirm the minimum along the least curved one.
"""

import jax.numpy as jnp
from jax import Array, lax

from .._jax.control import when
from .consistency import has_lost_all_digits
from .descent import Line, expanding_search
from .flat import has_negligible_curvature
from .regular import FirstStage
from .stationary import StationarySystem


def confirmed(system: StationarySystem, stage: FirstStage) -> FirstStage:
    """Keep a certificate only if each variable has curvature, and the value rises along the least curved direction."""
    system = system.at(stage.point)
    is_flat = has_negligible_curvature(system, stage.linearity)
    may_be_certified = stage.is_certified & ~jnp.any(is_flat) & ~has_lost_all_digits(system)
    direction = system.least_curved_direction

    def search_both_ways(_: tuple[Array, Array]) -> tuple[Array, Array]:
        signs = jnp.array([1, -1], direction.dtype)
        ends = lax.map(lambda sign: expanding_search(system, stage.step.residual, Line(direction, sign)), signs)
        return jnp.all(ends.has_risen & (ends.best_change == 0)), jnp.sum(ends.evaluations, dtype=jnp.int32)

    rises, evaluations = when(may_be_certified, search_both_ways, (jnp.bool_(False), jnp.int32(0)))
    return stage._replace(is_certified=rises, evaluations=stage.evaluations + evaluations)
