"""Compares a random program's results on a platform with those of XLA's CPU back end.

Integer programs must match exactly. Float programs are compared with a run in f64, within a bound that grows with the
result's sensitivity to its arguments. With several devices, the arguments get random shardings.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from .programs import Host, Program

# The relative error of one product in each mode. By default a GPU rounds f32 factors to TF32.
ROUNDING = {"int32": 0.0, "highest": 2.0**-20, "default": 2.0**-11, "bfloat16": 2.0**-8, "float16": 2.0**-11}
# How many times that error, and its effect on the result, a platform may be off by.
SLACK = 8


def reference(program: Program, seed: int) -> tuple[Host, list[float]]:
    """The results in f64, and how far from each a platform may be."""
    device, rounding, random = jax.devices("cpu")[0], ROUNDING[program.mode], np.random.default_rng(seed)
    function = jax.jit(program.function, compiler_options={"xla_backend_optimization_level": 0})

    def run(noise: float) -> Host:
        arguments = [
            np.asarray(array * random.normal(1, noise, array.shape)) if array.dtype == np.float32 else array
            for array in program.arguments
        ]
        with jax.enable_x64(rounding > 0), jax.default_device(device):
            return [np.asarray(result) for result in function(*jax.device_put(arguments, device))]

    results = run(0)
    if rounding == 0:
        return results, [0.0] * len(results)
    bounds = [
        SLACK * (rounding * max(abs(result).max(), 1) + max(abs(other - result).max() for other in disturbed))
        for result, *disturbed in zip(results, run(rounding), run(rounding), strict=True)
    ]
    return results, bounds


def placement(array: NDArray[Any], devices: Sequence[Any], random: np.random.Generator) -> Any:
    """The only device, or a sharding along random axes."""
    if len(devices) % 2 == 1:
        return devices[0]
    mesh = Mesh(np.reshape(np.array(devices), (2, -1)), ("x", "y"))
    cuts: list[tuple[str, ...]] = [()] * array.ndim
    for name in random.permutation(mesh.axis_names):
        axis = random.integers(array.ndim + 1)
        if axis < array.ndim and array.shape[axis] % math.prod(mesh.shape[cut] for cut in (*cuts[axis], name)) == 0:
            cuts[axis] += (str(name),)
    return NamedSharding(mesh, PartitionSpec(*cuts))


def excess(results: Host, expected: Host, bounds: list[float]) -> str | None:
    for at, (got, wanted, bound) in enumerate(zip(results, expected, bounds, strict=True)):
        error = abs(got.astype(np.float64) - wanted).max()
        if not error <= bound:
            return f"result {at} is off by {error:.3g}, where {bound:.3g} is allowed"
    return None


def fault(program: Program, seed: int, devices: Sequence[Any]) -> str | None:
    """What is wrong with the platform's results, if anything."""
    function = jax.jit(program.function, donate_argnums=(0,) * (seed % 2))

    def run() -> Host:
        random = np.random.default_rng(seed)
        arguments = [jax.device_put(array, placement(array, devices, random)) for array in program.arguments]
        with jax.default_matmul_precision("highest" if program.mode == "highest" else "default"):
            return [np.array(result) for result in function(*arguments)]

    # On a GPU the second call replays a graph.
    results, again = run(), run()
    if any(first.tobytes() != second.tobytes() for first, second in zip(results, again, strict=True)):
        return "the second call gave other bits"
    if excess(results, *reference(program, seed)) is None:
        return None
    # XLA miscompiles some programs too, such as that of seed 1093. Op by op it is slow, but right.
    with jax.disable_jit():
        return excess(results, *reference(program, seed))
