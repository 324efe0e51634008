"""Loss, gradients and new scales of 2 Llama-8B SwiGLU layers with Flax's delayed-scaling fp8 products, 8,192 tokens."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from _ml import BF16, Size, Tree, Workload, linen_variables, names, normal

# A value near the middle of two fp8 numbers may go either way, and those of e5m2 are a quarter apart.
TOLERANCE: float = 0.15
FULL_TOLERANCE: float = 0.2
Dense = functools.partial(nn.Dense, use_bias=False, dtype=jnp.bfloat16, dot_general_cls=nn.Fp8DirectDotGeneralOp)


class Stack(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            h = nn.RMSNorm(dtype=x.dtype)(x)
            x = x + Dense(x.shape[-1])(nn.silu(Dense(self.hidden)(h)) * Dense(self.hidden)(h))
        return x


def build(size: Size) -> Workload:
    tokens, width, hidden = {"small": (64, 64, 128), "full": (8192, 4096, 14336)}[size]
    rng = np.random.default_rng(0)
    model, x = Stack(hidden), normal(rng, tokens, width, dtype=BF16)
    variables = linen_variables(rng, model, x)

    def history(path: jax.tree_util.KeyPath, leaf: np.ndarray) -> np.ndarray:
        greatest = {"input": 32.0, "kernel": 8 * width**-0.5, "output": 128 / x.size}[names(path)[-1].split("_")[0]]
        return np.full(leaf.shape, greatest, leaf.dtype)

    def step(params: Tree, scales: Tree, x: jax.Array) -> Tree:
        def loss_fn(params: Tree, scales: Tree) -> jax.Array:
            y = model.apply({"params": params, "_overwrite_with_gradient": scales}, x)
            return jnp.mean(jnp.square(y.astype(jnp.float32)))

        return jax.value_and_grad(loss_fn, argnums=(0, 1))(params, scales)

    return step, (variables["params"], jax.tree.map_with_path(history, variables["_overwrite_with_gradient"]), x)
