"""Selected keys in torch: gather each query's keys, and give them to SDPA as a batch."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from tilewise.cli.bench.arrays import Array, Attend, Put
from tilewise.cli.bench.contenders.contender import Contender, SingleCall
from tilewise.cli.bench.frameworks import Torch
from tilewise.cli.bench.inputs import Inputs
from tilewise.cli.bench.workload import Workload

COLUMN = "gather and SDPA"


def contenders(w: Workload) -> Iterator[Contender]:
    """Small gathers stay in the CPU's cache, but each one has a gradient as large as k."""
    for queries in sorted({min(n, w.rows) for n in ((8, w.rows) if w.train else (2, 8))}):
        form = f"{queries} queries at a time"
        yield SingleCall(COLUMN, form, w, partial(build, queries), framework=Torch())


def build(queries: int, inputs: Inputs, put: Put) -> Attend:
    """The lists become rows of the flattened keys outside the timing."""
    w, block = inputs.workload, inputs.workload.key_block or 1
    owners = np.arange(w.batch * w.heads[1]).reshape(w.batch, -1, 1, 1)
    keys = inputs.key_indices[..., None] * block + np.arange(block)
    rows = put(keys.reshape(*keys.shape[:3], -1) + owners * w.keys).flatten(0, 1)
    parts = [x.flatten() for x in rows.split(queries, 1)]

    def gather(x: Array, rows: Array) -> Array:
        return x.flatten(0, 2).index_select(0, rows).view(owners.size, -1, w.listed, x.shape[-1])

    def attend(q: Array, k: Array, v: Array) -> Array:
        # A query is a head of SDPA, and the heads that share its list are its rows.
        q, outs = q.reshape(owners.size, w.group, w.rows, w.dim).transpose(1, 2), []
        for own, rows in zip(q.split(queries, 1), parts, strict=True):
            keys = gather(k, rows)
            values = keys if w.latent else gather(v, rows)  # the fused kernel needs equal sizes
            outs.append(scaled_dot_product_attention(own, keys, values)[..., : w.value_dim])
        return torch.cat(outs, 1).transpose(1, 2).reshape(inputs.out_shape)

    return attend
