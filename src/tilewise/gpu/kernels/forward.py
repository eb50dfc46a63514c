"""The forward kernel.

The query heads of a group share the rows of a tile, so that they read their keys once. With a
short tile and split keys, the same kernel decodes.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, rows, schedule, softmax
from tilewise.gpu.kernels.arguments import Grid, Outputs, Params, Sources, Writes
from tilewise.gpu.kernels.extents import trimmed
from tilewise.gpu.kernels.formulas import INF
from tilewise.gpu.kernels.rows import Keys, Rows
from tilewise.gpu.kernels.schedule import Entry, Sweep
from tilewise.gpu.kernels.scores import Pairs, load_pairs, score
from tilewise.gpu.kernels.softmax import Statistics
from tilewise.problem.shapes import Strides


class Queries(NamedTuple):
    entry: Entry
    kv_head: tl.tensor
    head: tl.tensor  # for each row
    i: tl.tensor
    q: Rows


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
    writes: Writes,
    split_rows: tl.tensor,
    grid: Grid,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """Axis 2 of the launch splits the keys. Split n writes its results `n * split_rows` on."""
    if redo is None:
        _work(tl.program_id(0), sources, outputs, params, writes, split_rows, grid, C, SAFE)
    else:
        for work in range(
            tl.program_id(0),
            schedule.to_redo(grid.batch_heads * grid.tiles, redo),
            tl.num_programs(0),
        ):
            _work(work, sources, outputs, params, writes, split_rows, grid, C, SAFE)


@triton.jit
def _work(
    work: tl.tensor,
    sources: Sources,
    outputs: Outputs,
    params: Params,
    writes: Writes,
    split_rows: tl.tensor,
    grid: Grid,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    group = params.group
    entry, kv_head, start = schedule.locate(
        sources, params, grid, work, group, C.queries, False, C.packed
    )
    sequence = entry.sequence
    if start < sequence.q_len * group:
        row = start + tl.arange(0, C.queries)
        i, head = row // group, kv_head * group + row % group
        valid = formulas.visible(i, sequence.q_start, sequence.q_stop)
        q = rows.load_queries(sources, params, entry, head, i, valid, C)
        sweep = schedule.key_sweep(
            sequence, start // group, tl.cdiv(start + C.queries, group), C.keys
        )
        sweep = _share(trimmed(sweep, sources, params, entry, head, i, valid, C.keys))
        state = _attend(Queries(entry, kv_head, head, i, q), sweep, sources, params, C, SAFE)

        statistics, factor, lse = softmax.conclude(state.statistics, entry, head, sources, params)
        out, inside = rows.scaled(state.total, factor), i < sequence.q_len
        at = schedule.result_rows(params.q_rows, params, entry.index, head, sequence.q_first + i)
        at += tl.program_id(2).to(tl.int64) * split_rows
        if writes.out != 0:
            rows.store(outputs.out, at, inside, out, C.value_size, C)
        if writes.unrounded != 0:
            rows.store(outputs.unrounded, at, inside, out, C.value_size, C)
        softmax.store(outputs, writes, at, inside & (tl.program_id(1) == 0), statistics, lse)


@triton.jit
def _attend(
    queries: Queries,
    sweep: Sweep,
    sources: Sources,
    params: Params,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> Partial:
    valid, nothing = queries.q.valid, tl.zeros((C.queries,), tl.float32)
    state = Partial(Statistics(nothing - INF, nothing), rows.zeros(C.queries, C.value_size, C))
    suspect = True
    if C.fast:
        for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
            state = _step(state, queries, tile * C.keys, sources, params, False, C)
        for n in tl.range(schedule.edge_count(sweep), num_stages=C.stages):
            state = _step(
                state, queries, schedule.edge_tile(sweep, n) * C.keys, sources, params, True, C
            )
        inexact = softmax.inexact(state.statistics, C) | rows.has_nan(state.total)
        suspect = rows.any_row(valid & inexact)
        state = _only(state, valid & ~suspect)
    stop = tl.where(suspect, sweep.stop, 0) * C.keys
    for start in tl.range(sweep.start * C.keys, stop, SAFE.keys, num_stages=SAFE.stages):
        state = _step(state, queries, start, sources, params, True, SAFE)
    return _only(state, valid)


@triton.jit
def _step(
    state: Partial,
    queries: Queries,
    start: tl.tensor,
    sources: Sources,
    params: Params,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Partial:
    entry, kv_head, head, i, q = queries
    keys = rows.load_keys(sources, params, entry, kv_head, start, edge, C)
    valid, v = keys.k.valid, keys.v.pieces
    pairs = Pairs(
        entry, head[:, None], i[:, None], keys.j[None, :], q.valid[:, None] & valid[None, :]
    )

    products = rows.products(q, keys.k, C.head_size, C)
    if sources.k_scale is not None:
        products *= _scales(
            sources.k_scale, params.strides.k_scale, params, queries, keys, valid, C
        )[None, :]
    bias = load_pairs(sources.bias, params.strides.bias, params, pairs)
    scores = score(products, bias, pairs, sources, params, edge, False, C)
    statistics, weights, rescale = softmax.update(
        state.statistics, scores, pairs, sources, params, C
    )

    if not C.fast and (sources.mask is not None or sources.bias is not None):
        valid = rows.any_of(scores.visible, 0)
        v = rows.only(v, valid)
    if sources.v_scale is not None:
        scales = _scales(sources.v_scale, params.strides.v_scale, params, queries, keys, valid, C)
        if v[0].dtype == tl.float16:  # in which a scaled weight could underflow
            v = rows.scaled(v, scales)
        else:
            weights *= scales[None, :]
    return Partial(statistics, rows.accumulate(rows.scaled(state.total, rescale), weights, v, C))


@triton.jit
def _scales(
    scales: tl.tensor,
    strides: Strides,
    params: Params,
    queries: Queries,
    keys: Keys,
    valid: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    at = rows.key_starts(scales, strides, params, queries.entry, queries.kv_head, keys.slots, C)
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
