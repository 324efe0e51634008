"""The weights and the training step that the Flax models share."""

import math
from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np
import optax
from _common import Tree, Workload, adam_state, normal


def weights(model: nn.Module, rng: np.random.Generator, *inputs: np.ndarray) -> Tree:
    """Random weights of the usual sizes, made on the host so that no platform has compiled anything yet."""

    def fill(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        name = getattr(path[-1], "key", None)
        std = math.prod(leaf.shape[:-1]) ** -0.5 if name == "kernel" else 0.05
        return normal(rng, *leaf.shape, std=std) + np.float32(name == "scale")

    return jax.tree.map_with_path(fill, jax.eval_shape(lambda: model.init(jax.random.key(0), *inputs)))


def training(
    loss_fn: Callable[..., jax.Array], optimizer: optax.GradientTransformation, params: Tree, *batch: np.ndarray
) -> Workload:
    """One step on `loss_fn(params, key, *batch)`."""

    def step(params: Tree, state: Tree, key_data: jax.Array, *batch: jax.Array) -> Tree:
        loss, grads = jax.value_and_grad(loss_fn)(params, jax.random.wrap_key_data(key_data), *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step, (params, adam_state(optimizer, params), np.array([0, 42], np.uint32), *batch)
