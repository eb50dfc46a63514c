"""The named workloads. The positional fields are name, batch, heads, keys and head size."""

from dataclasses import replace

import numpy as np

from tilewise.cli.bench.rules import NAMED_RULES
from tilewise.cli.bench.workload import Workload


def _training(workload: Workload) -> Workload:
    return replace(workload, name=f"train-{workload.name}", train=True)


def _decode(name: str, batch: int, heads: tuple[int, int], keys: int, dim: int) -> Workload:
    return Workload(name, batch, heads, keys, dim, 1, layout="cache", causal=True, cold=True)


_ENCODER = Workload("encoder", 8, (12, 12), 512, 64)
_PREFILL = Workload("prefill", 1, (8, 2), 4096, 128, causal=True)
_WINDOW = Workload("window", 1, (16, 2), 4096, 64, causal=True, window=128, sinks=True)
_PACKED = Workload("packed", 128, (12, 12), 512, 64, shortest=8, layout="packed")
_BIAS = Workload("bias", 4, (8, 8), 1024, 64, bias=True)
_DROPOUT = replace(_ENCODER, name="dropout", dropout=0.1)
_DECODE = _decode("decode", 4, (32, 8), 8192, 128)
_PAGED = replace(_decode("decode-paged", 32, (32, 8), 4000, 128), shortest=100, layout="paged")
_LATENT = replace(_decode("decode-latent-16", 4, (16, 1), 8192, 576), dim_v=512, latent=True)

FIXED = (
    _ENCODER,
    Workload("vision", 16, (12, 12), 197, 64, layout="fused"),
    _PREFILL,
    Workload("prefix", 1, (9, 3), 4096, 64, queries=256, causal=True),
    _WINDOW,
    _PACKED,
    Workload("padded", 32, (12, 12), 256, 64, shortest=15, mask="keys"),  # a third are real
    Workload("documents", 1, (8, 8), 4096, 64, mask="documents"),
    _BIAS,
    Workload("capped", 1, (8, 4), 2048, 256, causal=True, softcap=50.0),
    Workload("latent", 1, (8, 8), 2048, 192, dim_v=128, causal=True),
    Workload("tiny", 1, (12, 12), 16, 64, tiny=True),
    *map(_training, (_ENCODER, _PREFILL, _WINDOW, _PACKED, _BIAS, _DROPOUT)),
    _DECODE,
    _decode("decode-long", 1, (8, 1), 131_072, 128),
    _PAGED,
    replace(_PAGED, name="decode-paged-int8", quantised="int8"),
    replace(_PAGED, name="decode-paged-float8", quantised="float8_e4m3fn"),
    replace(_DECODE, name="decode-draft", queries=4),
    _LATENT,
    replace(_LATENT, name="decode-latent-128", heads=(128, 1)),
    replace(_decode("decode-tiny", 1, (9, 3), 256, 64), cold=False, tiny=True),
)

_LOOP = Workload("", 1, (9, 3), 200, 64, queries=1, layout="cache", causal=True, layers=12)
_KV_CACHE = replace(_LOOP, append="KVCache")
_SMALL = Workload("", 8, (2, 2), 60, 32, shortest=5)  # 1 to 8 sequences of 5 to 60 tokens

CHANGING = tuple(
    replace(workload, name=f"changing-{name}")
    for name, workload in {
        "decode-1": replace(_LOOP, layers=1).growing(400),
        "decode-12": _LOOP.growing(400),
        "append-1": replace(_LOOP, layers=1, append="arrays").growing(400),
        "append-12": replace(_LOOP, append="arrays").growing(400),
        "scales-12": replace(_LOOP, layer_scales=True).growing(400),
        "padded": replace(_SMALL, mask="keys").shuffled(400),
        "packed": replace(_SMALL, layout="packed", causal=True).shuffled(400),
        "train": replace(_SMALL, causal=True, train=True).shuffled(400),
        "kvcache-1": _KV_CACHE.growing(400),
        "kvcache-32": replace(_KV_CACHE, batch=32, shortest=200, keys=540).growing(60),
        "kvcache-256": replace(_KV_CACHE, batch=256, shortest=5, keys=60).growing(30),
    }.items()
)


def _rule(name: str) -> Workload:
    """A rule that hides no keys gets fewer tokens, so that all take a similar time."""
    tokens = 4096 if NAMED_RULES[name](1, 1, np.asarray).mask_mod else 2048
    return Workload(f"rule-{name}", 1, (8, 8), tokens, 64, rule=name)


RULES = tuple(map(_rule, NAMED_RULES))

DERIVATIVES = (
    Workload("jvp", 1, (8, 8), 2048, 64, derivative="jvp"),
    Workload("gradient-penalty", 1, (8, 8), 2048, 64, derivative="penalty"),
)

_KEYS = Workload("selected-keys", 1, (16, 1), 16_384, 128, 512, causal=True, listed=2048)
_STEP = replace(_decode("selected-decode", 1, (32, 2), 131_072, 128), listed=2048)

SELECTED = (
    _KEYS,
    replace(_KEYS, name="selected-blocks", key_block=64),
    _training(replace(_KEYS, queries=128)),
    _STEP,
    replace(_STEP, name="selected-decode-4", heads=(32, 8)),
    replace(_STEP, name="selected-decode-blocks", heads=(32, 8), key_block=64),
    replace(_STEP, name="selected-decode-latent", heads=(128, 1), dim=576, dim_v=512, latent=True),
)

CPU = (*FIXED, *CHANGING, *RULES, *DERIVATIVES, *SELECTED)

QUICK = (  # patterns, for both suites
    *("encoder", "prefill", "window", "packed", "documents", "tiny", "train-encoder", "decode"),
    *("changing-decode-12", "changing-packed"),
    *("*causal-4k-d128", "decode-q1-d128"),
)


_CUDA_RULES = "documents", "first-keys", "neighbourhood-2d", "t5"


def _cuda(dim: int) -> list[Workload]:
    """Prefill shapes hold 16k tokens of width 2,048, as in the FlashAttention papers."""

    def prefill(kind: str, keys: int) -> Workload:
        name, heads = f"{kind}-{keys // 1024}k-d{dim}", 2048 // dim
        return Workload(name, 16_384 // keys, (heads, heads), keys, dim, causal=kind != "full")

    forward = [
        *(prefill(kind, keys) for kind in ("full", "causal") for keys in (1024, 4096, 16_384)),
        replace(prefill("window", 8192), window=1024, sinks=True),
        replace(prefill("packed", 4096), batch=16, shortest=64, layout="packed"),
        replace(prefill("bias", 2048), causal=False, bias=True),
    ]
    decode = [
        replace(_decode(f"decode-q{queries}-d{dim}", 16, (32, 8), 8192, dim), queries=queries)
        for queries in (1, 4, 8)
    ]
    paged = replace(decode[0], name=f"decode-paged-d{dim}", layout="paged")
    decode += [paged, replace(paged, name=f"decode-paged-int8-d{dim}", quantised="int8")]
    if dim == 128:
        full = prefill("full", 4096)
        forward += [replace(full, name=f"rule-{name}-d{dim}", rule=name) for name in _CUDA_RULES]
        keys = replace(_KEYS, name=f"selected-keys-d{dim}", heads=(64, 4), queries=1024)
        forward += [keys, replace(keys, name=f"selected-blocks-d{dim}", key_block=64)]
        decode += [replace(decode[0], name=f"selected-decode-d{dim}", keys=32_768, listed=2048)]
    return [*forward, *map(_training, forward), *decode]


CUDA = (*_cuda(128), *_cuda(64))
