"""Argument builders (NumPy only) for the ML workloads."""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import ml_dtypes
import numpy as np
import numpy.typing as npt
import optax

Size = Literal["small", "full"]
Tree = Any
Workload = tuple[Callable[..., Tree], tuple[Tree, ...]]
BF16 = ml_dtypes.bfloat16
KEY_DATA = np.array([0, 42], np.uint32)


def normal(
    rng: np.random.Generator, *shape: int, std: float = 1.0, dtype: npt.DTypeLike = np.float32, period: int = 65_521
) -> np.ndarray:
    """Gaussian values. A large array repeats one block, whose length is a prime so that its rows differ."""
    block = (std * rng.standard_normal(min(math.prod(shape), period), np.float32)).astype(dtype)
    return np.resize(block.view(f"u{block.itemsize}"), shape).view(dtype)


def integers(rng: np.random.Generator, low: int, high: int, *shape: int, dtype: npt.DTypeLike) -> np.ndarray:
    return np.resize(rng.integers(low, high, min(math.prod(shape), 65_521)).astype(dtype), shape)


def names(path: jax.tree_util.KeyPath) -> list[str]:
    return [str(getattr(key, "key", getattr(key, "name", ""))) for key in path]


def random_params(rng: np.random.Generator, shapes: Tree, stacked: str | None = None) -> Tree:
    """Parameters from their shapes and names alone. Those under `stacked` have a leading axis of layers."""

    def fill(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        keys = names(path)
        name = keys[-2] if keys[-1] == "value" else keys[-1]
        if name == "kernel":
            fan_in = math.prod(leaf.shape[int(stacked in keys) : -1])
            return normal(rng, *leaf.shape, std=fan_in**-0.5, dtype=leaf.dtype)
        if name in ("scale", "var"):
            return (1 + normal(rng, *leaf.shape, std=0.05)).astype(leaf.dtype)
        return normal(rng, *leaf.shape, std=0.05, dtype=leaf.dtype)

    return jax.tree.map_with_path(fill, shapes)


def linen_variables(rng: np.random.Generator, model: Any, *inputs: Tree, stacked: str | None = None) -> Tree:
    return random_params(rng, jax.eval_shape(lambda *xs: model.init(jax.random.key(0), *xs), *inputs), stacked)


def warm_state(optimizer: optax.GradientTransformation, params: Tree) -> Tree:
    """An optimiser's state in mid-training: zero momentum, and a second moment that keeps updates well conditioned."""

    def fill(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        keys = names(path)
        if "count" in keys:
            return np.full(leaf.shape, 1000, leaf.dtype)
        if "nu" in keys:
            return np.full(leaf.shape, np.array(1e-5, leaf.dtype).view(f"u{leaf.dtype.itemsize}")).view(leaf.dtype)
        return np.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map_with_path(fill, jax.eval_shape(optimizer.init, params))


def packed_batch(rng: np.random.Generator, batch: int, length: int, vocab: int) -> dict[str, np.ndarray]:
    """Rows of four documents each, then padding, which is segment 0."""
    tokens = rng.integers(vocab, size=(batch, length + 1), dtype=np.int32)
    segments, positions = np.zeros((2, batch, length), np.int32)
    for row in range(batch):
        end = length - int(rng.integers(1, length // 16 + 2))
        cuts = [0, *np.sort(rng.choice(np.arange(1, end), 3, replace=False)), end]
        for index, (start, stop) in enumerate(itertools.pairwise(cuts), 1):
            segments[row, start:stop], positions[row, start:stop] = index, np.arange(stop - start)
    return {
        "inputs": tokens[:, :-1].copy(),
        "targets": tokens[:, 1:].copy(),
        "segments": segments,
        "positions": positions,
    }


def adamw_step(loss_fn: Callable[..., jax.Array], params: Tree, *batch: Tree) -> Workload:
    """A clipped AdamW step on `loss_fn(params, *batch)`, and its arguments."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4, weight_decay=0.05))

    def train_step(params: Tree, state: Tree, *batch: Tree) -> Tree:
        loss, grads = jax.value_and_grad(loss_fn)(params, *batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return train_step, (params, warm_state(optimizer, params), *batch)
