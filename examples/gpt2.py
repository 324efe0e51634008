"""Generates text with OpenAI's GPT-2: the prompt in one pass, then a token for each step of a scan over a KV cache.

    pip install huggingface_hub safetensors 'tokenizers>=1'
    JAX_PLATFORMS=ferrox python examples/gpt2.py "The capital of France" --check

The first run downloads the weights, about 550 MB.
"""

import argparse
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

Weights = dict[str, Any]
# For each layer, its keys and its values: [positions, heads, head size].
Cache = list[tuple[jax.Array, jax.Array]]


def normalize(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    scaled = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=1e-5)
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def dense(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def forward(weights: Weights, tokens: jax.Array, start: jax.Array | int, cache: Cache) -> tuple[jax.Array, Cache]:
    """The logits of the token after `tokens`, which stand at positions from `start`, and the cache with them in it."""
    positions = start + jnp.arange(len(tokens))
    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    updated = []
    for layer, (keys, values) in enumerate(cache):
        block = f"h.{layer}"
        projected = dense(weights, f"{block}.attn.c_attn", normalize(weights, f"{block}.ln_1", x))
        query, key, value = jnp.unstack(projected.reshape(len(tokens), 3, *keys.shape[1:]), axis=1)
        keys = jax.lax.dynamic_update_slice_in_dim(keys, key, start, axis=0)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, start, axis=0)
        updated.append((keys, values))

        visible = jnp.arange(len(keys)) <= positions[:, None]
        attended = jax.nn.dot_product_attention(query, keys, values, mask=visible[None])
        x += dense(weights, f"{block}.attn.c_proj", attended.reshape(x.shape))
        hidden = dense(weights, f"{block}.mlp.c_fc", normalize(weights, f"{block}.ln_2", x))
        x += dense(weights, f"{block}.mlp.c_proj", jax.nn.gelu(hidden))
    return weights["wte.weight"] @ normalize(weights, "ln_f", x[-1]), updated


@functools.partial(jax.jit, static_argnames=("layers", "heads", "count", "temperature"))
def generate(
    weights: Weights, prompt: jax.Array, seed: int, *, layers: int, heads: int, count: int, temperature: float
) -> jax.Array:
    def choose(logits: jax.Array, position: jax.Array | int) -> jax.Array:
        if temperature == 0:
            return logits.argmax()
        return jax.random.categorical(jax.random.fold_in(jax.random.key(seed), position), logits / temperature)

    def step(state: tuple[jax.Array, Cache], position: jax.Array) -> tuple[tuple[jax.Array, Cache], jax.Array]:
        token, cache = state
        logits, cache = forward(weights, token[None], position, cache)
        return (choose(logits, position + 1), cache), token

    length = len(prompt) + count
    empty = jnp.zeros((length, heads, weights["wte.weight"].shape[1] // heads))
    logits, cache = forward(weights, prompt, 0, [(empty, empty)] * layers)
    first = choose(logits, len(prompt))
    (last, _), tokens = jax.lax.scan(step, (first, cache), jnp.arange(len(prompt), length - 1))
    return jnp.append(tokens, last)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="Alan Turing theorized that computers would one day become")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--check", action="store_true", help="compare the tokens with those of JAX's own CPU back end")
    options = parser.parse_args()

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = np.int32(tokenizer.encode(options.prompt).ids or [config["bos_token_id"]])
    if not 1 <= options.tokens <= (room := config["n_positions"] - len(prompt)):
        parser.error(f"--tokens must be at least 1, and the prompt leaves room for {max(room, 0)}")
    stored = load_file(folder / "model.safetensors")
    # Each layer also stores its causal mask, as `attn.bias`.
    weights = {name.removeprefix("transformer."): x for name, x in stored.items() if not name.endswith(".attn.bias")}
    sizes = {"layers": config["n_layer"], "heads": config["n_head"], "count": options.tokens}

    def run(device: Any) -> list[int]:
        arguments = jax.block_until_ready(jax.device_put((weights, prompt, options.seed), device))
        start = time.perf_counter()
        program = generate.lower(*arguments, **sizes, temperature=options.temperature).compile()
        compiled = time.perf_counter()
        tokens = program(*arguments).tolist()
        rate = len(tokens) / (time.perf_counter() - compiled)
        print(f"{device.platform}: compiled in {compiled - start:.2f} s, {rate:.1f} tokens/s", file=sys.stderr)
        return tokens

    # A GPU's default, TF32, could tip a close choice the other way.
    with jax.default_matmul_precision("highest" if options.check else "default"):
        tokens = run(jax.devices()[0])
        print(tokenizer.decode(prompt.tolist() + tokens))
        if options.check:
            if (expected := run(jax.devices("cpu")[0])) != tokens:
                sys.exit(f"JAX's CPU back end gives other tokens: {tokenizer.decode(expected)!r}")
            print(f"All {len(tokens)} tokens are those of JAX's CPU back end.")


if __name__ == "__main__":
    main()
