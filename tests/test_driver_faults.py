"""Faults of the driver and of NVIDIA's libraries, injected through mocks."""

import os

import pytest
from mock_driver import build, build_driver, called_by_the_executor, run_on_mock

pytestmark = [
    pytest.mark.kernels,
    pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="does not depend on the device"),
]

START = """
    with pytest.raises(RuntimeError) as caught:
        jax.devices()
    print(caught.value)
"""

MULTIPLY = """
    matrix = jax.device_put(np.ones((1024, 1024), np.float32))
    for _ in range(2):
        with pytest.raises(jax.errors.JaxRuntimeError) as caught:
            (matrix @ matrix).block_until_ready()
    print(caught.value)
    assert (matrix + 1).block_until_ready().shape == (1024, 1024) and np.asarray(matrix).all()
"""


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [({"MOCK_VERSION": "11080"}, "driver is too old: it supports CUDA 11.8"), ({"MOCK_CAPABILITY": "70"}, "sm_70")],
)
def test_an_old_driver_or_card_is_refused(driver, setting, cause):
    printed = run_on_mock(driver, START, **setting)
    assert cause in printed


def test_a_driver_that_cannot_start_is_refused(driver):
    printed = run_on_mock(driver, '\n    mock.mock_fail(b"cuInit", 803)' + START)
    assert "the NVIDIA driver cannot start: cuInit: an injected fault (CUDA error 803)" in printed


def test_a_failed_call_reaches_the_result_and_the_process_goes_on(driver):
    code = """
    x = jax.device_put(np.arange(8, dtype=np.float32))
    faults = [("cuLinkComplete", 218), ("cuModuleLoadData", 2), ("cuLaunchKernel", 701), ("cuEventRecord", 999)]
    for index, (function, status) in enumerate(faults):
        step = jax.jit(lambda x: jax.lax.integer_pow(x, index + 2))
        mock.mock_fail(function.encode(), status)
        with pytest.raises(jax.errors.JaxRuntimeError, match=rf"{function}: an injected fault .CUDA error {status}"):
            np.asarray(step(step(x)))
        mock.mock_fail(b"", 0)
        step(x).block_until_ready()
    print(np.asarray(x).sum())
    """
    assert run_on_mock(driver, code) == "28.0\n"


def test_the_toolkits_stub_is_not_taken_for_the_driver(driver, tmp_path):
    build(tmp_path / "libcuda.so", "int cuDriverGetVersion(void) { return 34; }")
    assert run_on_mock(driver, "print(len(jax.devices()))", LD_LIBRARY_PATH=f"{tmp_path}:{driver}") == "1\n"


def test_a_status_from_a_newer_driver_is_reported(driver):
    assert "(CUDA error 12345)" in run_on_mock(driver, '\n    mock.mock_fail(b"cuInit", 12345)' + START)


@pytest.mark.parametrize("status", [700, 226, 810, 911])
def test_a_fault_on_the_card_says_that_it_is_final(driver, status):
    code = f"""
    x = jax.device_put(np.arange(8, dtype=np.float32))
    mock.mock_fail(b"cuEventSynchronize", {status})
    with pytest.raises(jax.errors.JaxRuntimeError, match="error {status}.; this process can no longer use the card"):
        np.asarray(x + 1)
    """
    run_on_mock(driver, code)


def test_a_damaged_library_is_named(driver, tmp_path):
    (tmp_path / "libcublasLt.so.13").write_text("half a download")
    assert f"cannot load {tmp_path}/libcublasLt.so.13" in run_on_mock(driver, MULTIPLY, FERROX_LIBRARY_PATH=tmp_path)


def test_a_library_that_lacks_a_function_is_named(driver, tmp_path):
    build(tmp_path / "libcublasLt.so.13", "int cublasLtCreate(void) { return 0; }")
    printed = run_on_mock(driver, MULTIPLY, FERROX_LIBRARY_PATH=tmp_path)
    assert f"cannot load {tmp_path}/libcublasLt.so.13" in printed and "undefined symbol" in printed


def test_a_library_error_is_named_with_its_matmul(driver, tmp_path):
    statuses = dict.fromkeys(called_by_the_executor("cublasLt"), "0") | {
        "cublasLtGetVersion": "130000",
        "cublasLtMatmulAlgoGetHeuristic": "14",
        "cublasLtGetStatusString": '(long)"an injected fault"',
    }
    source = "".join(f"long {name}(void) {{ return {status}; }}\n" for name, status in statuses.items())
    build(tmp_path / "libcublasLt.so.13", source)
    printed = run_on_mock(driver, MULTIPLY, FERROX_LIBRARY_PATH=tmp_path)
    assert "the product" in printed and "cuBLASLt: an injected fault (status 14)" in printed


def test_the_card_gets_its_memory_back(driver):
    code = """
    MIB = 1 << 20
    upload = lambda size: jax.device_put(np.ones(size * MIB, np.uint8))
    mapped = lambda: round(mock.mock_mapped_bytes() / MIB)
    jax.devices()
    print(mapped())
    kept = upload(10)
    upload(50)
    print(mapped())
    ferrox.release_memory()
    print(mapped())

    upload(50)
    mock.mock_give_to_another_process(ctypes.c_size_t(190 * MIB))
    upload(51)
    with pytest.raises(jax.errors.JaxRuntimeError, match="(?s)RESOURCE_EXHAUSTED.*60.0 MiB.*10.0 MiB.*from the host"):
        upload(60)
    print(mapped(), np.asarray(kept).all())
    """
    assert run_on_mock(driver, code) == "0\n60\n10\n10 True\n"


def test_the_limit_covers_idle_memory(driver):
    code = """
    for size in range(20, 40, 3):
        jax.device_put(np.ones(size << 20, np.uint8))
        assert mock.mock_mapped_bytes() <= 64 << 20
    """
    run_on_mock(driver, code, FERROX_MEMORY_LIMIT="25%")


@pytest.mark.parametrize("graphs", ["0", "1"])
def test_a_trace_of_offloading_has_every_thunk_at_the_hosts_time(driver, tmp_path, graphs):
    code = f"""
    import pathlib, sys
    sys.path.insert(0, {os.path.dirname(__file__)!r})
    from test_jax_profiler import lies_within, stream, traced
    from test_offloading import ON_HOST, fetch, send

    def run(rows, x):
        step = lambda x, row: (jax.numpy.sin(jax.numpy.sort(x)), send(fetch(row)))
        return jax.lax.scan(step, x, rows)

    host = np.arange(5 * 600, dtype=np.float32).reshape(5, 600)
    rows, x = jax.device_put(host, ON_HOST), jax.device_put(host[0])
    run = jax.jit(run, out_shardings=(x.sharding, ON_HOST)).lower(rows, x).compile()
    with traced(pathlib.Path({str(tmp_path)!r})) as planes, jax.profiler.TraceAnnotation("step"):
        result = jax.block_until_ready(run(rows, x))[1]
    assert (np.asarray(result) == host).all()
    (step,) = [event for events in planes["/host:CPU"].values() for event in events if event.name == "step"]
    lines = planes["/device:GPU:0"]
    assert all(lies_within(event, step) for events in lines.values() for event in events)
    print(sum("sine" in event.name for event in stream(lines, "Compute")), len(lines["Programs"]))
    print(*(len(stream(lines, kind)) for kind in ("MemcpyH2D", "MemcpyD2H")))
    """
    assert run_on_mock(driver, code, FERROX_GRAPHS=graphs).split() == ["5", "1", "5", "5"]


def test_pinned_memory_that_the_driver_refuses_is_out_of_memory_and_the_process_goes_on(driver):
    code = """
    on_host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    host = np.arange(1 << 20, dtype=np.float32)
    x = jax.device_put(host).block_until_ready()
    mock.mock_fail(b"cuMemHostAlloc", 2)
    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED: out of memory on the host"):
        jax.device_put(x, on_host)
    mock.mock_fail(b"", 0)
    assert (np.asarray(jax.device_put(x, on_host)) == host).all()
    assert jax.devices()[0].memory_stats()["bytes_in_use"] == host.nbytes
    """
    run_on_mock(driver, code)
