"""Memory grows with the length and not with its square, and is given back."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewise
from tests.cpu.fresh import in_fresh_process, status
from tilewise.reference import dense

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's /proc")

MIB = 2**20
THREADS = 2
SCRATCH = THREADS * 4 * MIB


def peak_of(function):
    """The function's result, and how far resident memory rose while it ran."""
    tilewise.set_num_threads(THREADS)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = status("VmRSS")
    return function(), status("VmHWM") - before


def uniform(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@in_fresh_process
def test_a_million_tokens_with_a_window():
    x, options = uniform(10**6, 64), {"causal": True, "window": 256}
    tilewise.attention(x[:999], x[:999], x[:999], **options)
    out, peak = peak_of(lambda: tilewise.attention(x, x, x, **options))
    assert peak < out.nbytes + 2 * x.nbytes + SCRATCH
    assert_allclose(out[-99:], dense(x[-99:], x[-400:], x[-400:], **options)[0], atol=2e-6)


@in_fresh_process
def test_a_mask_and_a_bias_are_never_expanded():
    q, k = uniform(4, 4096, 16), uniform(1, 4096, 16)
    mask, bias = np.tri(4096, dtype=bool), uniform(4096)
    tilewise.attention(q[:, :99], k, k, mask=mask[:99], bias=bias)
    out, peak = peak_of(lambda: tilewise.attention(q, k, k, mask=mask, bias=bias))
    assert peak < out.nbytes + 2 * k.nbytes + mask.size / 8 + SCRATCH


@in_fresh_process
def test_a_mask_beside_a_window_is_read_only_within_it():
    x, flags = uniform(2**17, 16), uniform(2**18) < 0.9
    mask = np.lib.stride_tricks.sliding_window_view(flags, 2**17)[: 2**17]  # 16 GiB, if compact
    options = {"causal": True, "window": 64}
    tilewise.attention(x[:99], x[:99], x[:99], mask=mask[:99, :99], **options)
    out, peak = peak_of(lambda: tilewise.attention(x, x, x, mask=mask, **options))
    assert peak < out.nbytes + 2 * SCRATCH
    expected, _ = dense(x[-99:], x[-400:], x[-400:], mask=mask[-99:, -400:], **options)
    assert_allclose(out[-99:], expected, atol=2e-6)


@in_fresh_process
def test_a_million_tokens_of_documents():
    """A search that visited every pair would take minutes."""
    x, document = uniform(2**20, 16), np.arange(2**20) // 100

    def same_document(b, h, q_idx, kv_idx):
        return tilewise.lookup(document, q_idx) == tilewise.lookup(document, kv_idx)

    tilewise.attention(x[:99], x[:99], x[:99], mask_mod=same_document)
    out, peak = peak_of(lambda: tilewise.attention(x, x, x, mask_mod=same_document))
    assert peak < out.nbytes + 2 * SCRATCH
    for part in np.s_[:100], np.s_[500_000:500_100], np.s_[-76:]:
        assert_allclose(out[part], dense(x[part], x[part], x[part])[0], atol=2e-6)


@in_fresh_process
def test_a_relative_table_trains_on_32768_tokens_in_linear_memory():
    import torch

    table = torch.randn(257, requires_grad=True)

    def relative(score, b, h, q_idx, kv_idx):
        return score + table[(kv_idx - q_idx).clip(-128, 128) + 128]

    def step(x):
        tilewise.attention(x, x, x, causal=True, score_mod=relative).square().sum().backward()

    short, long = (torch.randn(n, 8, requires_grad=True) for n in (99, 32768))
    step(short)
    _, peak = peak_of(lambda: step(long))
    assert peak < 32 * MIB
    assert table.grad[:129].all() and not table.grad[129:].any()


@in_fresh_process
def test_a_quantised_cache_is_read_in_place():
    q, cache = uniform(1, 8, 1, 64), np.ones((1, 2, 2**18, 64), np.int8)
    scales = {"k_scale": 0.5, "v_scale": 0.25}
    tilewise.cached_attention(q, cache, cache, 5000, **scales)
    out, peak = peak_of(lambda: tilewise.cached_attention(q, cache, cache, 2**18, **scales))
    assert peak < SCRATCH
    assert_allclose(out, 0.25, rtol=1e-5)


@in_fresh_process
def test_training_on_32768_tokens_needs_under_256_mib():
    import torch

    def step(arrays):
        tilewise.attention(*arrays, causal=True, dropout=0.1).sum().backward()

    short, long = ([torch.randn(2, n, 64, requires_grad=True) for _ in "qkv"] for n in (99, 32768))
    step(short)
    _, peak = peak_of(lambda: step(long))
    assert peak < 256 * MIB
    assert all(x.grad.isfinite().all() for x in long)


@in_fresh_process
def test_a_jvp_and_a_gradient_penalty_on_32768_tokens_need_under_512_mib():
    """The window only saves time. A deep run, with TILEWISE_TEST_DEPTH, has none."""
    import torch

    def attend(*arrays):
        window = None if "TILEWISE_TEST_DEPTH" in os.environ else 512
        return tilewise.attention(*arrays, causal=True, window=window)

    def jvp(arrays):
        return torch.func.jvp(attend, arrays, arrays[::-1])[1]

    def penalty(arrays):
        gradients = torch.autograd.grad(attend(*arrays).square().sum(), arrays, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in gradients), arrays)[0]

    short, long = ((*torch.randn(3, 2, n, 64, requires_grad=True),) for n in (99, 32768))
    for step in jvp, penalty:
        step(short)
        result, peak = peak_of(lambda step=step: step(long))
        assert peak < 512 * MIB
        assert result.isfinite().all()


@in_fresh_process
def test_calls_with_changing_lengths_leak_no_memory_and_no_thread():
    """TILEWISE_TEST_DEPTH=25 makes it 100,000 calls."""
    tilewise.set_num_threads(THREADS)
    rng, x = np.random.default_rng(0), uniform(2, 300, 64)

    def footprint_after(calls):
        for queries, keys in (rng.integers(1, 300, size=2) for _ in range(calls)):
            tilewise.attention(x[:, :queries], x[:, :keys], x[:, :keys], causal=True)
        return status("VmRSS"), status("Threads")

    before = footprint_after(1000)
    after = footprint_after(4000 * int(os.environ.get("TILEWISE_TEST_DEPTH", "1")))
    assert after[0] - before[0] < 2 * MIB
    assert after[1] == before[1]
