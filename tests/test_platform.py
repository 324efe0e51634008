"""How Ferrox presents itself to JAX and to libraries: as CUDA on a GPU and on the simulator, and otherwise as a CPU."""

import functools
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from jax.extend.core import Primitive
from jax.interpreters import mlir
from support import assert_identical, output_of, owner, random, run_python

DEVICE = jax.devices()[0]
IS_GPU = DEVICE.device_kind != "cpu"
XLA = jax.devices("cpu")[0]
on_gpu = pytest.mark.skipif(not IS_GPU, reason="only a GPU and the simulator answer as CUDA")
once = pytest.mark.skipif(os.environ.get("FERROX_DEVICE") == "sim", reason="chooses its own device")


@on_gpu
def test_a_gpu_answers_as_cuda():
    assert (jax.default_backend(), DEVICE.platform, str(DEVICE)) == ("gpu", "gpu", "cuda:0")
    assert jax.devices("gpu") == jax.devices("cuda") == jax.devices("ferrox") == jax.devices()
    assert float(DEVICE.compute_capability) >= 7.5
    assert DEVICE.core_count > 0
    assert DEVICE.shared_memory_per_block_optin >= 48 << 10
    with jax.default_device("gpu"):
        assert owner(jnp.ones(2)) == "ferrox"


@pytest.mark.skipif(IS_GPU, reason="needs the cpu device")
def test_the_cpu_passes_tests_for_a_cpu_and_keeps_its_own_devices():
    for name in (jax.default_backend(), DEVICE.platform):
        assert (f"{name}", name == "cpu", name == "ferrox", name != "cpu") == ("ferrox", True, True, False)
        assert name not in ("gpu", "cuda", "tpu")
        assert jax.devices(name) == jax.devices() != jax.devices("cpu")
        assert b"_jax_internals" not in pickle.dumps(name)
    assert XLA.platform != "ferrox"
    with pytest.raises(RuntimeError, match="gpu"):
        jax.devices("gpu")


@once
def test_beside_xlas_cuda_the_name_stays_ferrox():
    code = """
    import jax
    device = jax.devices()[0]
    branch = jax.jit(lambda: jax.lax.platform_dependent(cuda=lambda: 1, default=lambda: 2))()
    from jax.extend.backend import backends
    print(device.platform, device.platform == "gpu", branch, backends().get("cuda") is device.client)
    """
    done = run_python(code, JAX_PLATFORMS="ferrox,cuda", FERROX_DEVICE="sim", XLA_PYTHON_CLIENT_PREALLOCATE="false")
    assert done.stdout == "ferrox True 1 False\n", done.stderr


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, lambda f: jax.jit(jax.grad(f))], ids=["", "jit", "grad"])
def test_a_platforms_branch_is_taken(transform):
    def chosen(x, **numbers):
        branches = {name: functools.partial(jnp.multiply, number) for name, number in numbers.items()}
        return transform(lambda x: lax.platform_dependent(x, **branches))(x)

    assert chosen(1.0, cpu=2.0, cuda=3.0, default=4.0) == (3 if IS_GPU else 2)
    assert chosen(1.0, cpu=2.0, cuda=3.0, ferrox=5.0) == 5
    assert chosen(1.0, tpu=2.0, default=4.0) == 4
    with jax.default_device(XLA):
        assert chosen(1.0, cpu=2.0, ferrox=5.0) == 2


@pytest.mark.parametrize("has_default", [False, True])
def test_a_librarys_rule_is_used_and_the_ops_in_it_get_ferroxs(has_default):
    primitive, seen = Primitive("inverse"), []
    primitive.def_abstract_eval(lambda x: x)

    def rule(factor, ctx, x):
        seen.extend(ctx.module_context.platforms)
        return mlir.lower_fun(lambda x: factor * jnp.linalg.inv(x), multiple_results=False)(ctx, x)

    for platform, factor in [("cpu", 2), ("gpu", 3), *[(None, 4)] * has_default]:
        mlir.register_lowering(primitive, functools.partial(rule, factor), platform=platform)
    lowered = jax.jit(primitive.bind).lower(np.eye(2, dtype=np.float32))
    assert "ferrox.lu" in lowered.as_text()
    assert lowered.compile()(np.eye(2, dtype=np.float32))[0, 0] == (3 if IS_GPU else 2)
    assert seen == ["cuda" if IS_GPU else "cpu"]


def test_jaxs_own_ops_call_no_kernel_of_jaxlibs():
    def program(a):
        key = jax.random.key(0)
        matrix = sparse.CSR.fromdense(a, nse=a.size)
        return jnp.linalg.cholesky(a), matrix @ a, jax.random.normal(key), lax.lgamma(a), jnp.cumsum(a)

    a = np.float32([[4, 2], [2, 5]])
    assert "custom_call" not in jax.jit(program).lower(a).as_text()
    np.testing.assert_allclose(jax.jit(program)(a)[:2], [[[2, 0], [1, 2]], a @ a], rtol=1e-6)


def factorisations(a, bands):
    square = a[:, :3]
    hermitian = square @ square.mT.conj() + jnp.eye(3)
    qr_method = lax.linalg.SvdAlgorithm.QR
    svds = [
        *(lax.linalg.svd(a, full_matrices=full) for full in (False, True)),
        *(lax.linalg.svd(x, full_matrices=False, algorithm=qr_method) for x in (a, a.mT)),
    ]
    vectors, values = lax.linalg.eigh(jnp.triu(hermitian), lower=False, symmetrize_input=False)
    return (
        jnp.linalg.cholesky(hermitian),
        lax.linalg.lu(a),
        jnp.matmul(*jnp.linalg.qr(a)),
        [(s, u[..., :3] * s[:, None] @ vh) for u, s, vh in svds],
        jnp.linalg.svd(a, compute_uv=False),
        (values, vectors * values[:, None] @ vectors.mT.conj()),
        lax.linalg.tridiagonal_solve(bands[0].at[:, 0].set(0), bands[1] + 6, bands[2].at[:, -1].set(0), a),
    )


def sums(x, w):
    y, pull_back = jax.vjp(lambda x, w: lax.ragged_dot(x, w, np.int32([2, 0, 4])), x, w)
    return y, pull_back(y), jnp.cumsum(x, 1), lax.cumsum(x, reverse=True)


def exported_by_xla(function, *arguments):
    """An artifact for `cuda`, as a process without Ferrox makes it."""
    with jax.default_device(XLA):
        return jax.export.export(jax.jit(function), platforms=["cuda"])(*arguments)


def assert_gives_what_xla_does(exported, function, *arguments):
    with jax.default_device(XLA):
        expected = jax.jit(function)(*arguments)
    actual = jax.jit(jax.export.deserialize(exported.serialize()).call)(*arguments)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert owner(ours) == "ferrox"
        np.testing.assert_allclose(ours, theirs, atol=3e-5)


@jax.default_matmul_precision("highest")
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_an_artifact_that_calls_cusolver_runs(dtype):
    a, bands = (random(*shape).astype(dtype) for shape in [(2, 5, 3), (3, 2, 5)])
    a += 1j * random(2, 5, 3, seed=1) if dtype == np.complex64 else 0
    exported = exported_by_xla(factorisations, a, bands)
    for call in ("potrf", "getrf", "geqrf", "orgqr", "syevd", "gesvd_", "gesvdj", "gtsv2", "cu_lu_pivots"):
        assert call in exported.mlir_module()
    assert_gives_what_xla_does(exported, factorisations, a, bands)


def test_an_artifacts_cumulative_sums_and_ragged_dots_need_no_loop_and_no_dense_matmul():
    x, w = np.round(random(7, 4)), np.round(random(3, 4, 5))
    exported = exported_by_xla(sums, x, w)
    assert "chlo.ragged_dot" in exported.mlir_module()
    assert_gives_what_xla_does(exported, sums, x, w)
    # In a dense matmul, a NaN among the weights of the empty group would reach every row.
    w[1] = np.nan
    assert not np.isnan(exported.call(x, w)[0]).any()
    # A loop would round each sum to bf16, and stop at 256.
    ones = np.ones(1024, jnp.bfloat16)
    assert exported_by_xla(jnp.cumsum, ones).call(ones)[-1] == 1024


@pytest.mark.parametrize("platforms", [None, ["ferrox"], ["tpu", "ferrox"]])
def test_an_export_runs_where_it_was_made(platforms):
    def program(a):
        extra = lax.linalg.hessenberg(a)[0] if platforms != ["tpu", "ferrox"] else a
        return jnp.linalg.inv(a), extra

    a = np.float32([[2, 0], [0, 4]])
    exported = jax.export.export(jax.jit(program), platforms=platforms)(a)
    assert list(map(str, exported.platforms)) == (platforms or ["cuda" if IS_GPU else "ferrox"])
    assert ("ferrox.lu" in exported.mlir_module()) == (platforms is not None or not IS_GPU)
    assert_identical(jax.export.deserialize(exported.serialize()).call(a), np.float32([np.linalg.inv(a), a]))


def test_an_artifact_for_another_platform_is_refused():
    exported = jax.export.export(jax.jit(jnp.negative), platforms=["tpu"])(1.0)
    with pytest.raises(ValueError, match=r"tpu.*ferrox"):
        exported.call(1.0)


def test_a_host_computation_takes_ferroxs_rules():
    from jax.experimental import compute_on

    solve = jax.jit(jnp.linalg.inv)
    on_host = getattr(compute_on, "compute_on2", None)
    options = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
    solve = on_host(solve, **options) if on_host else compute_on.compute_on(solve, **options)
    assert_identical(jax.jit(solve)(np.float32([[2]])), np.float32([[0.5]]))


SHOW_SETTINGS = "import jax; print(len(jax.devices()), jax.devices()[0].memory_stats()['bytes_limit'])"
UNSET = dict.fromkeys(["FERROX_DEVICE_COUNT", "JAX_NUM_CPU_DEVICES", "FERROX_MEMORY_LIMIT"])


@once
def test_xlas_settings_apply_unless_ferroxs_are_set(tmp_path):
    def shown(more="", **variables):
        return list(map(int, output_of(SHOW_SETTINGS + more, **UNSET | {"FERROX_DEVICE": "cpu"} | variables).split()))

    flags = f"--xla_cpu_enable_fast_math=false --xla_dump_to='{tmp_path}/a b' --xla_force_host_platform_device_count=3"
    xla = {"XLA_FLAGS": flags, "XLA_PYTHON_CLIENT_MEM_FRACTION": ".25"}
    count, whole = shown(JAX_NUM_CPU_DEVICES=2)
    assert count == 2
    assert shown("; jax.numpy.ones(2)", **xla) == [3, whole // 4]
    assert list(tmp_path.glob("a b/*/thunks.txt"))
    assert shown(**xla, FERROX_DEVICE_COUNT=2, FERROX_MEMORY_LIMIT=4096) == [2, 4096]
    assert shown(**xla, FERROX_DEVICE="sim")[0] == 1


@once
def test_a_bad_setting_of_xlas_is_named():
    done = run_python(SHOW_SETTINGS, **UNSET, XLA_PYTHON_CLIENT_MEM_FRACTION="half")
    assert 'XLA_PYTHON_CLIENT_MEM_FRACTION is "half"' in done.stderr
