"""Pgx: self-play at 9x9 Go from a small convolutional policy, vmapped over games; pooled statistics."""

import jax
import jax.numpy as jnp
import numpy as np
import pgx
from _common import Size, Tree, Workload, dense, dense_params, normal

TOLERANCE: float = 2e-2


def build(size: Size) -> Workload:
    games, moves, width = {"small": (16, 24, 8), "full": (1024, 96, 32)}[size]
    env = pgx.make("go_9x9")

    def policy(params: Tree, boards: jax.Array) -> jax.Array:
        h = boards.astype(jnp.float32)
        for kernel in params["convs"]:
            h = jax.nn.relu(
                jax.lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            )
        return dense(params["head"], h.reshape(len(h), -1))

    def self_play(key_data: jax.Array, params: Tree) -> Tree:
        def move(state: pgx.State, key: jax.Array) -> tuple[pgx.State, Tree]:
            logits = jnp.where(state.legal_action_mask, policy(params, state.observation), -1e9)
            state = jax.vmap(env.step)(state, jax.random.categorical(key, logits))
            return state, (state.legal_action_mask.mean(), state.observation[..., :2].mean())

        init_key, play_key = jax.random.split(jax.random.wrap_key_data(key_data))
        state = jax.vmap(env.init)(jax.random.split(init_key, games))
        state, history = jax.lax.scan(move, state, jax.random.split(play_key, moves))
        return history, state.observation[..., :2].mean((0, 3))

    rng = np.random.default_rng(0)
    convs = [normal(rng, 3, 3, n, width, std=(9 * n) ** -0.5) for n in (env.observation_shape[-1], width)]
    return self_play, (np.array([0, 42], np.uint32), {"convs": convs, "head": dense_params(rng, 81 * width, 82)})
