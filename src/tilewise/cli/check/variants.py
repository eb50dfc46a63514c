"""Each variant of attention as a call of a public function, with the reference's answer to it."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import tilewise
from tilewise.reference import dense

Array = np.ndarray[Any, Any]
Record = dict[str, Any]

# The error allowed for standard normal inputs, beyond twice epsilon times the largest output.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 1e-5, "float16": 1e-5}
# No length is a multiple of a tile.
BATCH, HEADS, QUERIES, KEYS, HEAD_SIZE = 2, 4, 150, 333, 64


class Trial(NamedTuple):
    function: Callable[..., Any]
    arguments: dict[str, Any]
    expected: tuple[Array, ...]  # out and lse

    @property
    def arrays(self) -> dict[str, Array]:
        return {name: x for name, x in self.arguments.items() if isinstance(x, np.ndarray)}


class Inputs:
    """Seeded standard normal arrays of one dtype."""

    def __init__(self, seed: int, dtype: str) -> None:
        self.rng = np.random.default_rng(seed)
        self.dtype = np.dtype(ml_dtypes.bfloat16 if dtype == "bfloat16" else dtype)

    def normal(self, *shape: int) -> Array:
        return self.rng.standard_normal(shape).astype(self.dtype)

    def qkv(
        self, queries: int = QUERIES, keys: int = KEYS, kv_heads: int = HEADS
    ) -> dict[str, Array]:
        k, v = self.normal(2, BATCH, kv_heads, keys, HEAD_SIZE)
        return {"q": self.normal(BATCH, HEADS, queries, HEAD_SIZE), "k": k, "v": v}


def _attention(inputs: Inputs, **arguments: Any) -> Trial:
    arguments = inputs.qkv() | arguments
    return Trial(tilewise.attention, arguments, dense(**arguments))


def _grouped(inputs: Inputs) -> Trial:
    arrays = inputs.qkv(kv_heads=2) | {"v": inputs.normal(1, 2, KEYS, 40)}
    return _attention(inputs, layout="bshd", **{n: x.swapaxes(1, 2) for n, x in arrays.items()})


def _matrices(inputs: Inputs) -> Trial:
    return _attention(inputs, **{name: x[0, 0, ::2] for name, x in inputs.qkv().items()})


def _mask(inputs: Inputs, **options: Any) -> Trial:
    return _attention(inputs, mask=inputs.rng.random((BATCH, 1, QUERIES, KEYS)) < 0.5, **options)


def _scores(inputs: Inputs) -> dict[str, Any]:
    slopes = 2.0 ** -np.arange(2, 2 + HEADS)
    return {"bias": inputs.normal(HEADS, QUERIES, KEYS), "softcap": 5.0, "alibi_slopes": slopes}


def _combined(inputs: Inputs) -> Trial:
    rules = {"window": (100, 20), "k_range": (7, [KEYS, 250]), "sinks": inputs.normal(HEADS)}
    return _mask(inputs, dropout=0.1, seed=1, **rules, **_scores(inputs), **inputs.qkv(kv_heads=1))


def _rules(inputs: Inputs) -> Trial:
    """Documents as a `mask_mod`, and a learned bias for each distance as a `score_mod`."""

    def rules(document: Any, table: Any) -> dict[str, Any]:
        def same_document(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            return tilewise.lookup(document, b, q_idx) == tilewise.lookup(document, b, kv_idx)

        def relative(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
            return score + tilewise.lookup(table, h, (q_idx - kv_idx).clip(0, 31))

        return {"causal": True, "mask_mod": same_document, "score_mod": relative}

    def attend(document: Any, table: Any, **arguments: Any) -> Any:
        return tilewise.attention(**arguments, **rules(document, table))

    qkv, table = inputs.qkv(), inputs.normal(HEADS, 32)
    document = np.sort(inputs.rng.integers(5, size=(BATCH, KEYS)))
    expected = dense(**qkv, **rules(document, table.astype(float)))
    return Trial(attend, qkv | {"document": document, "table": table}, expected)


def _packed(inputs: Inputs) -> Trial:
    offsets = [0, 1, 1, 200, 237, KEYS]
    q, k, v = inputs.normal(3, KEYS, HEADS, HEAD_SIZE)
    parts = [
        dense(q[a:b], k[a:b], v[a:b], causal=True, layout="bshd") for a, b in pairwise(offsets)
    ]
    arguments = {"q": q, "k": k, "v": v, "cu_seqlens_q": offsets, "causal": True}
    expected = tuple(map(np.concatenate, zip(*parts, strict=True)))
    return Trial(tilewise.varlen_attention, arguments, expected)


def _paged(inputs: Inputs, quantised: bool = False) -> Trial:
    """One token is appended to each sequence. Sequence b owns the pages b, b + BATCH, and so on."""
    page_size, pages, lens = 16, 80, np.array([1200, 37])
    q, k, v = inputs.qkv(1, pages * page_size, kv_heads=2).values()
    arguments: dict[str, Any] = {"q": q, "cache_lens": lens}
    arguments["block_table"] = np.arange(BATCH * pages).reshape(pages, BATCH).T
    step = 1 / 16  # a power of two, so that every dtype holds the quantised values exactly
    if quantised:
        k, v = ((np.round(x.astype(float) / step) * step).astype(q.dtype) for x in (k, v))
        arguments |= {"k_scale": step, "v_scale": step}
    for name, x in ("k", k), ("v", v):
        arguments[f"{name}_new"] = x[np.arange(BATCH), :, lens, None]
        cache = (x.astype(float) / step).astype(np.int8) if quantised else x.copy()
        cache[np.arange(BATCH), :, lens] = 0
        cache = cache.reshape(BATCH, 2, pages, page_size, HEAD_SIZE).transpose(2, 0, 1, 3, 4)
        arguments[f"{name}_cache"] = cache.reshape(-1, 2, page_size, HEAD_SIZE)
    return Trial(tilewise.cached_attention, arguments, dense(q, k, v, k_range=(0, lens + 1)))


VARIANTS: dict[str, Callable[[Inputs], Trial]] = {
    "full": _attention,
    "grouped heads, Dv != D, bshd": _grouped,
    "strided matrices": _matrices,
    "causal, over a prefix": partial(_attention, causal=True),
    "causal, on a sub-range": partial(_attention, causal=True, q_offset=90, k_offset=100),
    "sliding window": partial(_attention, causal=True, window=50),
    "window and sinks": lambda x: _attention(x, window=(30, 9), sinks=x.normal(HEADS)),
    "packed sequences": _packed,
    "lse in base 2": partial(_attention, lse_base=2),
    "padding ranges": partial(_attention, q_range=(0, [QUERIES, 99]), k_range=([0, 120], None)),
    "boolean mask": _mask,
    "bias, softcap and ALiBi": lambda x: _attention(x, **_scores(x)),
    "all combined, with dropout": _combined,
    "rules": _rules,
    "decode, split keys": lambda x: _attention(x, sinks=1.0, **x.qkv(2, 3000, kv_heads=1)),
    "paged cache, append": _paged,
    "int8 cache, append": partial(_paged, quantised=True),
}


def check(variant: str, dtype: str, device: str, seed: int) -> Record:
    """Run one variant in one dtype, and compare it with the reference."""
    inputs = Inputs(seed, dtype)
    function, arguments, expected = trial = VARIANTS[variant](inputs)
    arrays = trial.arrays
    if device != "cpu":
        arguments |= {name: tensor(x, device) for name, x in arrays.items()}
    results = function(**arguments, return_lse=True)
    if device != "cpu":
        results = [x.double().cpu().numpy() for x in results]
    error = largest_error(results, expected)
    rounding = 2 * float(ml_dtypes.finfo(inputs.dtype).eps) * float(np.abs(expected[0]).max())  # type: ignore[no-untyped-call]
    tolerance = TOLERANCES[dtype] + rounding
    return {
        "variant": variant,
        "dtype": dtype,
        "shapes": {name: x.shape for name, x in arrays.items()},
        "error": error,
        "tolerance": tolerance,
        "ok": error <= tolerance,
    }


def largest_error(results: Any, expected: Any) -> float:
    """The largest absolute difference: 0 between equal infinities, and NaN if there is one."""
    errors = [
        np.subtract(result, exact, np.zeros(exact.shape), where=result != exact)
        for result, exact in zip((x.astype(float) for x in results), expected, strict=True)
    ]
    return float(np.max([np.abs(error).max() for error in errors]))


def tensor(x: Array, device: str) -> Any:
    torch = import_module("torch")
    return torch.tensor(x.astype(float), dtype=getattr(torch, x.dtype.name), device=device)
