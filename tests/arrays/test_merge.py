"""`tilewise.merge` in all three frameworks."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.arrays.samples import qkv, randn, with_gradients
from tests.behaviour.backend import as_numpy

CONVERSIONS = {"numpy": as_numpy, "torch": lambda x: x, "jax": lambda x: jnp.asarray(as_numpy(x))}


@pytest.fixture(params=CONVERSIONS)
def convert(request):
    with jax.enable_x64():
        yield CONVERSIONS[request.param]


def whole(q, k, v, **options):
    return tilewise.attention(q, k, v, causal=True, q_offset=-1, return_lse=True, **options)


def in_parts(q, k, v, lse_base=math.e):
    """The first query sees nothing at all, and no query sees the last part."""
    parts = [whole(q, k, v, k_range=keys, lse_base=lse_base) for keys in ((0, 2), (2, 5), (5, 7))]
    return tilewise.merge(*zip(*parts, strict=True), lse_base=lse_base)


@pytest.mark.parametrize("lse_base", [math.e, 2])
def test_the_parts_give_the_whole(convert, lse_base):
    inputs = [convert(x) for x in qkv()]
    for ours, theirs in zip(
        in_parts(*inputs, lse_base), whole(*inputs, lse_base=lse_base), strict=True
    ):
        assert type(ours) is type(theirs)
        np.testing.assert_allclose(ours, theirs, rtol=1e-13, atol=1e-13)


def test_an_empty_part_may_hold_anything_and_huge_lses_do_not_overflow(convert):
    outs = [convert(torch.tensor([[x]])) for x in (math.nan, 1.0, 3.0)]
    out, lse = tilewise.merge(outs, [convert(torch.tensor([x])) for x in (-math.inf, 1e30, 1e30)])
    assert (out.item(), lse.item()) == (2.0, pytest.approx(1e30))


def test_a_nan_lse_shows(convert):
    outs = [convert(torch.ones(1, 1))] * 2
    out, lse = tilewise.merge(outs, [convert(torch.tensor([x])) for x in (0.0, math.nan)])
    assert math.isnan(out.item()) and math.isnan(lse.item())


def test_half_precision_parts_are_summed_in_float32(convert):
    outs = [convert(torch.tensor([[x]], dtype=torch.bfloat16)) for x in (1024.0, 4.0, -1024.0, 4.0)]
    out, lse = tilewise.merge(outs, [convert(torch.zeros(1))] * 4)
    assert (out.dtype, float(out[0, 0])) == (outs[0].dtype, 2.0)
    assert lse.dtype == convert(torch.zeros(1)).dtype


def test_parts_of_other_shapes_are_refused(convert):
    out, lse = convert(torch.ones(3, 2)), convert(torch.ones(3))
    with pytest.raises(ValueError, match="part 1"):
        tilewise.merge([out, out], [lse, lse[:1]])


def test_gradcheck():
    parts = [randn(*shape, grad=True) for shape in ((3, 2), (3, 2), (3,), (3,))]
    assert torch.autograd.gradcheck(lambda *x: tilewise.merge(x[:2], x[2:]), parts)


def test_the_gradients_are_those_of_the_whole_even_with_empty_parts():
    def finite(function):
        def results(*inputs):
            out, lse = function(*inputs)
            return out, lse[:, 1:]

        return results

    inputs = qkv(grad=True)
    expected = with_gradients(finite(whole), *inputs)
    assert_close(with_gradients(finite(in_parts), *inputs), expected)

    def loss(*inputs):
        return sum(jnp.sin(x).sum() for x in finite(in_parts)(*inputs))

    with jax.enable_x64():
        gradients = jax.jit(jax.grad(loss, (0, 1, 2)))(*map(CONVERSIONS["jax"], inputs))
    assert_close([torch.tensor(np.array(x)) for x in gradients], list(expected[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_rows_biased_by_the_least_float_merge_alike_in_both_bases(dtype):
    def merged(base):
        v = torch.tensor([[1.0], [3.0], [5.0], [9.0]], dtype=dtype)
        q, k = torch.zeros(1, 8, dtype=dtype), torch.zeros(2, 8, dtype=dtype)
        bias = torch.full((2, 2), torch.finfo(dtype).min, dtype=dtype, requires_grad=True)
        parts = [
            tilewise.attention(q, k, values, bias=biases, return_lse=True, lse_base=base)
            for values, biases in zip(v.split(2), bias, strict=True)
        ]
        out, lse = tilewise.merge(*zip(*parts, strict=True), lse_base=base)
        assert lse.isfinite().all()
        return out, *torch.autograd.grad(out.sum(), bias)

    assert merged(2)[0].item() == 4.5
    torch.testing.assert_close(merged(2), merged(math.e))
