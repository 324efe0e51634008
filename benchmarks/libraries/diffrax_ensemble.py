"""An ensemble of forced, damped pendulums, each solved by Diffrax's adaptive Tsit5 and saved at fixed times."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from _common import Size, Workload

TOLERANCE: float = 1e-3


def pendulum(t: jax.Array, y: jax.Array, damping: jax.Array) -> jax.Array:
    return jnp.stack([y[1], 0.3 * jnp.cos(t) - jnp.sin(y[0]) - damping * y[1]])


def solve(y0: jax.Array, damping: jax.Array) -> jax.Array:
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(pendulum),
        diffrax.Tsit5(),
        t0=0.0,
        t1=30.0,
        dt0=0.1,
        y0=y0,
        args=damping,
        saveat=diffrax.SaveAt(ts=jnp.linspace(0.0, 30.0, 50)),
        stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-6),
    )
    return solution.ys


def build(size: Size) -> Workload:
    systems = {"small": 8, "full": 8192}[size]
    rng = np.random.default_rng(0)
    starts, dampings = rng.uniform(-1, 1, (systems, 2)), rng.uniform(0.5, 1.0, systems)
    return jax.vmap(solve), (starts.astype(np.float32), dampings.astype(np.float32))
