"""The command `ferrox`."""

import json
import os
import re
import struct
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from command import LAYER, failure, ferrox, start
from jax.extend.mlir import ir
from jax.interpreters import mlir
from support import assert_identical, random

X, W = random(2, 3), random(3, 4)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("w.npy", W)


def write_identity(*types):
    """A program that returns its arguments."""
    names, types = [f"%a{index}" for index in range(len(types))], [f"tensor<{ty}>" for ty in types]
    parameters = ", ".join(f"{name}: {ty}" for name, ty in zip(names, types, strict=True))
    names, types = ", ".join(names), ", ".join(types)
    Path("same.mlir").write_text(f"func.func @main({parameters}) -> ({types}) {{ return {names} : {types} }}")
    return "same.mlir"


def write_safetensors(path, dtype, **arrays):
    header, data = {}, b""
    for name, array in arrays.items():
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": [len(data), len(data) + array.nbytes]}
        data += array.tobytes()
    text = json.dumps(header).encode()
    Path(path).write_bytes(struct.pack("<Q", len(text)) + text + data)


def test_run_writes_what_numpy_computes():
    printed = ferrox("run", LAYER, "x.npy", "w.npy", "-o", "y.npy", "-o", "sums.npy")
    assert [line.split()[0] for line in printed.splitlines()] == ["f32[2,4]", "f32[2]"]
    np.testing.assert_allclose(np.load("y.npy"), np.tanh(X @ W), atol=5e-3)
    np.testing.assert_allclose(np.load("sums.npy"), np.load("y.npy").sum(1), atol=1e-6)
    ferrox("run", LAYER, "x.npy", "w.npy", "-o", "both.npz")
    assert_identical(np.load("both.npz")["arr_1"], np.load("sums.npy"))


def test_every_form_of_a_program_gives_the_same_result():
    text = LAYER.read_text()
    with mlir.make_ir_context():
        operation = ir.Module.parse(text).operation
        forms = [operation.get_asm(enable_debug_info=True), operation.get_asm(print_generic_op_form=True)]
    forms = [form.encode() for form in [*forms, "\ufeff" + text.replace("\n", "\r\n"), text.replace("\n", "\r")]]
    ferrox("compile", LAYER, "-o", "saved")
    expected = ferrox("run", LAYER, "x.npy", "w.npy")
    for form in [*forms, Path("saved").read_bytes()]:
        Path("form").write_bytes(form)
        assert ferrox("run", "form", "x.npy", "w.npy") == expected


def test_bytecode_from_jax_export_runs():
    Path("f.mlirbc").write_bytes(jax.export.export(jax.jit(lambda x: jnp.flip(x) * 2))(X).mlir_module_serialized)
    ferrox("run", "f.mlirbc", "x.npy", "-o", "y.npy")
    assert_identical(np.load("y.npy"), np.flip(X) * 2)


@pytest.mark.parametrize("layout", ["<C", ">C", "<F", ">F"])
def test_arrays_of_every_layout_and_type_come_back(layout):
    types = {"i1": "?", "i8": "i1", "ui16": "u2", "i64": "i8", "f16": "f2", "f64": "f8", "complex<f32>": "c8"}
    values = np.arange(24).reshape(2, 3, 4) % 23
    arrays = [(values * (1 - 2j) if dtype == "c8" else values).astype(dtype) for dtype in types.values()]
    arrays += [np.float32(1.5)[...], np.zeros((0, 2), np.float32), *[np.int32([index]) for index in range(3)]]
    stored = [array.astype(array.dtype.newbyteorder(layout[0]), order=layout[1]) for array in arrays]
    np.savez_compressed("in.npz", *stored)
    program = write_identity(*[f"2x3x4x{ty}" for ty in types], "f32", "0x2xf32", *["1xi32"] * 3)
    ferrox("run", program, "in.npz", "-o", "out.safetensors")
    ferrox("run", program, "out.safetensors", "-o", "out.npz")
    for actual, expected in zip(np.load("out.npz").values(), arrays, strict=True):
        assert_identical(actual, expected)


def test_bfloat16_travels_as_numpy_and_safetensors_hold_it():
    x = X.astype(ml_dtypes.bfloat16)
    np.save("b.npy", np.asfortranarray(x))
    write_safetensors("b.safetensors", "BF16", x=x)
    for name in ["b.npy", "b.safetensors"]:
        ferrox("run", write_identity("2x3xbf16"), name, "-o", "y.npy")
        assert_identical(np.load("y.npy").view(x.dtype), x)
    assert "is f16[2,3], but b.npy is void16[2,3]" in failure("run", write_identity("2x3xf16"), "b.npy")


def test_named_arrays_are_picked_or_their_order_is_reported():
    expected = ferrox("run", LAYER, "x.npy", "w.npy")
    np.savez("in.npz", x=X, w=W)
    write_safetensors("in:1.safetensors", "F32", x=X, **{"w:0": W})
    done = start("run", LAYER, "in.npz")
    assert (done.stdout, done.stderr) == (expected, "note: taking the arrays in the order in.npz:x,w\n")
    assert ferrox("run", LAYER, "in:1.safetensors:x,w:0") == expected
    assert 'in.npz has no array "v"; it has x,w' in failure("run", LAYER, "in.npz:x,v")


def test_an_archive_may_hold_other_things_than_the_arrays_picked():
    np.savez("in.npz", title="first run", x=X, w=W, settings={"rate": 0.1}, day=np.datetime64("2026-01-01"))
    assert ferrox("run", LAYER, "in.npz:x,w") == ferrox("run", LAYER, "x.npy", "w.npy")
    assert "cannot read in.npz: its array \"title\": its dtype, '<U9'," in failure("run", LAYER, "in.npz")
    assert 'its array "day": it holds records or times' in failure("run", LAYER, "in.npz:x,day")


def test_random_inputs_follow_their_seed():
    program = write_identity("2x3xf32", "8xi32", "4xcomplex<f32>", "16xi1", "8xi2")
    assert ferrox("run", program) == ferrox("run", program, "--seed", 0) != ferrox("run", program, "--seed", 1)
    ferrox("run", program, "x.npy", "--seed", 5, "-o", "out.npz")
    given, integers, *_ = np.load("out.npz").values()
    assert_identical(given, X)
    assert 0 <= integers.min() < integers.max() < 10


def test_a_mistake_in_the_text_has_a_place():
    Path("bad.mlir").write_text(LAYER.read_text().replace("tanh %product", "tanh %prod"))
    for command in [["run"], ["bench"], ["inspect"], ["compile", "-o", "saved"]]:
        assert re.search(r"bad\.mlir:5:\d+: .*%prod", failure(*command, "bad.mlir"))


def test_wrong_inputs_are_described():
    np.save("wide.npy", X.astype(np.float64))
    np.save("words.npy", np.array(["a"]))
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-1])
    for inputs, message in [
        (["w.npy", "x.npy"], "parameter 0 is f32[2,3], but w.npy is f32[3,4]"),
        (["wide.npy", "w.npy"], "parameter 0 is f32[2,3], but wide.npy is f64[2,3]"),
        (["x.npy"], "takes (f32[2,3], f32[3,4]), but the inputs hold (f32[2,3])"),
        (["words.npy"], "cannot read words.npy: its dtype, '<U1',"),
        (["cut.npy"], "cannot read cut.npy: it is truncated"),
        (["absent.npy"], "cannot read absent.npy"),
        ([LAYER], "not a .npy, .npz or safetensors file"),
    ]:
        assert message in failure("run", LAYER, *inputs)


def test_a_header_cannot_make_the_command_work_hard():
    def npy(text, data=b""):
        return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text.encode() + data

    def of_shape(shape, data):
        return npy(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}", data)

    Path("long.npy").write_bytes(npy(" " * 20_000))
    Path("deep.npy").write_bytes(npy("(" * 9_000))
    # Its checksum is wrong, which only inflating the whole array would show.
    with zipfile.ZipFile("large.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("large.npy", of_shape((2**20,), bytes(2**22)))
        archive.getinfo("large.npy").CRC ^= 1
        archive.writestr("x.npy", of_shape(X.shape, X.tobytes()))
    program = write_identity("2x3xf32")
    assert "its header has 20000 bytes, and the limit is 10000" in failure("run", program, "long.npy")
    assert "it holds records" in failure("run", program, "deep.npy")
    assert "large.npz:large is f32[1048576]" in failure("run", program, "large.npz:large")
    assert ferrox("run", program, "large.npz:x") == ferrox("run", program, "x.npy")
    assert "cannot read large.npz:large" in failure("run", write_identity("1048576xf32"), "large.npz:large")


def test_a_failure_leaves_the_files_as_they_were():
    Path("out.npz").write_text("old")
    Path("source.mlir").write_text(LAYER.read_text())
    before = {path: path.read_bytes() for path in Path().iterdir()}
    failure("run", LAYER, "w.npy", "x.npy", "-o", "out.npz")
    assert "has 2 results, but -o names 1" in failure("run", LAYER, "-o", "one.npy")
    assert "must end in" in failure("run", LAYER, "-o", "out.txt")
    assert "cannot write absent/out.npz" in failure("run", LAYER, "-o", "absent/out.npz")
    assert "replace the source" in failure("compile", "source.mlir", "-o", "./source.mlir")
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_inspect_shows_the_same_whether_saved_or_not():
    ferrox("compile", LAYER, "--target", "H100", "-o", "saved")
    views = {"": "000: kernel", "--ptx": ".target sm_90", "--memory": "a1: parameter, 48 bytes, f32[3,4]"}
    for option, expected in (views | {"--ir=input": "tanh", "--ir=fuse": "fusion"}).items():
        shown = ferrox("inspect", LAYER, "--target", "H100", *option.split())
        assert expected in shown
        assert ferrox("inspect", "saved", *option.split()) == shown
    assert "has no PTX" in failure("inspect", LAYER, "--ptx", FERROX_DEVICE="cpu")
    assert "sm_90" in failure("inspect", LAYER, "--target", "Z9")


def test_bench_and_timings_report_each_stage():
    report = ferrox("bench", LAYER, "--runs", 4)
    for line in ["compile +", "first run +", r"wall time .*median of 4\b", r"device time +[1-9].*median of 4\b"]:
        assert re.search(f"^{line}", report, re.MULTILINE), report
    stages = ferrox("compile", LAYER, "-o", "saved", "--timings")
    assert all(re.search(f"^{stage} +[0-9.]+ ms", stages, re.MULTILINE) for stage in ["read", "pass fuse", "total"])


def test_devices_names_the_device_and_finds_libraries():
    kind = jax.devices()[0].device_kind
    Path("libcublasLt.so.12").touch()
    assert f"cuBLASLt  {os.getcwd()}/" in ferrox("devices", FERROX_LIBRARY_PATH=os.getcwd(), FERROX_DEVICE="cpu")
    listing = ferrox("devices")
    assert listing.endswith(f"in use    {kind}\n")
    assert kind in ("cpu", "sim") or f"card 0    {kind} (sm_" in listing
