"""The cache on disk, as one process after another sees it."""

import os
import re

import numpy as np
import pytest
from command import failure, ferrox

pytestmark = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device")

# Only a program that takes a while to compile is kept.
STEPS = 4000


def chain(path, op):
    """Writes a program that applies `op` to its running result and 1, again and again, starting at 1."""
    steps = [f"%{step + 1} = stablehlo.{op} %{step}, %x : tensor<i32>" for step in range(STEPS)]
    first = ["%x = stablehlo.convert %flag : (tensor<i1>) -> tensor<i32>", "%0 = stablehlo.abs %x : tensor<i32>"]
    body = "\n".join([*first, *steps, f"return %{STEPS} : tensor<i32>"])
    path.write_text(f"func.func @main(%flag: tensor<i1>) -> tensor<i32> {{\n{body}\n}}")


@pytest.fixture
def run(tmp_path):
    """Runs the chain of an op in a new process, whose cache is in `tmp_path`, and gives the result."""
    np.save(tmp_path / "flag.npy", np.True_)

    def run(op="add", **variables):
        chain(tmp_path / "chain.mlir", op)
        variables = {"FERROX_CACHE": "", "XDG_CACHE_HOME": str(tmp_path)} | variables
        return int(re.findall(r"-?\d+", ferrox("run", tmp_path / "chain.mlir", tmp_path / "flag.npy", **variables))[-1])

    return run


def entries(tmp_path):
    """The identity of each file, which changes when it is written again."""
    return {path: path.stat().st_ino for path in tmp_path.glob("ferrox/*.ferrox-entry")}


def test_a_second_process_uses_what_the_first_left_and_a_changed_program_does_not(run, tmp_path):
    assert run() == 1 + STEPS
    first = entries(tmp_path)
    for path in first:
        os.utime(path, (0, 0))
    assert run() == 1 + STEPS
    assert first and entries(tmp_path) == first and all(path.stat().st_mtime > 0 for path in first)
    assert run("subtract") == 1 - STEPS
    assert entries(tmp_path).keys() > first.keys()


def test_a_damaged_entry_is_rebuilt(run, tmp_path):
    run()
    for path in entries(tmp_path):
        path.write_bytes(path.read_bytes()[:20])
    assert run() == 1 + STEPS
    assert min(path.stat().st_size for path in entries(tmp_path)) > 20


def test_a_dump_compiles_again(run, tmp_path):
    run()
    run(FERROX_DUMP=str(tmp_path / "dump"))
    assert list(tmp_path.glob("dump/*/thunks.txt"))


def test_a_cache_that_is_off_or_cannot_be_written_changes_nothing(run, tmp_path):
    assert run(FERROX_CACHE="0") == run(FERROX_CACHE=str(tmp_path / "flag.npy" / "cache")) == 1 + STEPS
    assert not entries(tmp_path)


def test_the_command_shows_and_clears_it(run, tmp_path):
    run()
    folder = str(tmp_path / "ferrox")
    shown = ferrox("cache", FERROX_CACHE=folder, FERROX_CACHE_MIB="64")
    assert re.fullmatch(rf"folder +{folder}\nentries +{len(entries(tmp_path))}\nsize +[0-9.]+ of 64 MiB\n", shown)
    assert re.search(r"entries +0\n", ferrox("cache", "clear", FERROX_CACHE=folder)) and not entries(tmp_path)
    assert "off" in ferrox("cache", FERROX_CACHE="0")
    assert "FERROX_CACHE_MIB" in failure("cache", FERROX_CACHE_MIB="lots")
