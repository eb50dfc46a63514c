"""The CPU kernels under `key_indices`: their bounds, their bits and their tasks."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.backend import DEPTH
from tests.behaviour.draw import Sizes, Structure, normal, plain_case, with_lists
from tests.cpu.dry import dry_run
from tests.cpu.test_tangents import CompactBackend
from tilewise.cpu.simd.targets import TARGETS

# Rows that are read in place, and rows that are packed in pairs.
SHAPES = [("avx512", torch.float32), ("amx", torch.bfloat16)]
EVERY_SHAPE = [(name, dtype) for name in TARGETS for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.usefixtures("fenced_backend")
@pytest.mark.parametrize(("target", "dtype"), SHAPES if DEPTH == 1 else EVERY_SHAPE, ids=str)
def test_other_tile_shapes_stay_inside_their_arrays(choose_target, target, dtype):
    choose_target(target)
    backend = CompactBackend()
    for rng in backend.generators(8, "lists", target):
        sizes = Sizes(1, 2, int(rng.choice([1, 5, 16, 70])), 3, int(rng.integers(1, 700)))
        case = with_lists(plain_case(rng, Structure(dtype, 33, 17), sizes), rng)
        check_forward(backend, case.with_options(causal=True), rng)
        check_gradients(backend, case.with_options(causal=True), rng)


@pytest.mark.parametrize("keys", [2, 300, 2**11 + 1, 2**22 + 1, 2**30])
def test_a_list_is_sorted_whatever_the_bits_of_its_entries(keys):
    """All keys are alike, so the lse counts those that a query sees."""
    rng, q = np.random.default_rng(0), np.zeros((3, 16))
    k = np.broadcast_to(q[0], (keys, 16))
    for length in 3, 40, 5000:
        entries = rng.choice(rng.integers(keys, size=length), (3, length))
        _, lse = tilewise.attention(q, k, k, key_indices=entries, return_lse=True)
        assert np.exp(lse).round().tolist() == [len(set(row)) for row in entries]


@pytest.mark.parametrize(("queries", "length"), [(200, 150), (2, 3000)], ids=["chained", "split"])
def test_the_thread_count_changes_no_bit_of_any_gradient(queries, length):
    rng, results = np.random.default_rng(0), []
    shapes = (2, 4, queries, 16), (2, 1, 4000, 16), (2, 1, 4000, 16), (4000,)
    q, k, v, bias = leaves = [normal(rng, *shape).requires_grad_() for shape in shapes]
    entries = torch.from_numpy(rng.integers(4000, size=(queries, length)))
    try:
        for threads in 1, 2, 7:
            tilewise.set_num_threads(threads)
            out = tilewise.attention(q, k, v, causal=True, bias=bias, key_indices=entries)
            results.append((out, *torch.autograd.grad(out, leaves, q)))
    finally:
        tilewise.set_num_threads(None)
    assert_close(results[1:], results[:-1], rtol=0, atol=0)


def test_the_planned_work_follows_the_lists_and_not_the_length():
    def cost(keys, length):
        q, k = np.zeros((16, 50, 64), "f"), np.broadcast_to(np.zeros(64, "f"), (keys, 64))
        launches = dry_run(
            tilewise.attention, q, k, k, key_indices=np.arange(length), gradients="q"
        )
        assert all((x.items.row_stop - x.items.row_start == 16).all() for x in launches.values())
        return sum(x.items.cost.sum() for x in launches.values())

    assert cost(2**20, 500) == cost(1000, 500) < cost(1000, 1000)
