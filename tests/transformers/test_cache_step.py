"""An unchanged model on a `KVCache`, against eager attention on each whole sequence."""

import pytest
import torch
import transformers as hf

import tilewise
from tests.transformers.models import (
    BASE,
    DECODERS,
    GROUPED,
    HYBRID,
    WINDOW,
    assert_same,
    build,
    pair,
    pair_of,
)
from tilewise.transformers import cache_for

IDS = torch.randint(3, 60, (2, 14), generator=torch.Generator().manual_seed(0))
# The second step's positions run on from one sequence to the next, so the model sees no packing.
STEPS = [{0: 3}, {1: 3, 0: 2}, {1: 4}, {1: 1}, {1: 1, 0: 1}, {0: 8, 1: 5}]
SHARING = HYBRID | {"num_hidden_layers": 4, "layer_types": HYBRID["layer_types"] * 2}
SHARING |= {"num_kv_shared_layers": 2, "vocab_size_per_layer_input": 64}
SHARING |= {"hidden_size_per_layer_input": 8}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def call(model, step, ids, **changes):
    given = {"position_ids": step.positions[None], "use_cache": False, "cache_step": step}
    return model(ids[None], **given | changes).logits[0]


def serve(model, cache):
    """The logits of both sequences, from `STEPS`."""
    logits = [[], []]
    cache.add(0), cache.add(1)
    for counts in STEPS:
        ids = torch.cat([IDS[i, cache.length(i) :][:count] for i, count in counts.items()])
        with cache.step(counts) as step:
            packed = call(model, step, ids)
        for i in counts:
            logits[i].append(packed[step.rows[i]])
    return torch.stack([torch.cat(parts) for parts in logits])


def started(model, **settings):
    cache = cache_for(model, **settings)
    cache.add(0)
    return cache


@pytest.mark.parametrize("name", DECODERS)
def test_a_model_gives_eagers_logits(name):
    ours, eager = pair(name)
    assert_same(serve(ours, cache_for(ours, page_size=4)), eager(IDS).logits)


@pytest.mark.parametrize(
    ("name", "windows"),
    [("llama", (None, None)), ("gemma2", (WINDOW, None)), ("llama4_text", (WINDOW, WINDOW))],
)
def test_the_cache_has_the_models_windows(name, windows):
    with cache_for(pair(name)[0]).step({}) as step:
        assert step.windows == windows


@pytest.mark.parametrize("name", ["gemma2", "llama4_text"])
def test_the_models_masks_apply_on_a_cache_without_windows(name):
    ours, eager = pair(name)
    assert_same(serve(ours, cache_for(ours, window=None)), eager(IDS).logits)


def test_a_window_and_first_tokens_apply_to_a_model_that_has_neither():
    (ours, eager), t = pair("llama"), torch.arange(14)
    visible = (t <= t[:, None]) & ((t < 2) | (t[:, None] - t < 4))
    expected = eager(IDS, attention_mask=torch.where(visible, 0, -torch.inf)[None, None]).logits
    assert_same(serve(ours, cache_for(ours, window=4, keep_first=2, page_size=2)), expected)


def test_llama_4_tunes_its_temperature_by_position_and_not_by_row():
    settings = DECODERS["llama4_text"] | {"no_rope_layers": [1, 0], "floor_scale": 3}
    ours, eager = pair_of(hf.AutoModelForCausalLM, "llama4_text", settings)
    assert_same(serve(ours, cache_for(ours)), eager(IDS).logits)


def test_layers_that_share_keys_store_them_once():
    settings = SHARING | {"global_head_dim": 16}
    ours, eager = pair_of(hf.AutoModelForCausalLM, "gemma4_text", settings)
    assert_same(serve(ours, cache_for(ours)), eager(IDS).logits)
    with started(ours).step({0: 14}) as step:
        assert_same(call(ours, step, IDS[0], logits_to_keep=2), eager(IDS).logits[0, -2:])
        assert step.windows == (WINDOW, None)


def test_a_layer_that_attends_twice_takes_two_layers_of_the_cache():
    ours, eager = pair_of(hf.AutoModelForCausalLM, "diffllama", GROUPED)
    assert_same(serve(ours, cache_for(ours)), eager(IDS).logits)


def test_a_tree_gives_each_path_its_own_logits():
    ours, eager = pair("gemma2")
    cache = started(ours)
    paths = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 7], [0, 1, 2, 3, 4, 5, 8, 9]])
    with cache.step({0: 5}) as step:
        call(ours, step, IDS[0, :5])
    with cache.step({0: 5}, parents={0: [-1, 0, 1, 0, 3]}) as step:
        logits = call(ours, step, IDS[0, 5:10])
    assert_same(logits[paths[:, 5:] - 5], eager(IDS[0, paths]).logits[:, 5:])


def test_an_image_encoder_keeps_out_of_the_cache():
    vision = BASE | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    settings = {"text_config": GROUPED | {"model_type": "llama"}, "image_token_id": 63}
    settings["vision_config"] = vision
    ours, eager = pair_of(hf.AutoModelForImageTextToText, "llava", settings)
    ids, pixels = torch.tensor([5, 63, 63, 63, 63, 6, 7]), torch.randn(1, 3, 8, 8)
    cache = started(ours)
    with cache.step({0: 6}) as step:
        call(ours, step, ids[:6], pixel_values=pixels)
    with cache.step({0: 1}) as step:
        got = call(ours, step, ids[6:])
    assert_same(got, eager(ids[None], pixel_values=pixels).logits[0, 6:])


def test_an_image_with_positions_of_its_own_must_be_given_them():
    rotary = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = GROUPED | {"rope_parameters": rotary, "hidden_size": 64, "num_attention_heads": 4}
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 64, "num_heads": 2, "patch_size": 2}
    settings = {"text_config": text | {"head_dim": 16}, "vision_config": vision}
    ours, eager = pair_of(
        hf.AutoModelForImageTextToText, "qwen2_vl", settings | {"image_token_id": 63}
    )
    ids, cache = torch.tensor([5, 63, 63, 63, 63, 6]), started(ours)
    grid = {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": ids[None] // 63}
    image = grid | {"pixel_values": torch.randn(16, 24)}
    with pytest.raises(ValueError, match="get_rope_index"), cache.step({0: 6}) as step:
        call(ours, step, ids, **image)
    with cache.step({0: 6}) as step:
        rows = step.positions[None, None], ours.model.get_rope_index(ids[None], **grid)[0]
        got = call(ours, step, ids, position_ids=torch.cat(rows), **image)
    assert_same(got, eager(ids[None], **image).logits[0])


def test_a_mask_that_joins_the_tokens_of_an_image_is_refused_and_not_dropped():
    settings = {"text_config": HYBRID, "vision_config": BASE | {"image_size": 8, "patch_size": 4}}
    ours, _ = pair_of(
        hf.AutoModelForImageTextToText, "gemma3", settings | {"mm_tokens_per_image": 4}
    )
    with pytest.raises(ValueError, match="tokens of an image"), started(ours).step({0: 4}) as step:
        call(ours, step, IDS[0, :4], token_type_ids=torch.tensor([[0, 1, 1, 0]]))


def test_a_narrower_cache_rounds_only_keys_and_values():
    def rounded(module, q, k, v, *args, **kwargs):
        k, v = k.bfloat16().float(), v.bfloat16().float()
        return hf.AttentionInterface()["sdpa"](module, q, k, v, *args, **kwargs)

    hf.AttentionInterface.register("rounded", rounded)
    # In a second layer, the last bit of a key could decide which way it is rounded.
    ours, reference = (build("llama", x, num_hidden_layers=1) for x in ("tilewise", "rounded"))
    assert_same(serve(ours, cache_for(ours, dtype="bfloat16")), reference(IDS).logits)
    with pytest.raises(TypeError, match=r"dtype must be bfloat16 or int8 .* got torch.float32"):
        cache_for(ours.bfloat16(), dtype=torch.float32)


def test_a_compiled_layer_gives_the_same_logits():
    ours, eager = (build("mistral", x, num_hidden_layers=1) for x in ("tilewise", "eager"))
    cache = started(ours)
    ours.model.layers[0].self_attn.compile(backend="eager")
    for part in slice(0, 7), slice(7, 14):
        with cache.step({0: 7}) as step:
            assert_same(call(ours, step, IDS[0, part]), eager(IDS).logits[0, part])


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("mamba", BASE, "recurrent layers"),
        ("lfm2", GROUPED | {"layer_types": ["conv", "full_attention"]}, "convolutional layers"),
        ("deepseek_v32", DECODERS["deepseek_v3"], "indexer layers"),
        ("gpt2", BASE | {"add_cross_attention": True}, "cross-attention layers"),
        ("gemma4_text", SHARING, "unequal head sizes"),
        ("bloom", BASE, "do not hand their keywords"),
        ("roberta", BASE | {"is_decoder": True}, "does not count them from 0"),
        ("bert", BASE, "not causal"),
        ("llama", GROUPED | {"is_causal": False}, "not a causal mask"),
        ("doge", GROUPED, "4-D attention_mask"),
    ],
)
def test_a_model_that_a_cache_cannot_serve_is_refused_by_name(name, settings, reason):
    ours, _ = pair_of(hf.AutoModelForCausalLM, name, settings)
    with pytest.raises(ValueError, match=f"cannot serve {type(ours).__name__}: .*{reason}"):
        cache_for(ours)


def test_cache_for_checks_its_arguments_and_leaves_the_model_in_its_mode():
    with pytest.raises(ValueError, match="load it with attn_implementation='tilewise'"):
        cache_for(pair("llama")[1])
    with pytest.raises(TypeError, match="takes layers from the model"):
        cache_for(pair("llama")[0], layers=1)
    model = build("gpt2", "tilewise").train()
    with pytest.raises(ValueError, match=r"model.eval\(\)"), started(model).step({0: 2}) as step:
        call(model, step, IDS[0, :2])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_ids": None}, "position_ids must be the positions of cache_step"),
        ({"attention_mask": torch.tensor([[0, 1]])}, "attention_mask hides tokens"),
        ({"attention_mask": torch.zeros(1, 1, 2, 2)}, "4-D attention_mask"),
        ({"cu_seq_lens_q": torch.tensor([0, 1, 2])}, "cannot apply cu_seq_lens_q"),
        ({"output_attentions": True}, "cannot apply output_attentions"),
        ({"cache_step": "step"}, "cache_step must be the step"),
    ],
)
def test_an_error_names_the_argument_and_adds_no_token(changes, message):
    model = pair("llama")[0]
    with (cache := started(model)).step({0: 3}) as step:
        call(model, step, IDS[0, :3])
    with pytest.raises((TypeError, ValueError), match=message), cache.step({0: 2}) as step:
        call(model, step, IDS[0, 3:5], **changes)
    assert cache.length(0) == 3


def test_position_ids_are_missed_in_a_model_that_hides_them_from_its_layers():
    model = pair("llama4_text")[0]
    with pytest.raises(ValueError, match="position_ids must"), started(model).step({0: 2}) as step:
        model(IDS[:1, :2], use_cache=False, cache_step=step)


def test_a_step_that_does_not_match_the_call_is_refused():
    model = pair("llama")[0]
    with started(model).step({0: 2}) as step:
        with pytest.raises(ValueError, match=r"input_ids must have the shape \(1, 2\)"):
            call(model, step, IDS[0, :3], position_ids=None)
        with torch.enable_grad(), pytest.raises(ValueError, match=r"cache_step .* torch.no_grad"):
            call(model, step, IDS[0, :2])
        call(model, step, IDS[0, :2])
        with pytest.raises(ValueError, match="Run the model once in a step"):
            call(model, step, IDS[0, :2])
    other = tilewise.KVCache(layers=2, kv_heads=1, head_size=8, dtype=torch.float32)
    other.add(0)
    with pytest.raises(ValueError, match="does not fit LlamaAttention"), other.step({0: 2}) as step:
        call(model, step, IDS[0, :2])
