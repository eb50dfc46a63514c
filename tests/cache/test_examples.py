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


def test_the_manual_gives_the_quantisation_errors_that_are_measured(capsys):
    runpy.run_path(str(ROOT / "examples" / "quantisation_error.py"), run_name="__main__")
    table = capsys.readouterr().out
    assert table.count("%") == 15 and table in (ROOT / "docs" / "serving.md").read_text()
