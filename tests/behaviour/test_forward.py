import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward
from tests.behaviour.backend import NumPyBackend
from tests.behaviour.draw import STRUCTURES, Sizes, Structure, dense_case, normal, plain_case
from tests.behaviour.unfused import unfused
from tilewise.reference import dense

OPTIONS = {
    "full": {},
    "causal": {"causal": True},
    "top-left": {"causal": True, "q_offset": 0},
    "sub-range": {"causal": True, "q_offset": 140, "k_offset": 100},
    "negative offsets": {"causal": True, "q_offset": -21, "k_offset": -20},
    "far offsets": {"window": (9, 3), "q_offset": 2**30 + 9, "k_offset": 2**30},
    "all in the future": {"causal": True, "q_offset": 0, "k_offset": 10_000},
    "window of one": {"causal": True, "window": 1},
    "window and sink": {"causal": True, "window": 17, "sinks": 0.5},
    "window past the length": {"causal": True, "window": 2**40},
    "two-sided window": {"window": (30, 7)},
    "window to the right": {"window": (0, None)},
    "causal cuts the window": {"causal": True, "window": (None, 5)},
    "ranges": {"q_range": (1, None), "k_range": (3, 67)},
    "empty range": {"k_range": (5, 5), "sinks": -2.0},
    "zero scale": {"causal": True, "scale": 0.0},
    "negative scale": {"causal": True, "scale": -0.4},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": 0.125},
    "one number as the bias": {"bias": torch.tensor(0.5), "sinks": 1.0},
    "one boolean as the mask": {"mask": torch.tensor(False)},
    "base 2": {"lse_base": 2, "sinks": 1.0},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_matches_the_oracle(backend, name):
    rng = np.random.default_rng(0)
    many, few = Sizes(2, 2, 2, 150, 210), Sizes(2, 1, 2, 3, 1100)
    for sizes in [Sizes(1, 1, 1, 70, 90)] if backend.interpreted else [many, few]:
        case = plain_case(rng, Structure(backend.widest), sizes)
        check_forward(backend, case.with_options(**OPTIONS[name]), rng)


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_any_mix_of_options_sizes_and_strides(backend, structure):
    for rng in backend.generators(24, "forward", structure):
        check_forward(backend, dense_case(rng, structure, backend), rng)


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_any_mix_on_numpy_arrays(structure):
    backend = NumPyBackend()
    for rng in backend.generators(8, "numpy", structure):
        check_forward(backend, dense_case(rng, structure, backend), rng)


def test_the_two_oracles_agree():
    backend = NumPyBackend()
    for rng in backend.generators(10, "oracles"):
        arguments = dense_case(rng, STRUCTURES[1], backend).arguments
        for ours, theirs in zip(dense(**arguments), unfused(**arguments), strict=True):
            assert_close(torch.from_numpy(ours), theirs, rtol=0, atol=1e-12)


@pytest.mark.parametrize("queries", [2, 70])
def test_scores_in_the_millions(backend, queries):
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(backend.widest), Sizes(1, 1, 1, queries, 130))
    check_forward(backend, replace(case, q=1000 * case.q, k=1000 * case.k), rng)


@pytest.mark.parametrize("queries", [2, 600])
def test_rounding_does_not_pile_up_over_many_keys(backend, queries):
    """Values with a mean make the running sum large beside each term that joins it."""
    rng = np.random.default_rng(0)
    sizes = Sizes(1, 1, 1, 2, 600) if backend.interpreted else Sizes(1, 1, 1, queries, 12_000)
    case = plain_case(rng, Structure(torch.float32, 64, 64), sizes)
    check_forward(backend, replace(case, v=case.v + 1), rng)


@pytest.mark.parametrize(("head_size", "value_size"), [(1, 1), (576, 512), (1024, 1024)])
def test_the_smallest_and_largest_heads(backend, head_size, value_size):
    if head_size > 576 and backend.name == "triton":
        head_size = value_size = 256
    rng = np.random.default_rng(0)
    for queries in 2, 37:
        structure = Structure(torch.float32, head_size, value_size)
        case = plain_case(rng, structure, Sizes(1, 1, 1, queries, 101))
        check_forward(backend, case.with_options(causal=True), rng)


def test_every_number_of_rows_from_decode_to_prefill(backend):
    rng = np.random.default_rng(0)
    for queries in [1, 16, 17] if backend.name == "triton" else range(1, 67):
        case = plain_case(rng, Structure(backend.widest), Sizes(1, 1, 1, queries, 100))
        check_forward(backend, case.with_options(causal=True), rng)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_draft_tokens_that_fill_more_than_a_vector(dtype):
    backend, rng = NumPyBackend(), np.random.default_rng(0)
    for group, queries, keys in (2, 3, 101), (4, 3, 203), (4, 4, 301), (3, 7, 500), (8, 3, 2101):
        case = plain_case(rng, Structure(dtype, 64, 64), Sizes(1, 2, group, queries, keys))
        slopes, sinks = normal(rng, 2, 2 * group, dtype=torch.float32).abs() / 16
        check_forward(
            backend, case.with_options(causal=True, alibi_slopes=slopes, sinks=sinks), rng
        )


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(
    ("q_batch", "k_batch", "v_batch"),
    [((), (), ()), ((2, 1), (3,), (3,)), ((1,), (), (2,)), ((2, 1, 2), (2, 1, 2), (1, 2))],
    ids=str,
)
def test_leading_axes_broadcast(backend, layout, q_batch, k_batch, v_batch):
    rng = np.random.default_rng(0)
    shapes = (*q_batch, 2, 5, 16), (*k_batch, 1, 7, 16), (*v_batch, 1, 7, 16)
    arrays = [backend.tensor(normal(rng, *shape), backend.widest) for shape in shapes]
    if layout == "bshd":
        arrays = [x.transpose(-2, -3) for x in arrays]
    batch = np.broadcast_shapes(q_batch, k_batch, v_batch)
    sinks = backend.tensor(normal(rng, *batch, 2), backend.widest)
    assert_matches(backend, *arrays, layout=layout, causal=True, sinks=sinks)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_plain_matrices_are_one_head(backend, layout):
    rng = np.random.default_rng(0)
    arrays = [backend.tensor(normal(rng, length, 16), backend.widest) for length in (5, 9, 9)]
    assert_matches(backend, *arrays, layout=layout, causal=True, sinks=0.5)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0), (2, 0, 0)])
def test_lengths_of_zero(backend, batch, queries, keys):
    q, k = (backend.tensor(torch.ones(batch, 2, n, 16), backend.widest) for n in (queries, keys))
    assert_matches(backend, q, k, k, causal=True)
    assert_matches(backend, q, k, k, sinks=1.5)


def test_expanded_inputs_have_strides_of_zero(backend):
    rng = np.random.default_rng(0)
    shapes = (2, 1, 20, 16), (1, 2, 30, 1), (2, 2, 1, 16)
    q, k, v = (backend.tensor(normal(rng, *shape), backend.widest) for shape in shapes)
    assert_matches(backend, q.expand(2, 4, 20, 16), *(x.expand(2, 2, 30, 16) for x in (k, v)))


def test_a_float32_bias_keeps_its_precision_beside_bfloat16_inputs(backend):
    zeros = backend.tensor(torch.zeros(2, 16), torch.bfloat16)
    v = backend.tensor([[0.0] * 16, [1.0] * 16], torch.bfloat16)
    out = backend.attention(zeros, zeros, v, bias=backend.tensor([1000, 1000 + math.log(3)]))
    assert_close(out, torch.full_like(out, 0.75))


def test_inputs_are_left_as_they_were(backend):
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(backend.widest), Sizes(1, 1, 2, 20, 30))
    arrays = [backend.tensor(x, x.dtype) for x in (case.q, case.k, case.v)]
    backend.attention(*arrays, k_range=(2, 9), scale=3.0)
    assert_close([x.cpu() for x in arrays], [case.q, case.k, case.v], rtol=0, atol=0)


def assert_matches(backend, *arrays, **options):
    results = backend.attention(*arrays, return_lse=True, **options)
    tolerance = 1e-12 if backend.widest == torch.float64 else 2e-6
    for result, exact in zip(results, dense(*arrays, **options), strict=True):
        assert result.device == arrays[0].device
        assert_close(result.cpu().double(), torch.from_numpy(exact), rtol=0, atol=tolerance)
