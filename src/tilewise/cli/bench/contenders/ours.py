"""tilewise, through its public functions and its drop-ins."""

from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

import tilewise
from tilewise.cli.bench.arrays import Array, Attend, Put
from tilewise.cli.bench.contenders import decoding
from tilewise.cli.bench.contenders.contender import (
    Build,
    BuildLoop,
    Contender,
    DecodeLoop,
    SingleCall,
)
from tilewise.cli.bench.frameworks import Jax, NumPy, Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.workload import Workload

COLUMN = "tilewise"


def contender(w: Workload, device: str = "cpu") -> Contender:
    entry_points: dict[str, tuple[Build, NumPy]] = {
        "numpy": (_native, NumPy()),
        "torch": (_native, Torch(device)),
        "jax": (_native, Jax()),
        "sdpa": (_sdpa, Torch(device)),
        "flash_attn": (_flash_attn, Torch(device)),
        "jax.nn": (_jax_nn, Jax()),
        "transformers": (_transformers, Torch(device)),
    }
    build, framework = entry_points[w.via]
    if not w.layers:
        return SingleCall(COLUMN, w.via, w, build, framework=framework, compiles=True)
    loops: dict[str | None, BuildLoop] = {
        None: partial(decoding.views, partial(tilewise.attention, causal=True)),
        "arrays": decoding.cached_attention,
        "KVCache": decoding.kv_cache,
    }
    return DecodeLoop(COLUMN, w.via, w, loops[w.append], framework=framework, compiles=True)


def _native(inputs: Inputs, put: Put) -> Attend:
    w = inputs.workload
    rule = w.mods(put)
    options: dict[str, Any] = {
        "causal": w.causal,
        "window": w.window and (w.window if w.causal else (w.window - 1, w.window - 1)),
        "key_block": w.key_block,
        "softcap": w.softcap,
        "mask_mod": rule.mask_mod,
        "score_mod": rule.score_mod,
        "dropout": w.dropout,
        "seed": 1 if w.dropout else None,
        "return_lse": w.lse,
        "layout": "bshd" if w.layout in ("bshd", "fused") else None,
    }
    options = {name: value for name, value in options.items() if value}
    arrays = {"alibi_slopes": inputs.slopes, "block_table": inputs.block_table}
    arrays["key_indices"] = inputs.key_indices
    arrays |= {f"{name}_scale": scale for name, scale in inputs.scales.items()}
    function: Attend = tilewise.attention
    if w.cached:
        function, arrays["cache_lens"] = tilewise.cached_attention, w.k_lens.astype(np.int32)
        options["causal"] = w.causal
    elif w.layout == "packed":
        function, arrays["cu_seqlens_q"] = tilewise.varlen_attention, w.cu_seqlens
    elif w.mask == "documents":
        arrays["mask"] = w.visible(0)
    elif w.mask == "keys":
        arrays["mask"] = np.arange(w.keys) < w.k_lens[:, None, None, None]
    elif w.shortest:
        options["k_range"] = (0, put(w.k_lens))
    options |= {name: put(x) for name, x in arrays.items() if x is not None}
    attend = partial(function, **options)
    return (lambda *qkv, **rest: attend(*qkv, **rest)[0]) if w.lse else attend


def _sdpa(inputs: Inputs, put: Put) -> Attend:
    from tilewise.cli.bench.contenders import sdpa

    return sdpa.plain(inputs, put, import_module("tilewise.torch").scaled_dot_product_attention)


def _flash_attn(inputs: Inputs, put: Put) -> Attend:
    w, flash_attn = inputs.workload, import_module("tilewise.flash_attn")
    reach = w.window - 1 if w.window else -1
    options = {
        "causal": w.causal,
        "window_size": (reach, reach),
        "softcap": w.softcap or 0.0,
        "alibi_slopes": put(inputs.slopes) if w.alibi else None,
    }
    if w.layout != "packed":
        return partial(flash_attn.flash_attn_func, **options)
    lengths = (put(w.cu_seqlens),) * 2 + (w.keys,) * 2
    return lambda *qkv: flash_attn.flash_attn_varlen_func(*qkv, *lengths, **options)


def _transformers(inputs: Inputs, put: Put) -> Attend:
    w, drop_in = inputs.workload, import_module("tilewise.transformers")
    options = {"is_causal": w.causal, "sliding_window": w.window, "softcap": w.softcap}
    forward = partial(drop_in.attention_forward, import_module("torch").nn.Module(), **options)

    def attend(*qkv: Array, bias: Array = None, sinks: Array = None) -> Array:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        return forward(q, k, v, None, position_bias=bias, s_aux=sinks)[0]

    return attend


def _jax_nn(inputs: Inputs, put: Put) -> Attend:
    function = import_module("tilewise.jax").dot_product_attention

    def attend(q: Array, k: Array, v: Array, bias: Array = None) -> Array:
        return function(q, k, v, bias, is_causal=inputs.workload.causal)

    return attend
