"""A KV cache is updated in place however it is spelled, and gives the values that XLA gives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import assert_agrees_with_xla, assert_identical, random

LAYERS, BATCH, HEADS, WIDTH = 3, 4, 2, 16


def by_rows(own, new, at):
    return own.at[jnp.arange(BATCH), at].set(new)


def by_slice(own, new, at):
    return lax.dynamic_update_slice(own, new[:, None], (0, at[0], 0, 0))


def by_position(own, new, at):
    return own.at[:, at[0]].set(new)


def by_vmap(own, new, at):
    return jax.vmap(lambda own, new, at: lax.dynamic_update_slice(own, new[None], (at, 0, 0)))(own, new, at)


def attend(x, keys, values):
    weights = jax.nn.softmax(jnp.einsum("bhd,bshd->bhs", x, keys))
    return x + jnp.einsum("bhs,bshd->bhd", weights, values)


def layer(update, x, own, at):
    own = update(own, jnp.sin(x), at)
    return attend(x, own, own), own


def scanned(update, cache, x, at, **options):
    return lax.scan(lambda x, own: layer(update, x, own, at), x, cache, **options)


def scanned_backwards(update, cache, x, at):
    return scanned(update, cache, x, at, reverse=True)


def indexed_step(update, at):
    def step(index, state):
        x, own = layer(update, state[0], state[1][index], at)
        return x, state[1].at[index].set(own)

    return step


def indexed_in_a_loop(update, cache, x, at):
    return lax.fori_loop(0, LAYERS, indexed_step(update, at), (x, cache))


def indexed_by_a_scanned_range(update, cache, x, at):
    return lax.scan(lambda state, i: (indexed_step(update, at)(i, state), None), (x, cache), jnp.arange(LAYERS))[0]


def indexed_in_python(update, cache, x, at):
    for index in range(LAYERS):
        x, cache = indexed_step(update, at)(index, (x, cache))
    return x, cache


def sliced_in_a_while(update, cache, x, at):
    def step(index, state):
        x, own = layer(update, state[0], lax.dynamic_index_in_dim(state[1], index, keepdims=False), at)
        return x, lax.dynamic_update_index_in_dim(state[1], own, index, 0)

    return lax.fori_loop(0, LAYERS + at[0] // 1000, step, (x, cache))


def stacked_again(update, cache, x, at):
    layers = []
    for own in cache:
        x, own = layer(update, x, own, at)
        layers.append(own)
    return x, jnp.stack(layers)


def written_after_attention(update, cache, x, at):
    return lax.scan(lambda x, own: (attend(x, own, own), update(own, x, at)), x, cache)


def generated_in_a_while(update, cache, x, at):
    def step(state):
        return state[0] + 1, *scanned(update, state[2], state[1], at + state[0])

    return lax.while_loop(lambda state: state[0] < 2 + at[0] // 1000, step, (0, x, cache))[1:]


def scanned_by_linen(update, cache, x, at):
    linen = pytest.importorskip("flax.linen")

    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            own = self.variable("cache", "own", lambda: None)
            x, own.value = layer(update, x, own.value, at)
            return x, None

    layers = linen.scan(Layer, variable_axes={"cache": 0}, length=LAYERS)()
    (x, _), variables = layers.apply({"cache": {"own": cache}}, x, None, mutable=["cache"])
    return x, variables["cache"]["own"]


def scanned_by_nnx(update, cache, x, at):
    nnx = pytest.importorskip("flax.nnx")

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def layers(x, own):
        x, updated = layer(update, x, own[...], at)
        own.set_value(updated)
        return x

    variable = nnx.Cache(cache)
    return layers(x, variable), variable[...]


def pair_scanned(update, cache, x, at):
    def step(x, own):
        keys, values = update(own[0], jnp.sin(x), at), update(own[1], jnp.cos(x), at)
        return attend(x, keys, values), jnp.stack([keys, values])

    return lax.scan(step, x, cache)


def pair_indexed(update, cache, x, at):
    def step(index, state):
        x, cache = state
        keys, values = update(cache[index, 0], jnp.sin(x), at), update(cache[index, 1], jnp.cos(x), at)
        return attend(x, keys, values), cache.at[index, 0].set(keys).at[index, 1].set(values)

    return lax.fori_loop(0, LAYERS, step, (x, cache))


UPDATES = [by_rows, by_slice, by_position, by_vmap]
SPELLINGS = [
    scanned_backwards,
    indexed_in_a_loop,
    indexed_by_a_scanned_range,
    indexed_in_python,
    sliced_in_a_while,
    stacked_again,
    written_after_attention,
    generated_in_a_while,
    scanned_by_linen,
    scanned_by_nnx,
    pair_scanned,
    pair_indexed,
]
CASES = [(scanned, update) for update in UPDATES] + [(each, update) for each in SPELLINGS for update in UPDATES[:2]]
CASES += [(indexed_in_python, by_position), (pair_scanned, by_position)]


def cache_shape(spelling, length):
    return LAYERS, *[2] * spelling.__name__.startswith("pair"), BATCH, length, HEADS, WIDTH


@pytest.mark.kernels
@pytest.mark.parametrize("donated", [(), (0,)], ids=["kept", "donated"])
@pytest.mark.parametrize(("spelling", "update"), CASES, ids=lambda function: function.__name__)
def test_a_cache_has_the_values_that_xla_gives(spelling, update, donated):
    # The second row is out of bounds, which a scatter drops and a dynamic update clamps.
    arguments = random(*cache_shape(spelling, 24)), random(BATCH, HEADS, WIDTH), np.int32([5, 24, -1, 0])
    function = functools.partial(spelling, update)
    cache = jnp.array(arguments[0])
    with jax.default_matmul_precision("highest"):
        actual = jax.jit(function, donate_argnums=donated)(cache, *arguments[1:])
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(*arguments)
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if not donated:
        assert_identical(cache, arguments[0])


@pytest.mark.parametrize(("spelling", "update"), CASES, ids=lambda function: function.__name__)
def test_a_donated_cache_is_never_copied(spelling, update):
    length = 1 << 16
    shapes = [(cache_shape(spelling, length), "f4"), ((BATCH, HEADS, WIDTH), "f4"), ((BATCH,), "i4")]
    jitted = jax.jit(functools.partial(spelling, update), donate_argnums=0)
    compiled = jitted.lower(*(jax.ShapeDtypeStruct(*shape) for shape in shapes)).compile()
    # The CPU's matmuls take a copy of the layer that they read, with its heads outermost.
    most_layers = 0.5 if "cpu" not in jax.devices()[0].device_kind.lower() else 2.5
    assert compiled.memory_analysis().temp_size_in_bytes < most_layers * 4 * BATCH * length * HEADS * WIDTH


@pytest.mark.kernels
def test_a_layer_that_is_read_both_before_and_after_its_update_keeps_both_values():
    def step(x, own):
        new = by_rows(own, x, jnp.arange(BATCH))
        return attend(attend(x, new, new), own, own), new

    cache = random(LAYERS, BATCH, 24, HEADS, WIDTH)
    assert_agrees_with_xla(lambda x, cache: lax.scan(step, x, cache), random(BATCH, HEADS, WIDTH), cache)


@pytest.mark.kernels
def test_a_layer_past_the_end_of_its_stack_is_not_put_back():
    def steps(cache, x):
        return lax.fori_loop(0, LAYERS + 1, indexed_step(by_rows, jnp.arange(BATCH)), (x, cache))

    assert_agrees_with_xla(steps, random(LAYERS, BATCH, 24, HEADS, WIDTH), random(BATCH, HEADS, WIDTH))


@pytest.mark.kernels
def test_keys_and_values_may_share_an_inner_axis():
    def step(cache, x, at):
        keys, values = by_rows(cache[:, :, 0], x, at), by_rows(cache[:, :, 1], -x, at)
        return attend(x, keys, values), jnp.stack([keys, values], 2)

    assert_agrees_with_xla(
        step, random(BATCH, 24, 2, HEADS, WIDTH), random(BATCH, HEADS, WIDTH), np.int32([3, 24, 0, 23])
    )


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [5, 64, 512, 513])
def test_the_last_row_written_to_a_slot_stays(rows):
    slots, new = np.random.default_rng(0).integers(40, size=rows), random(rows, 16)
    expected = random(4096, 16)
    actual = jax.jit(lambda pages, slots, new: pages.at[slots].set(new))(expected.copy(), slots, new)
    for slot, row in zip(slots, new, strict=True):
        expected[slot] = row
    assert_identical(actual, expected)
