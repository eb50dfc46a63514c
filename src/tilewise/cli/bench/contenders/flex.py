"""Compiled FlexAttention, for causal workloads and for a bias."""

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from tilewise.cli.bench.contenders import Put
from tilewise.cli.bench.frameworks import Attend
from tilewise.cli.bench.inputs import Array, Inputs


def build(inputs: Inputs, put: Put) -> Attend:
    w, packed = inputs.workload, inputs.workload.layout == "packed"
    rows, keys = (int(w.cu_seqlens[-1]),) * 2 if packed else (w.rows, w.keys)
    starts = put(np.repeat(w.cu_seqlens[:-1], w.k_lens))  # of each packed token's sequence

    def visible(batch: Array, head: Array, i: Array, j: Array) -> Array:
        p = i + (keys - rows)
        if packed:
            return (starts[i] <= j) & (j <= p)
        return (p - w.window < j) & (j <= p) if w.window else j <= p

    blocks = create_block_mask(visible, None, None, rows, keys, starts.device) if w.causal else None

    def attend(q: Array, k: Array, v: Array, bias: Array = None, sinks: Array = None) -> Array:
        def biased(score: Array, batch: Array, head: Array, i: Array, j: Array) -> Array:
            return score + bias[0, head, i, j]

        if packed:
            q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
        out, aux = flex_attention(
            *(q, k, v),
            score_mod=biased if w.bias else None,
            block_mask=blocks,
            enable_gqa=w.group > 1,
            return_aux=AuxRequest(lse=w.sinks),
        )
        if w.sinks:  # a sink takes its share of each row's weight
            out = (out * torch.sigmoid(aux.lse - sinks[:, None])[..., None]).to(q.dtype)
        return out[0].transpose(0, 1) if packed else out

    # Past its limit on recompiling one function, torch would fall back to eager.
    torch._dynamo.config.recompile_limit = 256
    return torch.compile(attend, dynamic=False, fullgraph=True)
