"""32 decode steps of a 0.5B bf16 Llama-style model (RMSNorm, RoPE, GQA, SwiGLU), batch 1, with a KV cache.
Fixed tokens are fed and the greedy token's logit is returned, so an argmax tie cannot change the result."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
from _common import Size, Tree, Workload, normal

TOLERANCE: float = 5e-2
# At full size bf16 rounding alone moves the result by 0.035, between two XLA configurations.
FULL_TOLERANCE: float = 0.1


def rms_norm(scale: jax.Array, x: jax.Array) -> jax.Array:
    h = x.astype(jnp.float32)
    return (h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-6)).astype(x.dtype) * scale


def rope(x: jax.Array, position: jax.Array) -> jax.Array:
    half = x.shape[-1] // 2
    angle = position * 10000.0 ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def block(params: Tree, cache: Tree, x: jax.Array, position: jax.Array) -> tuple[jax.Array, Tree]:
    batch, capacity, groups, features = cache["k"].shape
    h = rms_norm(params["norm1"], x)
    q = rope((h @ params["q"]).reshape(batch, groups, -1, features), position)
    k = rope((h @ params["k"]).reshape(batch, 1, groups, features), position)
    v = (h @ params["v"]).reshape(batch, 1, groups, features)
    keys = jax.lax.dynamic_update_slice_in_dim(cache["k"], k, position, axis=1)
    values = jax.lax.dynamic_update_slice_in_dim(cache["v"], v, position, axis=1)
    scores = jnp.einsum("bgrd,btgd->bgrt", q, keys).astype(jnp.float32) * features**-0.5
    weights = jax.nn.softmax(jnp.where(jnp.arange(capacity) <= position, scores, -1e30))
    attended = jnp.einsum("bgrt,btgd->bgrd", weights.astype(x.dtype), values)
    x = x + attended.reshape(batch, -1) @ params["out"]
    h = rms_norm(params["norm2"], x)
    x = x + (jax.nn.silu(h @ params["gate"]) * (h @ params["up"])) @ params["down"]
    return x, {"k": keys, "v": values}


def decode(params: Tree, caches: Tree, tokens: jax.Array, start: jax.Array) -> Tree:
    def step(carry: Tree, token: jax.Array) -> tuple[Tree, Tree]:
        caches, position = carry
        x = params["embed"][token]
        updated = []
        for layer, cache in zip(params["layers"], caches, strict=True):
            x, cache = block(layer, cache, x, position)
            updated.append(cache)
        logits = (rms_norm(params["norm"], x) @ params["embed"].T).astype(jnp.float32)
        greedy = jnp.argmax(logits, -1, keepdims=True)
        summary = jnp.take_along_axis(logits, greedy, -1), jax.nn.logsumexp(logits, -1), logits[:, :64]
        return (updated, position + 1), summary

    (caches, _), summaries = jax.lax.scan(step, (caches, start), tokens)
    return summaries, caches


def build(size: Size) -> Workload:
    layers, width, hidden, groups, features, vocab, capacity, steps = {
        "small": (2, 64, 160, 2, 16, 512, 16, 8),
        "full": (24, 896, 4864, 2, 64, 151936, 1024, 32),
    }[size]
    rng = np.random.default_rng(0)
    bf16 = ml_dtypes.bfloat16

    def matrix(fan_in: int, fan_out: int) -> np.ndarray:
        return normal(rng, fan_in, fan_out, std=fan_in**-0.5, dtype=bf16)

    def scale() -> np.ndarray:
        return (1 + normal(rng, width, std=0.1)).astype(bf16)

    params = {
        "embed": normal(rng, vocab, width, std=width**-0.5, dtype=bf16),
        "layers": [
            {
                "norm1": scale(),
                "q": matrix(width, width),
                "k": matrix(width, groups * features),
                "v": matrix(width, groups * features),
                "out": matrix(width, width),
                "norm2": scale(),
                "gate": matrix(width, hidden),
                "up": matrix(width, hidden),
                "down": matrix(hidden, width),
            }
            for _ in range(layers)
        ],
        "norm": scale(),
    }
    caches = [{name: normal(rng, 1, capacity, groups, features, dtype=bf16) for name in "kv"} for _ in range(layers)]
    tokens = rng.integers(vocab, size=(steps, 1), dtype=np.int32)
    return decode, (params, caches, tokens, np.array(capacity // 2, np.int32))
