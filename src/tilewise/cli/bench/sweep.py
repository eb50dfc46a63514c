"""Seeded random workloads that nobody has tuned to."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from tilewise.cli.bench.workload import BACKWARD_COST, ITEM_BYTES, Layout, Workload

# Caps on a case, so that torch finishes it in a fraction of a second even with dense scores.
MAX_FLOPS = 4e9
MAX_ELEMENTS = 2**24
# A few cases are self-attention over many tokens, with the options for which torch needs no mask.
LONG_CHANCE, LONG_TOKENS, LONG_FLOPS = 0.08, 4096, 2e11
LONG_OPTIONS = {"causal", "sinks", "softcap", "lse"}

CHANCES = {  # how often an option is on, where the entry point and the layout have it
    "causal": 0.5,
    "window": 0.2,
    "shortest": 0.25,
    "mask": 0.2,
    "bias": 0.15,
    "sinks": 0.15,
    "alibi": 0.1,
    "softcap": 0.1,
    "dropout": 0.1,
    "lse": 0.1,
    "dim_v": 0.1,
    "quantised": 0.25,
    "train": 0.35,
    "transposed": 0.2,
}
LAYOUT_LACKS: dict[Layout, set[str]] = {
    "bhsd": {"quantised"},
    "bshd": {"quantised", "transposed"},
    "fused": {"quantised", "transposed"},
    "packed": {"quantised", "transposed", "mask", "bias"},
    "cache": {"mask", "dropout", "train"},
    "paged": {"mask", "bias", "dropout", "train"},
}
ENTRY_POINTS: dict[str, tuple[list[Layout], set[str]]] = {  # its layouts and its options
    "numpy": ([*LAYOUT_LACKS], {*CHANCES} - {"train"}),
    "torch": ([*LAYOUT_LACKS], {*CHANCES}),
    "jax": ([*LAYOUT_LACKS], {*CHANCES} - {"transposed"}),  # its arrays have no strides
    "sdpa": (["bhsd", "bshd"], {*CHANCES} - {"sinks", "softcap", "lse"}),
    "flash_attn": (["bshd", "packed"], {"causal", "window", "alibi", "softcap", "train"}),
    "jax.nn": (["bshd"], {"causal", "bias", "train"}),
    "transformers": (["bshd"], {"causal", "window", "bias", "sinks", "softcap", "dim_v", "train"}),
}
# This share of the cases gains a key on every call, except in JAX, which compiles for each shape.
GROWING_CHANCE, GROWING_CALLS = 0.6, 24
WEIGHTS = {"numpy": 3, "torch": 5, "jax": 2, "sdpa": 2}  # of the entry points; the others have 1


def draw(seed: int, index: int, threads: int, missing: Collection[str] = ()) -> Workload:
    """Case `index` of a sweep. It does not depend on the cases before it.

    `missing` names the optional packages that are not installed: "jax" and "transformers".

    >>> draw(0, 7, threads=2) == draw(0, 7, threads=2) != draw(1, 7, threads=2)
    True
    """
    rng = Random(f"{seed}/{index}")
    entries = [name for name in ENTRY_POINTS if name.partition(".")[0] not in missing]
    via = rng.choices(entries, [WEIGHTS.get(name, 1) for name in entries])[0]
    layouts, options = ENTRY_POINTS[via]
    layout = rng.choice(layouts)
    offered = options - LAYOUT_LACKS[layout]
    on = {name for name, chance in CHANCES.items() if rng.random() < chance} & offered
    dtypes = [name for name in ITEM_BYTES if name != "float64" or "jax" not in via]
    base = Workload(f"case-{index}", 1, (1, 1), 1, 8, layout=layout, via=via)
    base = replace(base, dtype=rng.choice(dtypes), threads=rng.choice((1, threads)))
    long = layout in ("bhsd", "bshd") and rng.random() < LONG_CHANCE
    growing = not long and "jax" not in via and rng.random() < GROWING_CHANCE
    while True:
        base = replace(base, keys=_log_uniform(rng, LONG_TOKENS if long else 1, 32_768))
        for _ in range(100):  # the other sizes are drawn again first, or long cases would be rare
            case = _sized(rng, base, on & LONG_OPTIONS if long else on)
            case = case.growing(GROWING_CALLS) if growing else case
            if _affordable(case := replace(case, queries=None) if long else case, long):
                return case


def _log_uniform(rng: Random, low: int, high: int) -> int:
    return round(math.exp(rng.uniform(math.log(low), math.log(high))))


def _sized(rng: Random, base: Workload, on: set[str]) -> Workload:
    between = partial(_log_uniform, rng)

    def head_size() -> int:
        return rng.choice((between(8, 512), 8 * between(1, 64), 2 ** rng.randint(5, 7)))

    keys, kv_heads = base.keys, between(1, 16)
    queries = None
    if base.cached:
        queries = between(1, min(keys, 64))
    elif base.layout in ("bhsd", "bshd") and base.via != "jax.nn" and rng.random() < 0.4:
        queries = between(1, keys)
    ragged = "shortest" in on or base.layout in ("packed", "paged")
    values: dict[str, Any] = dict.fromkeys(CHANCES, True) | {
        "window": between(1, keys),
        "shortest": between(queries or 1, keys),
        "mask": "keys" if ragged else "documents",
        "softcap": 30.0,
        "dropout": 0.1,
        "dim_v": head_size(),
        "quantised": rng.choice(("int8", "float8_e4m3fn")),
    }
    return replace(
        base,
        batch=between(1, 256),
        heads=(kv_heads * rng.choice((1, 1, 2, 3, 4, 8)), kv_heads),
        queries=queries,
        dim=head_size(),
        **{name: values[name] for name in on | ({"shortest"} if ragged else set())},
    )


def _affordable(w: Workload, long: bool) -> bool:
    scores, width = w.batch * w.heads[0] * w.rows * w.keys, w.dim + w.value_dim
    operands = w.batch * width * (w.heads[0] * w.rows + w.heads[1] * w.keys)
    flops = 2 * scores * width * (BACKWARD_COST if w.train else 1)
    if long:
        return operands <= MAX_ELEMENTS and flops <= LONG_FLOPS
    return max(scores, operands) <= MAX_ELEMENTS and flops <= MAX_FLOPS
