"""Several devices in one process. `make test` runs these apart, with FERROX_DEVICE_COUNT=4."""

import threading
from concurrent.futures import ThreadPoolExecutor

import command
import ferrox
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from support import assert_identical, run_python

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs FERROX_DEVICE_COUNT=4")

DEVICES = jax.devices()[:4]
HOST = np.arange(32, dtype=np.float32).reshape(8, 4)


def line(*ids):
    return Mesh(np.array([DEVICES[index] for index in ids or range(4)]), "x")


def by_rows(array, mesh):
    return jax.device_put(array, NamedSharding(mesh, P("x")))


def on_each(function, mesh, **options):
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False), **options)


def plus_total(part):
    return part + jax.lax.psum(part, "x")


def expected_plus_total(array, count=4):
    parts = array.reshape(count, -1, *array.shape[1:])
    return (parts + parts.sum(0)).reshape(array.shape)


def test_each_device_has_its_own_arrays_and_account():
    assert [device.id for device in DEVICES] == [0, 1, 2, 3]
    before = [device.memory_stats()["bytes_in_use"] for device in DEVICES]
    array = jax.device_put(np.ones(1000, np.float32), DEVICES[2])
    after = [device.memory_stats()["bytes_in_use"] for device in DEVICES]
    assert np.subtract(after, before).tolist() == [0, 0, 4000, 0]
    assert (array + 1).devices() == {DEVICES[2]}
    assert_identical(array + 1, np.full(1000, 2, np.float32))


def test_a_copy_to_another_device_does_not_wait_for_its_source():
    gate = threading.Event()
    held = jax.jit(lambda x: jax.pure_callback(lambda x: x * gate.wait(60), x, x))(jax.device_put(HOST, DEVICES[1]))
    copy = jax.device_put(held, DEVICES[3]) + 1
    assert not copy.is_ready()
    gate.set()
    assert copy.devices() == {DEVICES[3]}
    assert_identical(copy, HOST + 1)


@pytest.mark.parametrize("ids", [(0, 1, 2, 3), (2, 0, 3, 1), (3, 1)])
def test_a_mesh_takes_any_devices_in_any_order(ids):
    mesh = line(*ids)
    result = on_each(lambda part: plus_total(part) + 100 * jax.lax.axis_index("x"), mesh)(HOST)
    expected = expected_plus_total(HOST, len(ids)) + 100 * np.float32(np.arange(8) // (8 // len(ids)))[:, None]
    assert_identical(result, expected)
    shards = {shard.device.id: shard.data for shard in result.addressable_shards}
    assert_identical(np.concatenate([shards[index] for index in ids]), expected)


@pytest.mark.parametrize("spec", [P(), P("a"), P(None, "b"), P("b", "a"), P(("b", "a"))])
def test_jax_learns_the_shardings_that_were_left_open(spec):
    sharding = NamedSharding(Mesh(np.array(DEVICES[::-1]).reshape(2, 2), ("a", "b")), spec)
    result = jax.jit(lambda x: x + 1)(jax.device_put(HOST, sharding))
    assert result.sharding.is_equivalent_to(sharding, 2)
    assert_identical(result, HOST + 1)


def test_each_device_overwrites_its_part_of_a_donated_array():
    array = by_rows(HOST, line())
    places = [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]
    result = on_each(plus_total, line(), donate_argnums=0)(array)
    assert array.is_deleted()
    assert [shard.data.unsafe_buffer_pointer() for shard in result.addressable_shards] == places
    assert_identical(result, expected_plus_total(HOST))


def test_collectives_run_in_loops_and_branches():
    def shift(part):
        return jax.lax.ppermute(part, "x", [(rank, (rank + 1) % 4) for rank in range(4)])

    def step(state):
        return state[0] + 1, jax.lax.cond(state[0] % 2 == 0, shift, lambda part: part + 1, state[1])

    def pass_round(part):
        return jax.lax.while_loop(lambda state: state[0] < jax.lax.pmin(part[0, 1], "x") + 4, step, (0, part))[1]

    assert_identical(on_each(pass_round, line())(HOST), np.roll(HOST, 6, 0) + 2)


def test_a_broadcast_takes_the_part_of_its_source():
    assert_identical(on_each(lambda part: jax.lax.pbroadcast(part, "x", 2), line())(HOST), np.tile(HOST[4:6], (4, 1)))


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="the source must be a Python integer")
def test_a_broadcast_takes_a_source_that_is_computed():
    broadcast = on_each(lambda part: jax.lax.pbroadcast(part, "x", jax.lax.pmin(part[0, 0], "x").astype(int)), line())
    for source in (3, 0, 2):
        assert_identical(broadcast(HOST + source), np.tile(HOST[2 * source : 2 * source + 2] + source, (4, 1)))


def test_narrow_floats_are_rounded_once():
    parts = np.array([256, 1, 1, 0], jnp.bfloat16)
    assert_identical(on_each(lambda part: jax.lax.psum(part, "x"), line())(parts), np.full(4, 258, jnp.bfloat16))


def test_each_device_calls_the_host_and_a_failure_reaches_all():
    def double(part):
        if part[0, 0] == -8:
            raise ValueError("no negatives here")
        return part * 2

    def run(x):
        # A new function each time, so that JAX forgets the failed call's token and does not report it at exit.
        return on_each(lambda part: plus_total(jax.pure_callback(double, part, part)), line())(x)

    for shard in run(-HOST).addressable_shards:
        with pytest.raises(jax.errors.JaxRuntimeError, match="no negatives here"):
            shard.data.block_until_ready()
    assert_identical(run(HOST), expected_plus_total(HOST * 2))


def test_threads_share_devices_in_different_orders():
    def work(ids):
        function = on_each(lambda part: jax.lax.pmean(part, "x") + 1, line(*ids))
        array = np.zeros(4, np.float32)
        for _ in range(80):
            array = function(array)
        assert_identical(array, np.full(4, 80, np.float32))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [(0, 1, 2, 3), (3, 2, 1, 0), (1, 2)]))


def test_a_serialised_program_keeps_its_devices():
    mesh = line(2, 0, 3, 1)
    saved = serialize_executable.serialize(on_each(plus_total, mesh).lower(by_rows(HOST, mesh)).compile())
    loaded = serialize_executable.deserialize_and_load(*saved, execution_devices=list(mesh.devices))
    assert_identical(loaded(by_rows(HOST, mesh)), expected_plus_total(HOST))


def test_jaxs_cache_keeps_a_program_for_several_devices(tmp_path):
    done = run_python(f"""
        import jax, numpy as np
        jax.config.update("jax_compilation_cache_dir", "{tmp_path}")
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[3:1:-1], "x"), jax.P("x"))
        for _ in range(2):
            jax.clear_caches()
            result = jax.jit(lambda x: x + x.sum())(jax.device_put(np.arange(4), sharding))
            print(result, result.sharding == sharding, any(name.endswith("cache_hits") for name in events))
    """)
    assert done.stdout == "[6 7 8 9] True False\n[6 7 8 9] True True\n", done.stderr


def test_a_profile_shows_collectives():
    rows = ferrox.profile(on_each(plus_total, line()), by_rows(HOST, line())).rows
    assert any("all-reduce" in f"{row.kind} {row.name}" for row in rows), rows


def test_dlpack_names_the_card_and_not_the_device():
    array = jax.device_put(HOST, DEVICES[3])
    assert ferrox.to_dlpack(array).__dlpack_device__()[1] == getattr(DEVICES[3], "card", 0)
    assert_identical(ferrox.from_dlpack(array), HOST)


def test_the_command_shows_and_saves_a_partitioned_program_but_does_not_run_it(tmp_path):
    source, saved = tmp_path / "program.mlir", tmp_path / "program.ferrox"
    source.write_text(jax.jit(lambda x: (x + 1, jnp.sort(x, 0))).lower(by_rows(HOST, line())).as_text())
    command.ferrox("compile", source, "-o", saved)
    shown = command.ferrox("inspect", saved)
    assert "parameter 0: f32[8,4] in 4x1 parts of f32[2,4]" in shown and "gathered for sort" in shown, shown
    assert all("partitioned over 4 devices" in command.failure("run", file) for file in (source, saved))


def test_a_wrong_count_is_named():
    done = run_python("import jax; jax.devices()", FERROX_DEVICE_COUNT="0")
    assert 'FERROX_DEVICE_COUNT is "0", but must be a number from 1 to 64' in done.stderr
