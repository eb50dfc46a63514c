"""Compiled FlexAttention. Its block mask is built once, outside the timing."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from tilewise.cli.bench.arrays import Array, Attend, Put
from tilewise.cli.bench.contenders.contender import Contender, SingleCall
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.workload import Workload

COLUMN = "FlexAttention"


def contenders(w: Workload) -> Iterator[Contender]:
    """It cannot train on a CPU. It compiles slowly, so it runs only where SDPA needs a mask."""
    needs_a_rule = w.window or w.shortest or w.mask or w.bias or w.rule
    if needs_a_rule and not (w.train or w.cached) and w.dtype != "float64":
        yield SingleCall(COLUMN, "compiled", w.eased(), build, framework=Torch(), compiles=True)


def build(inputs: Inputs, put: Put) -> Attend:
    w, packed = inputs.workload, inputs.workload.layout == "packed"
    rows, keys = (int(w.cu_seqlens[-1]),) * 2 if packed else (w.rows, w.keys)
    rule, blocks = w.mods(put), None
    if mask_mod := rule.mask_mod or _mask_mod(w, put):
        batch, device = w.batch if w.mask == "keys" else None, put(w.k_lens).device
        blocks = create_block_mask(mask_mod, batch, None, rows, keys, device)

    def attend(q: Array, k: Array, v: Array, bias: Array = None, sinks: Array = None) -> Array:
        def biased(score: Array, batch: Array, head: Array, i: Array, j: Array) -> Array:
            return score + bias[0, head, i, j]

        out, aux = flex_attention(
            *(q, k, v),
            score_mod=biased if w.bias else rule.score_mod,
            block_mask=blocks,
            enable_gqa=w.group > 1,
            return_aux=AuxRequest(lse=w.sinks),
        )
        if w.sinks:  # a sink takes its share of each row's weight
            out = (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)
        return out

    # Past its limit on recompiling one function, torch would fall back to eager.
    torch._dynamo.config.recompile_limit = 256
    compiled = torch.compile(attend, dynamic=False, fullgraph=True)
    if not packed:
        return compiled
    # These views stay outside the compiled function, since its CPU kernel fails on them.
    return lambda *qkv: compiled(*(x[None].transpose(1, 2) for x in qkv))[0].transpose(0, 1)


def _mask_mod(w: Workload, put: Put) -> Callable[..., Array] | None:
    if w.mask == "keys":
        lengths = put(w.k_lens)
        return lambda b, h, i, j: j < lengths[b]
    if w.mask == "documents":
        w = w.documents_packed()
    if w.layout == "packed":  # each token's sequence starts and stops at these tokens
        starts, stops = (put(np.repeat(x, w.k_lens)) for x in (w.cu_seqlens[:-1], w.cu_seqlens[1:]))
        causal = w.causal
        return lambda b, h, i, j: (starts[i] <= j) & (j <= i if causal else j < stops[i])
    offset, window = w.keys - w.rows, w.window
    if window:
        return lambda b, h, i, j: (i + offset - window < j) & (j <= i + offset)
    return (lambda b, h, i, j: j <= i + offset) if w.causal else None
