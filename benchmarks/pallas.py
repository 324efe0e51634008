"""Times the Pallas kernels that JAX ships for GPUs, under Ferrox and under XLA with Triton, in one process.

JAX_PLATFORMS=ferrox,cuda XLA_PYTHON_CLIENT_PREALLOCATE=false python benchmarks/pallas.py
"""

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas.ops.gpu import attention, layer_norm, rms_norm, softmax

CALLS, ROUNDS = 20, 5

Kernel = tuple[Callable[..., Any], list[jax.ShapeDtypeStruct]]


def with_gradients(function: Callable[..., Any]) -> Callable[..., Any]:
    def both(*arguments: jax.Array) -> Any:
        result, pullback = jax.vjp(function, *arguments)
        return result, pullback(result)

    return both


def kernels() -> Iterator[tuple[str, Kernel]]:
    for shape, causal in [((8, 2048, 16, 64), False), ((2, 8192, 16, 128), True)]:
        attend = functools.partial(attention.mha, segment_ids=None, sm_scale=shape[-1] ** -0.5, causal=causal)
        heads = [jax.ShapeDtypeStruct(shape, jax.numpy.bfloat16)] * 3
        yield f"attention_{shape[-1]}", (attend, heads)
        yield f"attention_{shape[-1]}_gradients", (with_gradients(attend), heads)
    for dtype, size in [("bfloat16", 4096), ("float32", 768)]:
        rows, scales = jax.ShapeDtypeStruct((8, 2048, size), dtype), jax.ShapeDtypeStruct((size,), dtype)
        for norm in (layer_norm.layer_norm, rms_norm.rms_norm):
            yield f"{norm.__name__}_{size}", (norm, [rows, scales, scales])
            yield f"{norm.__name__}_{size}_gradients", (with_gradients(norm), [rows, scales, scales])
        yield f"softmax_{size}", (softmax.softmax, [rows])


def measure(function: Callable[..., Any], hosts: Sequence[Any], platform: str) -> tuple[float, list[Any]]:
    """The microseconds of a call in the best round, and the results."""
    device = jax.devices(platform)[0]
    with jax.default_device(device):
        arguments = jax.device_put(hosts, device)
        compiled, seconds = jax.jit(function).lower(*arguments).compile(), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for _ in range(CALLS):
            results = compiled(*arguments)
        jax.block_until_ready(results)
        seconds.append(time.perf_counter() - start)
    return 1e6 * min(seconds) / CALLS, [np.asarray(leaf, np.float32) for leaf in jax.tree.leaves(results)]


def main() -> None:
    print("| Kernel | Ferrox, µs | Triton, µs | Ferrox over Triton | Difference |\n| --- | --- | --- | --- | --- |")
    rng = np.random.default_rng(0)
    for name, (function, types) in kernels():
        hosts = [rng.standard_normal(ty.shape, np.float32).astype(ty.dtype) for ty in types]
        (ours, results), (theirs, expected) = (measure(function, hosts, platform) for platform in ("ferrox", "cuda"))
        difference = max(abs(a - b).max() / abs(b).max() for a, b in zip(results, expected, strict=True))
        print(f"| {name} | {ours:.0f} | {theirs:.0f} | {ours / theirs:.2f} | {difference:.0e} |", flush=True)


if __name__ == "__main__":
    main()
