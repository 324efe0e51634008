"""Comparing a Pallas kernel with JAX's interpreter, and seeing how it was compiled."""

import os
from typing import NamedTuple

import ferrox
import jax
import numpy as np
from ferrox._scope import Kind, Scope
from jax.experimental import pallas as pl

IS_GPU = os.environ.get("FERROX_DEVICE") != "cpu"


class Plan(NamedTuple):
    results: object
    kernels: int
    remarks: list[str]


def like(array, *shape):
    return jax.ShapeDtypeStruct(shape or array.shape, array.dtype)


def plan(function, *arguments):
    """Runs the function once, and gives how many launches were of whole Pallas kernels, and the remarks on those."""
    with Scope(Kind.PROFILE) as scope:
        results = jax.block_until_ready(jax.jit(function)(*arguments))
    profile = ferrox.Profile(scope.report())
    remarks = [line for line in repr(profile).splitlines() if line.startswith("Pallas")]
    return Plan(results, sum(row.name == "pallas" for row in profile.rows), remarks)


def assert_close(actual, expected, tolerance):
    """Within `tolerance` of the largest element of each array."""
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        ours, theirs = np.asarray(ours).astype(np.float64), np.asarray(theirs).astype(np.float64)
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * np.abs(theirs).max())


def on_xla(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(function)(*map(np.asarray, arguments))


def assert_as_interpreted(kernel, outputs, *arguments, tolerance=1e-6, remark=None, **options):
    """With no `remark`, the cells must run in parallel, and on a GPU as one kernel."""
    compiled = plan(pl.pallas_call(kernel, outputs, **options), *arguments)
    assert_close(
        compiled.results, on_xla(pl.pallas_call(kernel, outputs, interpret=True, **options), *arguments), tolerance
    )
    assert [remark in line for line in compiled.remarks] == [True] if remark else compiled.remarks == [], (
        compiled.remarks
    )
    assert compiled.kernels == (IS_GPU and "not one kernel" not in "".join(compiled.remarks))
