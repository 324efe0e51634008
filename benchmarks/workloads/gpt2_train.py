"""One AdamW step of GPT-2 small: 12 unrolled layers, bf16 compute, f32 parameters, 8 x 1024 tokens."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import (
    Size,
    Tree,
    Workload,
    adam_state,
    causal_attention,
    dense,
    dense_params,
    layer_norm,
    norm_params,
    normal,
)

TOLERANCE: float = 5e-2


def block(params: Tree, x: jax.Array, heads: int) -> jax.Array:
    qkv = dense(params["qkv"], layer_norm(params["norm1"], x))
    q, k, v = (t.reshape(*x.shape[:2], heads, -1) for t in jnp.split(qkv, 3, axis=-1))
    x = x + dense(params["out"], causal_attention(q, k, v).reshape(x.shape))
    hidden = jax.nn.gelu(dense(params["up"], layer_norm(params["norm2"], x)))
    return x + dense(params["down"], hidden)


def loss_fn(params: Tree, tokens: jax.Array, heads: int) -> jax.Array:
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    x = (params["embed"][inputs] + params["position"]).astype(jnp.bfloat16)
    for layer in params["layers"]:
        x = block(layer, x, heads)
    logits = layer_norm(params["norm"], x) @ params["embed"].astype(x.dtype).T
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(jnp.float32), targets).mean()


def build(size: Size) -> Workload:
    layers, width, heads, vocab, batch, length = {
        "small": (1, 64, 4, 256, 2, 32),
        "full": (12, 768, 12, 50304, 8, 1024),
    }[size]
    rng = np.random.default_rng(0)
    params = {
        "embed": normal(rng, vocab, width, std=0.02),
        "position": normal(rng, length, width, std=0.02),
        "layers": [
            {
                "norm1": norm_params(rng, width),
                "qkv": dense_params(rng, width, 3 * width),
                "out": dense_params(rng, width, width),
                "norm2": norm_params(rng, width),
                "up": dense_params(rng, width, 4 * width),
                "down": dense_params(rng, 4 * width, width),
            }
            for _ in range(layers)
        ],
        "norm": norm_params(rng, width),
    }
    tokens = rng.integers(vocab, size=(batch, length + 1), dtype=np.int32)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(6e-4, b2=0.95, weight_decay=0.1))

    def train_step(params: Tree, state: Tree, tokens: jax.Array) -> Tree:
        loss, grads = jax.value_and_grad(loss_fn)(params, tokens, heads)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    return train_step, (params, adam_state(optimizer, params), tokens)
