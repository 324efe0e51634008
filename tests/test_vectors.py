"""Shapes at which a CPU's lanes do not fill a row, or cross from one row to the next."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_agrees_with_xla, random, run_python

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(jax.devices()[0].device_kind != "cpu", reason="a GPU has other schedules"),
]


def normalised_loss(x, scale):
    return jax.nn.log_softmax(jnp.tanh(jax.nn.standardize(x) * scale))[:, 0].sum()


def collatz_steps(start):
    def step(state):
        return jnp.where(state[0] % 2 == 0, state[0] // 2, 3 * state[0] + 1), state[1] + 1

    return jax.lax.while_loop(lambda state: state[0] > 1, step, (start, 0))[1]


def everything(x, scale):
    walled = jnp.pad(x, 1)
    whole = (x * 9).astype(jnp.int32)
    return (
        jax.grad(normalised_loss, (0, 1))(x, scale),
        walled[:-2, 1:-1] + walled[1:-1, 2:] - jnp.roll(x, 3, 1),
        (x.T, x.argmax(0), x.max(1), x > scale, x.astype(jnp.bfloat16), whole.astype(jnp.int8)),
        whole.T @ whole,
        jax.vmap(collatz_steps)(jnp.abs(whole[:, 0])),
    )


@pytest.mark.parametrize("shape", [(5, 17), (100, 100), (64, 48), (131, 333), (256, 512)])
def test_every_lane_gets_its_own_result(shape):
    assert_agrees_with_xla(everything, random(*shape), random(shape[1]), tolerance=2e-5)


def test_exp_vanishes_below_the_least_float():
    x = np.array([-np.inf, -1e30, -105.1, -103.0, -87.5, 0.0, 88.7, 89.0, np.nan], np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_max_ulp(jnp.exp(x), np.exp(x.astype(np.float64)).astype(np.float32), 1)


def test_bits_do_not_depend_on_the_number_of_threads():
    code = """
        import hashlib, jax, numpy as np
        x = np.random.default_rng(0).standard_normal((700, 600), np.float32)
        results = jax.jit(lambda x: (x.sum(), x.sum(0), jax.nn.softmax(x), x.T @ x, x.cumsum(1)))(x)
        print(hashlib.sha256(b"".join(np.asarray(result).tobytes() for result in results)).hexdigest())
    """
    alone, shared = (run_python(code, RAYON_NUM_THREADS=count).stdout for count in ("1", "5"))
    assert len(alone) > 64 and alone == shared


@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16, np.int8])
@pytest.mark.parametrize("shape", [(1, 64, 64), (3, 70, 53), (40, 17, 100), (900, 10, 10), (2, 16, 333)])
def test_transposes_are_right_at_ragged_edges(shape, dtype):
    x = (20 * random(*shape)).astype(dtype)
    with jax.enable_x64():
        transposed = jax.jit(lambda x: (x.mT + 1, jnp.moveaxis(x, 0, 2)))(x)
    np.testing.assert_array_equal(transposed[0], x.swapaxes(1, 2) + dtype(1))
    np.testing.assert_array_equal(transposed[1], np.moveaxis(x, 0, 2))
