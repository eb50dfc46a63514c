"""The forward kernel.

The query heads of a group share the rows of a tile, so that they read their keys once. With a
short tile and split keys, the same kernel decodes.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, lists, loops, rows, schedule, softmax
from tilewise.gpu.kernels.arguments import Context, Grid, Outputs, Params, Sources, Writes
from tilewise.gpu.kernels.extents import trimmed
from tilewise.gpu.kernels.formulas import INF
from tilewise.gpu.kernels.lists import OwnList
from tilewise.gpu.kernels.rows import Keys, Rows
from tilewise.gpu.kernels.schedule import Entry, Sweep
from tilewise.gpu.kernels.scores import Pairs, load_pairs, score
from tilewise.gpu.kernels.softmax import Statistics


class Split(NamedTuple):
    writes: Writes
    rows: int  # of each split's results, which follow each other


class Queries(NamedTuple):
    entry: Entry
    kv_head: tl.tensor
    head: tl.tensor  # for each row
    i: tl.tensor
    q: Rows
    own_list: OwnList | int  # 0 without `key_indices`


class Partial(NamedTuple):
    """A result over some keys; see `problem.softmax`."""

    statistics: Statistics
    total: tl.tuple


@triton.jit
def forward(
    sources: Sources,
    outputs: Outputs,
    redo: tl.tensor,
    params: Params,
    split: Split,
    grid: Grid,
    C: tl.constexpr,
) -> None:
    """Axis 2 of the launch splits the keys."""
    own, jobs = (outputs, split, grid, redo), (grid.batch_heads, grid.tiles)
    schedule.run_jobs(_job, own, jobs, redo, Context(sources, params), C)


@triton.jit
def _job(job: tl.tensor, own: tl.tuple, ctx: Context, C: tl.constexpr) -> None:
    outputs, split, grid, redo = own
    group = ctx.params.group
    fold = lists.rows_per_query(ctx, group, C)
    entry, kv_head, start = schedule.locate(ctx, grid, job, fold, C.queries, False, C.packed)
    sequence = entry.sequence
    if (start < sequence.q_len * fold) & schedule.is_due(redo, ctx.params, entry, kv_head * group):
        if ctx.sources.lists is None:
            row = start + tl.arange(0, C.queries)
            i, head, own_list = row // group, kv_head * group + row % group, 0
        else:
            head, i, own_list, sweep = lists.query_rows(ctx, entry, kv_head, start, C)
            entry = lists.checked(ctx, entry, own_list)
        valid = formulas.visible(i, sequence.q_start, sequence.q_stop)
        q = rows.load_queries(ctx, entry, head, i, valid, C)
        if ctx.sources.lists is None:
            queries = start // group, tl.cdiv(start + C.queries, group)
            sweep = schedule.key_sweep(sequence, *queries, C.keys)
        sweep = _share(trimmed(sweep, ctx, entry, head, i, valid, C.keys))
        state = _attend(Queries(entry, kv_head, head, i, q, own_list), sweep, ctx, C)

        statistics, factor, lse = softmax.conclude(state.statistics, entry, head, ctx)
        out, inside = rows.scaled(state.total, factor), i < sequence.q_len
        at = schedule.result_rows(
            ctx.params.q_rows, ctx.params, entry.index, head, sequence.q_first + i
        )
        at += tl.program_id(2).to(tl.int64) * split.rows
        if split.writes.out != 0:
            rows.store(outputs.out, at, inside, out, C.value_size, C)
        if split.writes.unrounded != 0:
            rows.store(outputs.unrounded, at, inside, out, C.value_size, C)
        inside &= tl.program_id(1) == 0
        softmax.store(outputs, split.writes, at, inside, statistics, lse)
        if outputs.max is not None:
            tl.store(outputs.max + at, softmax.largest_score(state.statistics, entry), inside)


@triton.jit
def _attend(queries: Queries, sweep: Sweep, ctx: Context, C: tl.constexpr) -> Partial:
    valid, nothing = queries.q.valid, tl.zeros((C.queries,), tl.float32)
    state = Partial(Statistics(nothing - INF, nothing), rows.zeros(C.queries, C.value_size, C))
    suspect = True
    if C.fast:
        state = loops.over_keys(_step, state, queries, sweep, ctx, None, C)
        inexact = softmax.inexact(state.statistics, C) | rows.has_nan(state.total)
        suspect = rows.any_row(valid & inexact)
        state = _only(state, valid & ~suspect)
    state = loops.over_keys(_step, state, queries, sweep, ctx, suspect, C)
    return _only(state, valid)


@triton.jit
def _step(
    state: Partial,
    queries: Queries,
    start: tl.tensor,
    ctx: Context,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Partial:
    """One tile of keys: the scores, the online softmax, and the weighted values."""
    entry, kv_head, head, i, q, _ = queries
    keys = rows.meet_keys(ctx, queries, kv_head, start, edge, C)
    valid, v = keys.k.valid, keys.v.pieces
    pairs = Pairs(
        entry, head[:, None], i[:, None], keys.j[None, :], q.valid[:, None] & valid[None, :]
    )

    products = rows.products(q, keys.k, C.head_size, C)
    if ctx.sources.k_scale is not None:
        products *= _scales(False, queries, keys, valid, ctx, C)[None, :]
    bias = load_pairs(ctx.sources.bias, ctx.params.strides.bias, ctx.params, pairs)
    scores = score(products, bias, pairs, ctx, edge, False, C)
    statistics, weights, rescale = softmax.update(state.statistics, scores, pairs, ctx, C)

    if C.masked and not C.fast:  # A value that no query sees may hold a NaN.
        valid = rows.any_of(scores.visible, 0)
        v = rows.only(v, valid)
    if ctx.sources.v_scale is not None:
        scales = _scales(True, queries, keys, valid, ctx, C)
        if v[0].dtype == tl.float16:  # in which a scaled weight could underflow
            v = rows.scaled(v, scales)
        else:
            weights *= scales[None, :]
    return Partial(statistics, rows.accumulate(rows.scaled(state.total, rescale), weights, v, C))


@triton.jit
def _scales(
    of_values: tl.constexpr,
    queries: Queries,
    keys: Keys,
    valid: tl.tensor,
    ctx: Context,
    C: tl.constexpr,
) -> tl.tensor:
    """Those of a quantised cache, for each key."""
    scales = ctx.sources.v_scale if of_values else ctx.sources.k_scale
    strides = ctx.params.strides.v_scale if of_values else ctx.params.strides.k_scale
    at = rows.key_starts(scales, strides, ctx.params, queries.entry, queries.kv_head, keys.slots, C)
    return tl.load(at, valid, 0).to(tl.float32)


@triton.jit
def _share(sweep: Sweep) -> Sweep:
    """This split's part."""
    tiles = tl.cdiv(sweep.stop - sweep.start, tl.num_programs(2))
    start = sweep.start + tl.program_id(2) * tiles
    return schedule.within(sweep, start, start + tiles)


@triton.jit
def _only(state: Partial, kept: tl.tensor) -> Partial:
    return Partial(softmax.only(state.statistics, kept), rows.only(state.total, kept))
