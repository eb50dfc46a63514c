"""The forward kernel.

The query heads of a group share the rows of a tile, so that they read their keys once. With a
short tile and split keys, the same kernel decodes.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import places, rows, rules
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources, Writes
from tilewise.gpu.kernels.places import Place, Sweep
from tilewise.gpu.kernels.rows import Tile
from tilewise.gpu.kernels.rules import INF, LOG2E
from tilewise.gpu.kernels.scores import QUICK_LIMIT, Pairs, load_pairs, score, survives
from tilewise.gpu.kernels.survey import trimmed
from tilewise.problem.call import Outputs


class Queries(NamedTuple):
    place: Place
    kv_head: tl.tensor
    head: tl.tensor  # for each row
    i: tl.tensor
    q: Tile


class Partial(NamedTuple):
    """A result over some keys; see `problem.softmax`."""

    row_max: tl.tensor
    row_sum: tl.tensor
    total: tl.tuple


@triton.jit
def forward(
    sources: Sources,
    outputs: Outputs,
    layout: Layout,
    grid: Grid,
    writes: Writes,
    split_rows: tl.tensor,
    C: tl.constexpr,
) -> None:
    """Axis 2 of the launch splits the keys. Split n writes its results `n * split_rows` on."""
    fold = layout.group
    place, kv_head, start = places.locate(sources, layout, grid, fold, C.queries, False, C.packed)
    sequence = place.sequence
    if start >= sequence.q_len * fold:
        return
    row = start + tl.arange(0, C.queries)
    i, head = row // fold, kv_head * fold + row % fold
    valid = rules.visible(i, sequence.q_start, sequence.q_stop)
    q = rows.load_queries(sources, layout, place, head, i, valid, C)
    queries = Queries(place, kv_head, head, i, q)

    sweep = places.key_sweep(sequence, start // fold, tl.cdiv(start + C.queries, fold), C.keys)
    sweep = _share(trimmed(sweep, sources, layout, place, head, i, valid, C.keys))
    empty = tl.zeros((C.queries,), tl.float32)
    state = Partial(empty - INF, empty, rows.zeros(C.queries, C.value_size, C))
    spoiled = True
    if C.quick:
        for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
            state = _step(state, queries, tile, sources, layout, False, C)
        spoiled = rows.any_of(valid & _unsound(state, sources), 0)
        state = _emptied(state, valid & ~spoiled)
    sweep = places.reopened(sweep, spoiled)
    for n in tl.range(places.edge_count(sweep), num_stages=C.stages):
        state = _step(state, queries, places.edge_tile(sweep, n), sources, layout, True, C)

    at = places.result_rows(layout.q_rows, layout, place.index, head, sequence.q_first + i)
    at += tl.program_id(2).to(tl.int64) * split_rows
    _finish(_emptied(state, valid), queries, at, sources, outputs, writes, layout, C)


@triton.jit
def _step(
    state: Partial,
    queries: Queries,
    tile: tl.tensor,
    sources: Sources,
    layout: Layout,
    careful: tl.constexpr,
    C: tl.constexpr,
) -> Partial:
    place, kv_head, head, i, q = queries
    j = tile * C.keys + tl.arange(0, C.keys)
    valid = tl.full((C.keys,), True, tl.int1)
    if careful:
        valid = rules.visible(j, place.sequence.k_start, place.sequence.k_stop)
    slots = rows.key_slots(sources, layout, place, j, valid, C)
    k, v = rows.load_keys(sources, layout, place, kv_head, slots, valid, C)
    pairs = Pairs(place, head[:, None], i[:, None], j[None, :], q.valid[:, None] & valid[None, :])

    products = rows.products(q, k, C.head_size, C)
    if sources.k_scale is not None:
        at = rows.key_starts(
            sources.k_scale, layout.strides.k_scale, layout, place, kv_head, slots, C
        )
        products *= tl.load(at, valid, 0).to(tl.float32)[None, :]
    bias = load_pairs(sources.bias, layout.strides.bias, layout, pairs)
    scores, gain, visible, _ = score(products, bias, pairs, sources, layout, careful, C)

    top = tl.max(scores, 1) * gain
    row_max, base, rescale = rules.advance(
        state.row_max, top, rules.maximum, rules.where, rules.exp
    )
    if careful or sources.bias is not None:  # a bias may be the least float, and overflow
        weights = rules.exp(scores - base[:, None])
    else:
        weights = tl.exp2(tl.fma(scores, gain * LOG2E, -LOG2E * base[:, None]))
    row_sum = tl.fma(state.row_sum, rescale, tl.sum(weights, 1))

    if sources.seed is not None:
        weights = tl.where(survives(pairs, sources, layout), weights, 0.0)
    pieces = v.pieces
    if careful and (sources.mask is not None or sources.bias is not None):
        valid = rows.any_of(visible, 0)
        pieces = rows.only(pieces, valid)
    if sources.v_scale is not None:
        at = rows.key_starts(
            sources.v_scale, layout.strides.v_scale, layout, place, kv_head, slots, C
        )
        v_scale = tl.load(at, valid, 0).to(tl.float32)
        if pieces[0].dtype == tl.float16:  # in which a scaled weight could underflow
            pieces = rows.scaled(pieces, v_scale)
        else:
            weights *= v_scale[None, :]
    return Partial(
        row_max, row_sum, rows.accumulate(rows.scaled(state.total, rescale), weights, pieces, C)
    )


@triton.jit
def _share(sweep: Sweep) -> Sweep:
    """This split's part."""
    tiles = tl.cdiv(sweep.stop - sweep.start, tl.num_programs(2))
    start = sweep.start + tl.program_id(2) * tiles
    return places.within(sweep, start, start + tiles)


@triton.jit
def _unsound(state: Partial, sources: Sources) -> tl.tensor:
    """The rows that the quick path may have got wrong."""
    unsound = rows.has_nan(state.total)
    if sources.bias is None:
        unsound |= (tl.abs(state.row_max) > QUICK_LIMIT) & (state.row_max != -INF)
    return unsound


@triton.jit
def _emptied(state: Partial, kept: tl.tensor) -> Partial:
    row_max, row_sum = tl.where(kept, state.row_max, -INF), tl.where(kept, state.row_sum, 0.0)
    return Partial(row_max, row_sum, rows.only(state.total, kept))


@triton.jit
def with_sink(
    row_max: tl.tensor, row_sum: tl.tensor, sink: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(row_max, row_sum, rescale) once the sink has joined."""
    row_max, base, rescale = rules.advance(row_max, sink, rules.maximum, rules.where, rules.exp)
    return row_max, row_sum * rescale + rules.exp(sink - base), rescale


@triton.jit
def _finish(
    state: Partial,
    queries: Queries,
    at: tl.tensor,
    sources: Sources,
    outputs: Outputs,
    writes: Writes,
    layout: Layout,
    C: tl.constexpr,
) -> None:
    row_max, row_sum, total = state
    place, gain = queries.place, layout.kept_gain
    inside = queries.i < place.sequence.q_len
    if sources.sinks is not None:
        sinks = sources.sinks + places.offset(
            layout.strides.sinks, layout, place.index, queries.head
        )
        owned = (tl.program_id(2) == 0) & (place.index < layout.count)
        sink = tl.load(sinks, owned, -INF).to(tl.float32)
        row_max, row_sum, rescale = with_sink(row_max, row_sum, sink)
        gain *= rescale
    row_sum = tl.where(place.sequence.bad != 0, float("nan"), row_sum)
    factor, lse = rules.normalise(row_max, row_sum, rules.where, rules.log)
    total = rows.scaled(total, factor * gain)
    if writes.out != 0:
        rows.store(outputs.out, at, inside, total, C.value_size, C)
    if writes.unrounded != 0:
        rows.store(outputs.unrounded, at, inside, total, C.value_size, C)
    store_statistics(outputs, writes, at, inside & (tl.program_id(1) == 0), lse, row_max, row_sum)


@triton.jit
def store_statistics(
    outputs: Outputs,
    writes: Writes,
    at: tl.tensor,
    inside: tl.tensor,
    lse: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
) -> None:
    tl.store(outputs.lse + at, lse, inside & (writes.lse != 0))
    tl.store(outputs.row_max + at, row_max, inside & (writes.row_max != 0))
    tl.store(outputs.row_sum + at, row_sum, inside & (writes.row_sum != 0))
