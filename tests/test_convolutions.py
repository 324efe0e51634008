"""Convolutions and their gradients. Those here are large enough for a GPU to use cuDNN or an implicit GEMM.

The operands are small whole numbers, whose sums are exact in any order and with TF32.
"""

import functools
import math
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, assert_identical, random

pytestmark = pytest.mark.kernels

NHWC = ("NHWC", "HWIO", "NHWC")
ROUTINES = ("convolution", "convolution-input-gradient", "convolution-kernel-gradient")


def integers(shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


def on_xla(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.tree.map(np.asarray, jax.jit(function)(*arguments))


def with_gradients(convolve):
    def function(image, kernel, weights):
        result, pull_back = jax.vjp(convolve, image, kernel)
        return result, *pull_back(weights)

    return function


def compile_and_list_thunks(function, *operands):
    lowered = jax.jit(function).lower(*operands)
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FERROX_DUMP=folder):
        compiled = lowered.compile()
        [thunks] = Path(folder).glob("*/thunks.txt")
        return compiled, thunks.read_text()


def check(convolve, image, kernel, dtype=np.float32):
    """Compares the result and both gradients with XLA's, and counts the calls of each of the library's routines."""
    operands = [integers(image), integers(kernel)]
    operands.append(integers(jax.eval_shape(convolve, *operands).shape))
    expected = on_xla(with_gradients(convolve), *operands)
    operands = [operand.astype(dtype) for operand in operands]
    compiled, thunks = compile_and_list_thunks(with_gradients(convolve), *operands)
    for ours, theirs in zip(compiled(*operands), expected, strict=True):
        # Adding zero gives every zero one sign.
        assert_identical(np.asarray(ours) + dtype(0), theirs.astype(dtype) + dtype(0))
    return tuple(thunks.count(f"routine {name} ") for name in ROUTINES)


def random_convolution(seed, features):
    rng = np.random.default_rng(seed)
    rank = 1 + seed % 3

    def along(*choices):
        return [int(choice) for choice in rng.choice(choices, rank)]

    def layout(letters):
        return "".join(rng.permutation(list(letters + "DHW"[:rank])))

    def arranged(sizes, letters, order):
        return tuple(sizes[(letters + "DHW").index(letter)] for letter in order)

    feature_groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 2)][seed % 4]
    transposed = seed % 5 < 2
    sizes = along(*[(50, 61), (11, 14), (6, 7)][rank - 1])
    taps = along(*[(4, 9), (2, 3, 4), (2, 3)][rank - 1])
    options = {
        "window_strides": along(1) if transposed and seed % 10 else along(1, 1, 2, 3),
        "padding": list(zip(along(-1, 0, 1, 1, 4), along(0, 1, 2, 5), strict=True)),
        "lhs_dilation": along(1, 2, 2, 3) if transposed else along(1),
        "rhs_dilation": along(1, 1, 2),
        "dimension_numbers": (layout("NC"), layout("OI"), layout("NC")),
        "feature_group_count": feature_groups,
        "batch_group_count": batch_groups,
        "precision": rng.choice(["default", "highest"]),
    }

    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, **options)

    def shapes(batch):
        image = arranged([batch * batch_groups, inputs * feature_groups, *sizes], "NC", options["dimension_numbers"][0])
        return image, arranged(
            [outputs * feature_groups * batch_groups, inputs, *taps], "OI", options["dimension_numbers"][1]
        )

    inputs, outputs = (int(count) for count in rng.choice(features, 2))
    results = jax.eval_shape(convolve, *map(integers, shapes(1))).size
    return convolve, *shapes(1 + 2**22 // (results * inputs * math.prod(taps)))


@functools.cache
def has_library():
    convolve = functools.partial(lax.conv, window_strides=(1, 1), padding="SAME")
    return "routine" in compile_and_list_thunks(convolve, integers((8, 96, 32, 32)), integers((96, 96, 3, 3)))[1]


@pytest.mark.parametrize("seed", range(20))
def test_any_layout_window_and_groups(seed):
    dtype = [np.float32, jnp.bfloat16, np.float32, np.float16, np.float32, np.float64, np.float32][seed % 7]
    with jax.enable_x64(dtype == np.float64):
        assert any(check(*random_convolution(seed, [69, 74, 80]), dtype)) == has_library()


@pytest.mark.parametrize("seed", range(20, 40))
def test_few_features_in_any_layout_window_and_groups(seed):
    check(*random_convolution(seed, [3, 16, 21, 32]), [np.float32, jnp.bfloat16, np.float16][seed % 3])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_a_pipelined_matmul_copies_padded_windows(dtype):
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, (1, 1), ((2, 0), (1, 1)), dimension_numbers=NHWC)

    check(convolve, (24, 19, 17, 32), (3, 3, 32, 32), dtype)


def test_tf32_rounds_the_image_and_does_not_truncate_it():
    image, kernel = np.full((24, 19, 17, 32), 2 - 2**-12, np.float32), np.ones((3, 3, 32, 32), np.float32)
    result = lax.conv_general_dilated(image, kernel, (1, 1), "VALID", dimension_numbers=NHWC)
    np.testing.assert_allclose(result, 288 * image[0, 0, 0, 0], rtol=2**-12)


def test_bytes():
    def convolve(image, kernel):
        return lax.conv_general_dilated(
            image, kernel, (1, 1), "SAME", None, None, NHWC, preferred_element_type=np.int32
        )

    operands = 60 * integers((8, 19, 17, 64), np.int8), 50 * integers((3, 3, 64, 48), np.int8)
    assert_identical(np.asarray(jax.jit(convolve)(*operands)), on_xla(convolve, *operands))


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "calls"),
    [
        ((2, 8, 8, 96), (3, 3, 96, 96), 1, (2, 0, 1)),
        ((2, 16, 16, 96), (3, 3, 96, 96), 2, (1, 1, 1)),
        ((8, 2, 2, 128), (3, 3, 128, 128), 1, (2, 0, 1)),
        ((4, 8, 8, 128), (1, 1, 128, 128), 1, (0, 0, 0)),
        ((4, 16, 16, 128), (1, 1, 128, 128), 2, (0, 0, 0)),
        ((2, 8, 8, 4), (3, 3, 4, 4), 2, (0, 0, 0)),
    ],
)
def test_the_layers_of_image_models(image, kernel, stride, calls):
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, (stride, stride), "SAME", dimension_numbers=NHWC)

    assert check(convolve, image, kernel) == (calls if has_library() else (0, 0, 0))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("image", "kernel", "stride", "padding"),
    [
        ((4, 56, 56, 64), (3, 3, 64, 128), 2, "SAME"),
        ((4, 28, 28, 64), (4, 4, 64, 16), 1, [(0, 3), (3, 0)]),
        ((4, 33, 33, 128), (5, 5, 128, 16), 1, "VALID"),
    ],
    ids=["even stride", "unequal ends", "Winograd's size"],
)
def test_without_tensor_cores(image, kernel, stride, padding, dtype):
    """Other engines of cuDNN serve here. Some get unequal padding wrong, and some round far more than the rest."""

    def convolve(image, kernel):
        options = {"dimension_numbers": NHWC, "precision": "highest"}
        return lax.conv_general_dilated(image, kernel, (stride, stride), padding, **options)

    with jax.enable_x64(dtype == np.float64):
        if jax.devices()[0].device_kind != "sim":
            check(convolve, image, kernel, dtype)
            return
        # The simulator has no such faults, but it shows what a GPU's library is asked for.
        gradient = jax.grad(lambda kernel, image: (convolve(image, kernel) ** 2).sum())
        thunks = compile_and_list_thunks(gradient, integers(kernel, dtype), integers(image, dtype))[1]
        assert re.search(r"kernel-gradient .* padding (\d+)_\1x(\d+)_\2 ", thunks), thunks


def test_a_transposed_layer_multiplies_no_inserted_zeros():
    calls = check(
        lambda image, kernel: lax.conv_transpose(image, kernel, (2, 2), "SAME"), (2, 8, 8, 96), (4, 4, 96, 96)
    )
    assert calls == ((1, 1, 1) if has_library() else (0, 0, 0))


def test_depthwise():
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=NHWC, feature_group_count=48)

    assert check(convolve, (2, 32, 32, 48), (7, 7, 1, 48)) == (0, 0, 0)
    assert check(convolve, (4, 32, 32, 48), (5, 5, 1, 48)) == (0, 0, 0)


@pytest.mark.parametrize(("stride", "taps", "groups"), [(64, 256, 1), (40, 90, 1), (3, 12, 2)])
def test_overlap_add_with_a_long_stride(stride, taps, groups):
    def convolve(frames, basis):
        return lax.conv_general_dilated(frames, basis, (1,), [(taps - 3, 5)], (stride,), feature_group_count=groups)

    check(convolve, (2, 64, 6000 // stride), (2, 64 // groups, taps))


def test_the_ops_between_convolutions_follow_their_layout():
    def network(image, kernel, filters):
        x = lax.conv(image, kernel, (1, 1), "SAME")
        groups = x.reshape(2, 1, 4, 8, 18, 16)
        x = jnp.tanh(groups - groups.mean((3, 4, 5), keepdims=True)).reshape(x.shape)
        x = lax.conv_general_dilated(x, filters, (1, 1), "SAME", feature_group_count=32) + image
        x = jnp.concatenate([x[:, :20, ::-1], jnp.pad(x[:, 20:, 1:], ((0, 0), (0, 0), (1, 0), (0, 0)))], 1)
        x = lax.reduce_window(x, 0.0, lax.add, (1, 1, 2, 3), (1, 1, 1, 1), "SAME")
        return jnp.square(lax.conv(x, kernel, (1, 1), "SAME")).sum(2).mean()

    operands = random(2, 32, 18, 16), 0.1 * random(32, 32, 3, 3), random(32, 1, 3, 3)
    assert_agrees_with_xla(jax.value_and_grad(network, (0, 1, 2)), *operands, tolerance=1e-4)


def test_narrow_operands_with_a_wide_result():
    def convolve(image, kernel):
        return lax.conv(image, kernel, (1, 1), "SAME", preferred_element_type=np.float32)

    image, kernel = 61 * integers((2, 64, 8, 8)), integers((64, 64, 3, 3))
    ours = jax.jit(convolve)(image.astype(jnp.bfloat16), kernel.astype(jnp.bfloat16))
    np.testing.assert_array_equal(ours, on_xla(convolve, image, kernel))


def test_the_highest_precision_keeps_every_bit_of_the_operands():
    function = with_gradients(lambda image, kernel: lax.conv(image, kernel, (2, 2), "SAME", precision="highest"))
    operands = random(2, 64, 16, 16), random(64, 64, 3, 3), random(2, 64, 8, 8)
    for ours, theirs in zip(jax.jit(function)(*operands), on_xla(function, *operands), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


def test_loops_give_the_same_bits_wherever_the_arrays_lie():
    def train(steps, image, kernel):
        def loss(kernel):
            return jnp.mean(lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=NHWC) ** 2)

        return lax.fori_loop(0, steps, lambda _, kernel: kernel - jax.grad(loss)(kernel), kernel)

    operands = 3, random(2, 8, 8, 64), random(3, 3, 64, 64)
    compiled, expected = jax.jit(train), on_xla(train, *operands)
    placed = [jax.device_put(operands) for _ in range(3)]
    results = [compiled(*arguments) for arguments in placed]
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=5e-3)
    for result in results[1:]:
        assert_identical(result, results[0])


def test_the_windows_of_a_large_convolution_are_not_all_stored():
    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=NHWC)

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in [(1, 1024, 1024, 16), (11, 11, 16, 16)]]
    memory = jax.jit(convolve).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * memory.argument_size_in_bytes


def test_an_infinity_reaches_only_its_own_windows_of_a_transposed_convolution():
    x, w = np.ones((4, 1024, 1), np.float32), np.ones((100, 1, 1), np.float32)
    x[0, 100] = np.inf
    y = np.asarray(jax.jit(lambda x, w: jax.lax.conv_transpose(x, w, (64,), "VALID"))(x, w))
    assert (np.isnan(y).sum(), np.isinf(y).sum()) == (0, 100)
