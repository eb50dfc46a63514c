"""The backward kernels. Each owns a tile of its gradient and sums into it in a fixed order.

That takes seven products for a pair of tiles where atomic additions would take five, and gives the
same bits on every run.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import builtin, formulas, lists, loops, rows, schedule, softmax
from tilewise.gpu.kernels.arguments import Context, Gradients, Grid, Params, Sources
from tilewise.gpu.kernels.extents import trimmed
from tilewise.gpu.kernels.lists import OwnList, OwnUses
from tilewise.gpu.kernels.rows import Keys, Rows
from tilewise.gpu.kernels.schedule import Entry, Sweep
from tilewise.gpu.kernels.scores import Pairs, distances, load_pairs, score
from tilewise.gpu.kernels.softmax import Derivatives
from tilewise.gpu.kernels.terms import (
    BASE,
    D_SLOPE,
    DELTA,
    FACTOR,
    LSE2,
    Upstream,
    UpstreamArrays,
    UpstreamParams,
    terms_of,
)


class Queries(NamedTuple):
    entry: Entry
    head: tl.tensor  # under `key_indices`, for each row
    i: tl.tensor
    q: Rows
    d_out: Rows
    terms: tl.tuple
    own_list: OwnList | int  # 0 unless a program owns these queries, and they have a list


class Operands(NamedTuple):
    """All that one tile of scores is made from."""

    queries: Queries
    keys: Keys
    pairs: Pairs
    bias: tl.tensor


class OwnKeys(NamedTuple):
    entry: Entry
    head: tl.tensor  # the first query head of the group
    keys: Keys
    upstream: Upstream
    uses: OwnUses | int  # 0 without `key_indices`


@triton.jit
def query_gradients(
    sources: Sources,
    arrays: UpstreamArrays,
    gradients: Gradients,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
) -> None:
    """dq, and each row's share of the gradient of its slope."""
    own, jobs = (Upstream(*arrays, *up), gradients, grid, redo), (grid.batch_heads, grid.tiles)
    schedule.run_jobs(_query_job, own, jobs, redo, Context(sources, params), C)


@triton.jit
def _query_job(job: tl.tensor, own: tl.tuple, ctx: Context, C: tl.constexpr) -> None:
    upstream, gradients, grid, redo = own
    fold = lists.rows_per_query(ctx, 1, C)
    entry, owner, start = schedule.locate(ctx, grid, job, fold, C.queries, False, C.packed)
    sequence = entry.sequence
    if (start < sequence.q_len * fold) & schedule.is_due(redo, ctx.params, entry, owner):
        queries, sweep = own_queries(ctx, upstream, entry, owner, start, C)
        head, i, valid = queries.head, queries.i, queries.q.valid

        sums = rows.zeros(C.queries, C.head_size, C), tl.zeros((C.queries,), tl.float32)
        suspect = True
        if C.fast:
            sums = loops.over_keys(_query_step, sums, queries, sweep, ctx, None, C)
            suspect = rows.any_row(valid & rows.has_overflowed(sums[0], ctx))
            sums = rows.only(sums[0], valid & ~suspect), tl.where(suspect, 0.0, sums[1])
        sums = loops.over_keys(_query_step, sums, queries, sweep, ctx, suspect, C)

        at = schedule.result_rows(
            ctx.params.q_rows, ctx.params, entry.index, head, sequence.q_first + i
        )
        dq = rows.only([x * ctx.params.scale for x in sums[0]], valid)
        rows.store(gradients.q, at, i < sequence.q_len, dq, C.head_size, C)
        if gradients.alibi_slopes is not None:
            terms = terms_of(upstream, ctx.params, entry, head, C.packed) + D_SLOPE * upstream.pitch
            inside = (i < sequence.q_len) & (tl.program_id(1) == 0)
            tl.store(terms + i, tl.where(valid, sums[1], 0.0), inside)


@triton.jit
def _query_step(
    sums: tl.tuple,
    queries: Queries,
    start: tl.tensor,
    ctx: Context,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """dQ += dS K."""
    dq, d_slope = sums
    keys = rows.meet_keys(ctx, queries, queries.head // ctx.params.group, start, edge, C)
    pairs = pairs_of(queries, keys, False)
    bias = load_pairs(ctx.sources.bias, ctx.params.strides.bias, ctx.params, pairs)
    d = derivatives(Operands(queries, keys, pairs, bias), ctx, edge, False, C)
    k = keys.k.pieces
    if C.masked and not C.fast:  # A key that no query sees may hold a NaN.
        k = rows.only(k, rows.any_of(d.forward.visible, 0))
    if ctx.sources.alibi_slopes is not None:
        d_slope += tl.sum(builtin.alibi_gradient(d.d_scores, distances(pairs)), 1)
    return _accumulate(dq, d.d_products, k, C), d_slope


@triton.jit
def key_gradients(
    sources: Sources,
    arrays: UpstreamArrays,
    gradients: Gradients,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
) -> None:
    """dk and dv, summed over the query heads of the group. One of them may be None."""
    own, jobs = (Upstream(*arrays, *up), gradients, grid, redo), (grid.batch_heads, grid.tiles)
    schedule.run_jobs(_key_job, own, jobs, redo, Context(sources, params), C)


@triton.jit
def _key_job(job: tl.tensor, own: tl.tuple, ctx: Context, C: tl.constexpr) -> None:
    upstream, gradients, grid, redo = own
    entry, kv_head, start = schedule.locate(ctx, grid, job, 1, C.keys, True, C.packed)
    sequence, head = entry.sequence, kv_head * ctx.params.group
    if (start < sequence.k_len) & schedule.is_due(redo, ctx.params, entry, head):
        keys = rows.load_keys(ctx, entry, kv_head, start, True, C)
        j, valid = keys.j, keys.k.valid
        if ctx.sources.lists is None:
            uses, sweep = 0, schedule.query_sweep(sequence, start, start + C.keys, C.queries)
            sweep = trimmed(sweep, ctx, entry, head, j, valid, C.queries)
        else:
            uses, sweep = lists.uses_of(ctx, entry, kv_head, start, C)
        own_keys = OwnKeys(entry, head, keys, upstream, uses)

        sums: tl.tuple = rows.zeros(C.keys, C.head_size, C), rows.zeros(C.keys, C.value_size, C)
        suspect = True
        if C.fast:
            sums = loops.over_queries(_key_step, sums, own_keys, sweep, ctx, None, C)
            suspect = False
            if gradients.k is not None:
                suspect |= rows.any_row(valid & rows.has_overflowed(sums[0], ctx))
            if gradients.v is not None:
                suspect |= rows.any_row(valid & rows.has_nan(sums[1]))
            sums = [rows.only(pieces, valid & ~suspect) for pieces in sums]
        sums = loops.over_queries(_key_step, sums, own_keys, sweep, ctx, suspect, C)

        at = schedule.result_rows(
            ctx.params.k_rows, ctx.params, entry.index, kv_head, sequence.k_first + j
        )
        if gradients.k is not None:  # the compiler drops the sum that is not stored
            dk = rows.only([x * ctx.params.scale for x in sums[0]], valid)
            rows.store(gradients.k, at, j < sequence.k_len, dk, C.head_size, C)
        if gradients.v is not None:
            dv = rows.only([x * ctx.params.kept_gain for x in sums[1]], valid)
            rows.store(gradients.v, at, j < sequence.k_len, dv, C.value_size, C)


@triton.jit
def _key_step(
    sums: tl.tuple, own: OwnKeys, start: tl.tuple, ctx: Context, edge: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """dV += P^T dO, and dK += dS^T Q."""
    if ctx.sources.lists is None:
        queries = load_queries(ctx, own.upstream, own.entry, start[0], start[1], edge, C)
        pairs = pairs_of(queries, own.keys, True)
    else:
        queries, pairs = _using_queries(own, start, ctx, C)
    bias = load_pairs(ctx.sources.bias, ctx.params.strides.bias, ctx.params, pairs)
    d = derivatives(Operands(queries, own.keys, pairs, bias), ctx, edge, True, C)
    q, d_out = queries.q.pieces, queries.d_out.pieces
    if C.masked and not C.fast:  # A query that sees no key may hold a NaN.
        seeing = rows.any_of(d.forward.visible, 0)
        q, d_out = rows.only(q, seeing), rows.only(d_out, seeing)
    dv = rows.accumulate(sums[1], d.kept, d_out, C)
    return _accumulate(sums[0], d.d_products, q, C), dv


@triton.jit
def _using_queries(
    own: OwnKeys, start: tl.tuple, ctx: Context, C: tl.constexpr
) -> tuple[Queries, Pairs]:
    """Each row comes from one entry of a list. For other keys it is query -1, which sees none."""
    head, i, valid, entries = lists.using_rows(ctx, own.entry, own.uses, start, C.queries)
    queries = _queries_at(ctx, own.upstream, own.entry, (head, i, valid), 0, C)
    pairs = pairs_of(queries, own.keys, True)
    listed = pairs.valid & (pairs.j // ctx.sources.lists.block == entries[None, :])
    return queries, Pairs(own.entry, pairs.head, tl.where(listed, pairs.i, -1), pairs.j, listed)


@triton.jit
def _accumulate(
    totals: tl.tuple, d_products: tl.tensor, pieces: tl.tuple, C: tl.constexpr
) -> tl.tuple:
    """On the safe path, a row of dS that float16 cannot hold is scaled by a power of two."""
    if pieces[0].dtype == tl.float16 and not C.fast:
        exponent = tl.max(tl.abs(d_products), 1).to(tl.int32, bitcast=True) >> 23
        shift = tl.where(exponent < 255, tl.maximum(exponent - (127 + 14), 0), 0)  # to below 2^15
        down, up = [((127 + n) << 23).to(tl.float32, bitcast=True) for n in (-shift, shift)]
        totals = rows.accumulate(rows.scaled(totals, down), d_products * down[:, None], pieces, C)
        totals = rows.scaled(totals, up)
    else:
        totals = rows.accumulate(totals, d_products, pieces, C)
    return totals


@triton.jit
def own_queries(
    ctx: Context,
    upstream: Upstream,
    entry: Entry,
    owner: tl.tensor,
    start: tl.tensor,
    C: tl.constexpr,
) -> tuple[Queries, Sweep]:
    """A program's queries and their tiles of keys. `owner` is their head, or with lists KV head."""
    sequence = entry.sequence
    if ctx.sources.lists is None:
        queries = load_queries(ctx, upstream, entry, owner, start, True, C)
        sweep = schedule.key_sweep(sequence, start, start + C.queries, C.keys)
        sweep = trimmed(sweep, ctx, entry, owner, queries.i, queries.q.valid, C.keys)
    else:
        head, i, own_list, sweep = lists.query_rows(ctx, entry, owner, start, C)
        valid = formulas.visible(i, sequence.q_start, sequence.q_stop)
        queries = _queries_at(ctx, upstream, entry, (head, i, valid), own_list, C)
    return queries, sweep


@triton.jit
def load_queries(
    ctx: Context,
    upstream: Upstream,
    entry: Entry,
    head: tl.tensor,
    start: tl.tensor,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Queries:
    i, valid = rows.run(start, entry.sequence.q_start, entry.sequence.q_stop, C.queries, edge)
    return _queries_at(ctx, upstream, entry, (head, i, valid), 0, C)  # type: ignore[no-any-return]


@triton.jit
def _queries_at(
    ctx: Context, upstream: Upstream, entry: Entry, at: tl.tuple, own_list: OwnList, C: tl.constexpr
) -> Queries:
    head, i, valid = at
    q = rows.load_queries(ctx, entry, head, i, valid, C)
    starts = rows.query_starts(upstream.d_out, upstream.strides, ctx.params, entry, head, i)
    d_out = rows.load(starts, valid, upstream.strides.column, C.value_size, q.pieces[0].dtype, C)
    terms = terms_of(upstream, ctx.params, entry, head, C.packed) + i
    planes = [tl.load(terms + n * upstream.pitch, valid, 0.0) for n in (LSE2, BASE, FACTOR, DELTA)]
    return Queries(entry, head, i, q, d_out, planes, own_list)


@triton.jit
def pairs_of(queries: Queries, keys: Keys, by_key: tl.constexpr) -> Pairs:
    i, j = _spread(queries.i, by_key), _spread(keys.j, not by_key)
    valid = _spread(queries.q.valid, by_key) & _spread(keys.k.valid, not by_key)
    head = _spread(queries.head, by_key) if len(queries.head.shape) else queries.head
    return Pairs(queries.entry, head, i, j, valid)


@triton.jit
def _spread(x: tl.tensor, across: tl.constexpr) -> tl.tensor:
    return x[None, :] if across else x[:, None]


@triton.jit
def derivatives(
    operands: Operands, ctx: Context, edge: tl.constexpr, by_key: tl.constexpr, C: tl.constexpr
) -> Derivatives:
    """S = Q K^T and dP = dO V^T, then P and dS. With `by_key` they are all transposed."""
    queries, keys, pairs, bias = operands
    if not by_key:
        products = rows.products(queries.q, keys.k, C.head_size, C)
        d_kept = rows.products(queries.d_out, keys.v, C.value_size, C)
    else:
        if ctx.sources.q.dtype.element_ty == tl.float32:  # whose bits depend on the operands' order
            products = tl.trans(rows.products(queries.q, keys.k, C.head_size, C))
        else:
            products = rows.products(keys.k, queries.q, C.head_size, C)
        d_kept = rows.products(keys.v, queries.d_out, C.value_size, C)
    lse2, base, factor, delta = [_spread(x, by_key) for x in queries.terms]
    scores = score(products, bias, pairs, ctx, edge, by_key, C)
    weights = softmax.rebuild(scores, lse2, base, factor, C)
    return softmax.derivatives(weights, d_kept, delta, scores, pairs, ctx, C)  # type: ignore[no-any-return]
