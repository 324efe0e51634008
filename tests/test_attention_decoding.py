"""A few queries against a long cache run as one attention kernel, which reads the cache where it lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import random
from test_attention import BF16, F32, assert_agrees_with_xla, check
from test_attention import pytestmark as pytestmark

BATCH, KEYS, HEADS, WIDTH = 2, 1024, 2, 32
LENGTHS = np.array([700, 130], np.int32)


def queries(count=1, group=16):
    return random(BATCH, count, HEADS * group, WIDTH, dtype=BF16)


def cache(*leading, seed=1):
    return random(*(leading or (BATCH, KEYS)), HEADS, WIDTH, dtype=BF16, seed=seed)


def attend(q, k, v, lengths=LENGTHS, filler=-1e30):
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])
    scores = jnp.einsum("btkgd,bskd->bkgts", grouped, k, preferred_element_type=F32) / 4
    ends = lengths[:, None] + jnp.arange(q.shape[1])
    weights = jax.nn.softmax(jnp.where((jnp.arange(k.shape[1]) < ends[..., None])[:, None, None], scores, filler))
    return jnp.einsum("bkgts,bskd->btkgd", weights.astype(v.dtype), v)


def check_in_place(function, *arguments):
    check(function, *arguments, kernels=1)
    one_cache = BATCH * KEYS * HEADS * WIDTH * 2
    assert jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes < one_cache


@pytest.mark.parametrize(("count", "group"), [(1, 16), (3, 6), (20, 1)])
def test_grouped_heads_and_several_queries(count, group):
    check(attend, queries(count, group), cache(), cache(seed=2), LENGTHS, kernels=1)


def test_heads_that_are_repeated():
    def repeated(q, k, v):
        return attend(q, jnp.repeat(k, 16, 2), jnp.repeat(v, 16, 2))

    check_in_place(repeated, queries(), cache(), cache(seed=2))


@pytest.mark.parametrize("layer", [1, 7])
def test_one_layer_of_a_stack(layer):
    check_in_place(lambda q, kv, i: attend(q, *kv[i]), queries(), cache(3, 2, BATCH, KEYS), np.int32(layer))


def test_a_window_that_moves():
    def windowed(q, k, start):
        return attend(q, *[jax.lax.dynamic_slice_in_dim(k, start, KEYS, 1)] * 2)

    check_in_place(windowed, queries(), cache(BATCH, 1500), np.int32(333))


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("page", [16, 256])
def test_pages(page, heads_first):
    def paged(q, k, v, table):
        pages = (pool[table].swapaxes(2, 3) if heads_first else pool[table] for pool in (k, v))
        return attend(q, *(own.reshape(BATCH, -1, HEADS, WIDTH) for own in pages))

    count = KEYS // page + 1
    pools = [cache(3 * count, page, seed=seed) for seed in (1, 2)]
    table = np.random.default_rng(0).permutation(3 * count)[: BATCH * count].reshape(BATCH, count).astype(np.int32)
    check_in_place(paged, queries(), *(pool.swapaxes(1, 2).copy() if heads_first else pool for pool in pools), table)


# Only a cache of many megabytes is usually worth skipping, but random schedules skip wherever they can.
@pytest.mark.parametrize("filler", [-1e30, -np.inf])
def test_keys_past_the_length_are_not_read(filler, monkeypatch):
    monkeypatch.setenv("FERROX_RANDOM_SCHEDULES", "1")
    q, k, v = queries(), cache(), cache(seed=2)
    poisoned = np.where(np.arange(KEYS)[:, None, None] < 768, v, np.nan).astype(BF16)
    actual = jax.jit(lambda *arguments: attend(*arguments, filler))(q, k, poisoned, LENGTHS)
    assert_agrees_with_xla(actual, attend, [q, k, v, LENGTHS])


def test_scores_below_the_filler_let_hidden_keys_count(monkeypatch):
    monkeypatch.setenv("FERROX_RANDOM_SCHEDULES", "1")
    q, k = (abs(queries()) * 100).astype(BF16), (abs(cache()) * -100).astype(BF16)
    check(lambda *arguments: attend(*arguments, -1e4), q, k, cache(seed=2), LENGTHS, kernels=1)


def test_an_empty_sequence_is_nan_only_under_minus_infinity():
    for filler in (-np.inf, -1e30):
        arguments = queries(), cache(), cache(seed=2), np.array([0, 5], np.int32)
        check(lambda *arguments, filler=filler: attend(*arguments, filler), *arguments, kernels=1)
