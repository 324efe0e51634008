"""The benchmarks' workloads at their small size, compared with JAX's own CPU back end."""

import importlib
from pathlib import Path

import jax
import pytest
from support import owner

pytestmark = pytest.mark.kernels

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


@pytest.mark.parametrize("name", sorted(path.stem for path in BENCHMARKS.glob("workloads/[!_]*.py")))
def test_a_workload_agrees_with_xla(name, monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.syspath_prepend(BENCHMARKS / "workloads")
    compare, workload = map(importlib.import_module, ("compare", name))
    function, arguments = workload.build("small")
    results = [jax.jit(function)(*jax.device_put(arguments, jax.devices(each)[0])) for each in ("ferrox", "cpu")]
    ours, theirs = map(jax.tree.leaves, results)
    assert (owner(ours[0]), owner(theirs[0])) == ("ferrox", "xla")
    assert compare.distance(compare.sample(ours), compare.sample(theirs)) <= workload.TOLERANCE
