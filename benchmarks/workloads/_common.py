"""Argument builders (NumPy only) and layers that several workloads share."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import optax

Size = Literal["small", "full"]
Tree = Any
Workload = tuple[Callable[..., Tree], tuple[Tree, ...]]

# A prime, so that the rows of a tiled matrix differ from one another.
_BLOCK = 65_521


def normal(rng: np.random.Generator, *shape: int, std: float = 1.0, dtype: npt.DTypeLike = np.float32) -> np.ndarray:
    """Gaussian values; a large array repeats one random block, to build fast."""
    block = std * rng.standard_normal(min(math.prod(shape), _BLOCK))
    raw = block.astype(dtype).view(f"u{np.dtype(dtype).itemsize}")  # NumPy copies bf16 slowly, integers fast.
    return np.resize(raw, shape).view(dtype)


def dense_params(rng: np.random.Generator, fan_in: int, fan_out: int) -> Tree:
    return {"w": normal(rng, fan_in, fan_out, std=fan_in**-0.5), "b": normal(rng, fan_out, std=0.02)}


def norm_params(rng: np.random.Generator, width: int) -> Tree:
    return {"scale": 1 + normal(rng, width, std=0.1), "bias": normal(rng, width, std=0.1)}


def adam_state(optimizer: optax.GradientTransformation, params: Tree) -> Tree:
    """An Adam state in mid-training.

    The first moment is zero, so its next value shows the gradient. The second is not: from
    zero the update would be the gradient's sign, which is ill-conditioned.
    """

    def fill(path: jax.tree_util.KeyPath, leaf: jax.ShapeDtypeStruct) -> np.ndarray:
        fields = {getattr(key, "name", None) for key in path}
        value = 1000 if "count" in fields else 1e-5 if "nu" in fields else 0
        return np.full(leaf.shape, value, leaf.dtype) if value else np.zeros(leaf.shape, leaf.dtype)

    return jax.tree.map_with_path(fill, jax.eval_shape(optimizer.init, params))


def dense(params: Tree, x: jax.Array) -> jax.Array:
    return x @ params["w"].astype(x.dtype) + params["b"].astype(x.dtype)


def layer_norm(params: Tree, x: jax.Array) -> jax.Array:
    h = x.astype(jnp.float32)
    h = (h - h.mean(-1, keepdims=True)) * jax.lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
    return (h * params["scale"] + params["bias"]).astype(x.dtype)


def causal_attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Softmax attention over [batch, time, head, feature] arrays."""
    length, features = q.shape[1], q.shape[3]
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * features**-0.5
    mask = jnp.tril(jnp.ones((length, length), bool))
    weights = jax.nn.softmax(jnp.where(mask, scores, -1e30))
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)
