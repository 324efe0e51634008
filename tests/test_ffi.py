"""`jax.ffi`. What a handler is given is compared with what JAX's own CPU back end gives it."""

import ctypes
import functools
import gc
import os
import pickle
import time
from pathlib import Path

import ferrox
import ffi_handlers
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from jax.experimental import serialize_executable
from jax.ffi import ffi_call
from mock_driver import build_driver, run_on_mock
from support import assert_identical, output_of, random

DEVICE = jax.devices()[0].device_kind
IS_GPU = DEVICE not in ("cpu", "sim")
on_the_host = pytest.mark.skipif(IS_GPU, reason="its handler is only for the host")
on_one_kind = pytest.mark.skipif(DEVICE == "sim", reason="does not depend on the device")

INTEGER = jax.ShapeDtypeStruct((), np.int32)
X, Y = np.round(8 * random(5, 3)), np.round(8 * random(5, 3, seed=1))
ONE, TWO = np.float32(1), np.float32(2)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return ffi_handlers.build(tmp_path_factory.mktemp("ffi"))


@pytest.fixture(scope="module")
def registered(library):
    return ffi_handlers.register(library)


@pytest.fixture(autouse=True)
def events(registered):
    registered()
    return registered


def prelude(library):
    return f"""
        import sys; sys.path.append({str(Path(__file__).parent)!r})
        import ffi_handlers, jax, numpy as np, pytest
        from jax.ffi import ffi_call
        register = lambda: ffi_handlers.register({str(library)!r})
        one = np.float32(1)
    """


def axpy(x, y, a=2, vmap_method="broadcast_all"):
    return ffi_call("axpy", jax.typeof(x), vmap_method=vmap_method)(x, y, a=np.float32(a))


def note(text):
    ffi_call("note", (), has_side_effect=True)(text=text)


def count(start=0, name="count"):
    return ffi_call(name, INTEGER, has_side_effect=True)(start=np.int32(start))


def events_until(last, events):
    """States are deleted by whichever thread learns that the device has finished with them."""
    seen, deadline = [], time.monotonic() + 30
    while last not in seen and time.monotonic() < deadline:
        gc.collect()
        seen += events()
    return seen


def assert_given_as_by_xla(events, function, *arguments):
    ours = jax.block_until_ready(jax.jit(function)(*arguments)), events()
    with jax.default_device(jax.devices("cpu")[0]):
        theirs = jax.block_until_ready(jax.jit(function)(*arguments)), events()
    assert len(ours[1]) == 1
    assert ours[1] == theirs[1]
    jax.tree.map(assert_identical, ours[0], theirs[0])
    return ours[0]


def test_a_call_takes_and_gives_arrays_that_kernels_share():
    assert_identical(jax.jit(lambda x, y: axpy(x + 1, y.T.reshape(5, 3), 3) - 1)(X, Y), 3 * X + Y.T.reshape(5, 3) + 2)


def test_operands_of_every_type_arrive_as_from_xla(events):
    names = "bool int8 uint16 int32 int64 uint64 float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2"
    arrays = [abs(X).astype(jnp.dtype(name)) for name in names.split()]
    arrays += [(X + 1j * Y).astype(np.complex64), X + 1j * Y.astype(np.float64), np.complex64(1 + 2j), ONE]
    arrays += [np.zeros((2, 0), np.float32), np.zeros(0, np.complex64)]
    with jax.enable_x64():
        results = assert_given_as_by_xla(events, lambda *arrays: ffi_call("echo", arrays)(*arrays), *arrays)
    jax.tree.map(assert_identical, list(results), arrays)


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "float4_e2m1fn"])
def test_narrow_types_are_packed_as_by_xla(events, name):
    def echo(x):
        return ffi_call("echo", jax.typeof(x))(x)

    x = (np.arange(15) % 4 - 2 * name.startswith("i")).astype(jnp.dtype(name)).reshape(3, 5)
    assert_given_as_by_xla(events, echo, x[:, :4])
    # The spare bits of a last byte may hold anything.
    assert_identical(jax.jit(echo)(x), x)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_layouts_are_kept(events, dtype):
    x = (np.arange(24) * (1 + 2j if dtype == np.complex64 else 1)).astype(dtype).reshape(2, 3, 4)
    call = ffi_call("echo", x, input_layouts=[(1, 2, 0)], output_layouts=(2, 0, 1))
    result = assert_given_as_by_xla(events, call, x)
    assert_identical(np.asarray(result).transpose(2, 0, 1).ravel(), x.transpose(1, 2, 0).ravel())


ATTRIBUTES = {
    **{name: np.dtype(name).type(3) for name in ["int8", "int16", "int32", "int64", "uint8", "uint32"]},
    **{name: np.dtype(name).type(3) for name in ["float32", "float64"]},
    **{f"{name}s": np.arange(3, dtype=name) for name in ["int8", "uint16", "int32", "int64", "float32", "float64"]},
    "greatest": np.uint64(2**63 - 1),
    "Negative": np.int16(-2),
    "flag": True,
    "python": 1.5,
    "repeated": np.full((2, 2), 7, np.int32),
    "none": np.zeros(0, np.float32),
    "text": 'a "Größe"\n',
    "binary": b"\xff\x00\x80",
    "nested": {"z": np.float32(1), "inner": "", "b": False},
}


def test_attributes_arrive_as_from_xla(events):
    assert_given_as_by_xla(events, lambda x: ffi_call("echo", jax.typeof(x))(x, **ATTRIBUTES), X)


def test_the_text_of_a_call_means_what_its_bytecode_does(events):
    call = ffi_call("echo", X, input_layouts=[(1, 0)], output_layouts=(1, 0), input_output_aliases={0: 0})
    lowered = jax.jit(lambda x: call(x, **ATTRIBUTES)).lower(X)
    lowered.compile()(X).block_until_ready()
    from_bytecode = events()
    from_text = jax.devices()[0].client.compile_and_load(lowered.as_text(), jax.devices()[:1])
    assert_identical(from_text.execute([jax.device_put(X)])[0], X)
    assert events() == from_bytecode


def test_an_aliased_operand_is_updated_in_place_and_survives():
    increment = ffi_call("increment", X, input_output_aliases={0: 0})
    x = jax.device_put(X)
    assert_identical(jax.jit(lambda x: increment(increment(x)) - x)(x), np.full_like(X, 2))
    assert_identical(x, X)


def test_effects_happen_in_order_and_are_never_dropped(events):
    def body(_, x):
        note("step")
        return jax.lax.cond(x > 1, lambda: note("large") or x, lambda: x + 1)

    @jax.jit
    def program(x):
        note("first"), note("first")
        ffi_call("note", INTEGER)(text="unused")
        x = jax.lax.fori_loop(0, 3, body, x)
        note("last")
        return x

    assert program(0) == 2
    assert events() == ["first", "first", "step", "step", "step", "large", "last"]


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="JAX cannot lower a barrier around a token")
def test_tokens_arrive_as_from_xla(events):
    def program(x):
        token, y = ffi_call("echo", (jax.ffi.abstract_token, x), input_output_aliases={0: 0, 1: 1})(
            jax.lax.create_token(), x
        )
        return jax.lax.optimization_barrier((token, y))[1]

    assert_identical(assert_given_as_by_xla(events, program, X), X)


@pytest.mark.parametrize("method", ["sequential", "broadcast_all"])
def test_calls_in_loops_branches_and_vmap(method):
    def program(x, y):
        step = functools.partial(axpy, a=1, vmap_method=method)
        total, rows = jax.lax.scan(lambda carry, row: (step(carry, row),) * 2, x[0], y)
        grown = jax.lax.while_loop(lambda v: v[0] < 100, lambda v: axpy(v, v), abs(total) + 1)
        chosen = jax.lax.cond(x[0, 0] > 1000, lambda: ffi_call("fail", X)(code=3), lambda: jax.vmap(step)(x, y))
        return rows, grown, chosen

    rows, grown, chosen = jax.jit(program)(X, Y)
    expected = abs(X[0] + Y.sum(0)) + 1
    while expected[0] < 100:
        expected *= 3
    jax.tree.map(assert_identical, (rows, grown, chosen), (X[0] + Y.cumsum(0), expected, X + Y))


def test_a_call_stays_in_a_scan_whose_matmuls_move_out():
    def program(xs, w):
        def step(total, x):
            return total + axpy(x @ w, x), axpy(total, x) @ w

        return jax.lax.scan(step, xs[0], xs)

    xs, w = np.round(random(40, 2, 16)), np.round(random(16, 16))
    totals = xs[0] + np.cumsum([0 * xs[0], *(2 * xs @ w + xs)], 0)
    jax.tree.map(assert_identical, jax.jit(program)(xs, w), (totals[-1], (2 * totals[:-1] + xs) @ w))


def test_a_loop_that_never_runs_makes_no_call():
    def program(steps, x):
        return jax.lax.fori_loop(0, steps, lambda _, total: total + ffi_call("fail", x)(x, code=3), x)

    assert_identical(jax.jit(program)(0, X), X)


def test_each_call_of_the_source_has_a_state_until_its_program_is_dropped(events):
    def program():
        return jax.lax.scan(lambda *_: (None, count(5)), None, length=8)[1], count(5)

    compiled = jax.jit(program).lower().compile()
    assert events() == ["+instantiated"] * 2
    for run in range(2):
        looped, alone = compiled()
        assert (looped.tolist(), alone) == (list(range(5 + 8 * run, 13 + 8 * run)), 5 + run)
    assert events() == []
    del compiled, program
    jax.clear_caches()
    assert set(events_until("-instantiated", events)) == {"-instantiated"}


def test_each_execution_is_prepared_and_initialized(events):
    program = jax.jit(lambda: count(name="staged"))
    for _ in range(3):
        assert program() == 100
        assert events_until("-prepared", events) == ["+prepared", "+initialized", "-initialized", "-prepared"]


def test_scratch_memory_is_aligned_and_limited():
    assert ffi_call("scratch", INTEGER)(bytes=1000) == 0
    with pytest.raises(JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*no scratch memory"):
        ffi_call("scratch", INTEGER)(bytes=1 << 60).block_until_ready()


@on_the_host
def test_a_handler_can_finish_on_the_thread_pool():
    roots = jax.jit(lambda x: ffi_call("roots", x)(x) + 1)
    assert_identical(roots(X * X), abs(X) + 1)
    with pytest.raises(JaxRuntimeError, match="it is negative"):
        roots(-X * X).block_until_ready()


@pytest.mark.parametrize(("code", "name"), [(3, "INVALID_ARGUMENT"), (12, "UNIMPLEMENTED"), (13, "INTERNAL")])
def test_an_error_names_its_call_and_the_process_goes_on(code, name):
    with pytest.raises(JaxRuntimeError, match=rf'{name}: the custom call "fail" at .*test_ffi.py:.*told to fail'):
        jax.jit(lambda x: ffi_call("fail", x)(x, code=code) + 1)(X).block_until_ready()
    assert_identical(axpy(X, Y), 2 * X + Y)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda: ffi_call("nobody", X)(), r'"nobody" at .*test_ffi.py.*register_ffi_target'),
        (lambda: ffi_call("roots" if IS_GPU else "step", X)(X), "is registered for .*, but this device needs one for"),
        (lambda: ffi_call("mosaic_gpu_v2", X)(), '"mosaic_gpu_v2" .* only inside XLA'),
        (lambda: ffi_call("triton_kernel_call_ffi", X)(), '"triton_kernel_call_ffi" .* only inside XLA'),
        (lambda: ffi_call("internal", X)(), '"internal" .* uses XLA\'s internal interface'),
        (lambda: ffi_call("from_the_future", X)(), "built for version 1.* of the interface"),
        (lambda: ffi_call("untyped_3", ONE)(ONE, ONE), "registered with api_version=0"),
        (lambda: ffi_call("axpy", X, custom_call_api_version=2)(X, X), "registered with api_version=1"),
        (lambda: ffi_call("axpy", X)(X, X, a=1), "Wrong scalar data type"),
        (lambda: ffi_call("echo", X)(X, kinds=("a", "b")), "attribute kinds: it must be a number"),
        (lambda: count(-1), '"count" .* cannot start below zero'),
    ],
)
def test_a_call_that_cannot_work_is_refused_by_name(program, message):
    with pytest.raises(JaxRuntimeError, match=f"(?s){message}"):
        jax.block_until_ready(jax.jit(program)())


@pytest.mark.parametrize(
    ("handler", "message"), [(print, "as a capsule"), ({"prepare": jax.ffi.pycapsule(1)}, "none for the execute stage")]
)
def test_a_bad_registration_is_refused(handler, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.ffi.register_ffi_target("bad", handler, "cuda")


def untyped(version, results=ONE, opaque=None):
    return ffi_call(f"untyped_{version}", results, custom_call_api_version=version, legacy_backend_config=opaque)


@pytest.mark.skipif(DEVICE == "sim", reason="the simulator refuses them")
def test_the_untyped_conventions():
    assert untyped(3, opaque=b"\xff\x00\x01")(ONE, TWO) == 259
    with pytest.raises(JaxRuntimeError, match=r"untyped_3.*no bytes"):
        untyped(3)(ONE, TWO).block_until_ready()
    if not IS_GPU:
        assert untyped(1)(ONE, TWO) == 3
        assert untyped(2, (ONE, ONE))(ONE, TWO) == (3, 0.5)
        with pytest.raises(JaxRuntimeError, match="it cannot divide by zero, nor by anything else that small"):
            jax.block_until_ready(untyped(2, (ONE, ONE))(ONE, 0 * ONE))


@pytest.mark.skipif(DEVICE != "sim", reason="only the simulator refuses them")
def test_the_simulator_refuses_the_untyped_conventions():
    with pytest.raises(JaxRuntimeError, match="simulator runs no handler of api_version=0"):
        untyped(1)(ONE, TWO)


def test_a_python_handler_can_run_programs_while_its_caller_does(library):
    inner = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        ("axpy_on_card" if IS_GPU else "axpy", ctypes.CDLL(library))
    )
    sums = []

    @ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    def handler(frame):
        sums.append(jnp.sum(X).item())
        return inner(frame)

    # No other back end listens to these spellings, and so none keeps the handler.
    jax.ffi.register_ffi_target("in_python", jax.ffi.pycapsule(handler), "cuda" if IS_GPU else "host")
    step = jax.jit(lambda x: ffi_call("in_python", x)(x, x, a=ONE))
    x = X
    for _ in range(10):
        x = step(x) / 2
    assert_identical(x, X)
    assert sums[-10:] == [X.sum()] * 10


def test_a_profile_has_a_row_for_a_call():
    assert [row.name for row in ferrox.profile(axpy, X, Y).rows] == ['custom-call "axpy"']


@on_one_kind
def test_a_saved_program_finds_its_handlers_when_it_is_loaded(library, tmp_path):
    saved = tmp_path / "saved"
    saved.write_bytes(pickle.dumps(serialize_executable.serialize(jax.jit(axpy).lower(ONE, ONE).compile())))
    code = f"""
        import pickle
        from jax.experimental.serialize_executable import deserialize_and_load
        saved = pickle.load(open({str(saved)!r}, "rb"))
        load = lambda: deserialize_and_load(*saved, execution_devices=jax.devices()[:1])
        with pytest.raises(jax.errors.JaxRuntimeError, match='"axpy".*no handler is registered'):
            load()
        register()
        print(load()(one, one))
    """
    assert output_of(prelude(library) + code) == "3.0\n"


@on_one_kind
def test_early_registrations_reach_ferrox_and_the_back_ends_that_take_them_first(library):
    code = """
        from jaxlib import xla_client
        register()
        # As JAX's CUDA plugin does, if it starts before Ferrox.
        taken = []
        xla_client.register_custom_type_handler("CUDA", lambda name, _: taken.append(name))
        xla_client.register_custom_call_handler("CUDA", lambda name, *_: taken.append(name))
        count = jax.jit(lambda: ffi_call("count", np.int32(0))(start=np.int32(4)))
        with jax.default_device(jax.devices("cpu")[0]):
            assert count() == 4
        assert count() == 4 and {"counter", "count"} <= set(taken)
        with pytest.raises(jax.errors.JaxRuntimeError, match="registered for CUDA|Wrong number"):
            ffi_call("step", one)().block_until_ready()
    """
    output_of(prelude(library) + code)


@on_one_kind
def test_calls_on_several_devices(library):
    code = """
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        register()
        rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x"))
        x, result = jax.device_put(np.ones((4, 5), np.float32), rows), np.zeros((4, 3), np.int32)

        manual = jax.shard_map(
            ffi_call("whereabouts", result[:2]),
            mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec, check_vma=False
        )
        first, second = (np.asarray(jax.jit(manual)(x)).T.tolist() for _ in range(2))
        assert len(set(first[0])) == 1 and first[0] != second[0] and first[2] == [10] * 4
        assert first[1] == [0, 0, 1, 1] or jax.devices()[0].device_kind not in ("cpu", "sim")

        assert np.asarray(jax.jit(ffi_call("whereabouts", result))(x))[:, 2].tolist() == [20] * 4

        batched = Primitive("batched")
        batched.def_abstract_eval(lambda x: x.update(shape=result.shape, dtype=result.dtype))
        batch = lambda: {"mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": "1"})}
        mlir.register_lowering(batched, lambda *a: jax.ffi.ffi_lowering("whereabouts", extra_attributes=batch())(*a))
        assert np.asarray(jax.jit(batched.bind)(x))[:, 2].tolist() == [10] * 4
    """
    output_of(prelude(library) + code, FERROX_DEVICE_COUNT=2)


@pytest.mark.kernels
@pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device")
def test_the_gpu_executor_lends_its_stream_and_captures_calls(library, tmp_path):
    """The mock runs neither kernels nor graphs, so these programs have only calls, and their first results count."""
    code = """
        from jax.experimental.buffer_callback import buffer_callback
        events = register()
        x = jax.device_put(one)

        assert ffi_call("axpy", one)(x, x, a=np.float32(2)).item() == 3
        assert ffi_call("untyped_3", one, custom_call_api_version=2, legacy_backend_config="A")(x, x).item() == 67
        with pytest.raises(jax.errors.JaxRuntimeError, match="no bytes"):
            ffi_call("untyped_3", one, custom_call_api_version=3)(x, x).block_until_ready()
        assert ffi_call("staged", np.int32(0))().item() == 100
        # The card has room for two of these.
        assert [ffi_call("scratch", np.int32(0))(bytes=100 << 20).item() for _ in range(3)] == [0] * 3

        def run(function, argument=x):
            events()
            launches = mock.mock_graph_launches()
            result = function(argument).item()
            return result, [event for event in events() if event[0] != "-"], mock.mock_graph_launches() - launches

        def thrice(call):
            return jax.jit(lambda x: call(call(call(x))))

        plain = thrice(ffi_call("step", one))
        assert [run(plain) for _ in range(3)] == [(4, ["issued"] * 3, 0)] * 3

        captured = thrice(ffi_call("capturable_step", one))
        in_use = lambda: ferrox.release_memory() or mock.mock_mapped_bytes() >> 20
        assert (run(captured), in_use()) == ((4, ["issued"] * 3, 0), 0)
        assert (run(captured)[1:], in_use()) == ((["captured"] * 3, 1), 1)
        # The free list hands out a few sets of addresses in turn.
        assert [run(captured)[1:] for _ in range(12)][-1] == ([], 1)
        assert "captured" in run(captured, jax.device_put(2 * one))[1] and in_use() == 1

        seen = []
        def look(context, out, x):
            is_capturing = ctypes.c_int()
            mock.cuStreamIsCapturing(ctypes.c_void_p(context.stream), ctypes.byref(is_capturing))
            address, is_read_only = x.__cuda_array_interface__["data"]
            ctypes.memmove(out.__cuda_array_interface__["data"][0], address, 4)
            seen.append((is_capturing.value, is_read_only, out.__dlpack_device__()))
        callbacks = thrice(buffer_callback(look, one, command_buffer_compatible=True))
        assert [run(callbacks)[::2] for _ in range(2)] == [(1, 0), (1, 1)]
        assert seen == [(0, True, (2, 0))] * 3 + [(1, True, (2, 0))] * 3
    """
    run_on_mock(build_driver(tmp_path), prelude(library) + code, FERROX_GRAPHS=None)
