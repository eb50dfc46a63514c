import re
import runpy
from pathlib import Path

import torch

import tilewise

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "continuous_batching.py"


def test_continuous_batching_generates_what_each_request_would_alone(monkeypatch):
    example, freed, free = runpy.run_path(str(EXAMPLE)), [], tilewise.KVCache.free
    monkeypatch.setattr(
        tilewise.KVCache, "free", lambda cache, name: (freed.append(name), free(cache, name))
    )
    model, cache, requests = example["main"]()
    assert len(freed) > len(requests), "the cap should have evicted a request"
    assert cache.bytes_used == 0

    def attend(layer, q, k, v):
        window = example["WINDOWS"][layer]
        rows = [x.numpy() for x in (q, k, v)]
        out, _ = tilewise.reference.dense(*rows, layout="bshd", causal=True, window=window)
        return torch.from_numpy(out).float()

    for request in requests:
        tokens = torch.tensor(request.tokens)
        with torch.no_grad():
            logits = model.cpu()(tokens, torch.arange(len(tokens)), attend)
        assert len(tokens) == request.length
        assert logits.argmax(1)[-13:-1].tolist() == request.tokens[-12:]


def test_the_manual_gives_the_quantisation_errors_that_are_measured():
    measured = runpy.run_path(str(ROOT / "examples" / "quantisation_error.py"))["main"]()
    manual = (ROOT / "docs" / "serving.md").read_text()
    rows = re.findall(r"^\| (\w+) \| (\w+) \| (\S+)% \| (\S+)% \| (\S+)% \|$", manual, re.M)
    assert [row[:2] for row in rows] == list(measured) and len(rows) == 5
    for dtype, by, *figures in rows:
        # The manual rounds to 0.1. It also says that bfloat16 instructions add up to 0.1 more.
        most = 0.151 if dtype == "bfloat16" else 0.051
        for figure, error in zip(figures, measured[dtype, by], strict=True):
            assert -0.051 < 100 * error - float(figure) < most, (dtype, by)


def test_absorbed_latent_attention_equals_the_expanded_form():
    assert runpy.run_path(str(ROOT / "examples" / "latent_attention.py"))["main"]() < 2e-5
