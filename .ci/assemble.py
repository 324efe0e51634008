"""Compiles every kind of kernel for several cards, holds each to the card's limits, and assembles it with $PTXAS.

With no file it takes the small workloads and the programs below.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
from jax import lax

ROOT = Path(__file__).parents[1]

# KiB for a block, from the table of compute capabilities in NVIDIA's programming guide.
SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
MOST_THREADS = 1024
ENTRY = ".visible .entry "
KERNEL = re.compile(r"^// kernel \d+\n// (\d+) threads, (\d+) bytes of shared memory\n", re.MULTILINE)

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
    functions = [lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.logistic, lax.erf, lax.sin, lax.rsqrt, lax.cbrt]
    return sum(function(x) for function in functions) + x**x + lax.atan2(x, x + 1) + lax.round(x)


def layers(x: jax.Array, first: jax.Array, second: jax.Array) -> jax.Array:
    return jnp.tanh(jnp.tanh(x @ first) @ second)


def attention(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    scores = jnp.where(jnp.tri(q.shape[1], dtype=bool), jnp.einsum("hqd,hkd->hqk", q, k), -jnp.inf)
    return jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores), v)


def attention_and_gradients(q: jax.Array, k: jax.Array, v: jax.Array, cotangent: jax.Array) -> Any:
    result, pullback = jax.vjp(attention, q, k, v)
    return result, pullback(cotangent)


def programs() -> Iterator[tuple[str, Program]]:
    for dtype in FLOATS + INTEGERS:
        yield f"arithmetic_{dtype}", (arithmetic, [array(dtype, 64, 96)])
    yield "logic", (lambda x: (x ^ x[::-1]).any(0), [array("bool", 64, 96)])
    yield "complex", (lambda x: x / x[::-1], [array("complex64", 64)])
    for dtype in ["bfloat16", "float32", "float64"]:
        yield f"maths_{dtype}", (maths, [array(dtype, 100)])
    for dtype in ["float8_e4m3fn", "bfloat16", "float16", "float32"]:
        yield f"products_{dtype}", (layers, [array(dtype, 16, 512), array(dtype, 512, 512), array(dtype, 512, 8192)])
    yield "attention_training", (attention_and_gradients, [array("bfloat16", 2, 256, 64)] * 4)
    yield "attention_wide", (attention, [array("float16", 2, 256, 128)] * 3)
    yield "attention_float32", (attention, [array("float32", 2, 256, 64)] * 3)
    yield "radix_sort", (jnp.argsort, [array("float32", 1 << 20)])
    yield "merge_sort", (lambda *keys: lax.sort(keys, num_keys=2), [array("int64", 3, 20_000)] * 2)
    yield "top_k", (lambda x: lax.top_k(x, 8), [array("bfloat16", 16, 32_000)])
    yield "cumulative_sum", (jnp.cumsum, [array("float32", 1 << 20)])
    yield "transpose", (jnp.transpose, [array("float16", 1000, 1000)])
    yield "random", (lambda key: jax.random.normal(key, (4096,), jnp.float32), [array("uint32", 2)])
    yield "many_leaves", (lambda *leaves: [2 * leaf for leaf in leaves], [array("float32", 256)] * 300)


def write_programs(folder: Path) -> Iterator[Path]:
    def write(name: str, function: Callable[..., Any], arguments: Any) -> Path:
        path = folder / f"{name}.mlir"
        path.write_text(jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text())
        return path

    sys.path.insert(0, str(ROOT / "benchmarks" / "workloads"))
    for name in WORKLOADS:
        yield write(name, *__import__(name).build("small"))
    with jax.enable_x64():
        for name, (function, arguments) in programs():
            yield write(name, function, arguments)


def run(*command: str | Path) -> str:
    """What the command prints. A warning counts as a failure."""
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode or done.stderr:
        raise RuntimeError(done.stderr[:2000])
    return done.stdout


def assemble(module: Path, card: str, folder: Path, *options: str) -> None:
    architecture = "sm_90a" if card == "sm_90" and ".target sm_90a" in module.read_text() else card
    run(os.environ["PTXAS"], f"-arch={architecture}", *options, module, "-o", folder / f"{module.stem}.{card}.cubin")


def check_program(program: Path, card: str, folder: Path) -> int:
    """Kernels with one header are assembled as one module, as the executor has them."""
    parts = KERNEL.split(run(sys.executable, "-m", "ferrox", "inspect", program, "--ptx", "--target", card))[1:]
    modules: dict[str, str] = {}
    for index, (threads, shared_bytes, text) in enumerate(zip(parts[::3], parts[1::3], parts[2::3], strict=True)):
        if int(threads) > MOST_THREADS or int(shared_bytes) > SHARED_KIB[card] << 10:
            raise RuntimeError(f"kernel {index} has {threads} threads and {shared_bytes} bytes of shared memory")
        header, entry = text.split(ENTRY)
        modules[header] = modules.get(header, header) + f"{ENTRY}k{index}_{entry}"
    if not modules:
        raise RuntimeError("there is no kernel")
    for index, text in enumerate(modules.values()):
        module = folder / f"{program.stem}.{card}.{index}.ptx"
        module.write_text(text)
        assemble(module, card, folder)
    return len(parts) // 3


def check_builtins(module: Path, card: str, folder: Path) -> int:
    """They are left unlinked, since they may call a function that the driver supplies."""
    assemble(module, card, folder, "--compile-only")
    return module.read_text().count(ENTRY)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="StableHLO programs")
    parser.add_argument("--cards", nargs="+", choices=SHARED_KIB, default=["sm_75", "sm_80", "sm_90", "sm_120"])
    options = parser.parse_args()

    failures = kernels = 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        folder, jobs = Path(scratch), {}
        builtins = sorted((ROOT / "crates/backends/cuda/src/ptx").glob("*.ptx"))
        for check, paths in [(check_builtins, builtins), (check_program, options.files or write_programs(folder))]:
            for path in paths:
                jobs |= {f"{path.stem} for {card}": pool.submit(check, path, card, folder) for card in options.cards}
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
