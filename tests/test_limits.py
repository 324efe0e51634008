"""Programs near the limits of sizes and nesting."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_identical

X = np.arange(1, 7, dtype=np.int32)


def padded_at(place, low, interior):
    """An element of X once it has been spread and shifted, or zero."""
    position, gap = divmod(place - low, interior + 1)
    return X[position] if gap == 0 and 0 <= position < X.size else 0


@pytest.mark.parametrize("interior", [2**30 + 2, 2**31, 2**32 + 2, 2**50])
def test_padding_that_cuts_a_vast_dilation_down(interior):
    low, size = 5 - 3 * (interior + 1), 300
    high = size - low - (X.size - 1) * (interior + 1) - 1
    expected = np.int32([padded_at(place, low, interior) for place in range(size)])
    assert_identical(jax.jit(lambda x: lax.pad(x, np.int32(0), [(low, high, interior)]))(X), expected)


@pytest.mark.parametrize("shift", [2**31, 2**32, 2**32 + 2, -(2**32)])
def test_padding_that_shifts_every_element_out(shift):
    assert_identical(jax.jit(lambda x: lax.pad(x, np.int32(0), [(shift, -shift, 0)]))(X), 0 * X)


@pytest.mark.parametrize("spacing", [2**29 + 1, 2**32 + 3, 2**40])
def test_windows_that_stride_over_a_vast_dilation(spacing):
    sums = jax.jit(lambda x: lax.reduce_window(x, np.int32(0), lax.add, [2], [spacing], "VALID", [spacing], [spacing]))
    assert_identical(sums(X), X[1:] + X[:-1])
    convolve = jax.jit(lambda x, w: lax.conv_general_dilated(x, w, [spacing], [(0, 0)], [spacing], [spacing]))
    assert_identical(convolve(X[None, None], np.int32([[[1, 10]]]))[0, 0], X[:-1] + 10 * X[1:])


@pytest.mark.parametrize("size", [2**31 + 9, 2**32 + 9, 2**47])
def test_the_end_of_a_vast_array_that_is_never_stored(size):
    with jax.enable_x64(True):
        ends = jax.jit(lambda start: lax.dynamic_slice(lax.rev(lax.iota(jnp.int64, size), [0]) * 3, [start], [4]))
        assert_identical(ends(np.int64(1)), 3 * (size - 2 - np.arange(4)))
        assert_identical(ends(np.int64(2**62)), np.int64([9, 6, 3, 0]))


def test_an_empty_array_with_vast_axes():
    total = jax.jit(lambda x: jnp.sort(jnp.broadcast_to(x, (2**24, 0, 2**24))).sum() + x)
    assert total(np.float32(2)) == 2


def test_the_deepest_program_needs_little_of_its_callers_stack():
    """Everything that recurses must do so on Ferrox's own threads."""
    depth, ty = 148, "tensor<i32>"
    body = f"""%y = "stablehlo.case"(%x) ({{ stablehlo.return %x : {ty} }}, {{
        %n = stablehlo.add %x, %x : {ty} %m = stablehlo.sign %n : {ty}
        %r = func.call @NEXT(%m) : ({ty}) -> {ty} %s = stablehlo.add %r, %x : {ty}
        stablehlo.return %s : {ty} }}) : ({ty}) -> {ty}"""
    names = ["main", *(f"f{level}" for level in range(depth))]
    bodies = [*(body.replace("NEXT", name) for name in names[1:]), f"%y = stablehlo.abs %x : {ty}"]
    text = "\n".join(
        f"func.func @{name}(%x: {ty}) -> {ty} {{ {body} return %y : {ty} }}"
        for name, body in zip(names, bodies, strict=True)
    )
    device, results = jax.devices()[0], []

    def work():
        executable = device.client.compile_and_load(text, [device])
        executable = device.client.deserialize_executable(executable.serialize(), [device])
        results.extend(int(executable.execute([jnp.int32(1)])[0]) for _ in range(3))

    previous = threading.stack_size(512 << 10)
    try:
        thread = threading.Thread(target=work)
        thread.start()
    finally:
        threading.stack_size(previous)
    thread.join()
    assert results == [depth + 1] * 3
