"""One AdamW step of Swin-T, two blocks in each stage: shifted 7 x 7 windows and gathered biases, 128 images of 224."""

import functools

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _ml import Size, Tree, Workload, adamw_step, linen_variables, normal

TOLERANCE: float = 1e-1
FULL_TOLERANCE: float = 0.15
WINDOW = 7
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
Norm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)
SPLIT = "b (h p) (w q) c -> b (h w) (p q) c"


def shift_mask(side: int, shift: int) -> np.ndarray:
    band = np.digitize(np.arange(side), [side - WINDOW, side - shift])
    region = einops.rearrange((3 * band[:, None] + band)[None, ..., None], SPLIT, p=WINDOW, q=WINDOW)[0]
    return np.where(region != region.swapaxes(1, 2), -100.0, 0.0).astype(np.float32)


class Block(nn.Module):
    shift: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        side, width, heads = x.shape[1], x.shape[-1], x.shape[-1] // 32
        h = einops.rearrange(jnp.roll(Norm()(x), -self.shift, (1, 2)), SPLIT, p=WINDOW, q=WINDOW)
        q, k, v = einops.rearrange(Dense(3 * width)(h), "b w n (s h d) -> s b w h n d", s=3, h=heads)
        cells = np.indices((WINDOW, WINDOW)).reshape(2, -1)
        rows, columns = cells[:, :, None] - cells[:, None, :] + WINDOW - 1
        table = self.param("relative", nn.initializers.normal(), ((2 * WINDOW - 1) ** 2, heads))
        logits = (q * 32**-0.5) @ k.swapaxes(-1, -2) + table[rows * (2 * WINDOW - 1) + columns].transpose(2, 0, 1)
        if self.shift:
            logits += shift_mask(side, self.shift)[None, :, None]
        h = Dense(width)(einops.rearrange(jax.nn.softmax(logits).astype(v.dtype) @ v, "b w h n d -> b w n (h d)"))
        h = einops.rearrange(h, "b (h w) (p q) c -> b (h p) (w q) c", h=side // WINDOW, p=WINDOW)
        x = x + jnp.roll(h, self.shift, (1, 2))
        return x + Dense(width)(nn.gelu(Dense(4 * width)(Norm()(x)), approximate=False))


class Swin(nn.Module):
    width: int
    stages: int
    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        x = Norm()(nn.Conv(self.width, (4, 4), strides=4, dtype=jnp.bfloat16)(images))
        for stage in range(self.stages):
            if stage:
                merged = einops.rearrange(x, "b (h p) (w q) c -> b h w (q p c)", p=2, q=2)
                x = Dense(2 * x.shape[-1], use_bias=False)(Norm()(merged))
            x = Block(WINDOW // 2 if x.shape[1] > WINDOW else 0)(Block(0)(x))
        return nn.Dense(self.classes)(Norm()(x).mean((1, 2)))


def build(size: Size) -> Workload:
    model, batch, side = {"small": (Swin(32, 2, 10), 2, 56), "full": (Swin(96, 4, 1000), 128, 224)}[size]
    rng = np.random.default_rng(0)
    images, labels = normal(rng, batch, side, side, 3), rng.integers(model.classes, size=batch, dtype=np.int32)

    def loss_fn(params: Tree, images: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, images), labels).mean()

    return adamw_step(loss_fn, linen_variables(rng, model, images), images, labels)
