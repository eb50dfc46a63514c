import inspect
import re
import runpy
from pathlib import Path

import torch

import tilewise
from tests.transformers.models import pair

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "continuous_batching.py"


def test_continuous_batching_generates_what_each_request_would_alone(monkeypatch):
    serve, freed, free = runpy.run_path(str(EXAMPLE))["serve"], [], tilewise.KVCache.free
    monkeypatch.setitem(inspect.unwrap(serve).__globals__, "CHUNK", 8)
    monkeypatch.setattr(
        tilewise.KVCache, "free", lambda cache, name: (freed.append(name), free(cache, name))
    )
    ours, eager = pair("gemma2")
    cache = tilewise.transformers.cache_for(ours, page_size=4, max_bytes=28 * 1024)
    tokens = torch.randint(3, 64, (6, 30), generator=torch.Generator().manual_seed(0)).tolist()
    prompts = [tokens[0][:11] + x[:n] for x, n in zip(tokens, [20, 5, 0, 18, 1, 9], strict=True)]
    options = {"max_new_tokens": 6, "do_sample": False}
    stop = int(eager.generate(torch.tensor(prompts[:1]), **options)[0, -3])

    answers = serve(ours, cache, prompts, 6, stop)
    assert len(freed) > len(prompts) + 1, "the cap should have evicted a request"
    assert cache.bytes_used == 0 and len(answers[0]) < 6
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = eager.generate(torch.tensor([prompt]), **options, eos_token_id=stop)
        assert prompt + answer == expected[0].tolist()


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
