"""The quick path, on aligned tensors that have inner tiles, and its fall to the careful one."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.backend import Backend
from tests.behaviour.cases import Case
from tests.behaviour.draw import Sizes, Structure, dense_case, normal, packed_case, plain_case
from tilewise.gpu import hopper
from tilewise.gpu.kernels import schedule
from tilewise.gpu.kernels.arguments import Outputs

HALF = Structure(torch.bfloat16, 64, 64)
STRUCTURES = [
    HALF,
    Structure(torch.bfloat16, 64, 64, ("bias",)),
    Structure(torch.float16, 128, 128),
    Structure(torch.bfloat16, 96, 40),
    Structure(torch.bfloat16, 192, 128),
    Structure(torch.bfloat16, 256, 256),
    Structure(torch.bfloat16, 128, 128, ("bias",)),
    Structure(torch.float16, 64, 64, ("softcap", "alibi_slopes", "dropout")),
]
BANDS = [{}, {"causal": True}, {"window": (150, 40), "k_range": (3, 196), "sinks": torch.ones(1)}]


class Aligned(Backend):
    def place(self, x, rng):
        return x.to(self.device).contiguous()


@pytest.fixture
def aligned(triton_backend):
    return Aligned("triton", triton_backend.device)


@pytest.fixture
def clean(monkeypatch):
    """No NaN is planted, and no Hopper kernel may leave its work to the general one."""
    signals, new = [], hopper.new_signals
    monkeypatch.setattr(Case, "poisoned", lambda self: self)
    monkeypatch.setattr(hopper, "new_signals", lambda x: signals.append(new(x)) or signals[-1])
    yield
    assert not any(x[0] for x in signals)


def long_case(backend, rng, structure=HALF):
    sizes = Sizes(1, 1, 1, 140, 200) if backend.interpreted else Sizes(2, 2, 2, 700, 840)
    return plain_case(rng, structure, sizes)


def check_both(backend, case, rng):
    check_forward(backend, case, rng)
    check_gradients(backend, case, rng, wanted=("q", "k", "v", "bias", "sinks"))


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
@pytest.mark.usefixtures("clean")
def test_each_band(aligned, structure):
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng, structure)
    if "bias" in structure.features:
        pairs = case.q.shape[1], case.q.shape[2], case.k.shape[2]
        case = case.with_options(bias=normal(rng, *pairs, dtype=structure.dtype))
    if "softcap" in structure.features:
        case = case.with_options(softcap=3.0, alibi_slopes=torch.tensor(0.01), dropout=0.2, seed=1)
    for band in BANDS[-1:] if aligned.interpreted else BANDS:
        check_both(aligned, case.with_options(**band), rng)


@pytest.mark.parametrize("structure", STRUCTURES[:3], ids=str)
@pytest.mark.usefixtures("gpu")
def test_a_small_call_takes_the_general_kernels_alone(aligned, structure, monkeypatch):
    monkeypatch.setattr("tilewise.arrays.plans._plans", {})
    monkeypatch.setattr(hopper, "LEAST_WORK", 2**31)
    monkeypatch.setattr(hopper, "new_signals", lambda _: pytest.fail("a Hopper kernel was chosen"))
    rng = np.random.default_rng(0)
    for band in BANDS:
        check_both(aligned, long_case(aligned, rng, structure).with_options(**band), rng)


@pytest.mark.usefixtures("gpu")
def test_a_nan_in_the_padding_of_one_head_leaves_the_bits_of_the_others(aligned):
    q, k, v = (torch.randn(3, n, 700, 64, device="cuda").bfloat16() for n in (4, 2, 2))

    def results():
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = aligned.attention(*leaves, k_range=(0, 650))
        return [x.view(6, -1) for x in (out, *torch.autograd.grad(out, leaves, q))]

    before = results()
    k[1, 1, 650] = v[1, 1, 650] = torch.nan
    for found, expected in zip(results(), before, strict=True):
        assert_close(found[3], expected[3], rtol=0.02, atol=0.02)
        assert_close(found[[0, 1, 2, 4, 5]], expected[[0, 1, 2, 4, 5]], rtol=0, atol=0)


def test_float32_with_values_narrower_than_keys(aligned):
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng, Structure(torch.float32, 64, 32))
    check_both(aligned, case.with_options(causal=True), rng)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_gradients_where_one_key_has_all_the_weight(aligned, dtype):
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng, replace(HALF, dtype=dtype))
    check_gradients(aligned, case.with_options(causal=True, scale=40.0), rng, wanted="qkv")


@pytest.mark.parametrize("draw", [dense_case, packed_case])
@pytest.mark.parametrize("structure", STRUCTURES[0:3:2], ids=str)
@pytest.mark.usefixtures("clean", "gpu")
def test_any_mix_of_options_and_sizes(aligned, draw, structure):
    for rng in aligned.generators(32, "quick", draw.__name__, structure):
        check_both(aligned, draw(rng, structure, aligned), rng)


@pytest.mark.parametrize("size", [64, 128])
@pytest.mark.parametrize("poisoned", [False, True])
def test_the_gradient_of_a_large_bias_that_the_batch_shares(aligned, size, poisoned, request):
    if not poisoned:
        request.getfixturevalue("clean")
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng, replace(HALF, head_size=size, value_size=size))
    bias = normal(rng, case.q.shape[1], case.q.shape[2], case.k.shape[2], dtype=torch.bfloat16)
    bias[..., 70] = -torch.inf
    for band in ({}, {"causal": True, "q_range": (5, -1 + case.q.shape[2])})[aligned.interpreted :]:
        check_gradients(aligned, case.with_options(bias=bias, **band), rng, wanted=["bias"])


@pytest.mark.parametrize("rule", ["mask", "bias", "k_range"])
def test_a_hidden_nan_in_an_inner_tile_does_not_spread(aligned, rule):
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng)
    seen = torch.arange(case.k.shape[2]).expand(case.q.shape[2], -1) != 70
    bias = torch.where(seen, 0, -torch.inf).bfloat16()
    option = {"mask": seen, "bias": bias, "k_range": (None, 70)}[rule]
    check_both(aligned, case.with_options(**{rule: option}), rng)


@pytest.mark.parametrize("size", [2.0**8, 2.0**40])
def test_huge_scores_keep_their_weights(aligned, size):
    """Equal scores, whose exponents a fused multiply-add would leave far from 0."""
    length = 128 if aligned.interpreted else 512
    q = aligned.tensor(torch.full((1, 1, length, 64), 1.1 * size), torch.bfloat16)
    v = torch.ones_like(q, requires_grad=True)
    out = aligned.attention(q, q, v, scale=0.1)
    assert_close(out, v, rtol=0, atol=0)
    assert_close(torch.autograd.grad(out, v, v)[0], v, rtol=0, atol=0)


@pytest.mark.usefixtures("clean")
def test_the_least_float_as_a_bias_stays_on_the_quick_path(aligned):
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng)
    bias = torch.zeros(case.q.shape[2], case.k.shape[2], dtype=torch.bfloat16)
    bias[:, :130] = bias[:9] = torch.finfo(torch.bfloat16).min
    check_forward(aligned, case.with_options(bias=bias), rng)
    check_gradients(aligned, case.with_options(bias=bias), rng, sources=["out"])


def test_a_nan_stays_in_its_sequence_of_a_pack(aligned):
    x = aligned.tensor(torch.ones(300, 1, 64), torch.bfloat16)
    x[100] = torch.nan
    out = aligned.varlen_attention(x.requires_grad_(), x, x, [0, 100, 200, 300])
    for result in out, torch.autograd.grad(out, x, torch.ones_like(out))[0]:
        assert (
            result.isnan().any(-1).flatten().tolist()
            == [False] * 100 + [True] * 100 + [False] * 100
        )


def test_tiles_that_a_mask_hides_are_skipped_without_loss(aligned):
    rng = np.random.default_rng(0)
    case = long_case(aligned, rng)
    rows, columns = (torch.arange(x.shape[2]) // 66 for x in (case.q, case.k))
    check_both(aligned, case.with_options(mask=rows[:, None] + 1 == columns), rng)


def test_gradients_of_a_head_too_wide_to_hold(aligned):
    rng = np.random.default_rng(0)
    case = plain_case(rng, replace(HALF, head_size=576, value_size=512), Sizes(1, 1, 2, 20, 40))
    check_both(aligned, case.with_options(causal=True), rng)


@pytest.mark.usefixtures("gpu")
def test_results_have_the_same_bits_whoever_takes_which_job(aligned):
    q, k, v = (
        torch.randn(3, 16, 2000, 128, device="cuda").bfloat16().requires_grad_() for _ in "qkv"
    )

    def results():
        out = aligned.attention(q, k, v, causal=True)
        return out, *torch.autograd.grad(out, (q, k, v), out)

    first = results()
    for _ in range(10):
        assert_close(results(), first, rtol=0, atol=0)


@pytest.mark.usefixtures("clean")
def test_rows_past_a_packs_last_offset_have_no_slope_to_read(aligned):
    x = aligned.tensor(torch.ones(300, 1, 64), torch.bfloat16)
    slopes = aligned.tensor([[0.1], [0.2], [torch.nan]])[:2]
    out = aligned.varlen_attention(x, x, x, [0, 100, 200], alibi_slopes=slopes)
    assert_close(out, x * (torch.arange(300, device=x.device) < 200)[:, None, None])


def test_a_finite_float64_bias_or_sink_stays_finite(aligned):
    x, extreme = aligned.tensor(torch.ones(2, 16)), torch.finfo(torch.float64).max
    assert_close(aligned.attention(x, x, x, bias=aligned.tensor(-extreme, torch.float64)), x)
    assert_close(aligned.attention(x, x, x, sinks=extreme), 0 * x)


def test_queries_with_no_heads_give_gradients_of_zero(aligned):
    q, k = (aligned.tensor(torch.ones(heads, 3, 16)).requires_grad_() for heads in (0, 1))
    assert not torch.autograd.grad(aligned.attention(q, k, k).sum(), (q, k))[1].any()


@pytest.mark.parametrize("signs", [1, -1])
@pytest.mark.parametrize("queries", [1, 128])
def test_a_float16_score_gradient_beyond_65504_leaves_dq_and_dk_finite(aligned, signs, queries):
    q = aligned.tensor(torch.full((queries, 64), 2.0**-14), torch.float16).requires_grad_()
    k = aligned.tensor([[2.0**-7] * 64, [signs * 2.0**-8] * 64], torch.float16).requires_grad_()
    v = aligned.tensor([[100.0] * 64, [-100.0] * 64], torch.float16)
    found = torch.autograd.grad(aligned.attention(q, k, v), (q, k), v[[0] * queries])
    exact = (q.double() @ k.double().T / 8).softmax(-1) @ v.double()
    expected = torch.autograd.grad(exact, (q, k), v[[0] * queries].double())
    assert_close(found, expected, rtol=4e-3, atol=0)


def test_behind_a_hopper_kernel_only_the_flagged_heads_are_computed(aligned, monkeypatch):
    """The stand-in for that kernel writes zeros, and flags the last of the four KV heads."""

    def stand_in(sources, *arrays):
        *_, results, signals = arrays
        for x in results[:1] if isinstance(results, Outputs) else results[:3]:
            if x is not None:
                x.zero_()
        signals[0] = signals[1 + schedule.COUNTERS.value + 3] = 1

    q, k, v, d_out = (
        aligned.tensor(torch.randn(2, heads, 70, 16), torch.bfloat16) for heads in (4, 2, 2, 4)
    )

    def results():
        monkeypatch.setattr("tilewise.arrays.plans._plans", {})
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = aligned.attention(*leaves, causal=True)
        return [x.view(4, -1) for x in (out, *torch.autograd.grad(out, leaves, d_out))]

    whole = results()
    monkeypatch.setattr(hopper, "applies", lambda *_: True)
    monkeypatch.setattr(hopper, "choose", lambda *_: stand_in)
    for found, expected in zip(results(), whole, strict=True):
        assert_close(found[3], expected[3], rtol=0.02, atol=0.02)
        assert not found[:3].any()
