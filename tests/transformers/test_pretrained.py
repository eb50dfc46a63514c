"""Published weights, loaded by name from the Hugging Face Hub."""

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import tilewise.transformers  # noqa: F401 (registers the name)
from tests.spy import DEVICES, spy

pytestmark = pytest.mark.parametrize("device", DEVICES)

TEXTS = ["The three primary colours are", "Once upon a time, in a small town by the sea, there"]


def load(kind, name, device, side):
    """The model with tilewise, and a padded batch."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(name, padding_side=side)
        model = kind.from_pretrained(name, attn_implementation="tilewise", dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} is out of reach on huggingface.co: {error}")
    return model.to(device), tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)


def test_smollm2_generates_eagers_greedy_text(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, batch = load(AutoModelForCausalLM, name, device, "left")
    with spy() as calls:
        got = model.generate(**batch, max_new_tokens=20, do_sample=False)
    model.set_attn_implementation("eager")
    assert len(calls) == 20 * model.config.num_hidden_layers
    assert torch.equal(got, model.generate(**batch, max_new_tokens=20, do_sample=False))


@torch.no_grad()
def test_minilm_gives_eagers_embeddings_for_a_padded_batch(device):
    model, batch = load(AutoModel, "sentence-transformers/all-MiniLM-L6-v2", device, "right")
    with spy() as calls:
        got = model(**batch).last_hidden_state
    model.set_attn_implementation("eager")
    assert [("k_range" in call) for call in calls] == [True] * 6
    torch.testing.assert_close(got, model(**batch).last_hidden_state, atol=2e-5, rtol=1e-4)
