"""Einsums and norms whose axes lie awkwardly in memory, and exact GELU, compared with JAX's own CPU back end."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from scipy import special
from support import assert_agrees_with_xla, random

pytestmark = pytest.mark.kernels


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + 1e-3)


@pytest.mark.parametrize("equation", ["ikc,jkc->ijc", "kjc,kic->ijc", "ikc,ckj->jic"])
def test_an_einsum_whose_batch_is_the_minor_axis_and_its_gradients(equation):
    def function(a, b):
        product, backward = jax.vjp(lambda a, b: jnp.einsum(equation, a, b), a, b)
        return product, backward(jnp.clip(product, -1, 1))

    # Small integers keep every sum exact.
    a, b = np.random.default_rng(0).integers(-1, 2, (2, 64, 64, 64)).astype(jnp.bfloat16)
    assert_agrees_with_xla(function, a, b, tolerance=0)


def test_a_matmul_over_the_channels_of_vectors_in_space():
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-1, 2, shape).astype(jnp.bfloat16) for shape in [(1400, 64, 3), (64, 40)])
    assert_agrees_with_xla(lambda x, w: jnp.einsum("akb,kn->anb", x, w), x, w, tolerance=0)


@pytest.mark.parametrize("shape", [(4096, 96), (4100, 64), (2048, 128), (3072, 200)])
def test_the_gradients_of_a_norm_over_short_rows(shape):
    def loss(x, scale, bias):
        return jnp.sin(normalised(x) * scale + bias).sum()

    assert_agrees_with_xla(jax.grad(loss, (0, 1, 2)), random(*shape), *random(2, shape[1]))


def test_the_gradients_of_a_norm_over_a_transposed_axis():
    def loss(x, scale, weights):
        return (normalised(x.T) * scale * weights).sum()

    assert_agrees_with_xla(jax.grad(loss, (0, 1)), random(64, 32768), random(64), random(32768, 64))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (jnp.bfloat16, 2**-7)])
def test_exact_gelu_and_its_gradient(dtype, tolerance):
    def function(x):
        y, backward = jax.vjp(lambda x: jax.nn.gelu(x, approximate=False), x)
        return y, backward(jnp.ones_like(y))

    assert_agrees_with_xla(function, np.linspace(-6, 6, 999).astype(dtype), tolerance=tolerance)


@pytest.mark.parametrize("name", ["erfc", "lgamma", "digamma"])
def test_special_functions_reach_the_compiler_whole(name):
    assert f'stablehlo.composite "chlo.{name}"' in jax.jit(getattr(lax, name)).lower(random(3)).as_text()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("function", "reference"), [(lax.lgamma, special.gammaln), (lax.digamma, special.digamma)])
def test_gamma_functions_are_accurate_in_each_range_of_their_argument(function, reference, dtype):
    x = np.concatenate([np.geomspace(1e-30, 1e30, 500), np.linspace(0.01, 20, 2000), [np.inf, np.nan]]).astype(dtype)
    with jax.enable_x64():
        actual = function(x)
    # Near the zeros of `gammaln`, SciPy's own error is absolute.
    np.testing.assert_allclose(actual, reference(x.astype(np.float64)), rtol=8 * np.finfo(dtype).eps, atol=4e-16)


@pytest.mark.parametrize("length", [3, 1023, 1024, 1500])
def test_each_piece_of_a_long_concatenation_lands_in_its_place(length):
    def joined(x):
        return jnp.concatenate([x[piece, :, : length + piece] * piece for piece in range(11)], axis=1)

    assert_agrees_with_xla(joined, random(11, 2, length + 11), tolerance=0)


@pytest.mark.parametrize("platforms", [["ferrox"], ["ferrox", "cpu"]])
@pytest.mark.parametrize("shape", ["5, 3", "n, 3"])
def test_erfc_can_be_exported(shape, platforms):
    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(lax.erfc)), platforms=platforms)(argument)
    x = random(5, 3)
    np.testing.assert_allclose(exported.call(x), np.vectorize(math.erfc)(x), rtol=1e-6)


@pytest.mark.parametrize("shift", [0, 3])
def test_a_norm_before_shifted_windows_and_its_gradients(shift):
    def windows(x, scale):
        rolled = jnp.roll(normalised(x) * scale, (-shift, shift), (1, 2))
        return rolled.reshape(8, 2, 7, 3, 7, 96).swapaxes(2, 3).reshape(48, 49, 96)

    def function(x, scale):
        y, backward = jax.vjp(windows, x, scale)
        return y, backward(jnp.sin(y))

    assert_agrees_with_xla(function, random(8, 14, 21, 96), random(96))
