import itertools

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.behaviour.accuracy import check_gradients
from tests.behaviour.cases import DIFFERENTIABLE
from tests.behaviour.draw import (
    STRUCTURES,
    Sizes,
    Structure,
    dense_case,
    normal,
    packed_case,
    plain_case,
)
from tests.behaviour.unfused import unfused

TINY = Sizes(1, 1, 2, 6, 11)


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_any_mix_of_options_sizes_and_strides(backend, structure):
    for rng in backend.generators(12, "gradients", structure):
        check_gradients(backend, dense_case(rng, structure, backend), rng)


@pytest.mark.parametrize("structure", STRUCTURES[::2], ids=str)
def test_any_packed_batch(backend, structure):
    for rng in backend.generators(8, "packed gradients", structure):
        check_gradients(backend, packed_case(rng, structure, backend), rng)


@pytest.mark.parametrize("kept", list(itertools.product([0, 1], repeat=4)), ids=str)
def test_the_bias_gradient_is_summed_over_each_set_of_broadcast_axes(backend, kept):
    rng = np.random.default_rng(0)
    sizes = Sizes(2, 1, 2, 5, 9) if backend.interpreted else Sizes(2, 2, 2, 70, 110)
    pairs = (sizes.batch, sizes.kv_heads * sizes.group, sizes.queries, sizes.keys)
    bias = normal(rng, *np.where(kept, pairs, 1), dtype=backend.widest)
    case = plain_case(rng, Structure(backend.widest), sizes)
    check_gradients(backend, case.with_options(bias=bias, causal=True), rng)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_one_gradient_alone(backend, name):
    rng = np.random.default_rng(0)
    check_gradients(backend, learned_case(rng, backend.widest), rng, wanted=[name])


@pytest.mark.parametrize("source", ["out", "lse"])
@pytest.mark.parametrize("lse_base", [np.e, 2])
def test_gradients_from_one_result_alone(backend, source, lse_base):
    rng = np.random.default_rng(0)
    case = learned_case(rng, backend.widest).with_options(lse_base=lse_base)
    check_gradients(backend, case, rng, sources=[source])


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_gradients_with_a_scale_of_zero_or_below(backend, scale):
    rng = np.random.default_rng(0)
    check_gradients(backend, learned_case(rng, backend.widest).with_options(scale=scale), rng)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_gradients_with_a_length_of_zero(backend, queries, keys):
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(backend.widest), Sizes(2, 1, 2, queries, keys))
    check_gradients(backend, case.with_options(sinks=normal(rng, 2, dtype=backend.widest)), rng)


def test_one_long_sequence_with_one_kv_head(backend):
    rng = np.random.default_rng(0)
    length = 130 if backend.interpreted else 1400
    case = plain_case(rng, Structure(backend.widest), Sizes(1, 1, 1, length, length))
    check_gradients(backend, case.with_options(causal=True), rng)


@pytest.mark.parametrize(("queries", "keys"), [(300, 16_000), (16_000, 300)])
def test_rounding_does_not_pile_up_over_many_rows(backend, queries, keys):
    if backend.interpreted:
        pytest.skip("the interpreter would take minutes")
    rng = np.random.default_rng(0)
    case = plain_case(rng, Structure(torch.float32, 64, 64), Sizes(1, 1, 1, queries, keys))
    check_gradients(backend, case, rng)


def test_the_slopes_gradient_has_at_most_three_times_the_error_of_unfused_torch(backend):
    """One number's error is a matter of luck, so this takes many heads, and adds no allowance."""
    rng, heads = np.random.default_rng(0), 12 if backend.interpreted else 64
    case = plain_case(rng, Structure(torch.float32), Sizes(1, heads, 1, 15, 60))
    slopes, upstream = torch.linspace(0.01, 0.1, heads), normal(rng, *case.q.shape).float()

    def gradient(function, dtype, device="cpu"):
        q, k, v, leaf = (x.to(device, dtype, copy=True) for x in (case.q, case.k, case.v, slopes))
        out, _ = function(q, k, v, alibi_slopes=leaf.requires_grad_(), q_offset=99, return_lse=True)
        return torch.autograd.grad(out, leaf, upstream.to(out))[0].cpu()

    exact = gradient(unfused, torch.float64)
    error = (gradient(backend.attention, torch.float32, backend.device) - exact).norm()
    assert error <= 3 * (gradient(unfused, torch.float32) - exact).norm()


def test_gradients_have_the_same_bits_from_run_to_run(backend):
    sizes = Sizes(2, 1, 2, 9, 70) if backend.interpreted else Sizes(3, 1, 2, 300, 700)
    case = learned_case(np.random.default_rng(0), backend.widest, sizes)

    def gradients():
        leaves = {
            name: backend.tensor(x, x.dtype).requires_grad_() for name, x in case.arguments.items()
        }
        return torch.autograd.grad(
            backend.attention(**leaves).square().sum(), list(leaves.values())
        )

    first = gradients()
    for _ in range(1 if backend.interpreted else 4):
        assert_close(gradients(), first, rtol=0, atol=0)


def test_finite_differences_agree_in_float64():
    case = learned_case(np.random.default_rng(0), torch.float64)

    def call(*tensors):
        arguments = dict(zip(case.arguments, tensors, strict=True))
        return tilewise.attention(**arguments, causal=True, window=4, return_lse=True)

    leaves = [x.requires_grad_() for x in case.arguments.values()]
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)


def learned_case(rng, dtype, sizes=TINY):
    """A case with every tensor that can have a gradient."""
    heads = sizes.kv_heads * sizes.group
    return plain_case(rng, Structure(dtype), sizes).with_options(
        bias=normal(rng, sizes.queries, sizes.keys, dtype=dtype),
        sinks=normal(rng, heads, dtype=dtype),
        alibi_slopes=normal(rng, heads, dtype=dtype).abs() / 8,
    )
