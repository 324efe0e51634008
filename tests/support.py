"""Comparing with JAX's own CPU back end, and starting fresh processes."""

import os
import subprocess
import sys
import textwrap

import jax
import numpy as np


def random(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def owner(array):
    """Whose back end holds an array. The platform's name does not tell."""
    return "ferrox" if "ferrox" in array.device.client.platform_version else "xla"


def assert_identical(actual, expected):
    """The same type, shape and bits."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes(), f"{actual} != {expected}"


def assert_agrees_with_xla(function, *arguments, tolerance=1e-5):
    """Integers must be equal, and floats within `tolerance` of the largest in their array."""
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(function)(*arguments)
        with jax.default_device(jax.devices("cpu")[0]):
            expected = jax.jit(function)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (owner(ours), owner(theirs)) == ("ferrox", "xla")
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if not jax.dtypes.issubdtype(ours.dtype, np.inexact):
            np.testing.assert_array_equal(ours, theirs)
            continue
        ours, theirs = np.asarray(ours).astype(np.complex128), np.asarray(theirs).astype(np.complex128)
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def run_python(code, **variables):
    """Runs `code` in a new process. A variable that is None is unset."""
    environment = {name: str(value) for name, value in (os.environ | variables).items() if value is not None}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)


def output_of(code, **variables):
    """What `code` prints in a new process, which must end without an error or a warning."""
    done = run_python(code, **variables)
    assert (done.returncode, done.stderr) == (0, ""), done.stderr
    return done.stdout
