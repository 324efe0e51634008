"""Rollouts of a vmapped, damped cart and spring under a small Flax policy with exploration noise."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from _common import Size, Tree, Workload, normal

TOLERANCE: float = 1e-2

DT = 0.02
HIDDEN = 32
POLICY = nn.Sequential([nn.Dense(HIDDEN), nn.tanh, nn.Dense(HIDDEN), nn.tanh, nn.Dense(1)])


def advance(state: jax.Array, force: jax.Array) -> jax.Array:
    position, velocity, angle, spin = state
    acceleration = force - position - 0.8 * velocity
    torque = -jnp.sin(angle) - acceleration * jnp.cos(angle) - 0.8 * spin
    return state + DT * jnp.stack([velocity, acceleration, spin, torque])


def build(size: Size) -> Workload:
    environments, steps = {"small": (16, 20), "full": (1024, 1000)}[size]

    def rollout(params: Tree, key: jax.Array, start: jax.Array) -> Tree:
        def step(state: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
            force = 0.3 * jnp.tanh(POLICY.apply(params, state)[0]) + 0.1 * jax.random.normal(key)
            return advance(state, force), -jnp.sum(state**2) - 0.01 * force**2

        return jax.lax.scan(step, start, jax.random.split(key, steps))

    def rollouts(params: Tree, key_data: jax.Array, starts: jax.Array) -> Tree:
        keys = jax.random.split(jax.random.wrap_key_data(key_data), environments)
        return jax.vmap(rollout, in_axes=(None, 0, 0))(params, keys, starts)

    rng = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: POLICY.init(jax.random.key(0), jnp.zeros(4)))
    params = jax.tree.map(lambda leaf: normal(rng, *leaf.shape, std=0.2), shapes)
    return rollouts, (params, np.array([0, 42], np.uint32), normal(rng, environments, 4, std=0.5))
