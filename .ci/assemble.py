"""Compiles every kind of kernel for several cards, holds each to the card's limits, and assembles it with $PTXAS.

With no file it takes the small workloads, JAX's Pallas kernels and the programs below.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="ferrox", FERROX_DEVICE="sim")

import jax
import jax.numpy as jnp
from jax import lax

ROOT = Path(__file__).parents[1]

# KiB for a block, from the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
USUAL_CARDS = ["sm_75", "sm_80", "sm_90", "sm_120"]
TENSOR_CORE_CARDS = ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120"]
MOST_THREADS = 1024
ENTRY = ".visible .entry "
KERNEL = re.compile(r"^// kernel \d+\n// (\d+) threads, (\d+) bytes of shared memory\n", re.MULTILINE)
# Only a pipelined matmul has barrier objects.
PIPELINE = "mbarrier.init"
# What a pipelined kernel may spill; on other cards, nothing. In relocatable code for sm_8x, `bar.warp.sync` is a call,
# around which ptxas saves up to 188 bytes. For sm_100 it spills up to 60, nearly all in kernels for fp8.
SPILLED_BYTES = {"sm_80": 256, "sm_86": 256, "sm_89": 256, "sm_100": 128}
# What attention may spill besides. It gives up a few words to keep one more block on each multiprocessor, and on sm_80
# the kernel for dK and dV spills 396 bytes with heads of 128.
SPILLED_BY_ATTENTION = {"sm_80": 160, "sm_90": 32, "sm_120": 32}
SPILLS = re.compile(r"Function properties for (\w+)\n.*?(\d+) bytes spill stores")

FLOATS = ["float4_e2m1fn", "float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "float32", "float64"]
INTEGERS = ["int4", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
WORKLOADS = ["gnn_scatter", "kalman", "lstm_scan", "mlp_train", "nbody", "norm_softmax", "ode_adaptive", "stencil"]

Program = tuple[Callable[..., Any], list[Any]]


def array(dtype: str, *shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


def arithmetic(x: jax.Array) -> jax.Array:
    y = lax.max(x * x + x, lax.div(x, x[::-1]))
    return lax.reduce_max(lax.select(y < x, x, y), [1])


def maths(x: jax.Array) -> jax.Array:
    functions = [lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.logistic, lax.erf, lax.erfc, lax.sin]
    functions += [lax.rsqrt, lax.cbrt]
    return sum(function(x) for function in functions) + x**x + lax.atan2(x, x + 1) + lax.round(x)


def layers(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.tanh(jnp.tanh(x @ first) @ second)


def decoder(x: jax.Array, words: jax.Array, scales: jax.Array, int8: jax.Array) -> jax.Array:
    """A norm in a prologue, pipelined loads of packed and of 8-bit weights, and a small kernel that prefetches."""
    nibbles = (words[:, None] >> jnp.arange(0, 32, 4, dtype=words.dtype)[:, None]) & 15
    int4 = nibbles.reshape(len(scales), -1, words.shape[1]).astype(x.dtype) * scales[:, None]
    hidden = (x / jnp.abs(x).max(-1, keepdims=True)) @ int4.reshape(x.shape[1], -1)
    return lax.optimization_barrier(jnp.flip(lax.optimization_barrier(hidden))) @ int8.astype(x.dtype)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), jnp.einsum("hqd,hkd->hqk", q, k), -jnp.inf)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores), v)


def attention_and_gradients(q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array) -> Any:
    result, pullback = jax.vjp(attention, q, k, v)
    return result, pullback(cotangent)


def wide(x: jax.Array, w: jax.Array) -> jax.Array:
    return jnp.matmul(x, w, preferred_element_type=jnp.int32 if x.dtype == jnp.int8 else jnp.float32)


def swiglu(x: jax.Array, w: jax.Array) -> jax.Array:
    gate, value = jnp.split(x @ w, 2, -1)
    return jax.nn.silu(gate) * value


def hidden_gradient(dy: jax.Array, w: jax.Array, before: jax.Array) -> Any:
    (gradient,) = jax.vjp(jax.nn.gelu, before)[1](dy @ w.T)
    return gradient, gradient.sum(0)


def rotary(x: jax.Array, w: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    first, second = jnp.split((x @ w).reshape(len(x), -1, 128), 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def int4_layer(x: jax.Array, packed: jax.Array, zeros: jax.Array, scales: jax.Array) -> jax.Array:
    fields = (packed >> jnp.arange(0, 32, 4, dtype=packed.dtype)[:, None]) & 15
    grouped = fields.astype(x.dtype).reshape(len(scales), -1, packed.shape[-1])
    return x @ ((grouped - zeros) * scales).reshape(x.shape[1], -1)


def large_matmuls() -> Iterator[tuple[str, Program]]:
    """Each has a pipelined kernel on sm_90."""
    x, w, y = array("bfloat16", 8192, 1024), array("bfloat16", 1024, 4096), array("bfloat16", 8192, 4096)
    yield "gelu", (lambda x, w, bias: jax.nn.gelu(x @ w + bias), [x, w, array("bfloat16", 4096)])
    yield "swiglu", (swiglu, [x, w])
    yield "bias_gradient", (hidden_gradient, [x, array("bfloat16", 4096, 1024), y])
    yield "log_sum_exp", (lambda x, w: jax.nn.logsumexp(wide(x, w), 1), [x, w])
    yield "argmax", (lambda x, w: wide(x, w).argmax(1), [x, w])
    yield "rotary", (rotary, [x, w, *[array("bfloat16", 8192, 1, 64)] * 2])
    yield "symmetric", (lambda x: jnp.abs(x @ x.T), [x])
    adapter = [array("bfloat16", 8192, 16), array("bfloat16", 16, 4096)]
    yield "lora", (lambda x, w, u, v: x @ w + u @ v, [x, w, *adapter])
    yield (
        "int8_weights",
        (lambda x, w: x @ w.astype(x.dtype), [array("bfloat16", 128, 4096), array("int8", 4096, 8192)]),
    )
    yield "int8_weights_of_many_rows", (lambda x, w: x @ w.astype(x.dtype), [x, array("int8", *w.shape)])
    groups = array("bfloat16", 32, 1, 14336)
    yield "int4_weights", (int4_layer, [array("bfloat16", 256, 4096), array("int32", 512, 1, 14336), groups, groups])
    # The last of its four instructions has only zeros as its operand.
    patches = [array("bfloat16", 401408, 48), array("float32", 48, 96)]
    yield "raw_with_a_short_k", (lambda x, w: x @ w.astype(x.dtype) + 1, patches)
    yield "tf32_raw", (lambda x, w: jax.nn.relu(x @ w), [array("float32", 4096, 4096)] * 2)
    for dtype in ["bfloat16", "float32"]:
        yield f"chain_{dtype}", (layers, [array(dtype, 1 << 20, 64), *[array(dtype, 64, 64)] * 2])


def pipelined_matmuls() -> Iterator[tuple[str, Program]]:
    """Each has a pipelined kernel on every card with tensor cores, since no library call can take its place."""
    x, sizes, rows = array("int8", 4096, 1024), array("int32", 8), array("int32", 8192)
    yield "int8_copied", (lambda x, w: wide(x, w.T), [x, x])
    yield "int8_transposed", (wide, [array("int8", 64, 200, 1024), array("int8", 64, 1024, 200)])
    yield "int8_unaligned", (wide, [array("int8", 64, 201, 1023), array("int8", 64, 1023, 203)])
    for dtype in ["float8_e4m3fn", "bfloat16", "float16", "float32"]:
        x, w = array(dtype, 8192, 1024), array(dtype, 8, 1024, 2048)
        yield f"ragged_rows_{dtype}", (ragged_rows, [x, w, sizes])
        yield f"ragged_k_{dtype}", (ragged_k, [x, array(dtype, 8192, 2048), sizes])
    x, w = array("bfloat16", 2048, 1024), array("bfloat16", 8, 1024, 256)
    yield "ragged_gathered", (lambda x, rows, w, sizes: ragged_rows(x[rows], w, sizes), [x, rows, w, sizes])
    yield (
        "ragged_computed",
        (lambda x, w, sizes: ragged_rows(x, w.astype(x.dtype), sizes), [x, array("int8", *w.shape), sizes]),
    )


def ragged_rows(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    return lax.ragged_dot(x, w, sizes, preferred_element_type=jnp.float32)


def ragged_k(x: jax.Array, y: jax.Array, sizes: jax.Array) -> jax.Array:
    axes = lax.RaggedDotDimensionNumbers((([0], [0]), ([], [])), [0], [])
    return lax.ragged_dot_general(x, y, sizes, axes, preferred_element_type=jnp.float32)


def convolution_and_gradients(image: jax.Array, kernel: jax.Array) -> Any:
    def layer(image: jax.Array, kernel: jax.Array) -> jax.Array:
        groups, layouts = image.shape[-1] // kernel.shape[-2], ("NHWC", "HWIO", "NHWC")
        return jnp.tanh(lax.conv_general_dilated(image, kernel, (1, 1), "SAME", None, None, layouts, groups))

    result, pull_back = jax.vjp(layer, image, kernel)
    return result, pull_back(result)


def programs() -> Iterator[tuple[str, Program]]:
    for dtype in FLOATS + INTEGERS:
        yield f"arithmetic_{dtype}", (arithmetic, [array(dtype, 64, 96)])
    yield "logic", (lambda x: (x ^ x[::-1]).any(0), [array("bool", 64, 96)])
    yield "complex", (lambda x: x / x[::-1], [array("complex64", 64)])
    for dtype in ["bfloat16", "float32", "float64"]:
        yield f"maths_{dtype}", (maths, [array(dtype, 100)])
    for dtype in ["float8_e4m3fn", "bfloat16", "float16", "float32"]:
        yield f"products_{dtype}", (layers, [array(dtype, 16, 512), array(dtype, 512, 512), array(dtype, 512, 8192)])
    weights = [array("int32", 512, 8192), array("bfloat16", 32, 8192), array("int8", 8192, 4096)]
    yield "decoder", (decoder, [array("bfloat16", 1, 4096), *weights])
    yield "attention_training", (attention_and_gradients, [array("bfloat16", 2, 256, 64)] * 4)
    yield "attention_single_pass", (attention_and_gradients, [array("bfloat16", 32, 8192, 128)] * 4)
    yield "attention_short", (attention_and_gradients, [array("bfloat16", 4096, 49, 32)] * 4)
    yield "attention_wide", (attention, [array("float16", 2, 256, 128)] * 3)
    yield "attention_float32", (attention, [array("float32", 2, 256, 64)] * 3)
    yield "radix_sort", (jnp.argsort, [array("float32", 1 << 20)])
    yield "merge_sort", (lambda *keys: lax.sort(keys, num_keys=2), [array("int64", 3, 20_000)] * 2)
    yield "top_k", (lambda x: lax.top_k(x, 8), [array("bfloat16", 16, 32_000)])
    yield "cumulative_sum", (jnp.cumsum, [array("float32", 1 << 20)])
    yield (
        "small_solve",
        (lambda a: jnp.linalg.qr(jnp.linalg.solve(jnp.linalg.cholesky(a), a)), [array("float32", 64, 12, 12)]),
    )
    yield "fourier", (lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x) ** 2), [array("float32", 4, 360, 512)])
    yield "long_fourier", (jnp.fft.fft, [array("complex128", 4, 2048)])
    for dtype in ["bfloat16", "float32"]:
        yield (
            f"convolution_{dtype}",
            (convolution_and_gradients, [array(dtype, 64, 30, 30, 32), array(dtype, 3, 3, 32, 32)]),
        )
    yield "depthwise", (convolution_and_gradients, [array("bfloat16", 64, 30, 30, 32), array("bfloat16", 7, 7, 1, 32)])
    yield "transpose", (jnp.transpose, [array("float16", 1000, 1000)])
    yield "random", (lambda key: jax.random.normal(key, (4096,), jnp.float32), [array("uint32", 2)])
    yield "many_leaves", (lambda *leaves: [2 * leaf for leaf in leaves], [array("float32", 256)] * 300)


def write_programs(folder: Path) -> Iterator[tuple[Path, Collection[str]]]:
    """Each program, and the cards on which it must have a pipelined kernel. If there are any, it is for those alone."""

    def write(name: str, function: Callable[..., Any], arguments: Any) -> Path:
        path = folder / f"{name}.mlir"
        path.write_text(jax.jit(function).lower(*arguments).as_text())
        return path

    sys.path[:0] = [str(ROOT / "benchmarks"), str(ROOT / "benchmarks" / "workloads")]
    for name, (function, arguments) in __import__("pallas").kernels():
        yield write(f"pallas_{name}", function, arguments), []
    for name in WORKLOADS:
        yield write(name, *__import__(name).build("small")), []
    with jax.enable_x64():
        for name, (function, arguments) in programs():
            yield write(name, function, arguments), []
    for matmuls, cards in [(large_matmuls(), ["sm_90"]), (pipelined_matmuls(), TENSOR_CORE_CARDS)]:
        for name, (function, arguments) in matmuls:
            yield write(name, function, arguments), cards


def run(*command: str | Path) -> str:
    """What the command prints. A warning counts as a failure."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or done.stderr:
        raise RuntimeError(done.stderr[:2000])
    return done.stdout


def assemble(module: Path, card: str, folder: Path) -> dict[str, int]:
    """The bytes that each kernel spills. The driver's linker asks for relocatable code, so this does too."""
    architecture = "sm_90a" if card == "sm_90" and ".target sm_90a" in module.read_text() else card
    cubin = folder / f"{module.stem}.{card}.cubin"
    command = [
        os.environ["PTXAS"],
        f"-arch={architecture}",
        "--compile-only",
        "--verbose",
        str(module),
        "-o",
        str(cubin),
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    # ptxas only notes that it has made `wgmma` wait for each matmul, which ends the overlap that a kernel is built for.
    notes = [
        line for line in done.stderr.splitlines() if "serialized" in line or not line.startswith(("ptxas info", " "))
    ]
    if done.returncode or notes:
        raise RuntimeError("\n".join(notes)[:2000])
    return {name: int(count) for name, count in SPILLS.findall(done.stderr)}


def check_program(program: Path, card: str, folder: Path, must_pipeline: bool) -> int:
    """Kernels with one header are assembled as one module, as the executor has them."""
    parts = KERNEL.split(run(sys.executable, "-m", "ferrox", "inspect", program, "--ptx", "--target", card))[1:]
    modules: dict[str, str] = {}
    pipelined, spills = [], {}
    for index, (threads, shared_bytes, text) in enumerate(zip(parts[::3], parts[1::3], parts[2::3], strict=True)):
        if int(threads) > MOST_THREADS or int(shared_bytes) > SHARED_KIB[card] << 10:
            raise RuntimeError(f"kernel {index} has {threads} threads and {shared_bytes} bytes of shared memory")
        header, entry = text.split(ENTRY)
        modules[header] = modules.get(header, header) + f"{ENTRY}k{index}_{entry}"
        if PIPELINE in entry:
            pipelined.append(f"k{index}_{entry.split('(')[0]}")
    if not modules or (must_pipeline and not pipelined):
        raise RuntimeError("there is no pipelined kernel" if modules else "there is no kernel")
    for index, text in enumerate(modules.values()):
        module = folder / f"{program.stem}.{card}.{index}.ptx"
        module.write_text(text)
        spills |= assemble(module, card, folder)
    for name in pipelined:
        if spills[name] > SPILLED_BYTES.get(card, 0) + SPILLED_BY_ATTENTION.get(card, 0) * ("attention" in name):
            raise RuntimeError(f"{name} spills {spills[name]} bytes")
    return len(parts) // 3


def check_builtins(module: Path, card: str, folder: Path) -> int:
    assemble(module, card, folder)
    return module.read_text().count(ENTRY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="StableHLO programs")
    parser.add_argument("--cards", nargs="+", choices=SHARED_KIB)
    options = parser.parse_args()

    failures = kernels = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder, jobs = Path(scratch), {}
        cards = options.cards or USUAL_CARDS
        for path in sorted((ROOT / "crates/backends/cuda/src/ptx").glob("*.ptx")):
            jobs |= {f"{path.stem} for {card}": pool.submit(check_builtins, path, card, folder) for card in cards}
        for path, own_cards in [(path, []) for path in options.files] or write_programs(folder):
            for card in [card for card in own_cards if card in (options.cards or own_cards)] if own_cards else cards:
                jobs[f"{path.stem} for {card}"] = pool.submit(check_program, path, card, folder, bool(own_cards))
        for name, job in jobs.items():
            try:
                kernels += job.result()
            except RuntimeError as error:
                failures += 1
                print(f"{name}: {error}")
    print(f"{kernels} passed, {failures} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
