"""`ferrox.profile`, and the files that it writes."""

import inspect
import itertools
import json
import re
import subprocess
import sys

import ferrox
import jax
import jax.numpy as jnp
import pytest
from support import assert_identical, random, run_python

SIZE = 256
MARKUP = "</script><img src=x onerror=alert(1)><!--"


def layer(x, w):
    with jax.named_scope(MARKUP):
        return jnp.tanh(jnp.matmul(x, w, precision="highest"))


@pytest.fixture(scope="module")
def profile():
    return ferrox.profile(layer, random(SIZE, SIZE), w=random(SIZE, SIZE))


def test_rows_have_times_sizes_and_source_lines(profile):
    gemm, kernel = sorted(profile.rows, key=lambda row: row.id)
    assert (gemm.kind, gemm.calls, gemm.flops, gemm.bytes) == ("gemm", 1, 2 * SIZE**3, 12 * SIZE**2)
    assert (kernel.kind, kernel.calls) == ("kernel", 1)
    assert min(kernel.predicted, kernel.blocks, kernel.threads, kernel.mean, gemm.mean) > 0
    assert kernel.bandwidth == pytest.approx(kernel.bytes / kernel.mean)
    assert profile.total == pytest.approx(gemm.total + kernel.total)
    source = f"{__file__}:{inspect.getsourcelines(layer)[1] + 2}"
    assert kernel.source == gemm.source == source
    assert source.rpartition("/")[2] in str(profile)


@pytest.mark.parametrize("static", [(), (1,)], ids=["while", "repeat"])
def test_a_loop_is_counted_in_full_and_drawn_in_part(static, tmp_path):
    def run(x, steps):
        return jax.lax.fori_loop(0, steps, lambda _, x: jnp.sin(jnp.sort(x)), x)

    profile = ferrox.profile(jax.jit(run, static_argnums=static), random(600), 211)
    assert all(row.mean == pytest.approx(row.total / row.calls) for row in profile.rows)
    assert sum(row.calls for row in profile.rows if "sine" in row.name) == 211
    profile.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert len(spans) <= 33 * len(profile.rows)
    assert all(a["ts"] + a["dur"] <= b["ts"] + 1e-6 for a, b in itertools.pairwise(spans))
    assert sum(span["dur"] for span in spans) == pytest.approx(profile.total * 1e6, abs=1)
    assert all(event["args"]["bytes"] >= 512 for event in events if event["ph"] == "C")


def test_donated_arguments_survive_and_the_function_still_works():
    host, double = random(100), jax.jit(lambda x: x * 2, donate_argnums=0)
    array = jax.device_put(host)
    for function in (double, double.lower(array).compile()):
        assert [row.calls for row in ferrox.profile(function, array).rows] == [1]
    assert_identical(double(array), host * 2)


def test_names_stay_text_in_a_page_that_needs_nothing_else(profile, tmp_path):
    profile.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    data = re.search(r'id="data">(.*?)</script>', page)[1]
    assert "<" not in data
    assert all(MARKUP in row["scope"] for row in json.loads(data)["rows"])
    assert not re.search(r"innerHTML|https?:|src=|href=", page.replace(data, ""))


def test_the_command_prints_a_table_and_a_trace_and_writes_files(tmp_path):
    matrix = random(SIZE, SIZE)
    (tmp_path / "layer.mlir").write_text(jax.jit(layer).lower(matrix, matrix).as_text(debug_info=True))
    arguments = ["profile", "layer.mlir", "--rows", "1", "--trace", "t.json", "--html", "p.html", "--api-trace"]
    lines = subprocess.check_output([sys.executable, "-m", "ferrox", *arguments], cwd=tmp_path, text=True).splitlines()
    starts = ["jit_layer on ", "id ", " ", "and 1 more", "device time", "matmuls: 1", "     1 x blas_lt f32["]
    assert all(line.startswith(start) for line, start in zip(lines, starts, strict=True)), lines
    assert [event["ph"] for event in json.loads((tmp_path / "t.json").read_text())["traceEvents"]].count("X") == 2
    assert "jit_layer" in (tmp_path / "p.html").read_text(encoding="utf-8")


@pytest.mark.skipif(jax.devices()[0].device_kind == "cpu", reason="op profiles describe GPUs")
def test_a_file_overrides_the_op_profiles(tmp_path):
    code = """
        import jax, numpy as np
        print(jax.jit(jax.numpy.tanh).lower(np.zeros(1 << 20, "f")).compile().cost_analysis()["optimal_seconds"])
    """
    row = 'entries { instruction { opcode: "tanh" shape { element_type: F32 } } throughput: 0.01 }'
    (tmp_path / "dear").write_text(f'entries {{ key: "sm_90" value {{ {row} }} }}')
    (tmp_path / "wrong").write_text("entries {\n  kee: 1 }")
    usual, dear, wrong = (run_python(code, FERROX_OP_PROFILES=f and str(tmp_path / f)) for f in (None, "dear", "wrong"))
    assert float(dear.stdout) > 10 * float(usual.stdout)
    assert "wrong: line 2, column 3: unknown field `kee`" in wrong.stderr


@pytest.mark.skipif(jax.devices()[0].device_kind == "cpu", reason="the CPU has no model of these")
@pytest.mark.parametrize("length", [100, 5000, 70_000])
def test_sorts_and_counted_loops_have_predictions(length):
    def function(x):
        return jnp.sort(x), jax.lax.fori_loop(0, 50, lambda _, y: jnp.sin(y), x[:64])

    rows = [row for row in ferrox.profile(function, random(length)).rows if row.kind == "kernel"]
    assert {row.name[:4] for row in rows} >= {"sort"} and any("repeat" in row.name for row in rows)
    assert all(row.predicted > 0 for row in rows)
