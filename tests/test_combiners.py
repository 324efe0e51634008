"""Reducers and scatter updates that hold arrays, loops or branches. NumPy gives each answer."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax
from support import assert_identical, random
from test_convolutions import compile_and_list_thunks

pytestmark = pytest.mark.kernels


def multiples(*shape):
    return np.random.default_rng(0).integers(1, 50, shape, np.int32) * np.int32(12)


def log_add(a, b):
    return jax.nn.logsumexp(jnp.stack([a, b]))


@pytest.mark.parametrize(("shape", "axes"), [((1,), (0,)), ((37, 5), (0,)), ((3, 64, 7), (0, 2)), ((4, 0), (1,))])
def test_a_reducer_that_holds_an_array(shape, axes):
    x = random(*shape)
    result = jax.jit(lambda x: lax.reduce(x, np.float32(0.5), log_add, axes))(x)
    np.testing.assert_allclose(result, np.log(np.exp(0.5) + np.exp(x).sum(axes)), rtol=1e-5)


def test_a_reducer_that_holds_a_loop():
    x = multiples(50, 5)
    assert_identical(jax.jit(lambda x: lax.reduce(x, np.int32(0), jnp.gcd, (1,)))(x), np.gcd.reduce(x, 1))


def test_a_reducer_of_several_arrays_that_multiplies_matrices():
    def multiply(first, second):
        return tuple(jnp.stack([first[0], -first[1], first[1], first[0]]).reshape(2, 2) @ jnp.stack(second))

    parts = np.random.default_rng(0).integers(1, 3, (2, 13), np.int32)
    result = jax.jit(lambda *parts: lax.reduce(parts, (np.int32(1), np.int32(0)), multiply, (0,)))(*parts)
    assert complex(*map(int, result)) == np.prod(parts[0] + 1j * parts[1])


def test_a_reducer_whose_ops_have_no_batching_rule():
    def greater(a, b):
        pair = jnp.zeros(2, a.dtype).at[(a > b).astype(int)].set(a).at[(a <= b).astype(int)].set(b)
        return jnp.sort(pair)[::-1][0]

    x = multiples(6, 5)
    assert_identical(jax.jit(lambda x: lax.reduce(x, np.int32(0), greater, (1,)))(x), x.max(1))


def test_a_loop_in_a_branch_that_is_not_taken_does_not_run():
    def odd_part(x):
        halve = lambda: lax.while_loop(lambda x: x % 2 == 0, lambda x: x // 2, x)  # noqa: E731
        return lax.cond(x == 0, lambda: x, halve)

    x = np.int32([[0, 0, 0], [0, 24, 0], [10, 0, 7]])
    result = jax.jit(lambda x: lax.reduce(x, np.int32(0), lambda a, b: jnp.maximum(odd_part(a), odd_part(b)), (1,)))(x)
    assert_identical(result, np.int32([0, 3, 7]))


def test_windows():
    x = random(6, 20)
    pool = jax.jit(lambda x: lax.reduce_window(x, -np.float32(np.inf), log_add, (2, 3), (2, 1), "SAME"))
    padded = np.pad(x, ((0, 0), (1, 1)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2, 3))[::2]
    np.testing.assert_allclose(pool(x), scipy.special.logsumexp(windows, (2, 3)), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("shape", [(9,), (9, 4)])
def test_a_scatter_applies_its_function_once_for_each_index_in_range(shape):
    x, indices = multiples(*shape), np.int32([2, 8, 2, 9, 0, 2, -20, 8])
    step = lambda x: jnp.gcd(x, 90) + jnp.stack([x, 1 + x * 2]).max()  # noqa: E731
    expected = x.copy()
    for index in indices[(indices >= 0) & (indices < 9)]:
        expected[index] = np.gcd(expected[index], 90) + 1 + expected[index] * 2
    assert_identical(jax.jit(lambda x, indices: x.at[indices].apply(step, mode="drop"))(x, indices), expected)


def test_many_updates_of_few_elements_are_one_loop_in_one_kernel():
    """With a launch for each step, the work would be the number of updates times the longest run."""
    count = jax.jit(lambda x, indices: x.at[indices].apply(lambda x: jnp.stack([x, x + 1]).max()))
    x, indices = np.zeros(3, np.int32), np.arange(3000, dtype=np.int32) % 3
    compiled, thunks = compile_and_list_thunks(count, x, indices)
    assert "kernel while" in thunks
    assert_identical(compiled(x, indices), x + 1000)


def test_a_batch_of_scatters():
    x, indices = multiples(3, 5), np.int32([[0, 0, 4], [1, 2, 3], [4, 4, 4]])
    result = jax.jit(jax.vmap(lambda x, indices: x.at[indices].apply(lambda x: jnp.lcm(x, 5) + 1)))(x, indices)
    for row, index in np.ndindex(3, 3):
        x[row, indices[row, index]] = math.lcm(x[row, indices[row, index]], 5) + 1
    assert_identical(result, x)
