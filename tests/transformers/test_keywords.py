"""A model gives eager's results whatever keywords travel with the batch."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from tests.spy import spy
from tests.transformers.models import assert_same, inputs, pair
from tilewise.transformers import UNRELATED_KEYWORDS, attention_forward

Q, K, V = torch.randn(3, 2, 4, 6, 16, generator=torch.Generator().manual_seed(0))


def eager_attention_forward(module, query, key, value, mask, scaling, temperature=1.0, **kwargs):
    weights = (query @ key.mT * scaling / temperature).softmax(-1) * kwargs.get("head_mask", 1)
    return (weights @ value).transpose(1, 2), weights


class Layer(torch.nn.Module):
    def forward(self, implementation, **keywords):
        attend = hf.AttentionInterface().get(implementation, eager_attention_forward)
        return attend(self, Q, K, V, None, scaling=0.25, **keywords)[0]


class Subclass(Layer):
    pass


@pytest.mark.parametrize("column", ["length", "indices", "sinks", "temperature"])
def test_an_extra_column_of_the_batch_is_ignored(column):
    (ours, eager), given = pair("llama"), inputs("llama") | {column: torch.tensor([3, 1])}
    with spy() as calls:
        assert_same(ours(**given).logits, eager(**given).logits)
    assert len(calls) == 2


@pytest.mark.parametrize("layer", [Layer, Subclass])
@pytest.mark.parametrize("name", ["temperature", "head_mask"])
def test_a_keyword_that_only_eager_attention_reads_sends_the_call_there(layer, name):
    assert_close(layer()("tilewise", **{name: 0.5}), layer()("eager", **{name: 0.5}))
    with spy() as calls:
        assert_close(layer()("tilewise", **{name: None}), layer()("eager"))
    assert len(calls) == 1


@pytest.mark.parametrize("name", ["temperature", "block_table"])
def test_a_keyword_that_is_declared_unrelated_is_ignored(name):
    UNRELATED_KEYWORDS.add(name)
    try:
        assert_close(Layer()("tilewise", **{name: 0.5}), Layer()("eager"))
    finally:
        UNRELATED_KEYWORDS.remove(name)


def test_a_layer_that_passes_its_own_offsets_keeps_them_in_any_tower():
    class Windows(torch.nn.Module):
        config = hf.CLIPVisionConfig()

        def forward(self, offsets):
            attend = hf.AttentionInterface().get("tilewise", eager_attention_forward)
            return attend(self, Q, K, V, None, cu_seq_lens_q=offsets)[0]

    offsets = torch.tensor([0, 2, 6, 12])
    expected, _ = attention_forward(torch.nn.Module(), Q, K, V, None, cu_seq_lens_q=offsets)
    assert_close(Windows()(offsets), expected)
