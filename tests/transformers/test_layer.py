"""Each keyword of the attention function, against a dense formula."""

import pytest
import torch
from torch.testing import assert_close

from tilewise.transformers import attention_forward

_random = torch.Generator().manual_seed(0)
Q, K, V = torch.randn(3, 2, 4, 6, 16, generator=_random)
BIAS = torch.randn(6, 6, 4, generator=_random).permute(2, 0, 1)[None]  # strided as T5's is
SINKS = torch.randn(2, 4, 6, 1, generator=_random)
AHEAD = torch.arange(6) - torch.arange(6)[:, None]  # of the query, for each key
SEQUENCE = torch.tensor([[0, 0, 1, 1, 1, 1], [2, 2, 2, 2, 2, 3]])
TOGETHER = SEQUENCE[:, None, :, None] == SEQUENCE[:, None, None, :]
OFFSETS = torch.tensor([0, 2, 6, 11, 12], dtype=torch.int32)
PACKED = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS}
CHOSEN = torch.tensor([[i, i - 1, -1, 6] for i in range(6)], dtype=torch.int32).expand(2, 6, 4)


def dense(visible=AHEAD < 6, bias=0, sinks=-torch.inf):
    scores = (Q @ K.mT / 4 + bias).masked_fill(~visible, -torch.inf)
    weights = torch.cat([scores, sinks + torch.zeros(2, 4, 6, 1)], -1).softmax(-1)
    return (weights[..., :-1] @ V).transpose(1, 2)


def attend(attention_mask=None, module=None, **keywords):
    module = module or torch.nn.Module().eval()
    return attention_forward(
        module, query=Q, key=K, value=V, attention_mask=attention_mask, **keywords
    )


CASES = {
    "nothing": ({}, {}),
    "dropout outside training": ({"dropout": 0.5}, {}),
    "causal": ({"is_causal": True}, {"visible": AHEAD <= 0}),
    "window": ({"sliding_window": 2}, {"visible": AHEAD.abs() < 2}),
    "causal window": (
        {"is_causal": True, "sliding_window": 2},
        {"visible": (AHEAD <= 0) & (AHEAD > -2)},
    ),
    "boolean mask": ({"attention_mask": AHEAD >= 0, "is_causal": True}, {"visible": AHEAD >= 0}),
    "two biases": ({"attention_mask": BIAS.mT, "position_bias": BIAS}, {"bias": BIAS + BIAS.mT}),
    "s_aux": ({"s_aux": SINKS[0, :, 0, 0]}, {"sinks": SINKS[:1, :, :1]}),
    "sinks": ({"sinks": SINKS[0, :, 0, 0]}, {"sinks": SINKS[:1, :, :1]}),
    "a sink a query": ({"sinks": SINKS}, {"sinks": SINKS}),
    "packed": (PACKED | {"is_causal": True}, {"visible": TOGETHER & (AHEAD <= 0)}),
    "packed with a sink a query": (
        PACKED | {"sinks": SINKS},
        {"visible": TOGETHER, "sinks": SINKS},
    ),
    "packed with a bias and a mask": (
        PACKED | {"position_bias": BIAS, "attention_mask": AHEAD >= 0},
        {"visible": TOGETHER & (AHEAD >= 0), "bias": BIAS},
    ),
    "indices": ({"indices": CHOSEN}, {"visible": (AHEAD <= 0) & (AHEAD > -2)}),
    "unrelated": ({"input_ids": CHOSEN, "output_attentions": False, "unheard_of": 3}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_keyword_means_what_it_does_to_transformers(case):
    keywords, formula = CASES[case]
    out, weights = attend(**keywords)
    assert_close(out, dense(**formula))
    assert out.is_contiguous() and weights is None


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_those_that_give_the_output(case):
    keywords, formula = CASES[case]
    out, weights = attend(**keywords | {"output_attentions": True})
    assert_close(out, dense(**formula))
    assert_close((weights @ V).transpose(1, 2), out)


def test_the_weights_have_the_dropout_of_the_output():
    out, weights = attend(module=torch.nn.Module(), dropout=0.5, output_attentions=True, **PACKED)
    assert (weights[TOGETHER.expand_as(weights)] == 0).any()
    assert_close((weights @ V).transpose(1, 2), out)


def test_is_causal_defaults_to_the_modules():
    module = torch.nn.Module()
    module.is_causal = True
    assert_close(attend(module=module)[0], dense(AHEAD <= 0))
    assert_close(attend(module=module, is_causal=False)[0], dense())


def test_a_layer_that_is_no_decoder_is_not_causal_without_a_mask():
    module = torch.nn.Module()
    module.is_causal, module.is_decoder = True, False  # as BridgeTower's image layers have it
    assert_close(attend(module=module)[0], dense())
    module.is_decoder = True
    assert_close(attend(module=module)[0], dense(AHEAD <= 0))


def test_a_mask_of_integers_is_refused_by_name():
    with pytest.raises(TypeError, match=r"attention_mask.*int64"):
        attend((AHEAD <= 0).long())


@pytest.mark.parametrize("name", ["inputs_embeds", "image_sizes", "grid_thw", "second_per_grid_ts"])
def test_the_inputs_that_models_pass_on_unread_are_accepted(name):
    assert_close(attend(**{name: torch.ones(1)})[0], dense())


@pytest.mark.parametrize(
    "keywords",
    [
        {"block_indices": CHOSEN},
        {"block_table": CHOSEN},
        {"cu_seq_lens_k": OFFSETS},
    ],
)
def test_what_cannot_be_served_is_refused_by_name(keywords):
    with pytest.raises(ValueError, match=next(iter(keywords))):
        attend(**keywords)


def test_offsets_that_leave_out_the_padding_of_a_batch_are_refused():
    with pytest.raises(ValueError, match="all 2 x 6 rows"):
        attend(cu_seq_lens_q=torch.tensor([0, 4, 10]))


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("names", [["cu_seq_lens_q"], ["cu_seq_lens_q", "cu_seq_lens_k"]])
def test_offsets_that_leave_out_the_cached_keys_are_refused(batch, names):
    offsets = dict.fromkeys(names, 2 * torch.arange(batch + 1))
    inputs = torch.nn.Module(), Q[:batch, :, 4:], K[:batch], V[:batch], None
    with pytest.raises(ValueError, match=f"cu_seq_lens_k must count all {batch} x 6 rows"):
        attention_forward(*inputs, is_causal=True, **offsets)
    offsets["cu_seq_lens_k"] = 6 * torch.arange(batch + 1)
    out, _ = attention_forward(*inputs, is_causal=True, **offsets)
    assert_close(out, dense(AHEAD <= 0)[:batch, 4:])
