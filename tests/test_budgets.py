"""What each workload compiles to at its full size for an H200, which needs no GPU.

`python tests/test_budgets.py` prints a new table, with a little room above today's figures.
"""

import importlib
import math
import os
import re
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from command import ferrox

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device"),
]

WORKLOADS = Path(__file__).parents[1] / "benchmarks" / "workloads"

# The most launches (in the program's text, so a loop's count once), distinct kernels, and MiB of planned memory.
BUDGETS = {
    "attention": (13, 13, 276),
    "gnn_scatter": (118, 49, 1208),
    "gpt2_train": (388, 86, 7355),
    "hmc": (49, 24, 24),
    "kalman": (4, 4, 1),
    "llama_decode": (323, 30, 1063),
    "lstm_scan": (23, 15, 530),
    "mlp_train": (25, 21, 20),
    "nbody": (13, 6, 2),
    "norm_softmax": (6, 6, 1093),
    "ode_adaptive": (3, 3, 5),
    "resnet_train": (261, 146, 1393),
    "sort_topk": (29, 23, 67),
    # Tiles overlap, so a pass of several steps cannot write its fields in place.
    "stencil": (8, 5, 538),
}


def zeros(_, *shape, std=1.0, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


def stablehlo(name):
    """The workload's program, made without filling its arguments."""
    with mock.patch.object(sys, "path", [str(WORKLOADS), *sys.path]):
        shapes_only = {"normal": zeros, "adam_state": lambda optimizer, params: jax.eval_shape(optimizer.init, params)}
        with mock.patch.multiple(importlib.import_module("_common"), **shapes_only):
            # An import would keep the stand-ins for other tests.
            function, arguments = runpy.run_path(WORKLOADS / f"{name}.py")["build"]("full")
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
    return jax.jit(function).lower(*shapes).as_text()


def measure(name, folder):
    path = folder / f"{name}.mlir"
    path.write_text(stablehlo(name))
    thunks, ptx = (ferrox("inspect", path, "--target", "H200", *flags) for flags in ([], ["--ptx"]))
    launches = re.findall(r"^ *\d+: (?!repeat|while|conditional)", thunks, re.MULTILINE)
    sizes = re.findall(r"^a\d+: .*, (\d+) bytes", thunks, re.MULTILINE)
    return len(launches), ptx.count(".entry"), sum(map(int, sizes)) / 2**20


def names():
    return sorted(path.stem for path in WORKLOADS.glob("[!_]*.py"))


@pytest.mark.parametrize("name", names())
def test_a_workload_stays_within_its_budget(name, tmp_path):
    for what, figure, most in zip(["launches", "kernels", "MiB"], measure(name, tmp_path), BUDGETS[name], strict=True):
        assert 0 < figure <= most, f"{name} has {figure} {what}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for workload in names():
            print(
                f'    "{workload}": {tuple(math.ceil(1.05 * figure) for figure in measure(workload, Path(scratch)))},'
            )
