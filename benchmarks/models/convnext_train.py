"""One AdamW step of ConvNeXt-T in bf16: 7 x 7 depthwise convolutions, layer scale and drop path, 128 images of 224."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _ml import KEY_DATA, Size, Tree, Workload, adamw_step, linen_variables, normal

TOLERANCE: float = 1e-1
FULL_TOLERANCE: float = 0.15
Conv = functools.partial(nn.Conv, dtype=jnp.bfloat16)
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
Norm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        h = Norm()(Conv(width, (7, 7), feature_group_count=width)(x))
        h = Dense(width)(nn.gelu(Dense(4 * width)(h)))
        h = h * self.param("gamma", nn.initializers.constant(1e-6), (1, 1, 1, width)).astype(h.dtype)
        return x + nn.Dropout(0.1, broadcast_dims=(1, 2, 3), deterministic=False)(h)


class ConvNeXt(nn.Module):
    width: int
    depths: tuple[int, ...]
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = Norm()(Conv(self.width, (4, 4), strides=4)(images.astype(jnp.float32) / 127.5 - 1))
        for stage, depth in enumerate(self.depths):
            if stage:
                x = Conv(2 * x.shape[-1], (2, 2), strides=2)(Norm()(x))
            for _ in range(depth):
                x = Block()(x)
        return nn.Dense(self.classes)(nn.LayerNorm()(x.mean((1, 2))))


def build(size: Size) -> Workload:
    model, batch, side = {
        "small": (ConvNeXt(16, (1, 1), 10), 4, 32),
        "full": (ConvNeXt(96, (3, 3, 9, 3), 1000), 128, 224),
    }[size]
    rng = np.random.default_rng(0)
    images = np.clip(128 + normal(rng, batch, side, side, 3, std=60), 0, 255).astype(np.uint8)
    labels = rng.integers(model.classes, size=batch, dtype=np.int32)

    def loss_fn(params: Tree, key_data: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        logits = model.apply(params, images, rngs={"dropout": jax.random.wrap_key_data(key_data)})
        return optax.softmax_cross_entropy(
            logits, optax.smooth_labels(jax.nn.one_hot(labels, model.classes), 0.1)
        ).mean()

    return adamw_step(loss_fn, linen_variables(rng, model, images), KEY_DATA, images, labels)
