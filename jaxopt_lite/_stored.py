"""The paths and migrations that stored data needs."""

import sys
from typing import Any

import jax.numpy as jnp

# A key of the state and not a value, so that it is known under jit too. Format 2 has no such key.
STATE_FORMAT = "format 3"

_MOVED_ENTRY_POINTS = "bregman covariance minimize stochastic"
_MOVED_SOLVERS = {
    "smooth": "bfgs gradient_descent lbfgs levenberg_marquardt newton newton_cg",
    "proximal": "mirror_descent proximal_gradient",
    "stochastic": "optax sgd svrg",
    "roots": "anderson newton_krylov",
    "constrained": "augmented_lagrangian interior_point",
}
_NEW_FLAGS = {"Optax": ["is_paused"], "ProximalGradient": ["is_escape"]}  # in the solvers' states, since format 2


def keep_old_paths() -> None:
    """Register the moved modules under their old paths, by which pickles of formats 1 and 2 name them."""
    moved = {f"_{name}": f"_api.{name}" for name in _MOVED_ENTRY_POINTS.split()}
    for family, names in _MOVED_SOLVERS.items():
        moved |= {f"_solvers.{name}": f"_solvers.{family}.{name}" for name in names.split()}
    for old, new in moved.items():
        sys.modules[f"{__package__}.{old}"] = sys.modules[f"{__package__}.{new}"]


def migrated_state(internal: dict[str, Any], solver: str) -> dict[str, Any]:
    """Bring the arrays of a `Stepper`'s state to the present format. Their keys begin with the ``solver``'s name."""
    if STATE_FORMAT in internal:
        return internal
    if later := [key for key in internal if key.startswith("format ")]:
        raise ValueError(f"state has {later[0]}, which is newer than this version of jaxopt_lite reads. Upgrade it.")
    steps, value = internal[f"{solver}.iterate.steps"], internal[f"{solver}.iterate.point.value"]
    progress = f"{solver}.progress."
    sizes = f"{solver}.scales.sizes"
    return {key: leaf for key, leaf in internal.items() if not key.startswith((progress, sizes))} | {
        f"{solver}.scales.x0": internal[sizes],  # of which only the magnitudes were kept
        progress + "references[0]": internal[progress + "least_merit"],
        progress + "references[1]": internal[progress + "least_optimality"],
        progress + "idle_steps": steps - internal[progress + "last_step"],
        **{f"{solver}.solver.{flag}": jnp.zeros_like(steps, bool) for flag in _NEW_FLAGS.get(solver, ())},
        STATE_FORMAT: jnp.zeros_like(steps),
        f"{solver}.doubt": jnp.zeros_like(steps),
        f"{solver}.schedule.low_value": jnp.zeros_like(value),
    }
