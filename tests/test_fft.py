"""Fourier transforms, against NumPy. The sizes lie on both sides of the choice between kernels and library."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels

CASES = [((3,), (12,)), ((), (64,)), ((2, 3), (131,)), ((2,), (9, 10)), ((), (4, 6, 7)), ((3,), (40, 1)), ((), (1, 48))]
# These are shared among threads, in runs of rows and in strips of columns.
CASES += [((3,), (70, 150))]
# A kernel takes these: one prime, each radix, the most passes, and real lines of odd length and of twice the longest.
CASES += [
    ((5,), (13,)),
    ((2,), (1001,)),
    ((37,), (32,)),
    ((3,), (1000,)),
    ((), (8192,)),
    ((), (16384,)),
    ((2,), (18, 3, 20)),
]
CASES += [((), (2048, 6)), ((), (4096, 6))]


@pytest.mark.parametrize(("batch", "lengths"), CASES)
@pytest.mark.parametrize("name", ["fftn", "ifftn", "rfftn", "irfftn"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_transforms(name, batch, lengths, dtype):
    shape = batch + lengths[:-1] + (lengths[-1] // 2 + 1 if name == "irfftn" else lengths[-1],)
    x = random(*shape, dtype=dtype)
    # What irfftn is given is not the spectrum of a real signal, and the excess must be ignored.
    x = x if name == "rfftn" else x + 1j * random(*shape, dtype=dtype, seed=1)
    axes = tuple(range(-len(lengths), 0))
    with jax.enable_x64():
        operand = jnp.asarray(x)
        actual = jax.jit(lambda x: getattr(jnp.fft, name)(x, lengths, axes))(operand)
    expected = getattr(np.fft, name)(x, lengths, axes)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=20 * np.finfo(dtype).eps * np.abs(expected).max())
    np.testing.assert_array_equal(operand, x)


def test_gradient():
    def loss(x):
        return jnp.sum(jnp.fft.irfft(jnp.fft.rfft(x) ** 2) * x)

    assert_agrees_with_xla(jax.grad(loss), random(3, 100))


def filtered(x, gains):
    return jnp.fft.irfft(jnp.fft.rfft(jnp.tanh(x)) * gains[: x.shape[-1] // 2 + 1]) + x


def advected(x, gains):
    spectrum = jnp.fft.rfft2(x)
    across, along = (jnp.fft.irfft2(1j * spectrum * k) for k in (gains[:21], gains[:24, None]))
    return jnp.fft.rfft2(across * along) - spectrum


@pytest.mark.parametrize(
    "function",
    [
        filtered,
        advected,
        lambda x, _: (abs(jnp.fft.fft(x, axis=1)) ** 2).sum(1),
        lambda x, _: jnp.fft.fftshift(jnp.fft.fft(x - x.mean(-1, keepdims=True), n=64)),
        lambda x, _: jnp.fft.fft(x)[..., 3].real,
        lambda x, _: jnp.fft.ifft(jnp.fft.fft(x)[::-1].mT),
        lambda x, _: jax.scipy.fft.dct(x, axis=1),
    ],
    ids=["filter", "advection", "power", "shift", "one-frequency", "transposed", "cosine"],
)
def test_transforms_take_in_the_work_around_them(function):
    assert_agrees_with_xla(function, random(3, 24, 40), random(24, seed=1))


def test_transforms_that_a_library_runs_may_lie_in_a_loop():
    """A GPU leaves a length with a large prime factor to cuFFT, and replays it in a graph from the second call on."""

    @jax.jit
    def smoothed(x):
        return jax.lax.fori_loop(0, 5, lambda _, x: 0.5 * (x + jnp.fft.irfft(jnp.fft.rfft(x) * 1j, x.shape[1])), x)

    for seed in range(3):
        expected = x = random(8, 2 * 1009, seed=seed)
        for _ in range(5):
            expected = 0.5 * (expected + np.fft.irfft(np.fft.rfft(expected) * 1j, x.shape[1]))
        np.testing.assert_allclose(smoothed(x), expected, atol=1e-4)
