import math

import pytest
import torch
from torch.nn.attention import flex_attention as original
from torch.testing import assert_close

from tests.behaviour.unfused import unfused
from tilewise import flex_attention as flex
from tilewise.cli.bench.rules import NAMED_RULES

LISTS = [
    f"{kind}{side}_{part}"
    for kind in ("", "full_")
    for side in ("kv", "q")
    for part in ("num_blocks", "indices")
]
SECONDS = 1.7e9 + torch.arange(16, dtype=torch.float64)  # all alike in float32


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def inputs(queries=50, keys=70, kv_heads=2):
    shapes = (2, 2, queries, 16), (2, kv_heads, keys, 16), (2, kv_heads, keys, 16)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def test_it_has_the_public_names_of_the_original():
    assert set(flex.__all__) == set(original.__all__)


@pytest.mark.parametrize(
    ("mask_mod", "sizes", "block"),
    [
        (causal, (None, None, 300, 200), 128),
        (causal, (2, 3, 1, 1), 128),
        (flex.noop_mask, (None, 2, 40, 48), (8, 16)),
        (lambda b, h, i, j: abs(i - j) < 9 * h + b, (2, 3, 61, 50), (7, 5)),
        (lambda b, h, i, j: j < 9 * b + 4, (None, None, 16, 16), 4),
        (flex.or_masks(causal, lambda b, h, i, j: j * i % 97 == 5), (1, 1, 64, 64), 4),
        (lambda b, h, i, j: abs(SECONDS[i] - SECONDS[j]) < 2, (1, 1, 16, 16), 4),
        (NAMED_RULES["documents"](200, 1, torch.tensor).mask_mod, (1, None, 200, 200), 16),
    ],
)
def test_a_block_mask_lists_what_torchs_does(mask_mod, sizes, block):
    ours, theirs = (
        module.create_block_mask(mask_mod, *sizes, "cpu", block) for module in (flex, original)
    )
    assert (ours.shape, ours.BLOCK_SIZE) == (theirs.shape, theirs.BLOCK_SIZE)
    assert_close(*({name: getattr(mask, name) for name in LISTS} for mask in (ours, theirs)))


@pytest.mark.parametrize("maker", [flex, original], ids=["our mask", "torch's mask"])
def test_it_trains_on_plain_indices(maker):
    q, k, v = inputs(kv_heads=1)
    table = torch.randn(2, 120, dtype=torch.float64, requires_grad=True)
    rules = {
        "mask_mod": flex.and_masks(causal, lambda b, h, i, j: i - j < 20 + 9 * b),
        "score_mod": lambda score, b, h, i, j: score + table[h][i - j],
    }
    mask = maker.create_block_mask(rules["mask_mod"], 2, None, 50, 70, "cpu", 8)
    actual = flex.flex_attention(q, k, v, rules["score_mod"], mask, 0.3, True, return_lse=True)
    expected = unfused(q, k, v, q_offset=0, scale=0.3, **rules)
    assert_close(actual, expected)
    losses = (out.square().sum() + lse.sum() for out, lse in (actual, expected))
    assert_close(*(torch.autograd.grad(loss, (q, k, v, table)) for loss in losses))


@pytest.mark.parametrize("block", [(1, 1), (7, 3), (16, 32), (128, 128)], ids=str)
def test_unlisted_blocks_are_hidden_and_full_ones_skip_the_rule(block):
    q, k, v = inputs()
    kinds = torch.randint(3, (2, 2, math.ceil(50 / block[0]), math.ceil(70 / block[1])))
    lists = []
    for kind in 1, 2:
        counts = (kinds == kind).sum(-1)
        # The entries in use are in any order, and the others are junk.
        order = ((kinds != kind) + torch.rand(kinds.shape) / 2).argsort(-1)
        used = torch.arange(kinds.shape[-1]) < counts[..., None]
        lists += [counts.int(), torch.where(used, order, 0).int()]
    mask = flex.BlockMask.from_kv_blocks(*lists, block, causal, seq_lengths=(50, 70))
    pairs = kinds.repeat_interleave(block[0], 2).repeat_interleave(block[1], 3)[..., :50, :70]
    visible = (pairs == 2) | ((pairs == 1) & torch.ones(50, 70, dtype=torch.bool).tril())
    expected = unfused(q, k, v, mask=visible)[0]
    assert_close(flex.flex_attention(q, k, v, block_mask=mask), expected)


def test_a_row_of_a_mask_decodes_with_a_new_rule():
    q, k, v = inputs(queries=1)
    mask = flex.create_block_mask(causal, None, None, 70, 70, "cpu", 16)[:, :, 37 // 16]
    mask.seq_lengths = 1, 70
    with pytest.raises(RuntimeError, match="sliced BlockMask"):
        flex.flex_attention(q, k, v, block_mask=mask)
    position = torch.tensor(37)
    mask.mask_mod = lambda b, h, i, j: causal(b, h, i + position, j)
    expected = unfused(q, k, v, causal=True, q_offset=37)[0]
    assert_close(flex.flex_attention(q, k, v, block_mask=mask), expected)


@pytest.mark.parametrize("lse", [False, True])
@pytest.mark.parametrize("largest", [False, True])
def test_it_returns_what_is_requested(lse, largest):
    q, k, v = inputs()
    out, aux = flex.flex_attention(q, k, v, return_aux=flex.AuxRequest(lse, largest))
    scores = q @ k.mT / 4
    assert_close(out, scores.softmax(-1) @ v)
    assert_close(aux.lse, scores.logsumexp(-1) if lse else None)
    assert_close(aux.max_scores, scores.amax(-1) if largest else None)


def test_it_compiles_whole():
    def layer(q, k, v, mask):
        return flex.flex_attention(q, k, v, block_mask=mask)

    arguments = *inputs(), flex.create_block_mask(causal, 2, 2, 50, 70, "cpu", 16)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(compiled(*arguments), layer(*arguments))


def test_it_refuses_what_the_original_refuses():
    q, k, v = inputs(kv_heads=1)
    with pytest.raises(ValueError, match="enable_gqa"):
        flex.flex_attention(q, k, v)
    with pytest.raises(NotImplementedError, match="4 axes"):
        flex.flex_attention(q[0], k[0], v[0])
    with pytest.raises(ValueError, match="not both"):
        flex.flex_attention(q, q, q, return_lse=True, return_aux=flex.AuxRequest())
    with pytest.raises(ValueError, match=r"made for \(50, 70\)"):
        flex.flex_attention(q, q, q, None, flex.create_block_mask(causal, 1, 1, 50, 70, "cpu"))
