"""Programs that call back into Python."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.experimental.sparse.linalg import spsolve
from support import assert_agrees_with_xla, assert_identical, owner, random


def test_ordered_prints_keep_their_order(capsys):
    @jax.jit
    def count(start):
        jax.lax.fori_loop(0, 3, lambda i, _: jax.debug.print("{}", start + i, ordered=True), None)
        jax.debug.print("done", ordered=True)

    count(10)
    count(20)
    jax.effects_barrier()
    assert capsys.readouterr().out.split() == ["10", "11", "12", "done", "20", "21", "22", "done"]


@pytest.mark.parametrize("dtype", [np.bool_, ml_dtypes.int4, np.int32, ml_dtypes.bfloat16, np.complex64])
def test_pure_callback_takes_and_returns_arrays(dtype):
    host = np.arange(-3, 3).reshape(2, 3).astype(dtype)
    turn = jax.jit(lambda x: jax.pure_callback(lambda v: np.asarray(v).T, jax.ShapeDtypeStruct((3, 2), dtype), x))
    assert_identical(turn(host), host.T)


def sine_on_host(x, vmap_method="sequential"):
    return jax.pure_callback(lambda v: np.sin(np.asarray(v)), x, x, vmap_method=vmap_method)


NESTED = {
    "scan": lambda x: jax.lax.scan(lambda total, row: (total + sine_on_host(row), sine_on_host(total)), x[0], x),
    "cond": lambda x: [jax.lax.cond(sign * x[0, 0] > 0, sine_on_host, jnp.cos, x) for sign in (1, -1)],
    "while": lambda x: jax.lax.while_loop(lambda v: sine_on_host(v.max()) > 0.4, sine_on_host, jnp.abs(x) / 4),
    "vmap": lambda x: [jax.vmap(sine_on_host, (0, None))(x, method) for method in ("sequential", "expand_dims")],
}


@pytest.mark.parametrize("name", NESTED)
def test_callbacks_run_inside_control_flow(name):
    assert_agrees_with_xla(NESTED[name], random(6, 8))


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_the_stateful_generator_never_repeats_itself(dtype):
    draw = jax.jit(lambda: [jax.lax.rng_uniform(dtype(10), dtype(20), (1000,)) for _ in range(2)])
    draws = np.array(draw() + draw())
    assert (np.floor(draws.min()), np.floor(draws.max())) == (10, 19)
    assert len(np.unique(draws, axis=0)) == 4


def test_callbacks_take_and_return_empty_arrays():
    empty, full = np.zeros((0, 2), np.float32), random(3)
    swap = jax.jit(lambda x, y: jax.pure_callback(lambda a, b: (b, a), (y, x), x, y))
    for actual, expected in zip(swap(empty, full), (full, empty), strict=True):
        assert_identical(actual, expected)


def test_io_callback_may_keep_its_arguments():
    seen = []

    def keep(x):
        seen.append(x)
        return np.int32(len(seen))

    host = random(4, 1000)
    counts = jax.jit(lambda xs: jax.lax.map(lambda x: io_callback(keep, np.int32(0), x, ordered=True), xs))(host)
    assert_identical(counts, np.int32([1, 2, 3, 4]))
    assert_identical(np.stack(seen), host)


@pytest.mark.parametrize("rounds", [1, 2, 5])
def test_loops_that_run_only_for_their_effects_keep_their_order(rounds):
    seen = []

    def report(x):
        for value in (x, x + 10):
            io_callback(lambda v: seen.append(int(v)), None, value)

    jax.jit(lambda xs: jax.lax.fori_loop(0, rounds, lambda *_: jax.vmap(report)(xs), None))(np.arange(3))
    jax.effects_barrier()
    assert seen == [0, 1, 2, 10, 11, 12] * rounds


def test_an_exception_in_a_callback_reaches_the_result():
    def fail(_):
        raise ValueError("no luck")

    with pytest.raises(jax.errors.JaxRuntimeError, match="no luck"):
        np.asarray(jax.jit(lambda x: jax.pure_callback(fail, x, x))(random(3)) + 1)
    assert_identical(jnp.arange(3) + 1, np.int32([1, 2, 3]))


def test_callbacks_still_work_on_the_cpu_back_end():
    host = random(3)
    result = jax.jit(lambda x: jax.pure_callback(np.negative, x, x))(jax.device_put(host, jax.devices("cpu")[0]))
    assert owner(result) == "xla"
    assert_identical(result, -host)


def test_checkify_reports_a_failed_check():
    def root(x):
        checkify.check(x >= 0, "{} is negative", x)
        checkify.debug_check(x < 100, "too large")
        return jnp.sqrt(x)

    checked = jax.jit(checkify.checkify(root))
    assert checked(4.0)[0].get() is None
    assert "-4.0 is negative" in checked(-4.0)[0].get()


def test_an_undischarged_debug_check_does_nothing():
    assert jax.jit(lambda x: checkify.debug_check(x > 0, "negative") or x * 2)(-1) == -2


def test_sparse_systems_are_solved_on_the_host():
    values, columns, row_starts = np.float32([2, 1, 4]), np.int32([0, 1, 1]), np.int32([0, 2, 3])
    solve = jax.jit(lambda b: spsolve(values, columns, row_starts, spsolve(values, columns, row_starts, b)))
    assert_identical(solve(np.float32([16, 32])), np.float32([1, 2]))


def test_sparse_systems_have_gradients():
    values, columns, row_starts = np.float32([2, 1, 4]), np.int32([0, 1, 1]), np.int32([0, 2, 3])
    gradients = jax.jit(jax.grad(lambda values, b: spsolve(values, columns, row_starts, b).sum(), (0, 1)))
    of_values, of_b = gradients(values, np.float32([16, 32]))
    assert_identical(of_values, np.float32([-2, -4, -1]))
    assert_identical(of_b, np.float32([0.5, 0.125]))
