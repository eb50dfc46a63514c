"""Each mask is written out here from xformers' documentation, one pair at a time."""

import math

import pytest
import torch

from tests.flash_attn.formula import DEVICE, assert_near, draw
from tilewise.xformers import memory_efficient_attention, ops
from tilewise.xformers.ops.fmha import attn_bias as masks

QUERIES, KEYS = [2, 0, 5], [4, 3, 5]
BLOCKS = masks.BlockDiagonalMask.from_seqlens(QUERIES, KEYS)
PADDED = {"q_seqlen": QUERIES, "kv_padding": 4, "kv_seqlen": [3, 1, 4]}


def formula(q, k, v, bias=0, scale=0.25):
    scores = torch.einsum("bi...d,bj...d->b...ij", q.double(), k.double()) * scale + bias
    return torch.einsum("b...ij,bj...d->bi...d", scores.softmax(-1).nan_to_num(), v.double())


def dense(sees, queries=(7,), keys=(12,), slots=None):
    """`sees(i, j, extra)` is asked within each block, which has `extra` more keys than queries."""
    blocks = [
        torch.tensor([j < m and sees(i, j, m - n) for i in range(n) for j in range(slots or m)])
        .view(n, slots or m)
        .float()
        for n, m in zip(queries, keys, strict=True)
    ]
    return torch.block_diag(*blocks).log().to(DEVICE)


def blocks(sees):
    return dense(sees, QUERIES, KEYS)


MASKS = [
    (masks.LowerTriangularMask(), dense(lambda i, j, _: j <= i)),
    (masks.LowerTriangularFromBottomRightMask(), dense(lambda i, j, e: j <= i + e)),
    (
        masks.LowerTriangularFromBottomRightMask().make_local_attention(3),
        dense(lambda i, j, e: 0 <= i + e - j < 3),
    ),
    (masks.LocalAttentionFromBottomRightMask(1, 2), dense(lambda i, j, e: -1 <= j - e - i <= 2)),
    (BLOCKS, blocks(lambda *_: True)),
    (BLOCKS.make_causal(), blocks(lambda i, j, _: j <= i)),
    (masks.BlockDiagonalCausalMask.from_seqlens(QUERIES, KEYS), blocks(lambda i, j, _: j <= i)),
    (BLOCKS.make_causal_from_bottomright(), blocks(lambda i, j, e: j <= i + e)),
    (BLOCKS.make_local_attention(2), blocks(lambda i, j, _: 0 <= i - j < 2)),
    (BLOCKS.make_local_attention_from_bottomright(2), blocks(lambda i, j, e: 0 <= i + e - j < 2)),
    (
        masks.BlockDiagonalPaddedKeysMask.from_seqlens(**PADDED),
        dense(lambda *_: True, QUERIES, [3, 1, 4], 4),
    ),
    (
        masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(**PADDED),
        dense(lambda i, j, e: j <= i + e, QUERIES, [3, 1, 4], 4),
    ),
]


@pytest.mark.parametrize(("mask", "bias"), MASKS, ids=[type(mask).__name__ for mask, _ in MASKS])
def test_a_mask_hides_what_its_documentation_says(mask, bias):
    q, k, v = draw(1, 7, 2, 16), draw(1, 12, 2, 16), draw(1, 12, 2, 16, seed=1)
    assert torch.equal(mask.materialize((3, 7, 12), device=DEVICE), bias.expand(3, -1, -1))
    for given in mask, mask.to(DEVICE):
        assert_near(memory_efficient_attention(q, k, v, given), formula(q, k, v, bias))


@pytest.mark.parametrize("heads", [(), (2,), (2, 3)], ids=["one head", "heads", "groups"])
@pytest.mark.parametrize("causal", [False, True])
def test_every_layout_has_the_formulas_result_and_gradients(heads, causal):
    stored = (*heads[:1], 1) if len(heads) == 2 else heads
    leaves = draw(2, 7, *heads, 16), *draw(2, 2, 12, *stored, 16), draw(2, *heads, 7, 12)
    q, k, v, bias = leaves = [x.requires_grad_() for x in leaves]
    k, v = (x.expand(2, 12, *heads, 16) for x in (k, v))
    given = ops.LowerTriangularMask().add_bias(bias) if causal else bias
    out = memory_efficient_attention(q, k, v, given, scale=0.4)
    exact = formula(q, k, v, bias + (MASKS[0][1] if causal else 0), 0.4)
    assert_near(out, exact)
    gradients = (torch.autograd.grad(x.square().sum(), leaves) for x in (out, exact))
    for ours, theirs in zip(*gradients, strict=True):
        assert_near(ours, theirs, 1e-4)


def test_each_head_of_expanded_keys_gets_its_own_gradient():
    q, k = draw(1, 7, 2, 3, 16), draw(1, 12, 2, 1, 16).expand(-1, -1, -1, 3, -1)
    assert_near(memory_efficient_attention(q, k, k), formula(q, k, k))
    k.requires_grad_()
    (ours,), (exact,) = (
        torch.autograd.grad(function(q, k, k).square().sum(), k)
        for function in (memory_efficient_attention, formula)
    )
    assert_near(ours, exact, 1e-4)


def test_a_padded_mask_describes_the_filled_slots_and_follows_their_growth():
    mask = masks.BlockDiagonalPaddedKeysMask.from_seqlens([3, 4], 6, [2, 5], None)
    keys = mask.k_seqinfo
    assert ([*keys.intervals()], keys.max_seqlen, keys.padding) == ([(0, 2), (6, 11)], 5, 6)
    keys.seqlen.add_(1)
    q, k = draw(1, 7, 2, 16), draw(1, 12, 2, 16)
    bias = dense(lambda *_: True, [3, 4], [3, 6], 6)
    assert_near(memory_efficient_attention(q, k, k, mask), formula(q, k, k, bias))


def test_lists_that_would_pair_the_wrong_sequences_are_refused():
    short, long, two = draw(1, 2, 16), draw(1, 4, 16), draw(2, 2, 16)
    for lists in ([short, long], [short, long], [long, short]), ([two, short], [short, two]):
        with pytest.raises(ValueError, match="same batch sizes"):
            masks.BlockDiagonalMask.from_tensor_lists_qkv(*lists)


def test_the_heads_of_a_group_may_have_keys_of_their_own():
    q, k, v = draw(3, 1, 7, 2, 3, 16)
    out = memory_efficient_attention(q, k, v, output_dtype=torch.float64)
    assert out.dtype == torch.float64
    assert_near(out, formula(q, k, v))


def test_dropout_zeroes_weights_and_scales_up_the_rest():
    zeros, identity = torch.zeros(40, 16, 16), torch.eye(16).expand(40, -1, -1)
    weights = memory_efficient_attention(zeros, zeros, identity, p=0.25) * 16 * 0.75
    assert_near(weights, weights.round())
    assert weights.max().round() == 1 and math.isclose(weights.mean(), 0.75, abs_tol=0.02)


@pytest.mark.parametrize("compiled", [False, True])
def test_crops_of_several_sizes_are_packed_attended_and_split(compiled):
    crops = [draw(2, 5, 3, 2, 16), draw(3, 4, 3, 2, 16)]
    mask, packed = ops.fmha.BlockDiagonalMask.from_tensor_list(crops)
    by_lengths = ops.fmha.BlockDiagonalMask.from_seqlens(torch.tensor([5, 5, 4, 4, 4]))
    assert [len(x) for x in by_lengths.split(packed)] == [1] * 5
    by_lengths._batch_sizes = [2, 3]  # as DINOv2 does

    def layer(x, mask):
        return mask.split(memory_efficient_attention(*ops.unbind(x, 2), attn_bias=mask))

    layer = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    for given in mask, by_lengths:
        for out, crop in zip(layer(packed, given), crops, strict=True):
            assert_near(out, formula(*crop.unbind(2)))


def test_queries_and_keys_of_unequal_lengths_are_packed_and_split():
    qs, ks = [draw(2, 3, 2, 16), draw(1, 4, 2, 16)], [draw(2, 6, 2, 16), draw(1, 2, 2, 16)]
    mask, q, k, v = masks.BlockDiagonalMask.from_tensor_lists_qkv(qs, ks, ks)
    outs = mask.split_queries(memory_efficient_attention(q, k, v, mask))
    for out, queries, keys in zip(outs, qs, mask.split_kv(k), strict=True):
        assert_near(out, formula(queries, keys, keys))


def test_the_indexing_functions_select_and_add_rows():
    x, rows = torch.arange(12.0).view(3, 2, 2), torch.tensor([2, 0])
    selected = ops.index_select_cat([x.flatten(1), x[0]], [rows, rows[1:]])
    assert selected.tolist() == [8, 9, 10, 11, 0, 1, 2, 3, 0, 1]
    scaling = torch.tensor([1.0, 10.0], requires_grad=True)
    out = ops.scaled_index_add(x, rows, torch.ones(2, 2, 2), scaling, alpha=2)
    assert out is x and x[:, 0].tolist() == [[2, 21], [4, 5], [10, 29]]
    assert torch.autograd.grad(out.sum(), scaling)[0].tolist() == [8, 8]


@pytest.mark.parametrize(
    ("q", "k", "options", "error", "message"),
    [
        ((7, 16), (12, 16), {}, ValueError, "3, 4 or 5 axes"),
        ((2, 7, 16), (1, 12, 16), {}, ValueError, "same batch size"),
        ((1, 7, 4, 16), (1, 12, 2, 16), {}, ValueError, "and heads"),
        ((1, 8, 16), (1, 12, 16), {"attn_bias": BLOCKS}, ValueError, "query must .* 7 rows"),
        ((1, 7, 16), (1, 13, 16), {"attn_bias": BLOCKS}, ValueError, "key must .* 12 rows"),
        ((2, 7, 16), (2, 12, 16), {"attn_bias": BLOCKS}, ValueError, "batch size of 1"),
        ((1, 7, 16), (1, 12, 16), {"attn_bias": MASKS[-1][0], "p": 0.1}, ValueError, "p must be 0"),
        ((1, 7, 16), (1, 12, 16), {"attn_bias": masks.AttentionBias()}, TypeError, "attn_bias"),
        ((2, 7, 2, 16), (2, 7, 2, 16), {"attn_bias": draw(2, 7, 7)}, ValueError, "2, 2, 7, 7"),
    ],
)
def test_bad_arguments_are_named(q, k, options, error, message):
    with pytest.raises(error, match=message):
        memory_efficient_attention(draw(*q), draw(*k), draw(*k), **options)
