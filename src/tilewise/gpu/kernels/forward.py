"""The forward kernel.

The query heads of a group share the rows of a tile, so that they read their keys once. With a
short tile and split keys, the same kernel decodes.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import places, rows, rules, softmax
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources, Writes
from tilewise.gpu.kernels.places import Place, Sweep
from tilewise.gpu.kernels.rows import Keys, Tile
from tilewise.gpu.kernels.rules import INF
from tilewise.gpu.kernels.scores import Pairs, load_pairs, score
from tilewise.gpu.kernels.softmax import Statistics
from tilewise.gpu.kernels.survey import trimmed
from tilewise.problem.call import Outputs
from tilewise.problem.shapes import Strides


class Queries(NamedTuple):
    place: Place
    kv_head: tl.tensor
    head: tl.tensor  # for each row
    i: tl.tensor
    q: Tile


class Partial(NamedTuple):
    """A result over some keys; see `problem.softmax`."""

    statistics: Statistics
    total: tl.tuple


@triton.jit
def forward(
    sources: Sources,
    outputs: Outputs,
    alarm: tl.tensor,
    layout: Layout,
    writes: Writes,
    split_rows: tl.tensor,
    grid: Grid,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """Axis 2 of the launch splits the keys. Split n writes its results `n * split_rows` on."""
    if alarm is None:
        _work(tl.program_id(0), sources, outputs, layout, writes, split_rows, grid, C, CAREFUL)
    else:
        for work in range(
            tl.program_id(0), places.to_redo(grid.lanes * grid.tiles, alarm), tl.num_programs(0)
        ):
            _work(work, sources, outputs, layout, writes, split_rows, grid, C, CAREFUL)


@triton.jit
def _work(
    work: tl.tensor,
    sources: Sources,
    outputs: Outputs,
    layout: Layout,
    writes: Writes,
    split_rows: tl.tensor,
    grid: Grid,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    group = layout.group
    place, kv_head, start = places.locate(
        sources, layout, grid, work, group, C.queries, False, C.packed
    )
    sequence = place.sequence
    if start < sequence.q_len * group:
        row = start + tl.arange(0, C.queries)
        i, head = row // group, kv_head * group + row % group
        valid = rules.visible(i, sequence.q_start, sequence.q_stop)
        q = rows.load_queries(sources, layout, place, head, i, valid, C)
        sweep = places.key_sweep(
            sequence, start // group, tl.cdiv(start + C.queries, group), C.keys
        )
        sweep = _share(trimmed(sweep, sources, layout, place, head, i, valid, C.keys))
        state = _attend(Queries(place, kv_head, head, i, q), sweep, sources, layout, C, CAREFUL)

        statistics, factor, lse = softmax.conclude(state.statistics, place, head, sources, layout)
        out, inside = rows.scaled(state.total, factor), i < sequence.q_len
        at = places.result_rows(layout.q_rows, layout, place.index, head, sequence.q_first + i)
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
    layout: Layout,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> Partial:
    valid, nothing = queries.q.valid, tl.zeros((C.queries,), tl.float32)
    state = Partial(Statistics(nothing - INF, nothing), rows.zeros(C.queries, C.value_size, C))
    spoiled = True
    if C.quick:
        for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
            state = _step(state, queries, tile * C.keys, sources, layout, False, C)
        for n in tl.range(places.edge_count(sweep), num_stages=C.stages):
            state = _step(
                state, queries, places.edge_tile(sweep, n) * C.keys, sources, layout, True, C
            )
        unsound = softmax.unsound(state.statistics, C) | rows.has_nan(state.total)
        spoiled = rows.any_row(valid & unsound)
        state = _only(state, valid & ~spoiled)
    stop = tl.where(spoiled, sweep.stop, 0) * C.keys
    for start in tl.range(sweep.start * C.keys, stop, CAREFUL.keys, num_stages=CAREFUL.stages):
        state = _step(state, queries, start, sources, layout, True, CAREFUL)
    return _only(state, valid)


@triton.jit
def _step(
    state: Partial,
    queries: Queries,
    start: tl.tensor,
    sources: Sources,
    layout: Layout,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Partial:
    place, kv_head, head, i, q = queries
    keys = rows.load_keys(sources, layout, place, kv_head, start, edge, C)
    valid, v = keys.k.valid, keys.v.pieces
    pairs = Pairs(
        place, head[:, None], i[:, None], keys.j[None, :], q.valid[:, None] & valid[None, :]
    )

    products = rows.products(q, keys.k, C.head_size, C)
    if sources.k_scale is not None:
        products *= _scales(
            sources.k_scale, layout.strides.k_scale, layout, queries, keys, valid, C
        )[None, :]
    bias = load_pairs(sources.bias, layout.strides.bias, layout, pairs)
    scores = score(products, bias, pairs, sources, layout, edge, False, C)
    statistics, weights, rescale = softmax.update(
        state.statistics, scores, pairs, sources, layout, C
    )

    if not C.quick and (sources.mask is not None or sources.bias is not None):
        valid = rows.any_of(scores.visible, 0)
        v = rows.only(v, valid)
    if sources.v_scale is not None:
        scales = _scales(sources.v_scale, layout.strides.v_scale, layout, queries, keys, valid, C)
        if v[0].dtype == tl.float16:  # in which a scaled weight could underflow
            v = rows.scaled(v, scales)
        else:
            weights *= scales[None, :]
    return Partial(statistics, rows.accumulate(rows.scaled(state.total, rescale), weights, v, C))


@triton.jit
def _scales(
    scales: tl.tensor,
    strides: Strides,
    layout: Layout,
    queries: Queries,
    keys: Keys,
    valid: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    at = rows.key_starts(scales, strides, layout, queries.place, queries.kv_head, keys.slots, C)
    return tl.load(at, valid, 0).to(tl.float32)


@triton.jit
def _share(sweep: Sweep) -> Sweep:
    """This split's part."""
    tiles = tl.cdiv(sweep.stop - sweep.start, tl.num_programs(2))
    start = sweep.start + tl.program_id(2) * tiles
    return places.within(sweep, start, start + tiles)


@triton.jit
def _only(state: Partial, kept: tl.tensor) -> Partial:
    return Partial(softmax.only(state.statistics, kept), rows.only(state.total, kept))
