"""A mask means what eager's does, both as structure and to code that reads it."""

import copy
import pickle
import random

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig
from transformers import masking_utils as masks

from tests.spy import spy
from tilewise.transformers import attention_forward
from tilewise.transformers.mask import build_mask

PADDING = torch.tensor([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 1, 1]]).bool()
REQUEST = {"batch_size": 2, "q_length": 6, "kv_length": 6, "attention_mask": PADDING}


def visible(mask, **options):
    """The keys that tilewise lets each query see, read off one-hot values."""
    batch, _, q_len, k_len = mask.shape
    q, v = torch.zeros(batch, 1, q_len, 16), torch.eye(k_len, 16).expand(batch, 1, -1, -1)
    out, _ = attention_forward(torch.nn.Module(), q, v, v, mask, **options)
    return out.transpose(1, 2)[..., :k_len] > 0


def lookalike():
    def causal_mask_function(batch, head, query, key):
        return key != query

    causal_mask_function.__code__ = causal_mask_function.__code__.replace(
        co_qualname="causal_mask_function"
    )
    return causal_mask_function


BLOCKS = torch.tensor([-1, 0, 0, 0, -1, 1, 1] * 4).expand(2, -1)
KNOWN = {
    "causal": masks.causal_mask_function,
    "bidirectional": masks.bidirectional_mask_function,
    "sliding": masks.sliding_window_causal_mask_function(3),
    "sliding both ways": masks.sliding_window_bidirectional_mask_function(2),
    "looking back": masks.sliding_window_overlay(2),
    "two windows": masks.and_masks(
        masks.sliding_window_causal_mask_function(4), masks.sliding_window_bidirectional_overlay(1)
    ),
}
UNKNOWN = {
    "chunks": masks.chunked_causal_mask_function(3, torch.tensor([0, 1])),
    "image blocks": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(BLOCKS)),
    "a user's rule": masks.and_masks(masks.causal_mask_function, lambda b, h, q, k: k % 2 == 0),
    "a known name": lookalike(),
    "interleaved sequences": masks.packed_sequence_mask_function(BLOCKS),
}


@pytest.mark.parametrize("rule", KNOWN | UNKNOWN)
def test_the_structure_is_the_mask_that_transformers_builds(rule):
    draw = random.Random(0).randint
    for _ in range(40):
        kv_length, kv_offset = draw(1, 12), draw(0, 5)
        position = torch.arange(kv_offset + kv_length + draw(-kv_length, 2))
        padding = torch.stack([(position >= draw(-2, 6)) & (position < draw(3, 20)) for _ in "ab"])
        request = {
            "batch_size": 2,
            "q_length": draw(1, 8),
            "kv_length": kv_length,
            "q_offset": draw(0, 12),
            "kv_offset": kv_offset,
            "mask_function": (KNOWN | UNKNOWN)[rule],
            "attention_mask": (None, padding, padding & (position != draw(0, 9)))[draw(0, 2)],
        }
        with spy() as calls:
            got = visible(build_mask(**request))
        assert torch.equal(got, masks.sdpa_mask(**request, allow_is_causal_skip=False)), request
        assert "mask" not in calls[0] or calls[0]["mask"].shape[2] == 1
        assert ("mask_mod" in calls[0]) == (rule in UNKNOWN and request["q_length"] > 1)


@pytest.mark.parametrize("positions", [[0, 1, 2, 0, 1, 2], [3, 4, 5, 1, 2, 3], [0, 2, 1, 0, 1, 2]])
def test_packed_sequences_are_cut_apart_only_if_their_positions_count_up(positions):
    if not hasattr(masks, "remap_positions_for_packed_sequence"):
        pytest.skip("this transformers does not mask by position")
    window = masks.remap_positions_for_packed_sequence(KNOWN["sliding"], torch.tensor([positions]))
    apart = masks.packed_sequence_mask_function(torch.tensor([[0, 0, 0, 1, 1, 1]]))
    request = {"q_length": 6, "kv_length": 6, "mask_function": masks.and_masks(window, apart)}
    with spy() as calls:
        got = visible(build_mask(1, **request))
    assert torch.equal(got, masks.sdpa_mask(1, **request, allow_is_causal_skip=False))
    assert (calls[0]["function"] == "varlen_attention") == (positions[1] != 2)


def test_a_rule_that_cannot_be_traced_becomes_a_dense_mask():
    request = REQUEST | {"mask_function": lambda b, h, q, k: k.flip(-1) <= q}
    expected = masks.sdpa_mask(**request, allow_is_causal_skip=False)
    assert torch.equal(visible(build_mask(**request)), expected)


@pytest.mark.parametrize("start", [-9, -2, 0, 4])
@pytest.mark.parametrize("rule", ["sliding", "chunks"])
def test_the_last_rows_of_a_mask_keep_its_structure_and_its_edits(rule, start):
    request = REQUEST | {"mask_function": (KNOWN | UNKNOWN)[rule]}
    whole, expected = build_mask(**request), masks.eager_mask(**request)[:, :, start:, :]
    rows = whole[:, :, start:, :]
    with spy() as calls:
        assert torch.equal(visible(rows), expected == 0)
    assert "bias" not in calls[0] and torch.equal(rows + 0, expected)
    whole[..., 0] = 0
    assert visible(rows)[..., 0].all()


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: mask + 1,
        lambda mask: mask[:, :, :, :4],
        lambda mask: mask.to(torch.float64),
        lambda mask: mask.bool(),
        lambda mask: mask.mT,
        lambda mask: mask.data,
        lambda mask: torch.tensor(mask.tolist()) + torch.as_tensor(mask),
        lambda mask: torch.cat([mask, mask], -1),
        lambda mask: mask.detach().clone(),
        lambda mask: mask.expand(2, 3, 6, 6).reshape(6, 6, 6),
        lambda mask: copy.deepcopy(mask) + 0,
        lambda mask: mask.tolist(),
        lambda mask: mask.float().numpy(),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_code_finds_eagers_mask(read, dtype):
    got = read(build_mask(**REQUEST, dtype=dtype))
    assert_close(got, read(masks.eager_mask(**REQUEST, dtype=dtype)), rtol=0, atol=0)


@pytest.mark.parametrize("rule", ["sliding", "image blocks", "a user's rule"])
def test_a_rule_that_is_evaluated_by_vmap_can_be_read_too(rule):
    request = REQUEST | {"mask_function": (KNOWN | UNKNOWN)[rule], "use_vmap": True}
    expected = masks.eager_mask(**request)
    assert torch.equal(build_mask(**request) + 0, expected)
    with spy() as calls:
        assert torch.equal(visible(build_mask(**request)), expected == 0)
    assert ("window" if rule in KNOWN else "mask_mod") in calls[0]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_an_edit_in_place_is_not_lost(mode):
    with mode():
        mask = build_mask(**REQUEST)
        alias = mask.detach()
        assert not visible(mask)[0, 0, 0, 5]
        mask[:, :, :, 5] = 0
        assert visible(mask)[0, 0, 0, 5] and visible(alias)[0, 0, 0, 5]


def test_a_compiled_edit_in_place_is_not_lost():
    def edited():
        mask = build_mask(**REQUEST)
        mask[0].fill_(0)
        return visible(mask)

    assert torch.compile(edited, backend="eager", fullgraph=True)()[0].all()


def test_compiled_layers_that_are_checkpointed_may_read_the_structure_or_the_values():
    request = REQUEST | {"mask_function": UNKNOWN["chunks"]}

    def layers(x):
        mask = build_mask(**request)
        seen = checkpoint(visible, mask, use_reentrant=False)
        return seen, checkpoint(torch.add, x, mask, use_reentrant=False)

    expected = masks.eager_mask(**request)
    seen, values = torch.compile(layers, backend="eager", fullgraph=True)(torch.zeros(6))
    assert torch.equal(seen, expected == 0) and torch.equal(values, expected)


def test_a_pickle_holds_the_values_of_a_rule_that_has_no_name():
    request = REQUEST | {"mask_function": KNOWN["sliding"]}
    restored = pickle.loads(pickle.dumps(build_mask(**request)))
    assert torch.equal(restored, masks.eager_mask(**request))


def test_moves_that_change_nothing_keep_the_structure():
    with spy() as calls:
        visible(build_mask(**REQUEST).contiguous().to("cpu", torch.float32).detach())
    assert calls[0]["causal"] and "bias" not in calls[0]


def test_a_static_cache_may_advance_its_offset_afterwards():
    offset = torch.tensor(2)
    mask = build_mask(1, 1, 6, q_offset=offset)
    offset += 1
    assert visible(mask).sum() == (mask == 0).sum() == 3


def test_a_bidirectional_decoder_needs_no_keyword_to_reach_its_layers():
    config = PreTrainedConfig(is_causal=False, attn_implementation="tilewise")
    mask = masks.create_causal_mask(config, torch.zeros(1, 6, 16), None, None)
    assert visible(mask, is_causal=True).all()


def test_a_mask_for_one_query_broadcasts_as_eagers_does():
    q, kv = torch.randn(2, 1, 4, 16), torch.randn(2, 1, 6, 16)
    request = REQUEST | {"q_length": 1, "q_offset": 3}
    both = build_mask(**request), masks.eager_mask(**request)
    assert_close(*(attention_forward(torch.nn.Module(), q, kv, kv, mask)[0] for mask in both))
