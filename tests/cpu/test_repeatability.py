"""A sequence's bits depend on that sequence alone, and only a new structure compiles."""

import numpy as np
import pytest
import torch
from llvmlite.binding import ExecutionEngine
from torch.testing import assert_close

import tilewise
from tests.behaviour.backend import Backend
from tests.behaviour.cases import offsets
from tests.behaviour.draw import STRUCTURES, cached_case, dense_case, normal, packed_case

CPU = Backend("cpu")
QUERY_LENS, KEY_LENS = [1, 700, 3, 40, 0, 9, 130], [5000, 700, 1025, 2500, 9, 30, 77]

either_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)


@pytest.fixture(autouse=True)
def default_threads():
    yield
    tilewise.set_num_threads(None)


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("draw", [dense_case, packed_case, cached_case])
@pytest.mark.parametrize("structure", [STRUCTURES[2], STRUCTURES[4]], ids=str)
def test_the_thread_count_changes_no_bit(draw, structure):
    for rng in CPU.generators(10, "threads", structure):
        case, results = draw(rng, structure, CPU), []
        for threads in 1, 2, 7:
            tilewise.set_num_threads(threads)
            results.append(case.run(CPU, np.random.default_rng(0)))
        assert_same_bits(results[1:], results[:-1])


@either_dtype
def test_mates_in_a_pack_change_no_bit(dtype):
    rng = np.random.default_rng(0)
    q = normal(rng, sum(QUERY_LENS), 4, 64, dtype=dtype)
    k, v = normal(rng, 2, sum(KEY_LENS), 2, 64, dtype=dtype)
    together = tilewise.varlen_attention(
        q, k, v, offsets(QUERY_LENS), offsets(KEY_LENS), causal=True
    )
    alone = [
        tilewise.varlen_attention(q, k, v, [0, len(q)], [0, len(k)], causal=True)
        for q, k, v in zip(q.split(QUERY_LENS), k.split(KEY_LENS), v.split(KEY_LENS), strict=True)
    ]
    assert_same_bits(together, torch.cat(alone))


@either_dtype
@pytest.mark.parametrize("queries", [1, 12, 40, 600])
def test_mates_in_a_batch_change_no_bit(dtype, queries):
    rng, lens = np.random.default_rng(0), [2600, 1030, 700, 2600, 601, 1500]
    q = normal(rng, len(lens), 2, queries, 64, dtype=dtype)
    k, v = normal(rng, 2, len(lens), 1, max(lens), 64, dtype=dtype)
    for call in tilewise.cached_attention, lambda *x: tilewise.attention(*x[:3], k_range=(0, x[3])):
        alone = [call(q[[b]], k[[b]], v[[b]], n) for b, n in enumerate(lens)]
        assert_same_bits(call(q, k, v, lens), torch.cat(alone))


def test_a_new_length_batch_size_window_or_scale_compiles_nothing(monkeypatch):
    def step(batch, heads, queries, keys, **options):
        q = torch.ones(batch, heads, queries, 64, requires_grad=True)
        k = torch.ones(batch, 1, keys, 64, requires_grad=True)
        tilewise.attention(q, k, k, **options).sum().backward()

    for queries in 1, 100:  # each shape of kernel once
        step(2, 2, queries, 2000, causal=True, window=50)
    monkeypatch.setattr(ExecutionEngine, "finalize_object", lambda _: pytest.fail("it compiled"))
    for rng in CPU.generators(40, "compiles"):
        queries, keys = (int(2 ** rng.uniform(0, limit)) for limit in (8, 12))
        window, scale = int(rng.integers(1, 3000)), rng.uniform(-1, 1)
        step(int(rng.integers(1, 4)), 2, queries, keys, causal=True, window=window, scale=scale)
