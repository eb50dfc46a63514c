"""A collator's offsets apply only to the layers that they describe."""

import pytest
import torch
import transformers as hf

from tests.spy import spy
from tests.transformers.models import BASE, GROUPED, HYBRID, assert_same, inputs, pair, pair_of

IMAGE = 4  # the token
TOWER = {"hidden_size": 64, "num_attention_heads": 4, "initializer_range": 0.15}
VISION = TOWER | {"intermediate_size": 32, "num_hidden_layers": 1, "patch_size": 4}


def flat(*documents):
    collate = hf.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    return collate([{"input_ids": x} for x in documents]) | {"use_cache": False, "labels": None}


def offsets_of(batch):
    return {name: x for name, x in batch.items() if name.startswith(("cu_", "max_"))}


def assert_eagers(models, **given):
    with spy() as calls:
        assert_same(*(model(**given)[0] for model in models))
    assert calls
    return calls


@pytest.mark.parametrize("patches", [4, 9])
@pytest.mark.parametrize("before", [[], [5, 6, 7]], ids=["as long as the image", "longer"])
def test_a_vision_tower_ignores_the_offsets_of_the_text(patches, before):
    side = int(4 * patches**0.5)
    settings = {"image_token_index": IMAGE, "vision_feature_layer": -1, "text_config": GROUPED}
    settings["vision_config"] = VISION | {"image_size": side}
    models = pair_of(hf.AutoModelForImageTextToText, "llava", settings)
    batch = flat([8, *before], [IMAGE] * patches)  # the tower has the patches and a class token
    assert_eagers(models, **batch, pixel_values=torch.randn(1, 3, side, side))


def test_the_image_blocks_of_a_packed_batch_are_a_rule():
    settings = {"text_config": HYBRID, "vision_config": VISION | {"image_size": 8}}
    settings |= {"mm_tokens_per_image": 4, "image_token_index": IMAGE}
    models = pair_of(hf.AutoModelForImageTextToText, "gemma3", settings)
    batch = flat([5, 6, 7], [8, *[IMAGE] * 4, 9]) | {"pixel_values": torch.randn(1, 3, 8, 8)}
    batch["token_type_ids"] = (batch["input_ids"] == IMAGE).long()
    for model in models:
        model.model.multi_modal_projector.mm_input_projection_weight.data.copy_(torch.eye(64))
    calls = assert_eagers(models, **batch)
    assert ["mask_mod" in call for call in calls] == [False, True, True]
    assert not any("mask" in call or "bias" in call for call in calls)


def test_a_vision_tower_with_offsets_of_its_own_ignores_those_of_the_text():
    rotary = {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 3, 3]}}
    vision = {"depth": 1, "embed_dim": 64, "hidden_size": 64, "num_heads": 4, "patch_size": 2}
    settings = {"text_config": GROUPED | rotary, "vision_config": vision, "image_token_id": IMAGE}
    models = pair_of(hf.AutoModelForImageTextToText, "qwen2_vl", settings)
    image = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    image["image_cu_seqlens"] = torch.tensor([0, 4], dtype=torch.int32)
    batch = flat([5, 6], [IMAGE, 7])
    batch["position_ids"] = batch["position_ids"].expand(4, 1, -1)
    assert_eagers(models, **batch, **image)


def test_an_audio_tower_with_a_vocabulary_ignores_the_offsets_of_the_text():
    audio = TOWER | {"intermediate_size": 256, "num_hidden_layers": 1, "num_mel_bins": 8}
    settings = {"text_config": GROUPED, "audio_token_id": IMAGE}
    settings["audio_config"] = audio | {"max_source_positions": 8}
    models = pair_of(hf.AutoModelForSeq2SeqLM, "voxtral", settings)
    batch = flat([5, 6, 7], [8, IMAGE, IMAGE, 9, 10])  # as many tokens as frames
    assert_eagers(models, **batch, input_features=torch.randn(1, 8, 16))


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_decoder_ignores_offsets_that_could_count_either_sequence(name):
    given = {key: x[:1] for key, x in inputs(name).items() if key != "attention_mask"}
    assert_eagers(pair(name), **given, **offsets_of(flat([5] * 5, [6] * 7)))


def test_offsets_keep_the_documents_of_a_text_encoder_apart():
    ours, eager = pair("bert")
    documents = [5, 6, 7], [8, 9]
    expected = torch.cat([eager(torch.tensor([x]))[0] for x in documents], 1)
    assert_same(ours(**flat(*documents))[0], expected)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("kept", [2, 5])
def test_layers_with_shared_keys_see_the_documents_of_their_last_queries(use_cache, kept):
    settings = HYBRID | {"num_hidden_layers": 4, "layer_types": HYBRID["layer_types"] * 2}
    settings |= {"num_kv_shared_layers": 2, "global_head_dim": 16}
    settings |= {"vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8}
    ours, eager = pair_of(hf.AutoModelForCausalLM, "gemma4_text", settings)
    documents = [5, 6, 7], [8, 9, 10, 11]
    expected = torch.cat([eager(torch.tensor([x])).logits for x in documents], 1)[:, -kept:]
    batch = flat(*documents) | {"use_cache": use_cache, "logits_to_keep": kept}
    assert_same(ours(**batch).logits, expected)
    if use_cache and kept == 5:
        compiled = torch.compile(ours, backend="eager", fullgraph=True)
        assert_same(compiled(**batch).logits, expected)


def test_layers_with_compressed_keys_go_by_their_mask():
    settings = BASE | {"head_dim": 16, "q_lora_rank": 8, "o_groups": 2, "o_lora_rank": 8}
    settings |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    settings |= {"index_n_heads": 2, "index_head_dim": 16, "experts_implementation": "eager"}
    settings |= {"layer_types": ["sliding_attention", "compressed_sparse_attention"]}
    settings |= {"partial_rotary_factor": 0.5, "sliding_window": 5}
    del settings["intermediate_size"]
    models = pair_of(hf.AutoModelForCausalLM, "deepseek_v4", settings)
    tokens = list(range(5, 14))
    assert_eagers(models, **flat(tokens))
    assert_eagers(models, **flat(tokens) | {"use_cache": True})
    assert_eagers(models, **flat(tokens[:5], tokens[5:]))
    with pytest.raises(ValueError, match="use_cache=False"):  # then its mask joins the documents
        models[0](**flat(tokens[:5], tokens[5:]) | {"use_cache": True})


def test_offsets_that_skip_the_padding_leave_a_batch_to_its_mask():
    given = inputs("llama", "right") | offsets_of(flat([5] * 12, [6] * 7))
    assert_eagers(pair("llama"), **given)


@pytest.mark.parametrize("rows", [5, 9])
def test_offsets_that_count_other_rows_leave_one_sequence_to_its_mask(rows):
    """A soft prompt adds rows to those of the collator, and a shifted head drops some."""
    ours, eager = pair("llama")
    given = {"inputs_embeds": torch.randn(1, rows, ours.config.hidden_size), "use_cache": False}
    given |= offsets_of(flat([5, 6, 7], [8, 9, 10, 11]))
    for model in ours, torch.compile(ours, backend="eager", fullgraph=True):
        assert_same(model(**given).logits, eager(**given).logits)
