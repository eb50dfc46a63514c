"""Backward tasks that share a gradient: chains of panels, split keys and a broadcast bias."""

import numpy as np
import pytest
import torch

import tilewise
from tests.behaviour.accuracy import check_gradients
from tests.behaviour.backend import Backend
from tests.behaviour.draw import Sizes, Structure, normal, plain_case

CPU = Backend("cpu", "cpu")


@pytest.fixture(params=[1, 5])
def threads(request):
    tilewise.set_num_threads(request.param)
    yield
    tilewise.set_num_threads(None)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(("queries", "keys"), [(3, 2500), (90, 5000)])
def test_split_keys_give_whole_gradients(threads, dtype, queries, keys):
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(dtype), Sizes(2, 1, 2, queries, keys))
    wide = torch.promote_types(dtype, torch.float32)
    learned = {"sinks": normal(rng, 2, dtype=wide), "bias": normal(rng, keys, dtype=wide)}
    slopes = torch.tensor([1e-3, 2e-3], dtype=wide)
    check_gradients(CPU, case.with_options(causal=True, alibi_slopes=slopes, **learned), rng)


def test_sequences_with_different_padding_share_one_bias(threads):
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(torch.float64), Sizes(3, 1, 7, 150, 1100))
    ranges = {"q_range": ([0, 9, 70], None), "k_range": ([0, 600, 0], [300, 1100, 1100])}
    check_gradients(
        CPU, case.with_options(bias=normal(rng, 150, 1100, dtype=torch.float64), **ranges), rng
    )


def gradients(q, k, v, **options):
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    out = tilewise.attention(*leaves, **options)
    return torch.autograd.grad(out, leaves, torch.ones_like(out))


def test_a_score_that_overflows_spoils_the_gradients_too():
    """A loss scaler has to see it, in order to skip the step."""
    q, k = torch.ones(2, 8, dtype=torch.float16), torch.ones(3, 8, dtype=torch.float16)
    q[0, 0] = torch.inf
    assert all(x.isnan().any() for x in gradients(q, k, k))


@pytest.mark.parametrize("junk", [torch.nan, torch.inf])
@pytest.mark.parametrize("sinks", [None, 0.0])
def test_a_query_that_the_mask_hides_may_hold_anything(junk, sinks):
    q, k = torch.ones(2, 8), torch.arange(24.0).reshape(3, 8) / 24
    options = {"mask": torch.tensor([[True], [False]]), "sinks": sinks}
    expected = gradients(q, k, k, **options)
    q[1] = junk
    torch.testing.assert_close(gradients(q, k, k, **options), expected, rtol=0, atol=0)


def test_keys_that_no_head_reads_have_zero_gradients():
    k = torch.ones(1, 5, 8)
    torch.full_like(k, torch.nan)  # leaves junk for the next allocation
    assert not any(x.any() for x in gradients(torch.ones(0, 4, 8), k, k))


def test_a_call_leaves_its_tensors_resizable():
    x, lens = torch.ones(1, 1, 4, 8), torch.tensor([3])
    tilewise.cached_attention(x, x, x, lens)
    assert lens.resize_(100).shape == (100,)


def test_a_key_that_has_all_the_weight_passes_on_only_the_gradient_of_lse():
    q, k, v = (torch.randn(2, 40, 64, requires_grad=True) for _ in "qkv")
    out, lse = tilewise.attention(q, k, v, causal=True, window=1, return_lse=True)
    d_out = torch.randn_like(out)
    assert not any(x.any() for x in torch.autograd.grad(out, (q, k), d_out, retain_graph=True))
    (d_q,) = torch.autograd.grad((out, lse), q, (d_out, torch.ones_like(lse)), retain_graph=True)
    assert torch.equal(d_q, k / 8)
    assert torch.autograd.grad(out, q, d_out * torch.nan)[0].isnan().all()


def test_arrays_with_no_heads_give_empty_results():
    x = torch.ones(0, 4, 8)
    assert [gradient.shape for gradient in gradients(x, x, x)] == [x.shape] * 3
