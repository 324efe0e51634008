"""Answers a question with SmolLM2-135M-Instruct: the prompt in one pass, then a `while` loop over a KV cache.

    pip install huggingface_hub safetensors 'tokenizers>=1'
    JAX_PLATFORMS=ferrox python examples/chat.py "Why is the sky blue?" --check

The first run downloads the weights, about 270 MB. The layers are scanned, and their caches are stacked in one array.
"""

import argparse
import dataclasses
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
# Keys and values, each [layers, positions, key heads, head size].
Cache = tuple[jax.Array, jax.Array]

# What the model's chat template makes of one question.
TEMPLATE = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of `config.json` that are needed."""

    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    hidden_size: int
    max_position_embeddings: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def normalize(config: Config, scale: jax.Array, x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + config.rms_norm_eps)).astype(
        x.dtype
    ) * scale


def rotate(config: Config, x: jax.Array, positions: jax.Array) -> jax.Array:
    """The rotary embedding of [tokens, heads, head size]."""
    angles = positions[:, None, None] * config.rope_theta ** -np.linspace(0, 1, config.head_size // 2, endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


def forward(
    config: Config, weights: Weights, tokens: jax.Array, start: jax.Array | int, cache: Cache
) -> tuple[jax.Array, Cache]:
    """The logits of the token after `tokens`, which stand at positions from `start`, and the cache with them in it."""
    positions = start + jnp.arange(len(tokens))
    visible = jnp.arange(cache[0].shape[1]) <= positions[:, None]

    def layer(x: jax.Array, scanned: tuple[Weights, Cache]) -> tuple[jax.Array, Cache]:
        own, (keys, values) = scanned
        h = normalize(config, own["input_layernorm"], x)
        query, key, value = (
            (h @ own[f"self_attn.{name}_proj"].T).reshape(len(x), -1, config.head_size) for name in "qkv"
        )
        keys = jax.lax.dynamic_update_slice_in_dim(keys, rotate(config, key, positions), start, axis=0)
        values = jax.lax.dynamic_update_slice_in_dim(values, value, start, axis=0)
        attended = jax.nn.dot_product_attention(rotate(config, query, positions), keys, values, mask=visible[None])
        x += attended.reshape(x.shape) @ own["self_attn.o_proj"].T
        h = normalize(config, own["post_attention_layernorm"], x)
        x += (jax.nn.silu(h @ own["mlp.gate_proj"].T) * (h @ own["mlp.up_proj"].T)) @ own["mlp.down_proj"].T
        return x, (keys, values)

    x, cache = jax.lax.scan(layer, weights["embedding"][tokens], (weights["layers"], cache))
    last = normalize(config, weights["norm"], x[-1])
    return jnp.matmul(weights["embedding"], last, preferred_element_type=jnp.float32), cache


@functools.partial(jax.jit, static_argnames=("config", "most", "temperature", "top_k"))
def generate(
    weights: Weights, prompt: jax.Array, seed: int, *, config: Config, most: int, temperature: float, top_k: int
) -> tuple[jax.Array, jax.Array]:
    """Room for `most` tokens, and how many of them make the answer."""

    def choose(logits: jax.Array, count: jax.Array | int) -> jax.Array:
        if temperature == 0:
            return logits.argmax()
        best, tokens = jax.lax.top_k(logits, min(top_k, len(logits)))
        return tokens[jax.random.categorical(jax.random.fold_in(jax.random.key(seed), count), best / temperature)]

    def goes_on(state: tuple[jax.Array, jax.Array, Cache]) -> jax.Array:
        tokens, count, _ = state
        return (count < most) & (tokens[count - 1] != config.eos_token_id)

    def step(state: tuple[jax.Array, jax.Array, Cache]) -> tuple[jax.Array, jax.Array, Cache]:
        tokens, count, cache = state
        logits, cache = forward(config, weights, tokens[count - 1, None], len(prompt) + count - 1, cache)
        return tokens.at[count].set(choose(logits, count)), count + 1, cache

    shape = config.num_hidden_layers, len(prompt) + most, config.num_key_value_heads, config.head_size
    empty = jnp.zeros(shape, weights["embedding"].dtype)
    logits, cache = forward(config, weights, prompt, 0, (empty, empty))
    tokens, count, _ = jax.lax.while_loop(goes_on, step, (jnp.full(most, choose(logits, 0)), jnp.int32(1), cache))
    return tokens, count


def load(folder: Path, dtype: Any) -> tuple[Config, Weights]:
    entries = json.loads((folder / "config.json").read_text())
    config = Config(**{field.name: entries[field.name] for field in dataclasses.fields(Config)})
    stored = {
        name.removeprefix("model.").removesuffix(".weight"): x.astype(dtype)
        for name, x in load_file(folder / "model.safetensors").items()
    }
    names = [name.removeprefix("layers.0.") for name in stored if name.startswith("layers.0.")]
    layers = {name: np.stack([stored[f"layers.{i}.{name}"] for i in range(config.num_hidden_layers)]) for name in names}
    return config, {"embedding": stored["embed_tokens"], "layers": layers, "norm": stored["norm"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token")
    parser.add_argument("--top-k", type=int, default=50, help="how many of the likeliest tokens are drawn from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a SmolLM2's name, or its folder"
    )
    parser.add_argument("--check", action="store_true", help="compare the tokens, in f32, with JAX's own CPU back end")
    options = parser.parse_args()
    if options.top_k < 1 or options.temperature < 0:
        parser.error("--top-k must be at least 1, and --temperature at least 0")

    folder = Path(options.model)
    if not folder.is_dir():
        files = ["config.json", "model.safetensors", "tokenizer.json"]
        folder = Path(snapshot_download(options.model, allow_patterns=files))
    # Two back ends round bf16 differently, which could tip a close choice the other way. So could a GPU's TF32.
    config, weights = load(folder, np.float32 if options.check else jnp.bfloat16)
    precision = "highest" if options.check else "default"
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    prompt = np.int32(tokenizer.encode(TEMPLATE.format(options.question)).ids)
    if not 1 <= options.tokens <= (room := config.max_position_embeddings - len(prompt)):
        parser.error(f"--tokens must be at least 1, and the question leaves room for {max(room, 0)}")
    settings = {"config": config, "most": options.tokens, "temperature": options.temperature, "top_k": options.top_k}

    def run(device: Any) -> list[int]:
        arguments = jax.block_until_ready(jax.device_put((weights, prompt, options.seed), device))
        start = time.perf_counter()
        program = generate.lower(*arguments, **settings).compile()
        compiled = time.perf_counter()
        tokens, count = jax.device_get(program(*arguments))
        rate = count / (time.perf_counter() - compiled)
        print(f"{device.platform}: compiled in {compiled - start:.2f} s, {rate:.1f} tokens/s", file=sys.stderr)
        return tokens[:count].tolist()

    with jax.default_matmul_precision(precision):
        tokens = run(jax.devices()[0])
        print(tokenizer.decode(tokens))
        if options.check:
            if (expected := run(jax.devices("cpu")[0])) != tokens:
                sys.exit(f"JAX's CPU back end gives other tokens: {tokenizer.decode(expected)!r}")
            print(f"All {len(tokens)} tokens are those of JAX's CPU back end.")


if __name__ == "__main__":
    main()
