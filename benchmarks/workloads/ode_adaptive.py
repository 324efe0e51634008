"""An ensemble of Lotka-Volterra systems, each solved by adaptive Dormand-Prince 5(4) in a vmapped while_loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from _common import Size, Tree, Workload

TOLERANCE: float = 5e-4

STAGES = (
    (1 / 5,),
    (3 / 40, 9 / 40),
    (44 / 45, -56 / 15, 32 / 9),
    (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
    (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
    (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84),
)
ERROR = (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)
MAX_STEPS = 4096


def lotka_volterra(y: jax.Array, rates: jax.Array) -> jax.Array:
    prey, predators = y
    birth, predation, death, growth = rates
    return jnp.stack([prey * (birth - predation * predators), predators * (growth * prey - death)])


def combine(weights: Sequence[float], slopes: Sequence[jax.Array]) -> jax.Array:
    return sum(w * k for w, k in zip(weights, slopes, strict=True) if w)


def solve(y0: jax.Array, rates: jax.Array, end: jax.Array) -> jax.Array:
    def unfinished(state: Tree) -> jax.Array:
        t, *_, steps = state
        return (t < end) & (steps < MAX_STEPS)

    def attempt(state: Tree) -> Tree:
        t, y, slope, dt, steps = state
        dt = jnp.minimum(dt, end - t)
        slopes = [slope]
        for weights in STAGES:
            proposal = y + dt * combine(weights, slopes)
            slopes.append(lotka_volterra(proposal, rates))
        allowed = 1e-6 + 1e-6 * jnp.maximum(jnp.abs(y), jnp.abs(proposal))
        error = jnp.sqrt(jnp.mean((dt * combine(ERROR, slopes) / allowed) ** 2))
        t, y, slope = jax.tree.map(
            lambda new, old: jnp.where(error <= 1, new, old), (t + dt, proposal, slopes[-1]), (t, y, slope)
        )
        return t, y, slope, dt * jnp.clip(0.9 * error**-0.2, 0.2, 5.0), steps + 1

    return jax.lax.while_loop(unfinished, attempt, (0.0, y0, lotka_volterra(y0, rates), 0.01, 0))[1]


def build(size: Size) -> Workload:
    systems, end = {"small": (32, 5.0), "full": (65536, 40.0)}[size]
    rng = np.random.default_rng(0)
    y0 = rng.uniform(0.5, 2.0, (systems, 2)).astype(np.float32)
    rates = rng.uniform(0.7, 1.5, (systems, 4)).astype(np.float32)
    return jax.vmap(solve, in_axes=(0, 0, None)), (y0, rates, np.array(end, np.float32))
