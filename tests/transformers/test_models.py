"""Whole models against their eager attention."""

import pytest
import torch
import transformers

from tests.spy import DEVICES, spy
from tests.transformers.models import (
    BASE,
    CONFIGS,
    DECODERS,
    ENCODER_DECODERS,
    LENGTH,
    OWN_ATTENTION,
    WINDOW,
    assert_same,
    build,
    generate,
    inputs,
    pair,
)

pytestmark = pytest.mark.parametrize("device", DEVICES)

PADDED = [
    (name, padding)
    for name in CONFIGS
    for padding in (["none"] if name in ("vit", "whisper") else ["none", "left", "right", "gaps"])
]
LOCAL = ("mistral", "gemma2", "gemma3_text", "llama4_text", "modernbert")


def layers(name):
    return 0 if name in OWN_ATTENTION else 6 if name in ENCODER_DECODERS else 2


def train(model, given, rows=..., **options):
    """The output at `rows`, and the gradients of a loss that is made of it."""
    model.zero_grad()
    out = model(**given, **options)[0][rows]
    (out * torch.arange(out.shape[-1], device=out.device).cos()).mean().backward()
    gradients = {name: x.grad for name, x in model.named_parameters() if x.grad is not None}
    return out, gradients


@pytest.mark.parametrize(("name", "padding"), PADDED)
def test_outputs_and_gradients_are_eagers(name, padding, device):
    ours, eager = pair(name, device)
    given, rows = inputs(name, padding, device), ...
    if name in LOCAL or (name in DECODERS and padding != "right"):
        rows = given["attention_mask"].bool()  # a padded row may see no key, which eager averages
    with spy() as calls:
        got = train(ours, given, rows)
    assert len(calls) == layers(name)
    assert_same(got, train(eager, given, rows))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("name", [*DECODERS, *ENCODER_DECODERS, "bloom"])
def test_generate_gives_eagers_tokens_and_logits(name, padding, cache, device):
    if (name, cache) == ("llama4_text", "static") and transformers.__version__.startswith("5.17."):
        pytest.skip("this transformers cannot build chunked masks for a static cache")
    ours, eager = pair(name, device)
    given = inputs(name, padding, device)
    with spy() as calls:
        got = generate(ours, given, cache_implementation=cache)
    assert len(calls) >= 2 * layers(name)
    assert_same(got, generate(eager, given, cache_implementation=cache))
    if name in DECODERS:
        assert not any("mask" in call or "bias" in call for call in calls)


@pytest.mark.parametrize(
    ("name", "padding", "options"),
    [
        ("llama", "right", {}),
        ("llama", "right", {"cache_implementation": "static"}),
        ("gemma3_text", "gaps", {}),
        ("gemma3_text", "left", {"num_beams": 2}),
        ("gemma3_text", "left", {"prefill_chunk_size": 5, "cache_implementation": "static"}),
        ("mistral", "left", {"use_cache": False}),
        ("t5", "right", {"num_beams": 2}),
    ],
    ids=str,
)
def test_other_ways_to_generate_agree_too(name, padding, options, device):
    given = inputs(name, padding, device)
    assert_same(*(generate(model, given, **options) for model in pair(name, device)))


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom"])
def test_a_step_without_padding_needs_no_option_for_its_mask(name, device):
    (ours, eager), given = (
        pair(name, device),
        {"input_ids": inputs(name, device=device)["input_ids"]},
    )
    with spy() as calls:
        assert_same(generate(ours, given), generate(eager, given))
    assert all(set(call) <= {"function", "scale", "softcap", "dropout"} for call in calls[2:])


def test_window_and_padding_arrive_as_structure(device):
    with spy() as calls:
        pair("gemma3_text", device)[0](**inputs("gemma3_text", "left", device))
    sliding, full = calls
    assert (sliding["window"], full["causal"]) == ((WINDOW - 1, 0), True)
    for call in calls:
        assert (call["k_range"][0].tolist(), call["k_range"][1]) == ([0, 4], LENGTH)
        assert not {"mask", "bias"} & set(call)


def test_padding_between_tokens_needs_only_one_row_of_mask(device):
    with spy() as calls:
        pair("llama", device)[0](**inputs("llama", "gaps", device))
    assert [call["mask"].shape for call in calls] == [(2, 1, 1, LENGTH)] * 2


@pytest.mark.parametrize("name", ["llama", "mistral", "bert", "modernbert", "t5"])
def test_unpadded_skips_padded_queries_but_not_in_cross_attention(name, device):
    given = inputs(name, "right", device)
    rows = ... if name == "t5" else given["attention_mask"].bool()
    with spy() as calls:
        got = train(build(name, "tilewise_unpadded", device), given, rows)
    assert_same(got, train(pair(name, device)[1], given, rows))
    if name != "t5":
        assert [call["q_range"][1].tolist() for call in calls] == [[LENGTH, 7]] * 2


def packed_positions(device):
    rows = [[3, 8, 1], [LENGTH]]
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(device)


@pytest.mark.parametrize("name", DECODERS)
def test_positions_that_restart_keep_packed_sequences_apart(name, device):
    ours, eager = pair(name, device)
    given = inputs(name, device=device) | {"attention_mask": None}
    options = {"position_ids": packed_positions(device), "use_cache": False}
    with spy() as calls:
        got = train(ours, given, **options)
    assert_same(got, train(eager, given, **options))
    assert not any("mask" in call or "bias" in call for call in calls)
    if name not in ("llama4_text", "gpt_oss"):  # chunks are a rule; 5.17's gpt-oss never packs
        assert [call["function"] for call in calls] == ["varlen_attention"] * 2


@pytest.mark.parametrize("name", ["llama", "gpt_oss"])
def test_a_collators_offsets_keep_packed_sequences_apart(name, device):
    ours, eager = pair(name, device)
    tokens = inputs(name, device=device)["input_ids"][:1]
    offsets = torch.tensor([0, 3, 11, 12], dtype=torch.int32, device=device)
    packing = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": 8}
    got = ours(tokens, position_ids=packed_positions(device)[:1], **packing).logits
    assert_same(got, torch.cat([eager(x).logits for x in tokens.split([3, 8, 1], 1)], 1))


def test_a_model_that_reads_its_mask_as_booleans_gives_sdpas_result(device):
    name = "nemotron_asr_streaming_encoder"  # whose eager attention gives NaN
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers lacks the model")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **BASE, subsampling_conv_channels=4)
    model = transformers.AutoModel.from_config(config, attn_implementation="sdpa").to(device).eval()
    features = torch.randn(2, 160, config.num_mel_bins, device=device)
    expected = model(features)[0]
    model.set_attn_implementation("tilewise")
    with spy() as calls:
        assert_same(model(features)[0], expected)
    assert len(calls) == 2


def test_a_decoder_can_be_made_bidirectional(device):
    given = {"input_ids": inputs("llama", device=device)["input_ids"], "is_causal": False}
    assert_same(*(model(**given).logits for model in pair("llama", device)))


def test_a_users_own_mask_has_the_last_word(device):
    given = inputs("mistral", device=device)
    given["attention_mask"] = torch.randn(2, 1, LENGTH, LENGTH, device=device)
    assert_same(*(train(model, given) for model in pair("mistral", device)))


@pytest.mark.parametrize("form", ["padding", "checkpointed", "4-D"])
def test_a_boolean_mask_may_be_refilled_before_the_backward_pass(form, device):
    def gradient(refill):
        given = inputs("llama", "gaps", device) | {"use_cache": False}
        mask = given["attention_mask"].bool()
        if form == "4-D":
            mask = mask[:, None, None].repeat(1, 1, LENGTH, 1)
        loss = model(**given | {"attention_mask": mask}).logits.sin().sum()
        if refill:
            mask.fill_(True)
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)

    model = build("llama", "tilewise", device).train()
    if form == "checkpointed":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(gradient(refill=True), gradient(refill=False))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout_and_keeps_the_structure(reentrant, device):
    def step(**options):
        torch.manual_seed(2)
        return train(model, inputs("gpt2", "right", device), use_cache=False, **options)

    model = build("gpt2", "tilewise", device, attn_pdrop=0.3).train()
    expected = step()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with spy() as calls:
        assert_same(step(), expected)
    assert [(call["dropout"], "bias" in call) for call in calls] == [(0.3, False)] * 4


def test_torch_func_takes_the_gradients_of_a_padded_batch(device):
    def gradients(model):
        def loss(weights):
            return torch.func.functional_call(model, weights, (), given).logits.square().mean()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    given = inputs("llama", "right", device)
    assert_same(*map(gradients, pair("llama", device)))


@pytest.mark.parametrize("name", ["gpt_oss", "gpt2"])  # GPT-2 does not pass the flag to its layers
@pytest.mark.parametrize("where", ["configuration", "call"])
def test_the_weights_are_eagers(name, where, device):
    asked, given = {"output_attentions": True}, inputs(name, "right", device)
    configured, called = (asked, {}) if where == "configuration" else ({}, asked)
    with spy() as calls:
        got = build(name, "tilewise", device, **configured)(**given, **called).attentions
    assert len(got) == 2 and len(calls) == (2 if called else 0)
    assert_same(got, pair(name, device)[1](**given, **asked).attentions)


def test_autocast_is_as_accurate_as_eager(device):
    ours, eager = pair("llama", device)
    given = inputs("llama", "right", device)
    exact = eager(**given).logits
    with torch.autocast(device, torch.bfloat16):
        errors = [(model(**given).logits - exact).abs().max() for model in (ours, eager)]
    assert errors[0] <= 2 * errors[1]


def compiled_without_squares(function, sizes):
    """Compiled as one graph, in which no tensor with storage ends in these two sizes."""

    def backend(graph, _):
        for node in graph.graph.nodes:
            x = node.meta.get("example_value")
            if isinstance(x, torch.Tensor) and any(x.stride()[-2:]):
                assert x.shape[-2:] != sizes, node.format_node()
        return graph

    torch.compiler.reset()
    return torch.compile(function, backend=backend, fullgraph=True)


@pytest.mark.parametrize(
    ("name", "batch"), [("gemma3_text", "padded"), ("llama4_text", "padded"), ("llama", "packed")]
)
def test_a_compiled_model_is_one_graph_with_no_dense_mask(name, batch, device):
    ours, eager = pair(name, device)
    given = inputs(name, "right", device) | {"use_cache": False}
    rows = given["attention_mask"].bool()
    if batch == "packed":
        given |= {"attention_mask": None, "position_ids": packed_positions(device)}
    compiled = compiled_without_squares(ours, (LENGTH, LENGTH))
    assert_same(train(compiled, given, rows)[0], train(eager, given, rows)[0])


def test_a_compiled_layer_keeps_the_structure_of_a_mask_from_outside(device):
    ours, eager = (
        build("llama4_text", x, device, num_hidden_layers=1) for x in ("tilewise", "eager")
    )
    layer, given = ours.model.layers[0], inputs("llama", device=device) | {"use_cache": False}
    layer.forward = compiled_without_squares(layer.forward, (LENGTH, LENGTH))
    assert_same(train(ours, given), train(eager, given))


def test_generate_can_hand_its_masks_to_a_compiled_model(device):
    ours = build("llama", "tilewise", device, num_hidden_layers=1)
    given, options = inputs("llama", "left", device), {"cache_implementation": "static"}
    expected = generate(ours, given, **options)
    ours.forward = torch.compile(ours.forward, backend="aot_eager", fullgraph=True)
    assert_same(generate(ours, given, **options), expected)
