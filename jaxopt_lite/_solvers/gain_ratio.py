"""The gain ratio, by which a trust region or a damped Newton method judges its model."""

import jax.numpy as jnp
from jax import Array

ACCEPTED_RATIO = 1e-4  # a step is accepted above this
LOW_RATIO = 0.25  # below this the next step is shorter
HIGH_RATIO = 0.75  # above this it may be longer


def gain_ratio(decrease: Array, predicted_decrease: Array) -> Array:
    """The actual decrease over the predicted one, or −1 if the model predicts none."""
    return jnp.where(predicted_decrease > 0, decrease / predicted_decrease, -1)
