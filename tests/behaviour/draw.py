"""Random cases, with sizes on both sides of the kernels' boundaries."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch

from tests.behaviour.backend import DEPTH
from tests.behaviour.cases import CachedCase, Case, PackedCase

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
FEATURES = ("mask", "bias", "softcap", "alibi_slopes", "dropout")


@dataclass(frozen=True)
class Structure:
    """What a kernel is compiled for. Tests share a few of these, and draw all else freely."""

    dtype: torch.dtype
    head_size: int = 16
    value_size: int = 16
    features: tuple[str, ...] = ()

    def __str__(self):
        dtype = str(self.dtype).removeprefix("torch.")
        return "-".join([dtype, f"{self.head_size}x{self.value_size}", *self.features])

    def on(self, backend):
        return replace(self, dtype=backend.widest) if self.dtype == torch.float64 else self

    def without(self, *features):
        return replace(self, features=tuple(x for x in self.features if x not in features))


def _any_structure(rng):
    sizes = [int(rng.choice([rng.integers(1, 140), 32, 64, 128])) for _ in range(2)]
    features = tuple(name for name in FEATURES if rng.random() < 0.3)
    return Structure(DTYPES[rng.integers(4)], *sizes, features)


STRUCTURES = [
    Structure(torch.float64),
    Structure(torch.float64, 19, 7, FEATURES),
    Structure(torch.float32, 64, 64),
    Structure(torch.float32, 24, 40, ("mask", "alibi_slopes")),
    Structure(torch.bfloat16, 64, 64),
    Structure(torch.bfloat16, 33, 17, ("bias", "softcap", "dropout")),
    Structure(torch.float16, 40, 72, ("mask",)),
    *(_any_structure(np.random.default_rng(seed)) for seed in range(DEPTH - 1)),
]


@dataclass(frozen=True)
class Sizes:
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int


def normal(rng, *shape, dtype=torch.float64):
    return torch.as_tensor(rng.standard_normal(shape), dtype=torch.float64).to(dtype)


def plain_case(rng, structure, sizes):
    """Normal q, k and v, and no options."""
    batch, kv_heads, dtype = sizes.batch, sizes.kv_heads, structure.dtype
    return Case(
        normal(rng, batch, kv_heads * sizes.group, sizes.queries, structure.head_size, dtype=dtype),
        normal(rng, batch, kv_heads, sizes.keys, structure.head_size, dtype=dtype),
        normal(rng, batch, kv_heads, sizes.keys, structure.value_size, dtype=dtype),
    )


def dense_case(rng, structure, backend):
    sizes = _sizes(rng, backend)
    case = plain_case(rng, structure.on(backend), sizes)
    options = _options(rng, structure.on(backend), sizes)
    for name, length in ("q_range", sizes.queries), ("k_range", sizes.keys):
        if rng.random() < 0.25:
            options[name] = _range(rng, sizes.batch, length)
    if rng.random() < 0.3:
        options |= _offsets(rng, sizes, shape=())
    shared = _pick(rng, "", "", "", "", "q", "kv")  # broadcast along the batch
    case = case.with_tensors({name: getattr(case, name)[:1] for name in shared})
    return replace(case, options=options, layout=_pick(rng, "bhsd", "bshd"))


def packed_case(rng, structure, backend):
    structure, sizes = structure.on(backend).without("mask", "bias"), _sizes(rng, backend, 5)
    case = plain_case(rng, structure, sizes)
    q_lens = _lengths(rng, sizes.batch, sizes.queries)
    k_lens = _lengths(rng, sizes.batch, sizes.keys)
    options = _options(rng, structure, sizes) | _aligned(q_lens, k_lens)
    if rng.random() < 0.7:
        return PackedCase(case.q, case.k, case.v, options)
    options |= _offsets(rng, sizes, shape=_pick(rng, (), (sizes.batch,)))
    return PackedCase(case.q, case.k, case.v, options, default_offsets=False)


def cached_case(rng, structure, backend):
    packed, appends = bool(rng.random() < 0.4), bool(rng.random() < 0.6)
    structure = structure.on(backend).without("dropout", *["mask", "bias"] * packed)
    page_size = _pick(rng, None, None, 1, 7, 16, 64, 256)
    sizes = _sizes(rng, backend, 4)
    longest = max(sizes.keys, sizes.queries, 1)
    capacity = -(-(longest + _pick(rng, 0, 5)) // (page_size or 1)) * (page_size or 1)
    sizes = replace(sizes, keys=capacity)

    q_lens = _lengths(rng, sizes.batch, sizes.queries) if packed else [sizes.queries] * sizes.batch
    lens = _lengths(rng, sizes.batch, longest)
    if appends:
        lens = np.maximum(lens, q_lens).tolist()
    options = _options(rng, structure, sizes) | _aligned(q_lens, lens)
    if not packed and rng.random() < 0.2:
        options["k_range"] = ([int(rng.integers(n + 1)) for n in lens], lens)
    case, layout = plain_case(rng, structure, sizes), _pick(rng, "bhsd", "bshd")
    return CachedCase(case.q, case.k, case.v, options, layout, page_size, packed, appends)


def with_lists(case, rng):
    """The case with `key_indices`: in any order, with repeats and unused entries."""
    batch, (heads, queries), keys = (
        max(len(case.q), len(case.k)),
        case.q.shape[1:3],
        case.k.shape[2],
    )
    block = _pick(rng, 1, 1, 1, 3, 16, 64, keys + 5)
    blocks = -(-keys // block)
    length = min(_pick(rng, 0, 3, 20, 150, blocks // 2, 2 * blocks), 2 * blocks)
    shape = [
        _pick(rng, 1, batch),
        _pick(rng, 1, case.k.shape[1], heads),
        _pick(rng, 1, queries, queries),
        min(length, max(2**20 // max(batch * heads * queries * block, 1), 1)),
    ]
    entries = torch.from_numpy(rng.integers(-1 - blocks // 8, blocks, size=shape))
    entries = _pick(rng, entries, entries, entries.sort().values)
    return case.with_options(key_indices=entries[(0,) * _pick(rng, 0, 0, 0, 1, 2)], key_block=block)


def _pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def _sizes(rng, backend, max_batch=3):
    def between(low, high):
        return int(rng.integers(low, high + 1))

    def near(*edges):
        return _pick(rng, *edges) + between(-1, 1)

    group = _pick(rng, 1, 1, 2, 3, 4, 8)
    regimes = [
        (between(0, 20), between(0, 40)),
        (near(16, 32, 64, 128) // _pick(rng, 1, group), near(32, 64, 96, 128)),
        (between(1, 130), between(1, 200)),
        (between(1, 20) // _pick(rng, 1, group) or 1, between(1, 300)),
    ]
    if backend.interpreted:
        regimes += [(1, between(500, 1100))]
    else:
        regimes += [
            (between(500, 700) // group, between(550, 1300)),  # several panels and key chunks
            (between(1, 26) // group or 1, near(1024, 2048, between(1000, 4200))),  # split keys
            (between(17, 70) // group, between(1000, 2500)),
        ]
    queries, keys = _pick(rng, *regimes)
    sizes = Sizes(between(1, max_batch), between(1, 3), group, queries, keys)

    # The cost in tiles of 64 by 64: the interpreter's on Triton, and otherwise the oracles'.
    tiles, budget = (
        math.ceil(queries / 64) * math.ceil(keys / 64),
        24 if backend.interpreted else 300,
    )
    for name in rng.permutation(["batch", "kv_heads"]).tolist() + ["group"] * backend.interpreted:
        while sizes.batch * sizes.kv_heads * sizes.group * tiles > budget and vars(sizes)[name] > 1:
            sizes = replace(sizes, **{name: vars(sizes)[name] - 1})
    return sizes


def _options(rng, structure, sizes):
    """The options that all three functions take, and the structure's mask and bias."""
    heads = sizes.kv_heads * sizes.group
    pairs = (sizes.batch, heads, sizes.queries, sizes.keys)
    wide = torch.promote_types(structure.dtype, torch.float32)

    def reach():
        return int(rng.integers(_pick(rng, 4, 100, sizes.keys + 2)))

    def per_head():
        return _pick(rng, (), (heads,), (sizes.batch, heads), (sizes.batch, 1))

    options = _pick(
        rng,
        {},
        {"causal": True},
        {"causal": True, "window": reach() + 1},
        {"window": (_pick(rng, reach(), reach(), None), _pick(rng, reach(), reach(), None))},
    )
    if rng.random() < 0.3:
        options["scale"] = float(rng.uniform(-2, 2)) / math.sqrt(structure.head_size)
    if rng.random() < 0.4:
        options["sinks"] = 3 * normal(rng, *per_head(), dtype=wide)
    if rng.random() < 0.2:
        options["lse_base"] = 2
    if "softcap" in structure.features:
        options["softcap"] = _pick(rng, 0.5, 3.0, 50.0)
    if "alibi_slopes" in structure.features:
        options["alibi_slopes"] = normal(rng, *per_head(), dtype=wide).abs() / 16
    if "dropout" in structure.features:
        options |= {"dropout": _pick(rng, 0.1, 0.5), "seed": int(rng.integers(2**63))}
    if "mask" in structure.features:
        options["mask"] = _pattern(rng, _broadcastable(rng, pairs))
    if "bias" in structure.features:
        shape = _broadcastable(rng, pairs)
        bias = normal(rng, *shape, dtype=structure.dtype)
        options["bias"] = _pick(rng, bias, bias.masked_fill(~_pattern(rng, shape), -math.inf))
    return options


def _broadcastable(rng, shape):
    chances = (0.5, 0.5, 0.25, 0.1)
    kept = [1 if rng.random() < chance else n for n, chance in zip(shape, chances, strict=True)]
    return kept[_pick(rng, 0, 0, 1, 2, 3) :]


def _pattern(rng, shape):
    """Booleans in blocks and in specks, so that some tiles are empty, some full and some mixed."""
    block = _pick(rng, 1, 50, 200)
    blocks = rng.choice([0, 0.7, 1, 1], size=[n // block + 1 for n in shape[-2:]])
    chance = blocks[np.ix_(*(np.arange(n) // block for n in shape[-2:]))]
    return torch.from_numpy(rng.random(shape) < chance)


def _range(rng, batch, length):
    start = rng.integers(length // 2 + 1, size=_pick(rng, (), (batch,)))
    stop = rng.integers(length // 2, length + 1, size=_pick(rng, (), (batch,)))
    return tuple(_pick(rng, None, x.tolist(), x.tolist()) for x in (start, stop))


def _offsets(rng, sizes, shape):
    k_offset = rng.integers(-1000, 1000, size=shape) * _pick(rng, 0, 1)
    q_offset = k_offset + rng.integers(-sizes.queries // 2 - 1, sizes.keys + 2, size=shape)
    return {"q_offset": np.asarray(q_offset).tolist(), "k_offset": np.asarray(k_offset).tolist()}


def _lengths(rng, count, longest):
    """One sequence is the longest; others may be empty or one token long."""
    lens = [
        _pick(rng, 0, min(1, longest), *rng.integers(longest + 1, size=4)) for _ in range(count)
    ]
    lens[rng.integers(count)] = longest
    return [int(n) for n in lens]


def _aligned(q_lens, k_lens):
    q_offset = np.subtract(k_lens, q_lens).tolist()
    return {"q_range": (None, q_lens), "k_range": (None, k_lens), "q_offset": q_offset}
