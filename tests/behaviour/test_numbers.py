"""Inputs on which softmax arithmetic is known to go wrong, each with its right value."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward
from tests.behaviour.draw import Sizes, Structure, plain_case

NAN, INF = math.nan, math.inf


@pytest.fixture(params=[1, 40], ids=["few rows", "many rows"])
def heads(request, backend):
    """Copies of the query head, so that a case reaches both the decode and the forward kernel."""
    return min(request.param, 2) if backend.interpreted else request.param


@pytest.fixture
def tokens(backend):
    """`tokens([1, 3])` is one head of two tokens, each filled with its number."""

    def make(values, dtype=torch.float32, heads=1):
        x = backend.tensor(values, dtype)[None, :, None]
        return x.repeat(heads, 1, 8).requires_grad_()

    return make


def assert_rows(x, values, **tolerances):
    """Every head of `x`, shaped `(H, S)` or `(H, S, D)`, holds `values` along S."""
    expected = torch.tensor(values, dtype=x.dtype).reshape(-1, *[1] * (x.ndim - 2))
    assert_close(x.detach().cpu(), expected.expand(x.shape), equal_nan=True, **tolerances)


def test_a_row_that_sees_nothing(backend, tokens, heads):
    q, k, v = tokens([0, 0], heads=heads), tokens([0, 0]), tokens([1, 3])
    mask = backend.tensor([[True, True], [False, False]], torch.bool)
    out, lse = backend.attention(q, k, v, mask=mask, return_lse=True)
    assert_rows(out, [2, 0])
    assert_rows(lse, [math.log(2), -INF])
    torch.autograd.backward([out, lse], [torch.ones_like(out), torch.ones_like(lse)])
    assert_rows(q.grad, [0, 0])
    assert_rows(k.grad, [0, 0])
    assert_rows(v.grad, [heads / 2, heads / 2])


def test_a_bad_query_that_a_rule_ignores_is_no_empty_row_beside_a_sink(backend, tokens):
    def flat(score, b, h, q_idx, kv_idx):
        return torch.zeros_like(score)

    q, k, v = tokens([0, math.nan, 0]), tokens([0, 0, 0]), tokens([1, 2, 5])
    out = backend.attention(q, k, v, sinks=0.0, score_mod=flat)
    assert_rows(out, [2, 2, 2])
    out.backward(torch.ones_like(out))
    assert_rows(v.grad, [0.75, 0.75, 0.75])


def test_hidden_first_tiles_leave_no_stand_in_as_the_maximum(backend, tokens, heads):
    """The second query sees every key, so that no tile can be skipped."""
    keys = 140 if backend.interpreted else 700
    bias = torch.zeros(2, keys)
    bias[0] = torch.tensor([-INF] * (keys - 2) + [-1e5, -1e5 + 1])
    q, k, v = tokens([0, 0], heads=heads), tokens([0] * keys), tokens([0] * (keys - 1) + [1])
    out, lse = backend.attention(q, k, v, bias=backend.tensor(bias), return_lse=True)
    assert_rows(out, [math.e / (1 + math.e), 1 / keys])
    assert_rows(lse, [-1e5 + math.log(1 + math.e), math.log(keys)])


@pytest.mark.parametrize(("sink", "expected", "expected_lse"), [(200.0, 0, 200), (-INF, 1, 0)])
def test_a_sink_takes_part_in_the_maximum(backend, tokens, heads, sink, expected, expected_lse):
    q, k, v = tokens([0], heads=heads), tokens([0]), tokens([1])
    sinks = backend.tensor([sink]).requires_grad_()
    out, lse = backend.attention(q, k, v, sinks=sinks, return_lse=True)
    assert_rows(out, [expected])
    assert_rows(lse, [expected_lse])
    out.sum().backward()
    assert_rows(v.grad, [expected * heads])
    assert_rows(sinks.grad[None], [0])


@pytest.mark.parametrize("keys", [1024, 1025, 5000])
def test_split_keys_count_the_sink_once(backend, tokens, keys):
    keys = min(keys, 1100) if backend.interpreted else keys
    mask = backend.tensor(torch.arange(keys) == keys - 1, torch.bool)
    out = backend.attention(tokens([0]), tokens([0] * keys), tokens([1] * keys), mask=mask, sinks=0)
    assert_rows(out, [0.5])


@pytest.mark.parametrize("bias", [-1e9, torch.finfo(torch.float32).min, 1e9])
def test_the_backward_pass_keeps_the_row_sum_beside_a_huge_maximum(backend, tokens, heads, bias):
    q, k, v = tokens([0], heads=heads), tokens([0] * 4), tokens([1, 2, 3, 4])
    out, lse = backend.attention(q, k, v, bias=backend.tensor([bias] * 4), return_lse=True)
    out.sum().backward()
    assert_rows(out, [2.5])
    assert_rows(lse, [bias])
    assert_rows(v.grad, [0.25 * heads] * 4)


def test_bfloat16_gradients_survive_an_offset_that_all_keys_share(backend, tokens, heads):
    q = tokens([0], torch.bfloat16, heads)
    k, v = tokens([64, 64], torch.bfloat16), tokens([1, 1 + 2**-7], torch.bfloat16)
    backend.attention(q, k, v, scale=1).sum().backward()
    assert_rows(q.grad, [0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_nan_query_is_no_empty_row(backend, tokens, heads, dtype):
    q, k, v = tokens([NAN, 0], dtype, heads), tokens([0, 0], dtype), tokens([1, 3], dtype)
    out, lse = backend.attention(q, k, v, return_lse=True)
    assert_rows(out, [NAN, 2])
    assert_rows(lse[:, :1], [NAN])


@pytest.mark.parametrize(("keys", "values"), [([NAN, 0], [1, 1]), ([0, 0], [NAN, 1])], ids="kv")
def test_a_visible_nan_shows(backend, tokens, heads, keys, values):
    assert_rows(backend.attention(tokens([0], heads=heads), tokens(keys), tokens(values)), [NAN])


@pytest.mark.parametrize("junk", [NAN, INF])
@pytest.mark.parametrize("rule", ["mask", "bias", "k_range", "causal"])
def test_a_hidden_key_may_hold_anything(backend, tokens, heads, rule, junk):
    options = {
        "mask": {"mask": backend.tensor([True, False], torch.bool)},
        "bias": {"bias": backend.tensor([0, -INF])},
        "k_range": {"k_range": (0, 1)},
        "causal": {"causal": True, "q_offset": 0},
    }[rule]
    q, k, v = tokens([0], heads=heads), tokens([0, junk]), tokens([1, junk])
    out = backend.attention(q, k, v, **options)
    out.sum().backward()
    assert_rows(out, [1])
    assert_rows(q.grad, [0])
    assert_rows(k.grad, [0, 0])
    assert_rows(v.grad, [heads, 0])


def test_a_slot_past_the_length_of_a_cache_may_hold_anything(backend, tokens, heads):
    q, k, v = tokens([0], heads=heads), tokens([0, NAN]), tokens([1, NAN])
    assert_rows(backend.cached_attention(*(x.detach()[None] for x in (q, k, v)), 1)[0], [1])


def test_a_nan_stays_in_its_own_sequence_and_kv_head(backend):
    x = backend.tensor(torch.ones(2, 2, 20, 8))
    spoiled = x.clone()
    spoiled[0, 1, 3] = NAN
    out = backend.attention(x, spoiled, spoiled)
    assert out.isnan().all(-1).all(-1).tolist() == [[False, True], [False, False]]
    assert_close(out.nan_to_num(1), x)


@pytest.mark.parametrize("junk", [NAN, INF])
def test_a_value_that_is_not_finite_stays_in_its_own_packed_sequence(backend, junk):
    x = backend.tensor(torch.ones(6, 2, 8))
    spoiled = x.clone()
    spoiled[1, 1] = junk
    out = backend.varlen_attention(x, x, spoiled, [0, 3, 6])
    assert out.isfinite().any(-1).tolist() == [[True, False]] * 3 + [[True, True]] * 3
    assert_close(out.nan_to_num(1, 1), x)


def test_a_window_counts_the_querys_own_key(backend, tokens, heads):
    q, k, v = tokens([0] * 3, heads=heads), tokens([0] * 3), tokens([1, 2, 3])
    assert_rows(backend.attention(q, k, v, causal=True, window=2), [1, 1.5, 2.5])
    assert_rows(backend.attention(q, k, v, window=(1, 0)), [1, 1.5, 2.5])


def test_float16_scores_and_sums_may_pass_its_largest_number(backend, tokens, heads):
    q, k = tokens([300], torch.float16, heads), tokens([300] * 4, torch.float16)
    out = backend.attention(q, k, tokens([60_000] * 4, torch.float16))
    assert_rows(out, [60_000])


def test_a_large_softcap_leaves_small_scores_exact(backend):
    """A tanh with only absolute accuracy near zero would be off by the cap times that."""
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(torch.float32, 8, 8), Sizes(1, 1, 1, 20, 30))
    check_forward(backend, case.with_options(softcap=1e4), rng)


def test_a_softcap_saturates(backend, tokens, heads):
    q, k, v = tokens([1e3], heads=heads), tokens([1e3, -1e3]), tokens([1, 0])
    assert_rows(backend.attention(q, k, v, softcap=0.5), [math.e / (1 + math.e)])
