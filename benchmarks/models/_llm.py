"""A functional Llama for the inference workloads, with dense, int8 or int4 weights."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from _ml import BF16, Tree, integers, normal

Attend = Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, Tree]]
GROUP = 128


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocab: int
    weights: Literal["bf16", "int8", "int4"] = "bf16"

    @property
    def head_dim(self) -> int:
        return self.width // self.heads


def rms_norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    h = x.astype(jnp.float32)
    return (h * jax.lax.rsqrt(jnp.mean(jnp.square(h), -1, keepdims=True) + 1e-5)).astype(x.dtype) * scale


def rope(x: jax.Array, positions: jax.Array, base: float = 500_000.0) -> jax.Array:
    """Rotates [batch, time, head, feature] by [batch, time] positions."""
    timescale = (base ** (np.arange(0, x.shape[-1], 2) / x.shape[-1])).astype(np.float32)
    angle = positions[:, :, None, None] / timescale[None, None, None]
    sin, cos = jnp.sin(angle), jnp.cos(angle)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def linear(weight: Tree, x: jax.Array) -> jax.Array:
    if not isinstance(weight, dict):
        return x @ weight
    if "packed" not in weight:
        return (x @ weight["values"].astype(x.dtype)) * weight["scale"]
    # GPTQ's layout: eight rows of nibbles in each int32, with a scale and a zero point for each group of rows.
    nibbles = (weight["packed"][:, None, :] >> jnp.arange(0, 32, 4)[None, :, None]) & 15
    grouped = nibbles.reshape(-1, GROUP, nibbles.shape[-1]).astype(x.dtype)
    return x @ ((grouped - weight["zero"][:, None]) * weight["scale"][:, None]).reshape(x.shape[-1], -1)


def grouped_attention(q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> jax.Array:
    """Attention under a [batch, query, key] mask, spelled as gemma does."""
    batch, length, _, features = q.shape
    grouped = q.reshape(batch, length, k.shape[2], -1, features) * features**-0.5
    logits = jnp.einsum("btkgh,bskh->bkgts", grouped, k, preferred_element_type=jnp.float32)
    probs = jax.nn.softmax(jnp.where(mask[:, None, None], logits, -2.3819763e38)).astype(v.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", probs, v).reshape(q.shape)


def block(config: Config, layer: Tree, x: jax.Array, positions: jax.Array, attend: Attend) -> tuple[jax.Array, Tree]:
    h = rms_norm(layer["attention_norm"], x)
    q, k, v = (linear(layer[name], h).reshape(*x.shape[:2], -1, config.head_dim) for name in "qkv")
    attended, cache = attend(rope(q, positions), rope(k, positions), v)
    x = x + linear(layer["out"], attended.reshape(x.shape))
    h = rms_norm(layer["mlp_norm"], x)
    return x + linear(layer["down"], jax.nn.silu(linear(layer["gate"], h)) * linear(layer["up"], h)), cache


def logits_of(params: Tree, x: jax.Array) -> jax.Array:
    return jnp.einsum("bd,vd->bv", rms_norm(params["norm"], x), params["head"], preferred_element_type=jnp.float32)


def decode_step(config: Config, params: Tree, caches: Tree, token: jax.Array, index: jax.Array) -> Tree:
    """One token for each sequence, all at one index, through a list of layers. Gives the logits and the caches."""
    x, updated = params["embed"][token][:, None], []
    positions = jnp.full(x.shape[:2], index)
    for layer, cache in zip(params["layers"], caches, strict=True):

        def attend(q: jax.Array, k: jax.Array, v: jax.Array, cache: Tree = cache) -> tuple[jax.Array, Tree]:
            k, v = (
                jax.lax.dynamic_update_slice(old, new, (0, index, 0, 0)) for old, new in zip(cache, (k, v), strict=True)
            )
            return grouped_attention(q, k, v, jnp.arange(k.shape[1])[None, None] <= positions[..., None]), (k, v)

        x, cache = block(config, layer, x, positions, attend)
        updated.append(cache)
    return logits_of(params, x[:, 0]), updated


def greedy(config: Config, steps: int, params: Tree, caches: Tree, token: jax.Array, start: jax.Array) -> Tree:
    def step(carry: Tree, offset: jax.Array) -> tuple[Tree, Tree]:
        logits, caches = decode_step(config, params, *carry, start + offset)
        token = jnp.argmax(logits, -1)
        return (caches, token), (token, logits[:, :64])

    return jax.lax.scan(step, (caches, token), jnp.arange(steps))[1]


def build_params(rng: np.random.Generator, config: Config, stacked: bool) -> Tree:
    """Random weights. The head is the embedding shifted by some rows, so each token has a clear successor."""
    lead = (config.layers,) if stacked else ()
    width, kv = config.width, config.kv_heads * config.head_dim

    def near(value: float, *shape: int) -> np.ndarray:
        return (value * (1 + normal(rng, *lead, *shape, std=0.1))).astype(BF16)

    def matrix(fan_in: int, fan_out: int, gain: float = 1.0) -> Tree:
        std = gain * fan_in**-0.5
        if config.weights == "int8":
            values = integers(rng, -127, 128, *lead, fan_in, fan_out, dtype=np.int8)
            return {"values": values, "scale": near(std / 73, fan_out)}
        if config.weights == "int4":
            return {
                "packed": integers(rng, -(2**31), 2**31, *lead, fan_in // 8, fan_out, dtype=np.int32),
                "zero": integers(rng, 7, 9, *lead, fan_in // GROUP, fan_out, dtype=BF16),
                "scale": near(std / 4.6, fan_in // GROUP, fan_out),
            }
        return normal(rng, *lead, fan_in, fan_out, std=std, dtype=BF16)

    def layer() -> Tree:
        return {
            "attention_norm": near(1, width),
            "q": matrix(width, width, 2.0),
            "k": matrix(width, kv),
            "v": matrix(width, kv),
            "out": matrix(width, width, config.layers**-0.5),
            "mlp_norm": near(1, width),
            "gate": matrix(width, config.hidden),
            "up": matrix(width, config.hidden),
            "down": matrix(config.hidden, width, config.layers**-0.5),
        }

    def table(std: float, rows: int) -> np.ndarray:
        return normal(np.random.default_rng(1), rows, width, std=std, dtype=BF16, period=1_000_003)

    return {
        "embed": table(1.0, config.vocab),
        "layers": layer() if stacked else [layer() for _ in range(config.layers)],
        "norm": (1 + normal(rng, width, std=0.1)).astype(BF16),
        "head": np.roll(table(width**-0.5, config.vocab).view(np.uint16), 37, axis=0).view(BF16),
    }


def build_caches(rng: np.random.Generator, config: Config, batch: int, capacity: int) -> Tree:
    shape = batch, capacity, config.kv_heads, config.head_dim
    return [tuple(normal(rng, *shape, dtype=BF16) for _ in "kv") for _ in range(config.layers)]
