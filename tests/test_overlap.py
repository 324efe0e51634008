"""What waits for what, on one card and on several, with a mock driver whose streams run behind the host.

A test holds kernels back for as long as it likes. So whatever waits for them hangs, and no test depends on timing.
"""

import os

import pytest
from mock_driver import build, build_driver, called_by_the_executor, run_on_mock

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device"),
]

SEEDS = os.environ.get("FERROX_MIX_SEEDS", "0..40")
PRELUDE = f"""
    import faulthandler, logging, threading, time
    sys.path.insert(0, {os.path.dirname(__file__)!r})
    import mixes
    faulthandler.dump_traceback_later(mixes.HANG_SECONDS, exit=True)
    logging.disable()  # JAX logs each callback that fails.
    cards, behind_kernel = jax.devices(), mixes.single_card_programs()[0]
    ones = lambda length, card=0: jax.device_put(np.ones(length, np.float32), cards[card]).block_until_ready()

    def held(x):
        "A copy of `x` that is issued, but not finished until the kernels are let go."
        jax.block_until_ready(behind_kernel(x))
        mock.mock_hold_kernels(1 << x.device.id)
        result = behind_kernel(x)[0]
        time.sleep(0.05)
        return result

    def sum_over_cards(has_callback=False):
        function, sharding = mixes.summing(range(len(cards)), has_callback)
        return lambda x=jax.device_put(np.ones(len(cards), np.float32), sharding): function(x)[0]
"""


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize("length", [4, 1 << 23])
def test_transfers_wait_only_for_their_own_arrays(driver, length):
    code = f"""
    finished, unfinished = ones({length}), held(ones({length}))
    unfinished.copy_to_host_async()
    assert np.asarray(finished).all()
    assert np.asarray(ones(1 << 23)).all()
    small = [jax.device_put(np.float32([index])) for index in range(200)]
    assert not unfinished.is_ready()
    mock.mock_hold_kernels(0)
    assert np.asarray(unfinished).all() and np.concatenate(jax.device_get(small)).tolist() == list(range(200))
    """
    run_on_mock(driver, PRELUDE + code)


def test_python_runs_while_a_read_waits(driver):
    code = """
    unfinished = held(ones(4))
    threading.Timer(0.2, mock.mock_hold_kernels, [0]).start()
    assert np.asarray(unfinished).all()
    """
    run_on_mock(driver, PRELUDE + code)


def test_an_earlier_array_is_announced_before_a_later_one_that_was_asked_for_first(driver):
    code = """
    x = ones(4)
    jax.block_until_ready(behind_kernel(x))
    mock.mock_let_kernels_take_up_to(200_000)
    earlier = [behind_kernel(x)[0] for _ in range(4)][-1]
    time.sleep(0.05)
    mock.mock_hold_kernels(1)
    later = behind_kernel(x)[0]
    later.copy_to_host_async()
    assert np.asarray(earlier).all() and not later.is_ready()
    mock.mock_hold_kernels(0)
    """
    run_on_mock(driver, PRELUDE + code)


@pytest.mark.parametrize("length", [4, 1 << 20])
def test_a_forked_child_does_not_wait_for_work_that_was_never_issued(driver, length):
    code = f"""
    import os, signal, warnings
    warnings.simplefilter("ignore")
    x = ones({length})
    mock.mock_hold_loads(1)
    pending = behind_kernel(x)[0]
    if os.fork() == 0:
        signal.alarm(30)
        with pytest.raises(Exception, match="forked after"):
            np.asarray(pending)
        os._exit(0)
    assert os.wait()[1] == 0
    mock.mock_hold_loads(0)
    assert np.asarray(pending).all()
    """
    run_on_mock(driver, PRELUDE + code)


def test_an_upload_overwrites_no_block_that_a_program_has_yet_to_read(driver):
    code = """
    copy = held(ones(1 << 20))
    zeros = [jax.device_put(np.zeros(1 << 20, np.float32)) for _ in range(6)]
    mock.mock_hold_kernels(0)
    assert np.asarray(copy).all() and not np.any(zeros)
    """
    run_on_mock(driver, PRELUDE + code)


def test_uploads_that_run_ahead_of_the_card_take_bounded_memory(driver):
    code = """
    mock.mock_let_kernels_take_up_to(100_000)
    step, batch = jax.jit(lambda x: x[:4] + 1), np.ones(1 << 22, np.float32)
    step(batch).block_until_ready()
    for _ in range(20):
        step(jax.device_put(batch))
    assert mock.mock_mapped_bytes() < 7 * batch.nbytes
    """
    run_on_mock(driver, PRELUDE + code)


def test_an_array_that_is_being_downloaded_can_be_donated_without_room_for_a_copy(driver):
    code = """
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    x = step(ones(40 << 20)).block_until_ready()
    mock.mock_hold_kernels(1)
    x = step(x)
    x.copy_to_host_async()
    threading.Timer(0.2, mock.mock_hold_kernels, [0]).start()
    step(x).block_until_ready()
    """
    run_on_mock(driver, PRELUDE + code)


@pytest.mark.parametrize("peers", [0, 1])
@pytest.mark.parametrize(("length", "count"), [(1 << 23, 1), (1 << 15, 5)])
def test_a_copy_between_cards_does_not_wait_for_a_later_collective(driver, length, count, peers):
    code = f"""
    total = sum_over_cards()
    for _ in range(3):
        total().block_until_ready()
    batch = held(ones({length}))
    moved = [jax.device_put(batch, cards[1], may_alias=False) for _ in range({count})]
    summed = total()
    threading.Timer(0.2, mock.mock_hold_kernels, [0]).start()
    assert (np.asarray(summed.block_until_ready()) == 2).all() and np.all(moved)
    assert mock.mock_peer_copies() == {count * peers}
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=2, MOCK_PEERS=peers)


def test_an_array_that_is_arriving_holds_up_no_caller_and_can_be_used_by_a_later_callback(driver):
    code = """
    arriving = jax.device_put(held(ones(1 << 20)), cards[1])
    copy = jax.device_put(arriving, cards[1], may_alias=False)
    mock.mock_hold_kernels(0)
    assert np.asarray(copy).all()

    x = ones(1 << 20, 1)
    arriving = jax.device_put(held(ones(1 << 20)), cards[1])
    read = jax.jit(lambda x: jax.pure_callback(lambda _: np.asarray(arriving), jax.typeof(x), x)).lower(x).compile()
    result = read(x)
    threading.Timer(0.2, mock.mock_hold_kernels, [0]).start()
    assert np.asarray(result).all()
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=2)


def test_a_read_lets_another_card_finish_its_callback(driver):
    code = """
    def own_part(x):
        wait = lambda card, x: time.sleep(0.3 if card == 0 else 0) or x
        part = jax.pure_callback(wait, jax.ShapeDtypeStruct(x.shape, x.dtype), jax.lax.axis_index("cards"), x)
        return jax.lax.psum(part, "cards")

    sharding = mixes.summing(range(2), False)[1]
    specs = {"in_specs": sharding.spec, "out_specs": sharding.spec}
    total = jax.jit(jax.shard_map(own_part, mesh=sharding.mesh, check_vma=False, **specs))
    x = jax.device_put(np.ones(2, np.float32), sharding)
    for _ in range(3):
        summed = total(x)
        time.sleep(0.1)
        assert np.asarray(summed.addressable_shards[1].data) == 2
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=2)


def test_no_card_starts_a_collective_while_another_loads_its_code(driver):
    code = """
    total = sum_over_cards()
    mock.mock_hold_loads(0b10)
    summed = total()
    time.sleep(0.5)
    assert ctypes.CDLL("libnccl.so.2").mock_collectives() == 0
    mock.mock_hold_loads(0)
    assert (np.asarray(summed) == 2).all()
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=2)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"MOCK_NCCL_VERSION": 22203}, "is NCCL 2.22, and Ferrox needs 2.23"),
        ({"MOCK_STREAM_MEMORY_OPERATIONS": 0}, "collectives need stream memory operations"),
    ],
)
def test_what_a_collective_lacks_is_named(driver, setting, cause):
    code = f"""
    with pytest.raises(jax.errors.JaxRuntimeError, match={cause!r}):
        np.asarray(sum_over_cards()())
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=2, **setting)


def test_the_callers_card_and_capture_mode_stay_as_they_were(driver):
    code = """
    for card in [0, 1]:
        context, mode = ctypes.c_void_p(), ctypes.c_int(0)
        mock.cuDevicePrimaryCtxRetain(ctypes.byref(context), card)
        mock.cuCtxSetCurrent(context)
        assert np.asarray(behind_kernel(ones(4, 1 - card))[0]).all()
        mock.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
        assert (mock.mock_current_card(), mode.value) == (card, 0)
    assert mock.mock_calls_in_the_default_capture_mode() == 0
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=2)


def test_nothing_is_captured_until_a_program_runs(driver, tmp_path):
    statuses = dict.fromkeys(called_by_the_executor("cublasLt"), "0") | {"cublasLtGetVersion": "130000"}
    del statuses["cublasLtMatmulAlgoGetHeuristic"]
    source = "".join(f"long {name}(void) {{ return {status}; }}\n" for name, status in statuses.items())
    source += f"int cublasLtMatmulAlgoGetHeuristic({', '.join(f'long _{index}' for index in range(9))}, int *found)"
    build(tmp_path / "libcublasLt.so.13", source + "{ return *found = 1, 0; }")
    code = """
    matrix = jax.device_put(np.ones((1024, 1024), np.float32))
    compiled = jax.jit(jax.numpy.matmul).lower(matrix, matrix).compile()
    os.environ["WAIT_FOR_THE_PLANS"] = "1"
    assert mock.mock_captures() == 0
    compiled(matrix, matrix).block_until_ready()
    assert mock.mock_captures() == 1
    """
    run_on_mock(driver, "\n    import os" + code, FERROX_LIBRARY_PATH=tmp_path)


@pytest.mark.parametrize("cards", [2, 4, 8])
def test_random_mixes_neither_hang_nor_lose_a_value(driver, cards):
    code = f"""
    mock.mock_let_kernels_take_up_to(2000)
    mixes.run(range({SEEDS.replace("..", ", ")}))
    """
    run_on_mock(driver, PRELUDE + code, MOCK_CARDS=cards, MOCK_PEERS=int(cards != 4), FERROX_COLLECTIVE_TIMEOUT=100)
