"""A stand-in for a model, which the cache's tests share."""

import numpy as np
import torch

import tilewise
from tilewise import KVCache

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SIZE = 16
TOKEN_BYTES = 2 * 2 * SIZE * 4  # in one float32 layer


def make(**changes):
    arguments = {"layers": 2, "kv_heads": 2, "head_size": SIZE, "page_size": 4}
    return KVCache(**arguments | {"dtype": torch.float32, "device": DEVICE} | changes)


def draw(tokens, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(tokens, heads, SIZE) for heads in (4, 2, 2)]
    return [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]


def run(cache, counts, arrays=None, layers=2, **options):
    arrays = draw(sum(counts.values())) if arrays is None else arrays
    with cache.step(counts) as step:
        return [step.attend(layer, *arrays, **options) for layer in range(layers)]


def with_prompt(tokens, **changes):
    cache = make(**changes)
    cache.add("a")
    run(cache, {"a": tokens}, layers=changes.get("layers", 2))
    return cache


def dense(*arrays, **options):
    rows = [x.double().cpu().numpy() for x in arrays]
    return tilewise.reference.dense(*rows, layout="bshd", **{"causal": True} | options)


def assert_near(actual, expected, atol=2e-5):
    np.testing.assert_allclose(actual.double().cpu().numpy(), expected, atol=atol, rtol=0)
