import inspect
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import varlen

from tests.flash_attn.formula import assert_near, attend_each, draw, ints
from tilewise.torch import varlen_attn

Q, K = [0, 3, 3, 10], [0, 12, 14, 24]
LSE = varlen.AuxRequest(lse=True)


def inputs():
    return draw(10, 4, 16), draw(24, 2, 16), draw(24, 2, 16, seed=1)


def expected(q, k, v, used=(12, 2, 10), **options):
    keys = ([x[a : a + n] for a, n in zip(K, used, strict=False)] for x in (k, v))
    outs, lses = attend_each([q[a:b] for a, b in pairwise(Q)], *keys, **options)
    return torch.cat(outs), torch.cat(lses, 1)


def test_it_takes_every_argument_of_torchs():
    ours, theirs = (inspect.signature(f).parameters for f in (varlen_attn, varlen.varlen_attn))
    for mine, original in zip(ours.values(), theirs.values(), strict=False):
        assert (mine.name, mine.kind) == (original.name, original.kind)
        assert mine.default == original.default
    assert len(ours) >= len(theirs)


def test_the_results_have_the_shapes_of_torchs():
    x = draw(10, 4, 16)
    results = varlen_attn(x, x, x, ints(Q), ints(Q), 7, 7, return_aux=LSE)
    on_meta = (y.to("meta") for y in (x, x, x, ints(Q), ints(Q)))
    originals = varlen.varlen_attn(*on_meta, 7, 7, return_aux=LSE)
    assert [y.shape for y in results] == [y.shape for y in originals]


@pytest.mark.parametrize("used", [None, (5, 0, 8)])
@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (2, 0), (1, 3)])
def test_results_and_gradients_follow_the_formula(window, used):
    q, k, v = leaves = [x.requires_grad_() for x in inputs()]
    options = {"scale": 0.3, "window_size": window, "seqused_k": used and ints(used)}
    out, lse = varlen_attn(
        q, k, v, ints(Q), ints(K), 7, 12, return_aux=LSE, enable_gqa=True, **options
    )
    exact = expected(q, k, v, used or (12, 2, 10), softmax_scale=0.3, window_size=window)
    assert_near(out, exact[0])
    assert_near(lse, exact[1])
    gradients = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, exact[0]))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, 1e-4)


def test_pages_give_the_result_of_packed_keys():
    q, k, v = inputs()
    table = ints([[*range(start // 2, start // 2 + 5)] for start in K[:-1]])
    paging = {"block_table": table, "seqused_k": ints([9, 1, 10]), "enable_gqa": True}
    pages = (x.view(12, 2, 2, 16) for x in (k, v))
    out = varlen_attn(q, *pages, ints(Q), None, 7, 10, window_size=(-1, 0), **paging)
    assert_near(out, expected(q, k, v, (9, 1, 10), causal=True)[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"enable_gqa": False}, "enable_gqa=True"),
        ({"cu_seq_k": None}, "only with block_table"),
        ({"block_table": [[0]] * 3}, "needs seqused_k"),
        ({"seqused_k": [1, 1]}, r"shape \(3,\)"),
        ({"seqused_k": [13, 1, 1]}, "seqused_k must be from 0"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {"cu_seq_q": Q, "cu_seq_k": K, "max_q": 7, "max_k": 12, "enable_gqa": True}
    with pytest.raises(ValueError, match=message):
        varlen_attn(*inputs(), **arguments | change)
