"""The layouts that a program asks for through `jax.experimental.layout`."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout, with_layout_constraint
from support import assert_identical, output_of, random

X = random(2, 3, 4)
ROW_MAJOR, ROLLED = (0, 1, 2), (2, 0, 1)


def laid_out(order, memory_kind="device"):
    sharding = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind=memory_kind)
    return Format(order if order is Layout.AUTO else Layout(order), sharding)


def order_of(array):
    return array.format.layout.major_to_minor


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_array_keeps_its_layout_and_its_values(order):
    for source in (X, jax.device_put(X)):
        array = jax.device_put(source, laid_out(order))
        assert (order_of(array), array.shape) == (order, X.shape)
        assert_identical(array, X)


@pytest.mark.parametrize("dtype", [np.complex64, jnp.bfloat16, jnp.int4, bool])
def test_a_program_takes_one_layout_and_gives_another(dtype):
    host = (3 * X).astype(dtype)
    flip = jax.jit(lambda x: x[::-1], in_shardings=laid_out(ROLLED), out_shardings=laid_out((1, 2, 0)))
    result = flip(jax.device_put(host, laid_out(ROLLED)))
    assert order_of(result) == (1, 2, 0)
    assert_identical(result, host[::-1])


def test_a_function_is_compiled_for_the_layout_of_its_argument():
    cube, double = random(3, 3, 3), jax.jit(lambda x: x * 2)
    for order in (ROW_MAJOR, ROLLED, ROW_MAJOR):
        result = double(jax.device_put(cube, laid_out(order)))
        assert order_of(result) == ROW_MAJOR
        assert_identical(result, cube * 2)


def test_a_donated_array_is_updated_in_its_layout_without_a_transpose():
    rolled = laid_out(ROLLED)
    step = jax.jit(lambda x: x + 1, in_shardings=rolled, out_shardings=rolled, donate_argnums=0)
    array = jax.device_put(X, rolled)
    memory = step.lower(array).compile().memory_analysis()
    assert (memory.alias_size_in_bytes, memory.temp_size_in_bytes) == (X.nbytes, 0)
    assert_identical(step(array), X + 1)


def test_auto_is_row_major_unless_the_array_is_constrained():
    def function(x, y):
        return with_layout_constraint(x, Layout(ROLLED)) + y, with_layout_constraint(x * y, Layout((1, 0, 2)))

    auto, shape = laid_out(Layout.AUTO), jax.ShapeDtypeStruct(X.shape, X.dtype)
    compiled = jax.jit(function, in_shardings=auto, out_shardings=auto).lower(shape, shape).compile()
    saved = serialize_executable.serialize(compiled)
    for program in (compiled, serialize_executable.deserialize_and_load(*saved, execution_devices=jax.devices()[:1])):
        formats = program.input_formats[0]
        assert [each.layout.major_to_minor for each in formats] == [ROLLED, ROW_MAJOR]
        total, product = program(*(jax.device_put(X, each) for each in formats))
        assert (order_of(total), order_of(product)) == (ROW_MAJOR, (1, 0, 2))
        assert_identical(total, X + X)
        assert_identical(product, X * X)


def test_the_bytes_lie_in_the_order_that_was_asked_for():
    array = jax.device_put(jax.device_put(X, laid_out(ROLLED)), laid_out(ROLLED, "pinned_host"))
    view = np.from_dlpack(array)
    assert view.transpose(ROLLED).flags.c_contiguous
    assert_identical(view, X)
    assert_identical(array, X)


def test_tiles_are_refused():
    tiled = Format(Layout(ROW_MAJOR, ((2, 2),)), laid_out(ROW_MAJOR).sharding)
    with pytest.raises(jax.errors.JaxRuntimeError, match="has tiles"):
        jax.jit(jnp.negative, out_shardings=tiled)(X)


def test_each_part_of_a_sharded_array_has_the_layout():
    code = """
    import jax, numpy as np
    from jax.experimental.layout import Format, Layout

    columns = Format(Layout((1, 0)), jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), jax.P("x")))
    host = np.arange(24, dtype=np.float32).reshape(4, 6)
    result = jax.jit(lambda x: x - x.sum(0), out_shardings=columns)(jax.device_put(host, columns))
    assert result.format.layout.major_to_minor == (1, 0) and result.sharding == columns.sharding
    np.testing.assert_array_equal(result, host - host.sum(0))
    """
    output_of(code, FERROX_DEVICE_COUNT=2)
