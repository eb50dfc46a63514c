"""Caches that store less than they are given: one row for key and value, or a narrower float."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise


def draw(backend, *shape):
    return backend.tensor(torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))))


def dense(q, k, v):
    return torch.from_numpy(
        tilewise.reference.dense(*(x.float().cpu() for x in (q, k, v)), causal=True)[0]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_cache_under_float32_rounds_only_keys_and_values(backend, dtype):
    q, (k, v) = draw(backend, 1, 4, 41, 24), draw(backend, 2, 1, 2, 41, 24)
    caches = backend.tensor(torch.full((2, 1, 2, 48, 24), torch.nan), dtype)
    outs = [
        backend.cached_attention(
            q[:, :, rows], *caches, rows.start, k_new=k[:, :, rows], v_new=v[:, :, rows]
        )
        for rows in (slice(0, 40), slice(40, 41))
    ]
    assert caches[:, :, :, :41].equal(torch.stack([k, v]).to(dtype))
    assert_close(
        torch.cat(outs, 2).cpu(), dense(q, k.to(dtype), v.to(dtype)).float(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
def test_a_latent_cache_takes_keys_alone(backend, dtype):
    q, k = draw(backend, 2, 4, 5, 24), draw(backend, 2, 1, 5, 24)
    k[..., -1] *= 4  # so that a scale from the values alone would be another
    cache, scale = (
        backend.tensor(torch.zeros(2, 1, 8, 24), dtype),
        backend.tensor(torch.ones(2, 1, 8)),
    )
    scales = {"k_scale": scale, "v_scale": scale} if dtype == torch.int8 else {}
    out = backend.cached_attention(q, cache, cache[..., :16], 0, k_new=k, **scales)
    stored = (cache * scale[..., None])[:, :, :5]
    assert_close(stored, k, atol=0.05 if scales else 0, rtol=0)
    assert_close(out.cpu().double(), dense(q, stored, stored[..., :16]), atol=1e-5, rtol=0)


def test_a_latent_append_compiles():
    def decode(q, cache, k):
        return tilewise.cached_attention(q, cache, cache[..., :4], 2, k_new=k)

    q, k, before = torch.randn(1, 8), torch.randn(1, 8), torch.randn(4, 8)
    eager, compiled = before.clone(), before.clone()
    out = torch.compile(decode, backend="aot_eager", fullgraph=True)(q, compiled, k)
    assert_close((out, compiled), (decode(q, eager, k), eager))
    assert eager[2].equal(k[0])


def test_new_keys_may_lie_in_the_latent_cache():
    cache = np.arange(32.0).reshape(4, 8)
    tilewise.cached_attention(np.zeros((2, 8)), cache, cache[:, :4], 1, k_new=cache[:2])
    assert cache[:, 0].tolist() == [0, 0, 8, 24]


@pytest.mark.parametrize(
    ("message", "values", "scales"),
    [
        ("together", lambda cache: cache[:, :4].copy(), "same"),
        ("together", lambda cache: cache[:, 4:], "same"),
        ("together", lambda cache: cache[::-1, :4], "same"),
        ("together", lambda cache: cache[:, ::2], "same"),
        ("one and the same", lambda cache: cache[:, :4], "two"),
        ("one and the same", lambda cache: cache[:, :4], "number"),
    ],
)
def test_keys_alone_are_refused_where_the_values_would_be_lost(message, values, scales):
    cache, scale, x = np.zeros((4, 8), np.int8), np.ones(4, np.float32), np.ones((1, 8), np.float32)
    v_scale = {"same": scale, "two": scale.copy(), "number": 1.0}[scales]
    with pytest.raises(ValueError, match=message):
        tilewise.cached_attention(
            x, cache, values(cache), 0, k_new=x, k_scale=scale, v_scale=v_scale
        )
    assert not cache.any()


def test_a_latent_append_refuses_two_different_numbers_as_scales():
    cache, x = np.zeros((4, 8), np.int8), np.ones((1, 8), np.float32)
    with pytest.raises(ValueError, match="k_scale and v_scale must be equal"):
        tilewise.cached_attention(x, cache, cache[:, :4], 0, k_new=x, k_scale=0.1, v_scale=0.2)
