"""Prints the memory that a transformer's gradient needs with each checkpoint policy. Nothing is run."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

LAYERS, WIDTH, HEADS, BATCH, TOKENS = 24, 1024, 16, 32, 2048
MIB = 1 << 20

POLICIES = {
    "Each layer's input, on the card": jax.checkpoint_policies.save_only_these_names("input"),
    "Each layer's input, offloaded": jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[],
        names_which_can_be_offloaded=["input"],
        offload_src="device",
        offload_dst="pinned_host",
    ),
    "The matmuls' results, on the card": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "The matmuls' results, offloaded": jax.checkpoint_policies.offload_dot_with_no_batch_dims("device", "pinned_host"),
}


def layer(x: jax.Array, weights: list[jax.Array]) -> tuple[jax.Array, None]:
    x = checkpoint_name(x, "input")
    normal = x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    q, k, v = (part.reshape(BATCH, TOKENS, HEADS, -1) for part in jnp.split(normal @ weights[0], 3, -1))
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ weights[1]
    return x + jax.nn.gelu(x @ weights[2]) @ weights[3], None


def report(name: str, policy: Callable[..., object]) -> None:
    def loss(weights: list[jax.Array], x: jax.Array) -> jax.Array:
        return jax.lax.scan(jax.checkpoint(layer, policy=policy), x, weights)[0].sum(dtype=jnp.float32)

    sizes = [(1, 3), (1, 1), (1, 4), (4, 1)]
    weights = [jax.ShapeDtypeStruct((LAYERS, WIDTH * rows, WIDTH * columns), jnp.bfloat16) for rows, columns in sizes]
    x = jax.ShapeDtypeStruct((BATCH, TOKENS, WIDTH), jnp.bfloat16)
    memory = jax.jit(jax.grad(loss)).lower(weights, x).compile().memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    print(f"| {name} | {peak // MIB:,} MiB | {memory.host_temp_size_in_bytes // MIB:,} MiB |")


if __name__ == "__main__":
    print("| Saved for the backward pass | Peak on the card | On the host |\n| --- | --- | --- |")
    for name, policy in POLICIES.items():
        report(name, policy)
