"""Tiny models with random weights, and inputs for them."""

import copy
from functools import cache

import pytest
import torch
import transformers as hf

import tilewise.transformers  # noqa: F401 (registers the name)

LENGTH, WINDOW, VOCABULARY = 12, 5, 64

# Heads of 16 throughout, so that the models share their kernels. The weights are large enough
# for attention to be far from uniform.
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = BASE | {"num_key_value_heads": 2, "head_dim": 16}
HYBRID = GROUPED | {
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}

DECODERS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gemma2": HYBRID | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": HYBRID,
    "gpt_oss": HYBRID | EXPERTS | {"num_local_experts": 2},
    "deepseek_v3": BASE
    | {"num_key_value_heads": 4, "first_k_dense_replace": 2, "q_lora_rank": 8, "kv_lora_rank": 8}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "gpt2": BASE | {"scale_attn_by_inverse_layer_idx": True},
    "llama4_text": GROUPED
    | {"attention_chunk_size": WINDOW, "moe_layers": [], "intermediate_size_mlp": 32},
}
ENCODERS = {
    "bert": BASE,
    "modernbert": BASE | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    "vit": BASE | {"image_size": 16, "patch_size": 4},
}
ENCODER_DECODERS = {
    "t5": BASE | {"d_kv": 16, "d_ff": 32, "num_layers": 2, "decoder_start_token_id": 1},
    "whisper": BASE
    | {"decoder_layers": 2, "decoder_attention_heads": 4, "init_std": 0.15}
    | {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "num_mel_bins": 8, "max_source_positions": 10}
    | {"decoder_start_token_id": 1, "begin_suppress_tokens": None, "eos_token_id": 2},
}
OWN_ATTENTION = {"mpnet": BASE, "bloom": BASE}
CONFIGS = DECODERS | ENCODERS | ENCODER_DECODERS | OWN_ATTENTION

_CLASSES = dict.fromkeys([*DECODERS, "bloom"], hf.AutoModelForCausalLM) | {
    "t5": hf.AutoModelForSeq2SeqLM,
    "whisper": hf.AutoModelForSpeechSeq2Seq,
}


def _from_settings(kind, name, settings, implementation):
    """In evaluation mode, and with the same weights whatever the implementation."""
    config = hf.AutoConfig.for_model(name, **copy.deepcopy(settings))
    torch.manual_seed(0)
    return kind.from_config(config, attn_implementation=implementation).eval()


def build(name, implementation, device="cpu", **changes):
    kind = _CLASSES.get(name, hf.AutoModel)
    return _from_settings(kind, name, CONFIGS[name] | changes, implementation).to(device)


def pair_of(kind, name, settings):
    """A model that only one test needs, with tilewise and with eager attention."""
    if name not in hf.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    return [_from_settings(kind, name, settings, x) for x in ("tilewise", "eager")]


@cache
def pair(name, device="cpu"):
    return build(name, "tilewise", device), build(name, "eager", device)


def padding_mask(padding):
    position = torch.arange(LENGTH)
    short = {
        "none": position >= 0,
        "left": position >= 4,
        "right": position < 7,
        "gaps": (position % 5 != 0) & (position != 6),
    }[padding]
    return torch.stack([position >= 0, short]).long()


def inputs(name, padding="none", device="cpu"):
    torch.manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (2, LENGTH))
    given = {"input_ids": tokens, "attention_mask": padding_mask(padding)}
    if name == "vit":
        given = {"pixel_values": torch.randn(2, 3, 16, 16)}
    if name == "whisper":
        given = {"input_features": torch.randn(2, 8, 20)}
    if name in ENCODER_DECODERS:  # as long as the source, which hides that it is cross-attention
        given["decoder_input_ids"] = tokens.flip(1)
    return {key: x.to(device) for key, x in given.items()}


def generate(model, given, **options):
    """The tokens and every step's logits."""
    given = {key: x for key, x in given.items() if key != "decoder_input_ids"}
    defaults = {"max_new_tokens": 7, "do_sample": False, "disable_compile": True}
    result = model.generate(
        **given, **defaults | options, output_logits=True, return_dict_in_generate=True
    )
    return result.sequences, result.logits


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
