"""One AdamW step of a vision transformer in f32, with dropout and label smoothing: 64 images of 197 tokens."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import Size, Tree, Workload, normal
from _flax import training, weights

TOLERANCE: float = 2e-2

DROPOUT = 0.1


class Encoder(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        dropout = nn.Dropout(DROPOUT, deterministic=False)
        # A bias of the keys has no gradient but rounding errors, which no two platforms share.
        x += dropout(nn.MultiHeadDotProductAttention(self.heads, use_bias=False)(nn.LayerNorm()(x)))
        hidden = nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x)), approximate=False)
        return x + dropout(nn.Dense(x.shape[-1])(dropout(hidden)))


class VisionTransformer(nn.Module):
    patch: int
    width: int
    heads: int
    layers: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = nn.Conv(self.width, (self.patch, self.patch), self.patch, padding="VALID")(images)
        x = x.reshape(len(x), -1, self.width)
        token = self.param("token", nn.initializers.zeros, (1, 1, self.width))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], axis=1)
        x += self.param("position", nn.initializers.normal(0.02), (1, *x.shape[1:]))
        for _ in range(self.layers):
            x = Encoder(self.heads)(x)
        return nn.Dense(self.classes)(nn.LayerNorm()(x)[:, 0])


def build(size: Size) -> Workload:
    batch, side, model = {
        "small": (2, 16, VisionTransformer(4, 32, 2, 1, 10)),
        "full": (64, 224, VisionTransformer(16, 384, 6, 6, 1000)),
    }[size]

    def loss_fn(params: Tree, key: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        targets = optax.smooth_labels(jax.nn.one_hot(labels, model.classes), 0.1)
        return optax.softmax_cross_entropy(model.apply(params, images, rngs={"dropout": key}), targets).mean()

    rng = np.random.default_rng(0)
    images, labels = normal(rng, batch, side, side, 3), rng.integers(model.classes, size=batch, dtype=np.int32)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, weight_decay=0.05))
    return training(loss_fn, optimizer, weights(model, rng, images), images, labels)
