"""Inputs on which address arithmetic is known to go wrong, each with its right value."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.draw import normal


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "head", "token"])
def test_offsets_do_not_wrap_at_2_to_the_31(backend, axis):
    shape = [1, 1, 2, 8]
    shape[axis] = 3
    compact = backend.tensor(normal(np.random.default_rng(0), *shape), torch.bfloat16)
    strides = list(compact.stride())
    strides[axis] = 2**30
    untouched = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=backend.device)
    view = untouched.as_strided(shape, strides).copy_(compact)

    def results(x):
        x = x.detach().requires_grad_()
        out = backend.attention(x, x, x)
        return out, torch.autograd.grad(out.sum(), x)

    assert_close(results(view), results(compact), rtol=0, atol=0)


def gradients(out, *leaves):
    """Frees some NaN first, for a gradient that is never written to be allocated over."""
    junk = [torch.full_like(x, torch.nan) for x in leaves * 4]
    del junk
    return torch.autograd.grad(out, leaves, torch.ones_like(out))


def test_empty_sequences_in_a_pack(backend):
    q, k, v = (backend.tensor(torch.ones(n, 8)).requires_grad_() for n in (2, 3, 3))
    out = backend.varlen_attention(q, k, v, [0, 0, 2], [0, 3, 3])
    for x in out, *gradients(out, q, k, v):
        assert_close(x, torch.zeros_like(x), rtol=0, atol=0)


def test_rows_past_the_last_offset(backend):
    x = backend.tensor(normal(np.random.default_rng(0), 3, 4, 8))
    x[:, 3] = torch.nan
    q, k, v = (part.clone().requires_grad_() for part in x)
    out = backend.varlen_attention(q, k, v, [0, 3])
    for result in out, *gradients(out, q, k, v):
        assert result[:3].isfinite().all()
        assert not result[3].any()


@pytest.mark.parametrize("offsets", [[0, 5, 3], [0, 3, 2], [0, 2, 5], [-1, 2, 4], []], ids=str)
def test_offsets_that_fall_or_pass_the_end(backend, offsets):
    x = backend.tensor(torch.ones(4, 8))
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        backend.varlen_attention(x, x, x, offsets)
    with pytest.raises(ValueError, match="cu_seqlens_k"):
        backend.varlen_attention(x, x, x, [0, 2, 4], offsets)


def test_more_than_65535_sequences_or_heads(backend):
    if backend.interpreted:
        pytest.skip("the interpreter has no limit on a grid's axes, and would take minutes")
    for shape in (65536, 1, 1, 8), (1, 65536, 1, 8):
        x = backend.tensor(torch.ones(shape))
        v = x.clone().requires_grad_()
        out = backend.attention(x, x, v)
        assert_close(out, x)
        assert_close(gradients(out, v)[0], x)
