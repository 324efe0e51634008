"""Programs for several devices. `make test` runs these apart, with FERROX_DEVICE_COUNT=4."""

import contextlib
import functools
import itertools
import re
import tempfile
import zlib

import command
import ferrox
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import random

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs FERROX_DEVICE_COUNT=4")


def mesh_of(shape=(2, 2), platform="ferrox", order=(0, 1, 2, 3)):
    devices = np.array(jax.devices(platform))[list(order)]
    return Mesh(devices.reshape(shape), ("a", "b")[: len(shape)])


def put(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))


def assert_close(actual, expected, tolerance=1e-5):
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        ours, theirs = (np.asarray(array).astype(np.complex128) for array in (ours, theirs))
        scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * scale)


def collectives(x, axes):
    size, in_mesh_order = lax.axis_size(axes), tuple(sorted(axes))
    results = {
        "gather": lax.all_gather(x, axes, axis=1),
        "gather tiled": lax.all_gather(x, axes, axis=1, tiled=True),
        "all to all": lax.all_to_all(x, axes, 1, 0, tiled=True),
        "rotate": lax.ppermute(x, in_mesh_order, [(rank, (rank + 1) % size) for rank in range(size)]),
        "send one": lax.ppermute(x, in_mesh_order, [(size - 1, 0)]),
        "index": lax.axis_index(axes)[None],
        "sum": lax.psum(x, axes),
    }
    if x.dtype != bool:
        results["scatter"] = lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True)
    if x.dtype != np.complex64:
        results |= {"max": lax.pmax(x, axes), "min": lax.pmin(x, axes)}
    return results


def on_each_device(function, mesh, x):
    spec = P(mesh.axis_names)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped)(put(x, mesh, spec))


def assert_mapped_like_xla(function, x, shape=(2, 2), order=(0, 1, 2, 3)):
    results = [on_each_device(function, mesh_of(shape, platform, order), x) for platform in ("ferrox", "cpu")]
    assert_close(*results, tolerance=0)


def whole_numbers(dtype):
    """Small enough that their sums are exact in any order."""
    numbers = np.random.default_rng(0).integers(0, 30, (2, 12, 8))
    return numbers[0] % 3 == 0 if dtype is bool else (numbers[0] + 1j * numbers[1] * (dtype is np.complex64))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(
    ("shape", "axes", "order", "dtype"),
    [
        ((4,), "a", (0, 1, 2, 3), np.float32),
        ((4,), "a", (2, 0, 3, 1), np.int32),
        ((2, 2), "a", (0, 1, 2, 3), jnp.bfloat16),
        ((2, 2), "b", (0, 1, 2, 3), np.uint8),
        ((2, 2), "b", (3, 2, 1, 0), np.complex64),
        ((2, 2), ("a", "b"), (0, 1, 2, 3), np.int16),
        ((2, 2), ("b", "a"), (0, 1, 2, 3), np.float16),
        ((1, 4), "a", (0, 1, 2, 3), np.float32),
        ((1, 4), "b", (0, 1, 2, 3), bool),
    ],
)
def test_collectives_agree_with_xla(shape, axes, order, dtype):
    assert_mapped_like_xla(lambda x: collectives(x, axes), whole_numbers(dtype).astype(dtype), shape, order)


def test_groups_may_be_listed():
    groups = [[3, 0], [1, 2]]

    def function(x):
        return [
            lax.psum(x, "a", axis_index_groups=groups),
            lax.all_gather(x, "a", axis_index_groups=groups),
            lax.psum_scatter(x, "a", scatter_dimension=1, tiled=True, axis_index_groups=groups),
            lax.all_to_all(x, "a", 1, 0, tiled=True, axis_index_groups=groups),
        ]

    assert_mapped_like_xla(function, random(12, 8), (4,))


def test_a_broadcast_gives_the_source_to_its_group():
    x = random(4, 8)
    result = on_each_device(lambda x: lax.pbroadcast(x, "a", source=1), mesh_of(), x)
    np.testing.assert_array_equal(result, x[[2, 3, 2, 3]])


def test_devices_share_out_a_long_sum_that_does_not_divide():
    x = random(4, 20_003)
    result = on_each_device(lambda x: lax.psum(x, "a"), mesh_of((4,)), x)
    np.testing.assert_array_equal(result, np.tile(x[0] + x[1] + x[2] + x[3], (4, 1)))


def test_the_greatest_of_a_nan_is_a_nan():
    result = on_each_device(lambda x: lax.pmax(x, "a"), mesh_of((4,)), np.array([1, np.nan, 3, 2], np.float32))
    assert np.isnan(result).all()


def test_collectives_work_in_loops_and_branches():
    def function(x):
        ring = [(0, 1), (1, 0)]
        x, sums = lax.scan(lambda x, _: (lax.ppermute(x + 1, "b", ring), lax.psum(x, "a")), x, length=3)
        x = lax.while_loop(lambda x: lax.pmax(x.max(), "b") < 500, lambda x: lax.psum(x, "b") + 1, x)
        return x, sums, lax.cond(lax.axis_index("a") == 0, lambda: lax.psum(x, "b"), lambda: -x)

    assert_mapped_like_xla(function, np.arange(32, dtype=np.int32).reshape(8, 4) ** 2 % 97)


def test_devices_meet_in_a_loops_condition_though_only_some_call_the_host():
    def function(x):
        def step(state):
            i, x = state
            logs = (lax.axis_index("a") == 0) & (i % 3 == 1)
            lax.cond(logs, lambda: jax.debug.callback(lambda _: None, i), lambda: None)
            return i + 1, x + 1

        return lax.while_loop(lambda state: lax.psum(state[1].sum(), "a") < 80, step, (0, x))[1]

    assert_mapped_like_xla(function, np.zeros((8, 4), np.float32))


def rows(x):
    return jnp.argsort(x[:, 0])[::-1] % 6 - 1


def convolve(x, y):
    image, kernel = x.reshape(4, 2, 2, 4), y.reshape(2, 2, 4, 4)
    return lax.conv_general_dilated(image, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


def partly_manual(x, y):
    def body(x):
        return lax.psum(x.T @ x, "a") + lax.axis_index("a")

    return jax.shard_map(body, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})(x) @ y


PROGRAMS = {
    "elementwise": lambda x, y: (x * y + jnp.arange(8), x.T - y, x.view(jnp.uint8)),
    "matmuls": lambda x, y: (x @ y, x.T @ y, jnp.einsum("bi,bj->bij", x, y), jnp.vdot(x, y)),
    "reductions": lambda x, y: (x.sum(0), y.max(1), (x > 2).any(), x.argmax(1), y.argmin(), jax.nn.softmax(x)),
    "reshapes": lambda x, y: (x.reshape(2, 4, 8) * 2, x.reshape(64) + y.T.reshape(64), x[:6].reshape(4, 12)),
    "edges": lambda x, y: (x[1:], jnp.pad(y, ((0, 0), (1, 3))), jnp.concatenate([x, y]), jnp.roll(x, 1, 1), y[::-1]),
    "dynamic": lambda x, y: (lax.dynamic_slice_in_dim(x, rows(y)[0], 4), x.at[rows(y)[1]].set(y[0])),
    "gathers": lambda x, y: (
        x[rows(y)],
        x[rows(x), rows(y)],
        jnp.take_along_axis(x, y.argsort(1), 1),
        x[:, rows(y) * 3],
    ),
    "scatters": lambda x, y: (x.at[rows(y)].add(y), x.at[rows(x) * 2, rows(y)].max(y[0]), x.at[y[0].argsort()].set(y)),
    "sorts": lambda x, y: (jnp.sort(x), jnp.cumsum(y, 0), lax.top_k(x, 3), jnp.fft.fft(y)),
    "convolution": jax.value_and_grad(lambda x, y: jnp.sin(convolve(x, y)).sum(), (0, 1)),
    "solve": lambda x, y: jnp.linalg.solve(x.reshape(4, 4, 4) + 9 * jnp.eye(4), y.reshape(4, 4, 4)),
    "random": lambda x, y: x + jax.random.normal(jax.random.key(1), x.shape),
    "scan": jax.grad(lambda x, y: lax.scan(lambda h, row: (jnp.tanh(h @ y + row), h.sum()), x / 8, x)[1].sum(), (0, 1)),
    "branch": lambda x, y: lax.cond(x.sum() > 0, lambda: x @ y, lambda: y.T),
    "constraint": lambda x, y: lax.with_sharding_constraint(x[:6] + 1, P(("b", "a"), P.UNCONSTRAINED)) @ y,
    "partly manual": partly_manual,
}
SPECS = [P(*spec) for spec in itertools.permutations([None, "a", "b"], 2)]
SPECS += [P(), P(("a", "b")), P(None, ("b", "a"))]


@pytest.mark.kernels
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_tiling_gives_the_same_result(name):
    function, arguments = PROGRAMS[name], (random(8, 8), random(8, 8, seed=1))
    with jax.set_mesh(mesh_of(platform="cpu")):
        expected = jax.jit(function)(*arguments)
    with jax.set_mesh(mesh := mesh_of()), jax.default_matmul_precision("highest"):
        for picks in np.random.default_rng(zlib.crc32(name.encode())).integers(len(SPECS), size=(6, 2)):
            assert_close(jax.jit(function)(*put(arguments, mesh, tuple(SPECS[pick] for pick in picks))), expected)


@pytest.mark.kernels
def test_arrays_move_between_any_two_tilings():
    x, mesh = random(8, 8), mesh_of()
    for spec in SPECS:
        wanted = [NamedSharding(mesh, other) for other in SPECS]
        results = jax.jit(lambda x: [x + 0] * len(SPECS), out_shardings=wanted)(put(x, mesh, spec))
        for shard in (shard for result in results for shard in result.addressable_shards):
            np.testing.assert_array_equal(shard.data, x[shard.index])


def test_results_keep_their_tiling():
    mesh = mesh_of()
    result = jax.jit(lambda x: jnp.sin(x).T)(put(random(8, 4), mesh, P("a", "b")))
    assert result.sharding.is_equivalent_to(NamedSharding(mesh, P("b", "a")), 2)


def test_an_explicit_mesh_works():
    x = random(8, 4)
    with jax.set_mesh(jax.make_mesh((4,), ("a",), (jax.sharding.AxisType.Explicit,))):
        result = jax.jit(lambda x: (x - x.mean(0)).T)(jax.device_put(x, P("a")))
    assert_close(result, (x - x.mean(0)).T)


def test_the_host_is_called_once_or_for_each_part():
    seen, x = [], np.arange(8, dtype=np.float32)

    def function(x):
        jax.debug.callback(lambda x: seen.append(x.tolist()), x)
        return jax.pure_callback(np.flip, x, x)

    np.testing.assert_array_equal(jax.jit(function)(put(x, mesh_of(), P("a"))), x[::-1])
    np.testing.assert_array_equal(on_each_device(function, mesh_of(), x), x.reshape(4, 2)[:, ::-1].ravel())
    jax.effects_barrier()
    assert sorted(seen) == sorted([x.tolist(), *x.reshape(4, 2).tolist()])


VOCABULARY, WIDTH, HEADS = 64, 32, 4
# The shape of each weight, and the axis along which tensor parallelism cuts it.
LAYER = dict.fromkeys("qkv", ((WIDTH, HEADS, 8), 1))
LAYER |= {"out": ((HEADS, 8, WIDTH), 0), "up": ((WIDTH, 128), 1), "down": ((128, WIDTH), 0), "scale": ((WIDTH,), None)}
WEIGHTS = {f"{name}{layer}": entry for layer in range(2) for name, entry in LAYER.items()}
WEIGHTS["tokens"] = (VOCABULARY, WIDTH), 0
OPTIMISER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2, eps=1e-3))


def transformer_loss(weights, tokens):
    x = weights["tokens"][tokens[:, :-1]]
    for layer in range(2):
        w = {name: weights[f"{name}{layer}"] for name in LAYER}
        heads = (jnp.einsum("btd,dhe->bthe", jax.nn.standardize(x) * (1 + w["scale"]), w[name]) for name in "qkv")
        x += jnp.einsum("bthe,hed->btd", jax.nn.dot_product_attention(*heads, is_causal=True), w["out"])
        x += jax.nn.gelu(jax.nn.standardize(x) @ w["up"]) @ w["down"]
    return optax.softmax_cross_entropy_with_integer_labels(x @ weights["tokens"].T, tokens[:, 1:]).mean()


def train_step(weights, state, tokens, average=lambda tree: tree):
    with jax.default_matmul_precision("highest"):
        loss, gradients = average(jax.value_and_grad(transformer_loss)(weights, tokens))
    updates, state = OPTIMISER.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


def averaged_step(*arguments):
    return train_step(*arguments, average=lambda tree: lax.pmean(tree, "a"))


@pytest.fixture(scope="module")
def training():
    """A step's arguments, and its results on one device."""
    weights = {name: 0.2 * random(*shape, seed=seed) for seed, (name, (shape, _)) in enumerate(WEIGHTS.items())}
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(8, 17), dtype=np.int32)
    arguments = jax.device_get((weights, OPTIMISER.init(weights), tokens))
    return arguments, jax.jit(train_step)(*arguments)


def weight_spec(name, data_axis, model_axis):
    shape, cut = WEIGHTS[name]
    spec = [model_axis if axis == cut else None for axis in range(len(shape))]
    spec[spec.index(None)] = data_axis
    return P(*spec)


@pytest.mark.parametrize(
    ("shape", "batch_axis", "data_axis", "model_axis", "share"),
    [
        ((4,), "a", None, None, 1),
        ((4,), "a", "a", None, 0.26),
        ((4,), None, None, "a", 0.26),
        ((2, 2), "a", "a", "b", 0.26),
    ],
    ids=["data-parallel", "fully sharded", "tensor-parallel", "2x2"],
)
def test_training_matches_one_device(training, shape, batch_axis, data_axis, model_axis, share):
    (weights, state, tokens), expected = training
    specs = {name: weight_spec(name, data_axis, model_axis) for name in weights}
    state_specs = optax.tree_utils.tree_map_params(
        OPTIMISER, lambda _, spec: spec, state, specs, transform_non_params=lambda _: P()
    )
    arguments = put((weights, state, tokens), mesh_of(shape), (specs, state_specs, P(batch_axis)))
    results = jax.jit(train_step, donate_argnums=(0, 1))(*arguments)
    assert_close(results, expected, 1e-4)
    arrays = jax.tree.leaves(results[:2])
    assert sum(array.addressable_shards[0].data.nbytes for array in arrays) <= share * sum(a.nbytes for a in arrays)


def test_training_under_shard_map_matches_one_device(training):
    arguments, expected = training
    step = jax.shard_map(averaged_step, mesh=mesh_of((4,)), in_specs=(P(), P(), P("a")), out_specs=P(), check_vma=False)
    assert_close(jax.jit(step)(*arguments), expected, 1e-4)


def test_training_under_pmap_matches_one_device(training):
    (weights, state, tokens), expected = training
    step = jax.pmap(averaged_step, "a", in_axes=(None, None, 0), devices=jax.devices()[:4])
    results = jax.device_get(step(weights, state, tokens.reshape(4, 2, -1)))
    for device in range(4):
        assert_close(jax.tree.map(lambda array, device=device: array[device], results), expected, 1e-4)


@pytest.mark.parametrize(("op", "expected"), [(lax.add, 5 + 36), (lax.mul, 5 * 40320)])
def test_the_initial_value_of_a_cut_reduction_counts_once(op, expected):
    x = put(np.arange(1, 9, dtype=np.int32), mesh_of(), P(("a", "b")))
    assert jax.jit(lambda x, initial: lax.reduce(x, initial, op, [0]))(x, np.int32(5)) == expected


def test_the_initial_values_of_a_cut_reduction_of_several_arrays_count_once():
    def reduce(x):
        return lax.reduce((x, x), (np.int32(5), np.int32(3)), lambda a, b: (a[0] + b[0], a[1] * b[1]), [0])

    x = put(np.arange(1, 9, dtype=np.int32), mesh_of(), P(("a", "b")))
    np.testing.assert_array_equal(jax.device_get(jax.jit(reduce)(x)), [5 + 36, 3 * 40320])


def test_a_program_may_have_no_results():
    seen, mesh = [], mesh_of()
    note = jax.shard_map(
        lambda x: jax.debug.callback(seen.append, x[0]), mesh=mesh, in_specs=P(("a", "b")), out_specs=None
    )
    assert jax.jit(note)(put(np.arange(4), mesh, P(("a", "b")))) is None
    jax.effects_barrier()
    assert sorted(map(int, seen)) == [0, 1, 2, 3]
    assert jax.jit(lambda x: None, in_shardings=NamedSharding(mesh, P("a")), keep_unused=True)(np.ones(4)) is None


@pytest.mark.parametrize("source", [P(), P("a", "b"), P(None, "b")])
@pytest.mark.parametrize("target", [P(), P("a", "b"), P("b")])
def test_an_array_moves_to_a_mesh_of_another_order(source, target):
    x, mesh = random(8, 6), mesh_of(order=(3, 0, 2, 1))
    moved = put(put(x, mesh_of(), source), mesh, target)
    assert moved.sharding == NamedSharding(mesh, target)
    for shard in moved.addressable_shards:
        np.testing.assert_array_equal(shard.data, x[shard.index])
    np.testing.assert_array_equal(moved + moved, x + x)


def test_groups_may_differ_in_size():
    def totals(x):
        return [reduce(x, "a", axis_index_groups=[[2], [3, 0, 1]]) for reduce in (lax.psum, lax.pmax, lax.pmin)]

    x = np.float32([[1, np.inf], [2, 5], [4, np.nan], [8, -1]])
    expected = [
        np.where([[1], [1], [0], [1]], reduce(x[[0, 1, 3]], axis=0), x[2]) for reduce in (np.sum, np.max, np.min)
    ]
    np.testing.assert_array_equal(on_each_device(totals, mesh_of((4,)), x), expected)


def inspected(function, *arguments):
    with tempfile.NamedTemporaryFile("w", suffix=".mlir") as file:
        print(jax.jit(function).lower(*arguments).as_text(), file=file, flush=True)
        return command.ferrox("inspect", "--target", "H100", file.name)


def exchanges(function, *arguments):
    """The names of the collectives in the compiled program, in its order."""
    return re.findall(r"thunk \d+: ([a-z-]+) among", inspected(function, *arguments))


def test_inspect_predicts_how_much_of_a_collective_is_hidden():
    def step(x, w, gradient):
        return lax.psum(gradient, "a"), x @ w

    def plan(width):
        mesh, shapes = mesh_of((4,)), [(4 * width, width), (4 * width, width), (4096, 4096)]
        arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, P("a"))) for shape in shapes]
        text = inspected(jax.shard_map(step, mesh=mesh, in_specs=P("a"), out_specs=(P(), P("a"))), *arrays)
        assert f"all-reduce among 4, {1024 * 4096 * 2 * 3 // 2} bytes" in text and "each device holds" in text
        return [float(time) for time in re.findall(r"([\d.]+) ms", text)]

    (kernels, collectives, exposed), (_, _, beside_large_matmul) = plan(256), plan(8192)
    assert 0 < exposed == pytest.approx(collectives - kernels, abs=2e-3) and beside_large_matmul == 0


@pytest.mark.parametrize("runs", [1, 3])
def test_a_ragged_all_to_all_and_its_gradient(runs):
    rng = np.random.default_rng(runs)
    sizes = rng.integers(0, 3, (4, 4, runs))  # By sender, receiver and run.
    starts = (np.cumsum(sizes.reshape(4, -1), 1) - sizes.reshape(4, -1)).reshape(sizes.shape)
    received = sizes.transpose(1, 0, 2)
    places = (
        (np.cumsum(received.reshape(4, -1), 1) - received.reshape(4, -1) + 1).reshape(sizes.shape).transpose(1, 0, 2)
    )
    x, old = random(4, 8 * runs, 5), random(4, 8 * runs + 2, 5, seed=1)
    expected, gradient = old.copy(), np.zeros_like(x)
    for (sender, receiver, run), size in np.ndenumerate(sizes):
        rows, place = starts[sender, receiver, run] + np.arange(size), places[sender, receiver, run]
        expected[receiver, place : place + size], gradient[sender, rows] = x[sender, rows], x[sender, rows]

    def exchange(arrays):
        x, old, *lists = (array[0] for array in arrays)
        result, pull_back = jax.vjp(lambda x: lax.ragged_all_to_all(x, old, *lists, axis_name="a"), x)
        return result[None], pull_back(result)[0][None]

    lists = [array.reshape(4, -1) for array in (starts, sizes, places, received)]
    assert_close(on_each_device(exchange, mesh_of((4,)), [x, old, *lists]), (expected, gradient), tolerance=0)


def test_an_unreduced_sum_is_reduced_once_after_its_loop_and_between_programs():
    mesh = jax.make_mesh((2, 2), ("a", "b"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    xs, w, terms = np.round(random(3, 4, 8)), np.round(random(8, 6)), P("a", None, unreduced={"b"})

    def product(x, w):
        return jnp.dot(x, w, out_sharding=terms)

    def accumulate(start, xs, w):
        return lax.scan(lambda total, x: (total + product(x, w), None), start, xs)[0]

    def finish(total):
        mapped = jax.shard_map(lambda term: lax.psum(term, "b"), out_specs=P("a", None))
        return jax.sharding.reshard(total, P("a", "b")), mapped(total)

    with jax.set_mesh(mesh):
        first, *arguments = put((xs[0], xs, w), mesh, (P("a", "b"), P(None, "a", "b"), P("b")))
        start = jax.jit(product)(first, arguments[1])
        total = jax.jit(accumulate)(start, *arguments)
        assert total.sharding.spec == terms and exchanges(accumulate, start, *arguments) == []
        # From jax 0.12 the terms lie along an axis, and an all-to-all moves as much as the reduce-scatter would.
        assert sorted(exchanges(finish, total)) in (["all-reduce", "reduce-scatter"], ["all-reduce", "all-to-all"])
        assert_close(jax.jit(finish)(total), [(xs[0] + xs.sum(0)) @ w] * 2, tolerance=0)


def test_a_function_with_custom_partitioning_is_partitioned_as_written():
    from jax.experimental.custom_partitioning import custom_partitioning

    def partition(mesh, arguments, result):
        return mesh, jnp.sort, result.sharding, (arguments[0].sharding,)

    sort = custom_partitioning(lambda x: jnp.sort(x))
    sort.def_partition(partition=partition, sharding_rule="i j -> i j")
    x = put(random(8, 6), mesh_of(), P("a"))
    assert exchanges(sort, x) == []
    np.testing.assert_array_equal(jax.jit(sort)(x), np.sort(x))


def test_arrays_can_be_sharded_alike():
    module = pytest.importorskip("jax.experimental.shard_alike", reason="JAX 0.11 dropped it")
    x = put(random(8, 6), mesh_of(), P("b", "a"))
    same, other = jax.jit(lambda x: module.shard_alike(x, jnp.arange(48).reshape(8, 6)))(x)
    assert other.sharding.is_equivalent_to(x.sharding, 2)
    assert_close((same, other), (x, np.arange(48, dtype=np.int32).reshape(8, 6)), tolerance=0)


def laplacian(x):
    walled = jnp.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=3)
    return walled[:, :-2, 1:-1] + walled[:, 2:, 1:-1] - walled[:, 1:-1, :-2] * walled[:, 1:-1, 2:]


def convolving(strides=(1, 1), padding="SAME", **dilations):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lambda x, k: lax.conv_general_dilated(x, k, strides, padding, dimension_numbers=numbers, **dilations)


WITH_HALOS = {
    "convolution": convolving(),
    "strided": convolving((2, 2)),
    "causal and dilated": convolving(padding=((6, 0), (0, 3)), rhs_dilation=(3, 1)),
    "transposed": convolving(padding=((2, 1), (2, 2)), lhs_dilation=(2, 2)),
    "window sum": lambda x, _: lax.reduce_window(x, 0.0, lax.add, (1, 3, 5, 1), (1, 1, 1, 1), "SAME"),
    "max pooling": lambda x, _: lax.reduce_window(x, -np.inf, lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID"),
    "rolls": lambda x, _: jnp.roll(x, 1, 1) * jnp.roll(x, (-7, 2), (1, 2)),
    "padded stencil": lambda x, _: laplacian(x),
}


@pytest.mark.kernels
@pytest.mark.parametrize("spec", [P(None, ("a", "b")), P(None, "b", "a")])
@pytest.mark.parametrize("name", WITH_HALOS)
def test_windows_and_their_gradients_exchange_only_halos(name, spec):
    def function(x, kernel):
        result, pull_back = jax.vjp(WITH_HALOS[name], x, kernel)
        return result, pull_back(result % 3)

    x, kernel = np.round(4 * random(2, 16, 16, 2)), np.round(random(3, 4, 2, 2))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.jit(function)(x, kernel)
    x = put(x, mesh_of(), spec)
    halos = set() if name == "max pooling" else {"collective-permute"}
    assert set(exchanges(function, x, kernel)) - {"all-reduce"} == halos
    assert_close(jax.jit(function)(x, kernel), expected, tolerance=0)


@pytest.mark.kernels
@pytest.mark.parametrize(("rows", "expected"), [(1024, ["all-reduce"]), (1028, ["reduce-scatter", "all-gather"])])
def test_a_large_sum_of_narrow_floats_is_rounded_once_and_gathered_as_it_is(rows, expected):
    mesh, (x, w) = (
        mesh_of((4,)),
        (np.round(30 * random(*shape)).astype(jnp.bfloat16) for shape in [(rows, 8), (8, 1024)]),
    )
    function = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P()))
    arguments = put((x, w), mesh, (P(None, "a"), P("a")))
    assert exchanges(function, *arguments) == expected
    np.testing.assert_array_equal(function(*arguments), (np.float32(x) @ np.float32(w)).astype(jnp.bfloat16))


@pytest.mark.kernels
@pytest.mark.parametrize("keys_first", [False, True])
@pytest.mark.parametrize(("x_spec", "w_spec"), [(P("a"), P()), (P(), P(None, None, "a")), (P(None, "a"), P())])
def test_attention_and_matmuls_are_fused_under_data_tensor_and_sequence_sharding(x_spec, w_spec, keys_first):
    def loss(w, x):
        q, k, v = (jax.nn.gelu(jnp.einsum("btd,dhf->bhtf", x, part)) for part in w)
        scores = (k @ q.mT).mT if keys_first else q @ k.mT
        return jnp.square(jax.nn.softmax(jnp.where(jnp.tri(2048, dtype=bool), scores, -1e4)) @ v).sum()

    w, x = (
        jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh_of((4,)), spec))
        for shape, spec in [((3, 1024, 16, 64), w_spec), ((4, 2048, 1024), x_spec)]
    )
    text = inspected(jax.grad(loss), w, x)
    assert "kernel attention" in text and "are stored" not in text and "kernel dot_" in text


def test_a_maximum_along_the_axis_that_a_bitcast_adds():
    x = np.arange(32, dtype=np.int32).reshape(4, 8) * 1000
    greatest = jax.jit(lambda x: lax.bitcast_convert_type(x.T, jnp.uint8).max(-1))(put(x, mesh_of(), P("a")))
    np.testing.assert_array_equal(greatest, x.view(np.uint8).reshape(4, 8, 4).max(-1).T)


def test_windows_at_the_edge_see_their_initial_value():
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (3,), (2,), [(1, 0)])

    x = -1 - np.abs(random(16))
    np.testing.assert_array_equal(jax.jit(pool)(put(x, mesh_of((4,)), P("a"))), pool(x))


@pytest.mark.kernels
@pytest.mark.parametrize(("width", "gathers"), [(1024, 12), (8192, 19)])
def test_a_large_model_gathers_its_weights_again_for_the_backward_pass(width, gathers):
    def loss(weights, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x).sum()

    sharding = NamedSharding(mesh_of((4,)), P("a"))
    weight, x = (jax.ShapeDtypeStruct((rows, width), np.float32, sharding=sharding) for rows in (width, 4 * width))
    assert exchanges(jax.grad(loss), [weight] * 12, x).count("all-gather") == gathers


def experts(x, w, sizes):
    y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, sizes), x, w)
    return y, *pull_back(y % 3)


def experts_and_reference(*batch, sizes=(5, 0, 9, 1, 0, 0, 13, 2)):
    x, w = (np.round(random(*batch, *shape)) for shape in [(32, 12), (8, 12, 20)])
    arguments = x, w, np.broadcast_to(np.int32(sizes), (*batch, 8))
    function = jax.vmap(experts) if batch else experts
    with jax.default_device(jax.devices("cpu")[0]):
        return function, arguments, jax.jit(function)(*arguments)


@pytest.mark.parametrize("sizes", [(5, 0, 9, 1, 0, 0, 13, 2), (0, 0, 0, 0, 30, 9, 9, 9)])
@pytest.mark.parametrize(
    ("x_spec", "w_spec", "needs_no_gathering"),
    [
        (P(("a", "b")), P(), True),
        (P(), P(None, None, ("a", "b")), True),
        (P(None, "a"), P(None, "a", "b"), True),
        (P(), P(("b", "a")), True),
        (P("a"), P("b"), True),
        (P("a", "b"), P("a", None, "b"), False),
    ],
)
def test_ragged_dots_stay_sharded(x_spec, w_spec, needs_no_gathering, sizes):
    (function, arguments, expected), mesh = experts_and_reference(sizes=sizes), mesh_of()
    shardings = (None, NamedSharding(mesh, x_spec), NamedSharding(mesh, w_spec))
    function, arguments = jax.jit(function, out_shardings=shardings), put(arguments, mesh, (x_spec, w_spec, P()))
    assert_close(function(*arguments), expected, tolerance=0)
    if needs_no_gathering:
        assert not [row.name for row in ferrox.profile(function, *arguments).rows if "all-gather" in row.name]


def test_a_sharded_batch_of_ragged_dots_needs_no_collective():
    function, arguments, expected = experts_and_reference(4)
    arguments = put(arguments, mesh_of((4,)), P("a"))
    assert_close(jax.jit(function)(*arguments), expected, tolerance=0)
    assert not [row.name for row in ferrox.profile(function, *arguments).rows if row.name.startswith("all-")]


def test_ragged_dots_on_each_device():
    (function, arguments, expected), mesh = experts_and_reference(8), mesh_of((4,))
    mapped = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("a"), out_specs=P("a")))
    assert "ferrox.ragged_dot" in mapped.lower(*arguments).as_text()
    assert_close(mapped(*put(arguments, mesh, P("a"))), expected, tolerance=0)


def test_a_ragged_dot_with_shardings_in_its_types():
    _, arguments, expected = experts_and_reference()
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Explicit,) * 2)
    arguments = put(arguments, mesh, (P("a"), P(None, None, "b"), P()))
    for spec in (P("a", "b"), P("b", None)):
        function = jax.jit(functools.partial(lax.ragged_dot, out_sharding=NamedSharding(mesh, spec)))
        for context in (jax.set_mesh, contextlib.nullcontext):
            with context(mesh):
                result = function(*arguments)
            assert result.sharding.spec == spec
            assert_close(result, expected[0], tolerance=0)
