"""The backward kernels. Each owns a tile of its gradient and sums into it in a fixed order.

That takes seven products for a pair of tiles where atomic additions would take five, and gives the
same bits on every run.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, rows, schedule, softmax
from tilewise.gpu.kernels.arguments import Gradients, Grid, Params, Sources
from tilewise.gpu.kernels.extents import trimmed
from tilewise.gpu.kernels.rows import Keys, Rows
from tilewise.gpu.kernels.schedule import Entry
from tilewise.gpu.kernels.scores import Pairs, distances, load_pairs, score
from tilewise.gpu.kernels.terms import (
    BASE,
    D_SLOPE,
    DELTA,
    FACTOR,
    LSE2,
    Upstream,
    UpstreamParams,
    terms_of,
)


class Queries(NamedTuple):
    entry: Entry
    head: tl.tensor
    i: tl.tensor
    q: Rows
    d_out: Rows
    terms: tl.tuple


class Derivatives(NamedTuple):
    kept: tl.tensor  # the probabilities that dropout keeps
    d_scores: tl.tensor
    d_products: tl.tensor  # not yet scaled
    visible: tl.tensor


@triton.jit
def query_gradients(
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """dq, and each row's share of the gradient of its slope."""
    if redo is None:
        _query_work(tl.program_id(0), sources, upstream, gradients, params, up, grid, C, SAFE)
    else:
        for work in range(
            tl.program_id(0),
            schedule.to_redo(grid.batch_heads * grid.tiles, redo),
            tl.num_programs(0),
        ):
            _query_work(work, sources, upstream, gradients, params, up, grid, C, SAFE)


@triton.jit
def _query_work(
    work: tl.tensor,
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    entry, head, start = schedule.locate(sources, params, grid, work, 1, C.queries, False, C.packed)
    sequence = entry.sequence
    if start < sequence.q_len:
        queries = load_queries(sources, upstream, params, up, entry, head, start, True, C)
        i, valid = queries.i, queries.q.valid
        sweep = schedule.key_sweep(sequence, start, start + C.queries, C.keys)
        sweep = trimmed(sweep, sources, params, entry, head, i, valid, C.keys)

        sums = rows.zeros(C.queries, C.head_size, C), tl.zeros((C.queries,), tl.float32)
        suspect = True
        if C.fast:
            for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
                sums = _query_step(sums, queries, tile * C.keys, sources, params, False, C)
            for n in tl.range(schedule.edge_count(sweep), num_stages=C.stages):
                first = schedule.edge_tile(sweep, n) * C.keys
                sums = _query_step(sums, queries, first, sources, params, True, C)
            suspect = rows.any_row(valid & rows.has_nan(sums[0]))
            sums = rows.only(sums[0], valid & ~suspect), tl.where(suspect, 0.0, sums[1])
        stop = tl.where(suspect, sweep.stop, 0) * C.keys
        for first in tl.range(sweep.start * C.keys, stop, SAFE.keys, num_stages=SAFE.stages):
            sums = _query_step(sums, queries, first, sources, params, True, SAFE)

        at = schedule.result_rows(params.q_rows, params, entry.index, head, sequence.q_first + i)
        dq = rows.only([x * params.scale for x in sums[0]], valid)
        rows.store(gradients.q, at, i < sequence.q_len, dq, C.head_size, C)
        if gradients.alibi_slopes is not None:
            terms = terms_of(upstream, params, up, entry, head, C.packed) + D_SLOPE * up.pitch
            inside = (i < sequence.q_len) & (tl.program_id(1) == 0)
            tl.store(terms + i, tl.where(valid, sums[1], 0.0), inside)


@triton.jit
def _query_step(
    sums: tl.tuple,
    queries: Queries,
    start: tl.tensor,
    sources: Sources,
    params: Params,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    dq, d_slope = sums
    keys = rows.load_keys(
        sources, params, queries.entry, queries.head // params.group, start, edge, C
    )
    pairs = pairs_of(queries, keys, False)
    bias = load_pairs(sources.bias, params.strides.bias, params, pairs)
    d = derivatives(queries, keys, pairs, bias, sources, params, edge, False, C)
    k = keys.k.pieces
    if not C.fast and (sources.mask is not None or sources.bias is not None):
        k = rows.only(k, rows.any_of(d.visible, 0))
    if sources.alibi_slopes is not None:
        d_slope += tl.sum(formulas.alibi(0.0, d.d_scores, distances(pairs), formulas.absolute), 1)
    return rows.accumulate(dq, d.d_products, k, C), d_slope


@triton.jit
def key_gradients(
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """dk and dv, summed over the query heads of the group. One of them may be None."""
    if redo is None:
        _key_work(tl.program_id(0), sources, upstream, gradients, params, up, grid, C, SAFE)
    else:
        for work in range(
            tl.program_id(0),
            schedule.to_redo(grid.batch_heads * grid.tiles, redo),
            tl.num_programs(0),
        ):
            _key_work(work, sources, upstream, gradients, params, up, grid, C, SAFE)


@triton.jit
def _key_work(
    work: tl.tensor,
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    entry, kv_head, start = schedule.locate(sources, params, grid, work, 1, C.keys, True, C.packed)
    sequence = entry.sequence
    if start < sequence.k_len:
        keys = rows.load_keys(sources, params, entry, kv_head, start, True, C)
        j, valid, head = keys.j, keys.k.valid, kv_head * params.group
        sweep = schedule.query_sweep(sequence, start, start + C.keys, C.queries)
        sweep = trimmed(sweep, sources, params, entry, head, j, valid, C.queries)

        sums: tl.tuple = rows.zeros(C.keys, C.head_size, C), rows.zeros(C.keys, C.value_size, C)
        suspect = True
        if C.fast:
            tiles = sweep.inner_stop - sweep.inner_start
            for n in tl.range(tiles * params.group, num_stages=C.stages):
                first = (sweep.inner_start + n % tiles) * C.queries
                sums = _key_step(
                    sums,
                    head + n // tiles,
                    first,
                    keys,
                    entry,
                    sources,
                    upstream,
                    params,
                    up,
                    False,
                    C,
                )
            tiles = schedule.edge_count(sweep)
            for n in tl.range(tiles * params.group, num_stages=C.stages):
                first = schedule.edge_tile(sweep, n % tiles) * C.queries
                sums = _key_step(
                    sums,
                    head + n // tiles,
                    first,
                    keys,
                    entry,
                    sources,
                    upstream,
                    params,
                    up,
                    True,
                    C,
                )
            suspect = False
            if gradients.k is not None:
                suspect |= rows.any_row(valid & rows.has_nan(sums[0]))
            if gradients.v is not None:
                suspect |= rows.any_row(valid & rows.has_nan(sums[1]))
            sums = [rows.only(pieces, valid & ~suspect) for pieces in sums]
        tiles = tl.where(suspect, sweep.stop - sweep.start, 0) * (C.queries // SAFE.queries)
        for n in tl.range(tiles * params.group, num_stages=SAFE.stages):
            first = sweep.start * C.queries + n % tiles * SAFE.queries
            sums = _key_step(
                sums,
                head + n // tiles,
                first,
                keys,
                entry,
                sources,
                upstream,
                params,
                up,
                True,
                SAFE,
            )

        at = schedule.result_rows(params.k_rows, params, entry.index, kv_head, sequence.k_first + j)
        if gradients.k is not None:  # the compiler drops the sum that is not stored
            dk = rows.only([x * params.scale for x in sums[0]], valid)
            rows.store(gradients.k, at, j < sequence.k_len, dk, C.head_size, C)
        if gradients.v is not None:
            dv = rows.only([x * params.kept_gain for x in sums[1]], valid)
            rows.store(gradients.v, at, j < sequence.k_len, dv, C.value_size, C)


@triton.jit
def _key_step(
    sums: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    keys: Keys,
    entry: Entry,
    sources: Sources,
    upstream: Upstream,
    params: Params,
    up: UpstreamParams,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    queries = load_queries(sources, upstream, params, up, entry, head, start, edge, C)
    pairs = pairs_of(queries, keys, True)
    bias = load_pairs(sources.bias, params.strides.bias, params, pairs)
    d = derivatives(queries, keys, pairs, bias, sources, params, edge, True, C)
    q, d_out = queries.q.pieces, queries.d_out.pieces
    if not C.fast and (sources.mask is not None or sources.bias is not None):
        seeing = rows.any_of(d.visible, 0)
        q, d_out = rows.only(q, seeing), rows.only(d_out, seeing)
    dv = rows.accumulate(sums[1], d.kept, d_out, C)
    return rows.accumulate(sums[0], d.d_products, q, C), dv


@triton.jit
def load_queries(
    sources: Sources,
    upstream: Upstream,
    params: Params,
    up: UpstreamParams,
    entry: Entry,
    head: tl.tensor,
    start: tl.tensor,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Queries:
    i, valid = rows.run(start, entry.sequence.q_start, entry.sequence.q_stop, C.queries, edge)
    q = rows.load_queries(sources, params, entry, head, i, valid, C)
    starts = rows.query_starts(upstream.d_out, up.d_out, params, entry, head, i)
    d_out = rows.load(starts, valid, up.d_out.column, C.value_size, q.pieces[0].dtype, C)
    terms = terms_of(upstream, params, up, entry, head, C.packed) + i
    planes = [tl.load(terms + n * up.pitch, valid, 0.0) for n in (LSE2, BASE, FACTOR, DELTA)]
    return Queries(entry, head, i, q, d_out, planes)


@triton.jit
def pairs_of(queries: Queries, keys: Keys, by_key: tl.constexpr) -> Pairs:
    i, j = _spread(queries.i, by_key), _spread(keys.j, not by_key)
    valid = _spread(queries.q.valid, by_key) & _spread(keys.k.valid, not by_key)
    return Pairs(queries.entry, queries.head, i, j, valid)


@triton.jit
def _spread(x: tl.tensor, across: tl.constexpr) -> tl.tensor:
    return x[None, :] if across else x[:, None]


@triton.jit
def derivatives(
    queries: Queries,
    keys: Keys,
    pairs: Pairs,
    bias: tl.tensor,
    sources: Sources,
    params: Params,
    edge: tl.constexpr,
    by_key: tl.constexpr,
    C: tl.constexpr,
) -> Derivatives:
    if not by_key:
        products = rows.products(queries.q, keys.k, C.head_size, C)
        d_kept = rows.products(queries.d_out, keys.v, C.value_size, C)
    else:
        if sources.q.dtype.element_ty == tl.float32:  # whose bits depend on the operands' order
            products = tl.trans(rows.products(queries.q, keys.k, C.head_size, C))
        else:
            products = rows.products(keys.k, queries.q, C.head_size, C)
        d_kept = rows.products(keys.v, queries.d_out, C.value_size, C)
    lse2, base, factor, delta = [_spread(x, by_key) for x in queries.terms]
    scores = score(products, bias, pairs, sources, params, edge, by_key, C)
    weights = softmax.rebuild(scores, lse2, base, factor, C)
    kept, d_scores, d_products = softmax.derivatives(
        weights, d_kept, delta, scores, pairs, sources, params, C
    )
    return Derivatives(kept, d_scores, d_products, scores.visible)
