import runpy
from pathlib import Path

import torch

import tilewise

EXAMPLE = Path(__file__).parents[2] / "examples" / "continuous_batching.py"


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
