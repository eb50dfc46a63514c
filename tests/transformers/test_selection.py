"""Models whose indexer selects keys, or blocks of them, for each query."""

from functools import cache

import pytest
import torch
import transformers as hf

from tests.spy import spy
from tests.transformers.models import DECODERS, GROUPED, assert_same, generate, inputs, pair_of

INDEXER = {"index_n_heads": 2, "index_head_dim": 16}
MODELS = {
    "deepseek_v32": DECODERS["deepseek_v3"] | INDEXER | {"index_topk": 4},
    "minimax_m3_vl_text": GROUPED
    | INDEXER
    | {"layer_types": ["minimax_m3_sparse"] * 2, "mlp_layer_types": ["dense"] * 2}
    | {"dense_intermediate_size": 8, "rotary_dim": 8}
    | {"index_block_size": 3, "index_topk_blocks": 2},  # so that a block holds padding and tokens
}
pytestmark = pytest.mark.parametrize("name", MODELS)


@cache
def pair(name):
    return pair_of(hf.AutoModelForCausalLM, name, MODELS[name])


@pytest.mark.parametrize("padding", ["none", "left", "right", "gaps"])
def test_logits_and_gradients_are_eagers_without_a_dense_mask(name, padding):
    given, results = inputs("llama", padding), []
    with spy() as calls:
        for model in pair(name):
            logits = model(**given).logits[given["attention_mask"].bool()]
            weight = model.get_input_embeddings().weight
            results.append((logits, torch.autograd.grad(logits.square().mean(), weight)))
    assert_same(*results)
    if hasattr(hf.masking_utils, "create_compression_mask"):  # older indexers need a dense mask
        assert [x["key_block"] for x in calls] == [MODELS[name].get("index_block_size", 1)] * 2
        assert not any("bias" in x or ("mask" in x and x["mask"].shape[2] > 1) for x in calls)


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_generation_is_eagers(name, padding, kind):
    given = inputs("llama", padding)
    assert_same(*(generate(model, given, cache_implementation=kind) for model in pair(name)))


def test_another_device_gets_the_selection_as_a_mask(name, monkeypatch):
    monkeypatch.setattr("tilewise.transformers.layer.why_unserved", lambda _: "no back end")
    assert_same(*(generate(model, inputs("llama", "left")) for model in pair(name)))


@torch.no_grad()
def test_a_padded_batch_compiles_to_one_graph(name):
    (ours, eager), given = pair(name), inputs("llama", "left") | {"use_cache": False}
    compiled, real = (
        torch.compile(ours, backend="eager", fullgraph=True),
        given["attention_mask"] > 0,
    )
    assert_same(compiled(**given).logits[real], eager(**given).logits[real])


@torch.no_grad()
def test_a_packed_batch_is_eagers_or_is_refused(name):
    (ours, eager), ids = pair(name), torch.arange(3, 17)[None]
    documents = [{"input_ids": x.tolist()} for x in ids[0].split([5, 9])]
    given = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)(documents)
    given["use_cache"] = False
    if "index_block_size" in MODELS[name] and ours.config._attn_implementation == "tilewise":
        with pytest.raises(ValueError, match="selects blocks from the whole row"):
            ours(**given)
    else:
        assert_same(ours(**given).logits, eager(**given).logits)
