"""Registration and settings, each in a process of its own."""

import os
from pathlib import Path

import pytest
from support import output_of, run_python

pytestmark = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device")

SHOW_DEVICE = "import jax; print(jax.devices()[0].platform, jax.devices()[0].device_kind)"


@pytest.mark.parametrize("platforms", [None, "cpu"])
def test_changes_nothing_unless_named(platforms):
    done = run_python(
        """
        import sys, jax
        platforms = jax.config.jax_platforms
        assert jax.default_backend() != "ferrox" and jax.config.jax_platforms == platforms
        assert {name for name in sys.modules if name.startswith("ferrox")} == {"ferrox", "ferrox._plugin"}
        assert "ferrox/_native" not in open("/proc/self/maps").read()
        """,
        JAX_PLATFORMS=platforms,
    )
    assert done.returncode == 0, done.stderr


def test_starts_in_silence_when_named_in_the_configuration():
    code = f"import jax; jax.config.update('jax_platforms', 'ferrox'); {SHOW_DEVICE}"
    done = run_python(code, JAX_PLATFORMS=None, FERROX_DEVICE="sim")
    assert (done.stdout, done.stderr) == ("gpu sim\n", "")


def test_auto_takes_the_cpu_when_no_gpu_is_visible():
    assert run_python(SHOW_DEVICE, FERROX_DEVICE="auto", CUDA_VISIBLE_DEVICES="").stdout == "ferrox cpu\n"


@pytest.mark.parametrize(("device", "cause"), [("cuda", "NVIDIA driver"), ("gpu", "must be auto, cuda, cpu or sim")])
def test_an_unusable_device_is_an_error(device, cause):
    done = run_python(SHOW_DEVICE, FERROX_DEVICE=device, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert cause in done.stderr


def test_starts_without_importing_the_features_that_it_patches():
    code = """
    import sys, jax
    jax.numpy.ones(3) + 1
    print([name for name in sys.modules if any(part in name for part in ("checkify", "pallas.pallas_call", "sparse."))])
    """
    assert output_of(code) == "[]\n"


def test_dump_holds_every_stage(tmp_path):
    code = "import jax, numpy as np; jax.jit(jax.lax.exp)(np.ones(4, np.float32)).block_until_ready()"
    done = run_python(code, FERROX_DEVICE="sim", FERROX_DUMP=str(tmp_path))
    assert done.returncode == 0, done.stderr
    (folder,) = tmp_path.iterdir()
    assert (folder / "input.mlirbc").read_bytes().startswith(b"ML\xefR")
    assert "exponential" in (folder / "ir.txt").read_text()
    assert "kernel exponential" in (folder / "thunks.txt").read_text()
    assert [".entry" in ptx.read_text() for ptx in folder.glob("*.ptx")] == [True]


def test_exits_cleanly_with_work_in_flight():
    done = run_python(
        """
        import jax, numpy as np
        spin = jax.jit(lambda x: jax.lax.fori_loop(0, 2000, lambda _, v: jax.numpy.tanh(v @ v), x))
        result = spin(spin(np.full((256, 256), 0.01, np.float32)))
        result.copy_to_host_async()
        """
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_the_demo_learns():
    demo = Path(__file__).parent.parent / "examples" / "train_transformer.py"
    done = run_python(
        f"import runpy, sys; sys.argv[1:] = ['--steps=60']; runpy.run_path({str(demo)!r}, None, '__main__')"
    )
    assert done.returncode == 0, done.stderr
    losses = [float(line.split("loss")[1].split()[0]) for line in done.stdout.splitlines() if "loss" in line]
    assert losses[-1] < losses[0] / 2
