"""Lineax: Darcy flow by matrix-free conjugate gradients in f64, and the adjoint gradient in the permeability."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
from _common import Size, Workload

jax.config.update("jax_enable_x64", True)

TOLERANCE: float = 1e-4


def misfit(log_permeability: jax.Array, source: jax.Array) -> tuple[jax.Array, jax.Array]:
    k = jnp.pad(jnp.exp(log_permeability), 1, mode="edge")
    across, along = (k[1:, 1:-1] + k[:-1, 1:-1]) / 2, (k[1:-1, 1:] + k[1:-1, :-1]) / 2

    def outflow(pressure: jax.Array) -> jax.Array:
        p = jnp.pad(pressure, 1)
        return -jnp.diff(across * jnp.diff(p[:, 1:-1], axis=0), axis=0) - jnp.diff(
            along * jnp.diff(p[1:-1], axis=1), axis=1
        )

    operator = lineax.FunctionLinearOperator(outflow, jax.eval_shape(lambda: source), lineax.positive_semidefinite_tag)
    pressure = lineax.linear_solve(operator, source, lineax.CG(rtol=1e-6, atol=1e-9, max_steps=20_000)).value
    return jnp.sum(pressure**2), pressure


def build(size: Size) -> Workload:
    side = {"small": 24, "full": 384}[size]
    x, y = np.meshgrid(*[np.linspace(0, 1, side)] * 2)
    log_permeability = 0.5 * np.sin(7 * x + 3 * y) + 0.3 * np.cos(11 * y)
    return jax.value_and_grad(misfit, has_aux=True), (log_permeability, (1 + x) / side**2)
