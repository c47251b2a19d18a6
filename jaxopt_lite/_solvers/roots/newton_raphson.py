"""Newton's method for equations, with a dense Jacobian. `root` and `fixed_point` run it for `Newton`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ..._data import checks
from ..._data.arrays import divide, finite_part, fused_dot, inner, largest, or_one
from ..._jax.backend import dot
from ..._jax.control import when
from ..._linalg.small import gram
from ..._linalg.triangular import solve_by_lu
from ..._problems.equations import ROUNDINGS, Equations, RootPoint
from ..bounds import zero_where_blocked
from .safeguarded_newton import Direction, NewtonState, SafeguardedNewton


class NewtonRaphson(SafeguardedNewton):
    _is_quicker_in_turn = True
    _escape_steps = 30
    _max_escapes = 5

    def _init(self, problem: Equations, point: RootPoint, warm: None) -> NewtonState:
        checks.require_memory("Newton", (point.x.size, point.x.size), point.x.dtype, "Use NewtonKrylov or Anderson.")
        return super()._init(problem, point, warm)

    def _direction(
        self, problem: Equations, point: RootPoint, damping: Array, memory: None
    ) -> tuple[Direction, Any, Any]:
        # Scale each column by its variable's magnitude. Then divide each row by its largest entry, or by its residual
        # if that is larger. The steps are then invariant to the scaling of the equations.
        x = point.x
        x_scale = problem.variable_scales(point)
        jacobian = finite_part(problem.jacobian(x)) * x_scale
        row_scale = lax.stop_gradient(or_one(jnp.maximum(jnp.max(abs(jacobian), axis=1), abs(point.residual))))
        jacobian = jacobian / row_scale[:, None]
        residual = point.residual / row_scale

        def damped(_: Any) -> tuple[Array, Array]:
            gradient = dot(residual, jacobian)
            free = zero_where_blocked(problem, x, -gradient, jnp.ones_like(x))
            return gram(jacobian * free) + damping * jnp.eye(x.size, dtype=x.dtype), free * gradient

        matrix, b = when(damping > 0, damped, (jacobian, residual))
        step = finite_part(-solve_by_lu(matrix, b))
        # A pivot that is all rounding error can send x so far that the residual is lost in rounding too.
        rounding = ROUNDINGS * problem.eps * largest(fused_dot(abs(matrix), abs(step)))
        step = jnp.where(rounding > largest(b), 0, step)

        inverse_norm = divide(1, jnp.sqrt(inner(*lax.stop_gradient((residual, residual)))))
        direction = Direction.of(
            x_scale * step,
            weights=inverse_norm / row_scale,
            residual=inverse_norm * residual,
            change=inverse_norm * fused_dot(jacobian, step),
        )
        return direction, None, x.size
