"""One Adam step of a diffusion U-Net with group norm, in f32: 32 images of 64 x 64."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import Size, Tree, Workload, normal
from _flax import training, weights

TOLERANCE: float = 2e-2

GROUPS = 8


class Residual(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, time: jax.Array) -> jax.Array:
        h = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(GROUPS)(x)))
        h += nn.Dense(self.width)(time)[:, None, None]
        h = nn.Conv(self.width, (3, 3))(nn.silu(nn.GroupNorm(GROUPS)(h)))
        return h + (x if x.shape[-1] == self.width else nn.Conv(self.width, (1, 1))(x))


class UNet(nn.Module):
    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, images: jax.Array, noise_level: jax.Array) -> jax.Array:
        angles = noise_level[:, None] * jnp.geomspace(1.0, 100.0, 32)
        time = nn.silu(nn.Dense(self.widths[-1])(jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)))
        x, skips = nn.Conv(self.widths[0], (3, 3))(images), []
        for width in self.widths[:-1]:
            skips.append(Residual(width)(x, time))
            x = nn.avg_pool(skips[-1], (2, 2), (2, 2))
        x = Residual(self.widths[-1])(x, time)
        for skip in reversed(skips):
            x = jax.image.resize(x, (*skip.shape[:-1], x.shape[-1]), "nearest")
            x = Residual(skip.shape[-1])(jnp.concatenate([x, skip], axis=-1), time)
        return nn.Conv(images.shape[-1], (3, 3))(nn.silu(nn.GroupNorm(GROUPS)(x)))


def build(size: Size) -> Workload:
    batch, side, model = {"small": (2, 8, UNet((16, 32))), "full": (32, 64, UNet((64, 128, 256)))}[size]

    def loss_fn(params: Tree, key: jax.Array, images: jax.Array) -> jax.Array:
        level_key, noise_key = jax.random.split(key)
        level, noise = jax.random.uniform(level_key, (batch,)), jax.random.normal(noise_key, images.shape)
        angle = level[:, None, None, None] * jnp.pi / 2
        return optax.l2_loss(model.apply(params, jnp.cos(angle) * images + jnp.sin(angle) * noise, level), noise).mean()

    rng = np.random.default_rng(0)
    images = normal(rng, batch, side, side, 3)
    return training(loss_fn, optax.adam(2e-4), weights(model, rng, images, np.zeros(batch, np.float32)), images)
