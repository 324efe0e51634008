#!/usr/bin/env python3
"""Shard two models in several ways, check each against one device, and set its traffic beside XLA's.

    sharded.py                                  # four logical devices
    sharded.py --devices 64 --size full --plan  # on paper: nothing runs
    sharded.py --coordinator HOST:PORT --processes 2 --process 0

Traffic is what one device receives in a step, if reductions and gathers go round a ring. XLA's is read from the program
as its partitioner leaves it for CPU devices. As its GPU back end would, this merges equal collectives, and takes an
all-reduce of which a device keeps only a slice for a reduce-scatter.
"""

import argparse
import importlib
import math
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

SCHEMES = {
    "llama_nnx_train": ["fully sharded", "tensor", "sequence"],
    "moe_ragged": ["fully sharded", "tensor", "expert"],
}
# The axis along which tensor parallelism cuts each weight: the outputs of the first matmul of a pair, and the K of the
# second.
TENSOR_AXES = {"q": -1, "k": -1, "v": -1, "gate": -1, "up": -1, "out": -2, "down": -2, "embed": 0}
COLLECTIVES = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*?) ([a-z-]+)\((.*)$")


def cut_axis(scheme: str, names: str, shape: tuple[int, ...], is_data: bool) -> int | None:
    if is_data:
        return {"tensor": None, "sequence": 1}.get(scheme, 0)
    if len(shape) < 2 or "router" in names or "norm" in names or scheme == "sequence":
        return None
    if scheme == "tensor":
        return next(axis for name, axis in TENSOR_AXES.items() if f"'{name}'" in names)
    return 0 if scheme == "expert" else -2


def build(model: str, size: str, devices: int) -> tuple[Any, Any, int, float]:
    """The step, its arguments with a batch that the devices divide, how many of those are state, and the tolerance."""
    import jax

    sys.path.insert(0, str(Path(__file__).with_name("models")))
    workload = importlib.import_module(model)
    function, arguments = workload.build(size)
    state = 2 if model == "llama_nnx_train" else 1
    data = jax.tree.map(
        lambda rows: np.resize(rows, (math.lcm(len(rows), devices), *rows.shape[1:])), arguments[state:]
    )
    return function, (*arguments[:state], *data), state, workload.TOLERANCE


def sharded(function: Any, arguments: Any, state: int, scheme: str, devices: Any) -> tuple[Any, Any]:
    """The jitted step, which returns state and gradients as it takes them, and its arguments' shardings."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    def sharding(path: Any, array: Any) -> NamedSharding:
        axis, spec = (
            cut_axis(scheme, jax.tree_util.keystr(path), array.shape, path[0].idx >= state),
            [None] * array.ndim,
        )
        if axis is not None and array.shape[axis] % len(devices) == 0:
            spec[axis] = "devices"
        return NamedSharding(Mesh(np.array(devices), "devices"), PartitionSpec(*spec))

    shardings = jax.tree.map_with_path(sharding, arguments)
    results = (*shardings[:2], None) if state == 2 else (None, shardings[:2])
    return jax.jit(function, in_shardings=shardings, out_shardings=results), shardings


def inspect(lowered: Any) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        print(lowered.as_text(), file=file, flush=True)
        return subprocess.check_output(
            [sys.executable, "-m", "ferrox", "inspect", "--target=H100", file.name], text=True
        )


def bytes_of(types: str) -> int:
    arrays = re.findall(r"(?:pred|[a-z]+(\d+))\[([\d,]*)\]", types)
    return sum(int(bits or 8) // 8 * math.prod(int(size) for size in dims.split(",") if size) for bits, dims in arrays)


def xla_traffic(lowered: Any, devices: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        lowered.compile({"xla_dump_to": folder, "xla_dump_hlo_pass_re": "spmd-partitioning"})
        text = max(Path(folder).glob("*after_spmd-partitioning*")).read_text()
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*?\{\n(.*?)^\}", text, re.M | re.S))

    def received(body: str) -> Iterator[float]:
        instructions, seen = [match.groups() for line in body.splitlines() if (match := INSTRUCTION.match(line))], set()
        for name, types, op, rest in instructions:
            if op == "while":
                condition, inner = (
                    bodies[re.findall(rf"{part}=(%[\w.-]+)", rest)[0]] for part in ("condition", "body")
                )
                yield int(re.findall(r"constant\((\d+)\)", condition)[0]) * sum(received(inner))
            elif op == "call":
                yield sum(received(bodies[re.findall(r"to_apply=(%[\w.-]+)", rest)[0]]))
            elif re.fullmatch(COLLECTIVES, op) and (key := (op, types, rest.split(")")[0])) not in seen:
                seen.add(key)
                users = {
                    user for _, _, user, operands in instructions if re.search(rf"{re.escape(name)}[,)]", operands)
                }
                share = (devices - 1) / devices
                shares = {"all-reduce": share * (1 if users == {"dynamic-slice"} else 2), "collective-permute": 1}
                yield bytes_of(types) * (shares | {"reduce-scatter": devices - 1}).get(op, share)

    return sum(received(bodies[re.findall(r"^ENTRY (%\S+)", text, re.M)[0]]))


def error(results: Any, expected: Any) -> float:
    """The largest relative L2 error of the parts that this process holds."""
    import jax

    pairs = zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True)
    parts = [(shard.data, np.asarray(whole)[shard.index]) for ours, whole in pairs for shard in ours.addressable_shards]
    parts = [[np.asarray(part, np.float64) for part in pair] for pair in parts]
    return float(np.max([np.linalg.norm(a - b) / max(float(np.linalg.norm(b)), 1e-30) for a, b in parts]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--devices", type=int, default=4, help="logical devices, in one process")
    parser.add_argument("--size", choices=["small", "full"], default="small")
    parser.add_argument("--plan", action="store_true", help="print the memory and the predicted times, and run nothing")
    parser.add_argument("--only", default="", help="a regular expression for a model and a scheme")
    parser.add_argument("--coordinator", help="the address of process 0, to run with one card in each process")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process", type=int)
    cli = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "ferrox" if cli.coordinator else "ferrox,cpu"
    if not cli.coordinator:
        os.environ.update(FERROX_DEVICE_COUNT=str(cli.devices), JAX_NUM_CPU_DEVICES=str(cli.devices))
    import jax

    if cli.coordinator:
        address = cli.coordinator
        jax.distributed.initialize(address, cli.processes, cli.process, [0], coordinator_bind_address=address)
    devices, failures = jax.devices(), 0
    for model, schemes in SCHEMES.items():
        wanted = [scheme for scheme in schemes if re.search(cli.only, f"{model} {scheme}")]
        if not wanted:
            continue
        function, arguments, state, tolerance = build(model, cli.size, len(devices))
        expected = None if cli.plan else jax.jit(function)(*arguments)
        for scheme in wanted:
            step, shardings = sharded(function, arguments, state, scheme, devices)
            shapes = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), arguments)
            row = f"{model:16} {scheme:14}"
            if not cli.plan:
                placed = jax.tree.map(
                    lambda x, to: jax.make_array_from_callback(x.shape, to, x.__getitem__), arguments, shardings
                )
                off = error(step(*placed), expected)
                failures += not off <= tolerance
                row += f" error {off:.1e}{'' if off <= tolerance else ' WRONG'}"
            if not cli.coordinator:
                plan = inspect(step.lower(*shapes))
                ours = int(re.findall(r"each device receives (\d+)", plan)[0])
                on_cpus = sharded(function, arguments, state, scheme, jax.devices("cpu"))[0]
                theirs = xla_traffic(on_cpus.lower(*shapes), len(devices))
                row += f" receives {ours / 2**20:9.3f} MiB ({theirs / 2**20:9.3f}) {ours / theirs:5.2f}x"
                row += "".join(
                    f"\n    {line}" for line in re.findall(r"each device holds.*|predicted: .*", plan) if cli.plan
                )
            print(row, flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
