"""One flow-matching AdamW step of 8 DiT-XL/2 blocks: adaLN, heads of 72, label dropout, 64 latents of 32 x 32 x 4."""

import functools

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from _ml import KEY_DATA, Size, Tree, Workload, adamw_step, linen_variables, normal

TOLERANCE: float = 1e-1
FULL_TOLERANCE: float = 0.15
CLASSES = 1000
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)


def sinusoids(positions: jax.Array, width: int) -> jax.Array:
    angles = positions[:, None] * jnp.exp(-np.log(10_000) * jnp.arange(width // 2) / (width // 2))[None]
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1)


def modulate(x: jax.Array, shift: jax.Array, scale: jax.Array) -> jax.Array:
    return nn.LayerNorm(use_bias=False, use_scale=False, dtype=x.dtype)(x) * (1 + scale[:, None]) + shift[:, None]


class Block(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, condition: jax.Array) -> jax.Array:
        width = x.shape[-1]
        shift1, scale1, gate1, shift2, scale2, gate2 = jnp.split(Dense(6 * width)(nn.silu(condition)), 6, -1)
        q, k, v = einops.rearrange(
            Dense(3 * width)(modulate(x, shift1, scale1)), "b n (s h d) -> s b n h d", s=3, h=self.heads
        )
        attended = nn.dot_product_attention(q, k, v, dtype=x.dtype).reshape(x.shape)
        x = x + gate1[:, None] * Dense(width)(attended)
        return x + gate2[:, None] * Dense(width)(nn.gelu(Dense(4 * width)(modulate(x, shift2, scale2))))


class DiT(nn.Module):
    layers: int
    width: int
    heads: int

    @nn.compact
    def __call__(self, latents: jax.Array, t: jax.Array, labels: jax.Array) -> jax.Array:
        batch, side, _, channels = latents.shape
        x = nn.Conv(self.width, (2, 2), strides=2, padding="VALID", dtype=jnp.bfloat16)(latents)
        grid = [sinusoids(axis.ravel(), self.width // 2) for axis in jnp.indices(x.shape[1:3])]
        x = x.reshape(batch, -1, self.width) + jnp.concatenate(grid, -1).astype(x.dtype)[None]
        condition = Dense(self.width)(nn.silu(Dense(self.width)(sinusoids(1000 * t, 256))))
        condition += nn.Embed(CLASSES + 1, self.width, dtype=x.dtype)(labels)
        for _ in range(self.layers):
            x = Block(self.heads)(x, condition)
        x = Dense(4 * channels)(modulate(x, *jnp.split(Dense(2 * self.width)(nn.silu(condition)), 2, -1)))
        return einops.rearrange(x, "b (h w) (p q c) -> b (h p) (w q) c", h=side // 2, p=2, q=2)


def build(size: Size) -> Workload:
    model, batch, side = {"small": (DiT(2, 48, 2), 4, 8), "full": (DiT(8, 1152, 16), 64, 32)}[size]
    rng = np.random.default_rng(0)
    latents, labels = normal(rng, batch, side, side, 4), rng.integers(CLASSES, size=batch, dtype=np.int32)

    def loss_fn(params: Tree, key_data: jax.Array, latents: jax.Array, labels: jax.Array) -> jax.Array:
        time_key, noise_key, label_key = jax.random.split(jax.random.wrap_key_data(key_data), 3)
        t, noise = jax.nn.sigmoid(jax.random.normal(time_key, (batch,))), jax.random.normal(noise_key, latents.shape)
        labels = jnp.where(jax.random.bernoulli(label_key, 0.1, (batch,)), CLASSES, labels)
        noisy = noise + t[:, None, None, None] * (latents - noise)
        return jnp.mean(jnp.square(model.apply(params, noisy, t, labels) - (latents - noise)))

    params = linen_variables(rng, model, latents, np.zeros(batch, np.float32), labels)
    return adamw_step(loss_fn, params, KEY_DATA, latents, labels)
