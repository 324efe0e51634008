"""Artifacts that `jax.export` made with a released Ferrox, which every later release must run.

The fixtures must never be made again. Each was exported from jax 0.10.2. Those of release 0.1.0 take a batch of 6 x 4
matrices and the three diagonals of a 6 x 6 system for each. A release that adds a custom call adds a fixture that holds
it.
"""

import re
from pathlib import Path

import jax
import numpy as np
import pytest
from ferrox._jax_internals.patches import CUSTOM_CALLS
from support import random

FIXTURES = Path(__file__).with_name("fixtures")


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=3e-5)


def assert_same_set(actual, expected):
    distances = abs(actual[:, None] - expected)
    assert_close([distances.min(0), distances.min(1)], 0)


def test_the_fixtures_hold_every_custom_call():
    modules = "".join(load(path).mlir_module() for path in FIXTURES.glob("exported-*.jax"))
    assert set(re.findall(r"custom_call @(ferrox\.\w+)", modules)) == set(CUSTOM_CALLS)


@pytest.mark.parametrize(("name", "batch"), [("f32", 2), ("c64", 2), ("f32-any-batch", 3)])
def test_an_artifact_of_release_0_1_0_runs(name, batch):
    def numbers(*shape):
        return random(*shape) + 1j * random(*shape, seed=1) if name == "c64" else random(*shape)

    matrices, bands = numbers(batch, 6, 4), numbers(3, batch, 6)
    bands[1] += 6
    results = jax.tree.map(np.asarray, load(FIXTURES / f"exported-0.1.0-{name}.jax").call(matrices, bands))

    for index, a in enumerate(matrices):
        of = jax.tree.map(lambda batched, index=index: batched[index], results)
        square, singular_values = a[:4], np.linalg.svd(a, compute_uv=False)

        factors, _, permutation = of["lu"]
        assert_close((np.tril(factors, -1) + np.eye(6, 4)) @ np.triu(factors[:4]), a[permutation])
        q, r = of["qr"]
        assert_close(q @ np.triu(r), a)
        assert_close(q.conj().T @ q, np.eye(4))
        vectors, values = of["eigh"]
        assert_close(vectors * values @ vectors.conj().T, square + square.conj().T)

        assert_close(of["singular_values"], singular_values)
        for (u, s, vh), columns in ((of["svd_thin"], 4), (of["svd_full"], 6)):
            assert_close(s, singular_values)
            assert_close(u[:, :4] * s @ vh, a)
            assert_close(u.conj().T @ u, np.eye(columns))

        for kind in ("eig", "eig_left", "eig_right", "eig_left_right"):
            values, *vectors = of[kind]
            assert_same_set(values, np.linalg.eigvals(square))
            assert_close([np.linalg.norm(side, axis=0) for side in vectors], 1)
            if "left" in kind:
                assert_close(square.conj().T @ vectors[0], vectors[0] * values.conj())
            if "right" in kind:
                assert_close(square @ vectors[-1], vectors[-1] * values)

        below, middle, above = bands[:, index]
        assert_close((np.diag(below[1:], -1) + np.diag(middle) + np.diag(above[:-1], 1)) @ of["tridiagonal_solve"], a)


def test_an_artifact_with_ragged_dots_runs():
    x, w, groups = np.round(random(7, 4)), np.round(random(3, 4, 5)), np.array([0, 0, 2, 2, 2, 2, -1])
    y, dw, precise = load(FIXTURES / "exported-ragged-dot.jax").call(x, w, np.int32([2, 0, 4]))
    membership = groups == np.arange(3)[:, None]
    np.testing.assert_array_equal([y, precise], [np.einsum("mk,gkn,gm->mn", x, w, membership)] * 2)
    np.testing.assert_array_equal(dw, np.einsum("mk,mn,gm->gkn", x, y, membership))


def test_an_artifact_with_schur_decompositions_runs():
    real, mixed = random(2, 4, 4), random(4, 4) + 1j * random(4, 4, seed=1)
    for a, (form, basis) in zip((real, mixed), load(FIXTURES / "exported-schur.jax").call(real, mixed), strict=True):
        assert_close(np.asarray(basis) @ np.triu(form, -1) @ np.conj(np.asarray(basis)).mT, a)


def test_an_artifact_with_a_pallas_kernel_runs():
    x = np.arange(10, dtype=np.float32)
    powers, total = load(FIXTURES / "exported-pallas.jax").call(x, np.ones(4, np.float32))
    np.testing.assert_allclose(powers, 2**x + x // 4, rtol=1e-6)
    np.testing.assert_array_equal(total, 1 + np.pad(x, (0, 2)).reshape(3, 4).sum(0))
