"""Donation, errors, threads, and what a compiled program says about itself."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_identical, random

increment = jax.jit(lambda x: x + 1, donate_argnums=0)


def test_a_donated_array_is_reused_and_deleted():
    host = random(1000)
    array = jax.device_put(host)
    address = array.unsafe_buffer_pointer()
    result = increment(array)
    assert array.is_deleted()
    assert result.unsafe_buffer_pointer() == address
    assert_identical(result, host + 1)


def test_a_view_survives_the_donation_of_its_array():
    host = random(1000)
    array = jax.device_put(host)
    view = np.asarray(array)
    assert_identical(increment(array), host + 1)
    assert_identical(view, host)


def test_a_donated_array_cannot_be_another_argument():
    host = random(8)
    array = jax.device_put(host)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="donat"):
        jax.jit(lambda x, y: x + y[::-1], donate_argnums=0)(array, array)
    assert_identical(array, host)


def test_a_ref_is_updated_in_place():
    ref = jax.new_ref(jnp.arange(4))

    @jax.jit
    def bump():
        ref[1] += 10

    bump()
    bump()
    assert_identical(ref[...], np.int32([0, 21, 2, 3]))


def test_an_impossible_allocation_fails_and_keeps_its_arguments():
    array = jax.device_put(np.float32(1))
    # Together the results exceed the address space, so no overcommit can grant them.
    fill = jax.jit(lambda x: (x + 1, [jnp.broadcast_to(x, (2**19, 2**19))] * 130), donate_argnums=0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED"):
        jax.block_until_ready(fill(array))
    assert_identical(increment(array), np.float32(2))


def test_an_unsupported_op_is_named_with_its_source_line():
    call = jax.ffi.ffi_call("ferrox.no_such_op", jax.ShapeDtypeStruct((4,), np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="UNIMPLEMENTED") as caught:
        jax.jit(lambda x: call(x))(random(4))
    assert all(part in str(caught.value) for part in ("no_such_op", "f32", "test_execution.py:"))


def test_threads_share_one_program_and_compile_their_own():
    shared = jax.jit(lambda x: x.sum(axis=0))

    def work(thread):
        host = np.arange(12 * thread, dtype=np.int32).reshape(thread, 12)
        own = jax.jit(lambda x: x * thread)
        for _ in range(20):
            assert_identical(shared(own(host)), (host * thread).sum(axis=0, dtype=np.int32))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


def test_a_compiled_program_describes_itself():
    lhs, rhs = random(8, 16), random(16, 16)
    compiled = jax.jit(lambda x, y: jnp.tanh(x @ y), donate_argnums=0).lower(lhs, rhs).compile()
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes == lhs.nbytes + rhs.nbytes
    assert memory.output_size_in_bytes == memory.alias_size_in_bytes == lhs.nbytes
    assert compiled.cost_analysis()["flops"] == 2 * 8 * 16 * 16 + 8 * 16
    assert compiled.cost_analysis()["bytes accessed"] >= 2 * lhs.nbytes + rhs.nbytes
    assert compiled.output_formats.layout.major_to_minor == (0, 1)
    assert "tanh" in compiled.as_text()


def test_an_exported_program_runs():
    host = random(5)
    exported = jax.export.export(jax.jit(lambda x: x * 2))(host)
    assert_identical(exported.call(host), host * 2)


def test_no_thread_flushes_subnormal_numbers():
    x = np.full(1 << 18, 1e-30, np.float32)
    np.testing.assert_array_equal(jax.jit(lambda x: x * 1e-10)(x), x * np.float32(1e-10))
