"""Ferrox beside NVIDIA's libraries, XLA:GPU and PyTorch, and without them."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import ferrox
import jax
import pytest
from support import run_python

pytestmark = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") != "cuda", reason="needs a GPU")

DEMO = Path(__file__).parents[1] / "examples" / "train_transformer.py"

TORCH_AND_JAX = """
    import torch, jax, numpy as np
    images, filters = np.ones((8, 64, 16, 16), np.float32), np.ones((64, 64, 3, 3), np.float32)
    for _ in range(2):
        theirs = torch.nn.functional.conv2d(torch.tensor(images).cuda(), torch.tensor(filters).cuda())
        ours = jax.lax.conv(images, filters, (1, 1), "VALID")
    is_loaded = "ferrox/_native" in open("/proc/self/maps").read()
    print(ours.device.platform, is_loaded, ours.max(), theirs.max().item())
"""


def test_the_demo_learns_with_the_driver_alone(tmp_path):
    # A copy of this environment, less NVIDIA's wheels and JAX's plugin for them.
    for package in (jax, ferrox):
        for entry in Path(package.__file__).parents[1].iterdir():
            if (
                not entry.name.startswith(("nvidia", "jax_cuda", "jax_plugins"))
                and not (tmp_path / entry.name).exists()
            ):
                (tmp_path / entry.name).symlink_to(entry)
    code = f"""
import runpy
runpy.run_path({str(DEMO)!r}, None, "__main__")
print([name for name in ("cublas", "cudnn", "cufft", "cusolver") if name in open("/proc/self/maps").read()])
"""
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    printed = subprocess.check_output([sys.executable, "-S", "-c", code], env=environment, cwd=tmp_path, text=True)
    *_, accuracy, _, libraries = printed.splitlines()
    assert float(accuracy.split()[1].rstrip("%")) > 90
    if libraries != "[]":
        pytest.skip(f"the system has {libraries}")


@pytest.mark.parametrize(("platforms", "expected"), [(None, "gpu False"), ("ferrox", "gpu True")])
def test_xla_and_pytorch_work_beside_it(platforms, expected):
    if not all(map(importlib.util.find_spec, ("torch", "jax_cuda13_plugin"))):
        pytest.skip("needs PyTorch and jax[cuda13]")
    done = run_python(TORCH_AND_JAX, JAX_PLATFORMS=platforms, XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert done.stdout == f"{expected} 576.0 576.0\n", done.stderr
