"""A repeated call on q, k and v alone takes a short way, which must change nothing."""

import numpy as np
import pytest
import torch

import tilewise
from tilewise.arrays import passes


@pytest.fixture(params=[np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def qkv(request):
    return [request.param(x) for x in np.random.default_rng(0).standard_normal((3, 1, 2, 20, 16))]


def test_it_skips_the_general_way_and_gives_the_same_bits(qkv, monkeypatch):
    expected, _ = tilewise.attention(*qkv, causal=True, return_lse=True)
    monkeypatch.delattr(passes, "forward")
    first, second = (tilewise.attention(*qkv, causal=True) for _ in range(2))
    assert (first == expected).all() and (second == expected).all()
    assert not np.shares_memory(np.asarray(first), np.asarray(second))


def test_it_notices_lengths_that_were_changed_in_place(qkv):
    lens = qkv[0][0, 0, 0, :1] * 0
    lens = lens.long() if torch.is_tensor(lens) else lens.astype(int)
    for length in (20, 7):
        lens[0] = length
        expected, _ = tilewise.cached_attention(*qkv, length, return_lse=True)
        assert (tilewise.cached_attention(*qkv, lens) == expected).all()
    lens[0] = 21
    with pytest.raises(ValueError, match="cache_lens"):
        tilewise.cached_attention(*qkv, lens)


def test_it_gives_way_to_gradients_and_autocast():
    x = torch.ones(1, 2, 20, 16)
    tilewise.attention(x, x, x)
    with torch.autocast("cpu"):
        assert tilewise.attention(x, x, x).dtype == torch.bfloat16
    assert tilewise.attention(x, x, x.clone().requires_grad_()).grad_fn is not None
