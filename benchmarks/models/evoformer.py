"""Loss and gradient of 4 scanned, checkpointed AlphaFold pair blocks: triangle products, attention, 256 residues."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from _ml import BF16, Size, Tree, Workload, linen_variables, normal

TOLERANCE: float = 1e-1
FULL_TOLERANCE: float = 0.15
Dense = functools.partial(nn.Dense, dtype=jnp.bfloat16)
Norm = functools.partial(nn.LayerNorm, dtype=jnp.bfloat16)


class TriangleMultiplication(nn.Module):
    equation: str

    @nn.compact
    def __call__(self, pair: jax.Array, mask: jax.Array) -> jax.Array:
        width, pair = pair.shape[-1], Norm()(pair)
        projected = mask[..., None] * Dense(2 * width)(pair) * nn.sigmoid(Dense(2 * width)(pair))
        mixed = jnp.einsum(self.equation, projected[..., :width], projected[..., width:])
        return Dense(width)(Norm()(mixed)) * nn.sigmoid(Dense(width)(pair))


class TriangleAttention(nn.Module):
    per_column: bool

    @nn.compact
    def __call__(self, pair: jax.Array, mask: jax.Array) -> jax.Array:
        if self.per_column:
            pair, mask = pair.swapaxes(0, 1), mask.T
        width, heads, pair = pair.shape[-1], 4, Norm()(pair)
        bias = Dense(heads, use_bias=False)(pair).transpose(2, 0, 1)
        q, k, v = (Dense(width, use_bias=False)(pair).reshape(*mask.shape, heads, -1) for _ in "qkv")
        logits = jnp.einsum("bqhc,bkhc->bhqk", q * q.shape[-1] ** -0.5, k) + (1e9 * (mask - 1))[:, None, None, :]
        weights = jax.nn.softmax(jnp.clip(logits + bias[None], -1e8, 1e8))
        averaged = jnp.einsum("bhqk,bkhc->bqhc", weights, v).reshape(pair.shape)
        output = Dense(width)(averaged * nn.sigmoid(Dense(width)(pair)))
        return output.swapaxes(0, 1) if self.per_column else output


class Block(nn.Module):
    @nn.compact
    def __call__(self, pair: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        pair += TriangleMultiplication("ikc,jkc->ijc")(pair, mask)
        pair += TriangleMultiplication("kjc,kic->ijc")(pair, mask)
        pair += TriangleAttention(per_column=False)(pair, mask)
        pair += TriangleAttention(per_column=True)(pair, mask)
        return pair + Dense(pair.shape[-1])(nn.relu(Dense(4 * pair.shape[-1])(Norm()(pair)))), None


class PairStack(nn.Module):
    blocks: int

    @nn.compact
    def __call__(self, pair: jax.Array, mask: jax.Array) -> jax.Array:
        stack = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=self.blocks,
        )
        return stack(name="blocks")(pair, mask)[0]


def build(size: Size) -> Workload:
    blocks, residues, width = {"small": (2, 16, 32), "full": (4, 256, 128)}[size]
    rng = np.random.default_rng(0)
    real = np.arange(residues) < residues - residues // 10
    model, mask = PairStack(blocks), (real[:, None] & real).astype(BF16)
    pair = normal(rng, residues, residues, width, dtype=BF16)

    def loss_fn(params: Tree, pair: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.mean(jnp.square(model.apply(params, pair, mask).astype(jnp.float32)) * mask[..., None])

    return jax.value_and_grad(loss_fn), (linen_variables(rng, model, pair, mask, stacked="blocks"), pair, mask)
