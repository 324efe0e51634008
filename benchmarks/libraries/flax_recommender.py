"""One Adam step of a click model: eight embedding tables with skewed ids, a pooled history and pairwise products."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from _common import Size, Tree, Workload, normal
from _flax import training, weights

TOLERANCE: float = 2e-2


class ClickModel(nn.Module):
    vocabularies: tuple[int, ...]
    width: int

    @nn.compact
    def __call__(self, dense: jax.Array, ids: jax.Array, history: jax.Array) -> jax.Array:
        tables = [nn.Embed(size, self.width) for size in self.vocabularies]
        seen = (history > 0)[..., None]
        pooled = jnp.sum(tables[0](history) * seen, axis=1) / jnp.maximum(seen.sum(axis=1), 1)
        bottom = nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(dense)))
        features = jnp.stack([bottom, pooled, *(table(ids[:, i]) for i, table in enumerate(tables))], axis=1)
        rows, columns = np.triu_indices(features.shape[1], 1)
        x = jnp.concatenate([bottom, jnp.einsum("bik,bjk->bij", features, features)[:, rows, columns]], axis=-1)
        for factor in (8, 4):
            x = nn.silu(nn.Dense(factor * self.width)(x))
        return nn.Dense(1)(x)[:, 0]


def build(size: Size) -> Workload:
    batch, length, model = {
        "small": (48, 5, ClickModel((200, 30, 4), 8)),
        "full": (16384, 20, ClickModel((500_000, 200_000, 100_000, 20_000, 5000, 300, 24, 7), 64)),
    }[size]

    def loss_fn(params: Tree, _: jax.Array, clicks: jax.Array, *inputs: jax.Array) -> jax.Array:
        return optax.sigmoid_binary_cross_entropy(model.apply(params, *inputs), clicks).mean()

    rng = np.random.default_rng(0)
    ids = (model.vocabularies * rng.random((batch, len(model.vocabularies))) ** 4).astype(np.int32)
    history = (model.vocabularies[0] * rng.random((batch, length)) ** 4).astype(np.int32)
    history *= np.arange(length) < rng.integers(length + 1, size=(batch, 1))
    inputs, clicks = (normal(rng, batch, 13), ids, history), (rng.random(batch) < 0.2).astype(np.float32)
    return training(loss_fn, optax.adam(1e-3), weights(model, rng, *inputs), clicks, *inputs)
