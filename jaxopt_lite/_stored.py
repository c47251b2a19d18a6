"""The paths and migrations that stored data needs."""

import sys
from typing import Any

import jax.numpy as jnp

# Part of a state's structure, so that it is known under jit too. States of format 2 have no such key.
STATE_FORMAT = "format 3"


def keep_old_paths() -> None:
    """Pickles of format 1 name these modules by their paths outside ``_api``."""
    for name in "bregman", "covariance", "minimize", "stochastic":
        sys.modules[f"{__package__}._{name}"] = sys.modules[f"{__package__}._api.{name}"]


def migrated_state(internal: dict[str, Any], solver: str) -> dict[str, Any]:
    """The internal arrays of a `Stepper`'s state, in the present format."""
    if STATE_FORMAT in internal:
        return internal
    if later := [key for key in internal if key.startswith("format ")]:
        raise ValueError(f"state has {later[0]}, which is newer than this version of jaxopt_lite reads. Upgrade it.")
    steps, value = internal[f"{solver}.iterate.steps"], internal[f"{solver}.iterate.point.value"]
    of_optax = {"Optax.solver.is_paused": jnp.zeros_like(steps, bool)} if solver == "Optax" else {}
    return internal | {
        **of_optax,
        STATE_FORMAT: jnp.zeros_like(steps),
        f"{solver}.doubt": jnp.zeros_like(steps),
        f"{solver}.schedule.low_value": jnp.zeros_like(value),
    }
