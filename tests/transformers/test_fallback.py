"""What tilewise cannot serve goes to `sdpa` or to eager attention."""

import subprocess
import sys

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

from tests.spy import spy
from tests.transformers.models import (
    BASE,
    assert_same,
    build,
    generate,
    inputs,
    pair,
    pair_of,
)
from tests.transformers.test_layer import CASES, attend, dense


@pytest.fixture
def other_device(monkeypatch):
    monkeypatch.setattr("tilewise.transformers.layer.why_unserved", lambda _: "no back end")
    with spy() as calls:
        yield
    assert not calls


@pytest.mark.parametrize("case", CASES)
def test_a_keyword_keeps_its_meaning_in_sdpa(case, other_device):
    keywords, formula = CASES[case]
    if "sinks" in formula:
        with pytest.raises(ValueError, match="no back end, and Module has no eager attention"):
            attend(**keywords)
    else:
        assert_close(attend(**keywords)[0], dense(**formula))


@pytest.mark.parametrize("padding", ["none", "right"])
@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss", "t5", "llama4_text"])
def test_another_device_gives_eagers_results(name, padding, other_device):
    assert_same(*(generate(model, inputs(name, padding)) for model in pair(name)))


def test_another_device_keeps_packed_sequences_apart(other_device):
    ours, eager = pair("gemma2")
    tokens, positions = inputs("gemma2")["input_ids"][:1], torch.arange(12)[None] % 7
    got = ours(tokens, position_ids=positions, cu_seq_lens_q=torch.tensor([0, 7, 12])).logits
    assert_same(got, torch.cat([eager(x).logits for x in tokens.split(7, 1)], 1))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_a_head_that_is_too_large_falls_back_in_one_graph(name):
    sizes = {"head_dim": 1026, "num_hidden_layers": 1, "layer_types": ["full_attention"]}
    ours, eager = (build(name, x, **sizes, initializer_range=0.05) for x in ("tilewise", "eager"))
    given = inputs(name, "right") | {"use_cache": False}
    for model in ours, torch.compile(ours, backend="eager", fullgraph=True):
        assert_same(model(**given).logits, eager(**given).logits)


@pytest.mark.parametrize("name", ["llama", "gemma2", "bert"])
def test_the_meta_device_gives_eagers_shape(name):
    given = inputs(name, "right", "meta")
    assert (
        build(name, "tilewise", "meta")(**given)[0].shape == pair(name)[1](**inputs(name))[0].shape
    )


@pytest.mark.parametrize("name", ["gpt_neo", "git"])
def test_a_model_with_its_own_table_of_classes_runs(name):
    settings = BASE | {"attention_types": [[["global", "local"], 1]], "window_size": 5}
    settings["vision_config"] = {"hidden_size": 12, "intermediate_size": 4, "num_hidden_layers": 1}
    given = inputs("llama", "right")
    assert_same(*(x(**given).logits for x in pair_of(hf.AutoModelForCausalLM, name, settings)))


def test_a_prefill_in_chunks_runs_where_eagers_does():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    models = pair_of(hf.AutoModelForSeq2SeqLM, "mvp", BASE | sizes | {"forced_eos_token_id": None})
    assert_same(*(generate(x, inputs("llama"), prefill_chunk_size=3) for x in models))


def test_an_old_transformers_gets_one_sentence():
    program = (
        "import sys, types; sys.modules['transformers'] = types.SimpleNamespace("
        "__version__='4.57.0', __spec__=None); import tilewise.transformers"
    )
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert error.splitlines()[-1].startswith("ImportError: tilewise needs transformers 5.17")
