"""The backward kernels. Each owns a tile of its gradient and sums into it in a fixed order.

That takes seven products for a pair of tiles where atomic additions would take five, and gives the
same bits on every run.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import places, rows, rules, softmax
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources
from tilewise.gpu.kernels.places import Place
from tilewise.gpu.kernels.rows import Keys, Tile
from tilewise.gpu.kernels.scores import Pairs, distances, load_pairs, score
from tilewise.gpu.kernels.survey import trimmed
from tilewise.gpu.kernels.terms import (
    BASE,
    D_SLOPE,
    DELTA,
    FACTOR,
    LSE2,
    Upstream,
    UpstreamLayout,
    terms_of,
)
from tilewise.problem.call import Gradients


class Queries(NamedTuple):
    place: Place
    head: tl.tensor
    i: tl.tensor
    q: Tile
    d_out: Tile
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
    alarm: tl.tensor,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """dq, and each row's share of the gradient of its slope."""
    if alarm is None:
        _query_work(tl.program_id(0), sources, upstream, gradients, layout, up, grid, C, CAREFUL)
    else:
        for work in range(
            tl.program_id(0), places.to_redo(grid.lanes * grid.tiles, alarm), tl.num_programs(0)
        ):
            _query_work(work, sources, upstream, gradients, layout, up, grid, C, CAREFUL)


@triton.jit
def _query_work(
    work: tl.tensor,
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    place, head, start = places.locate(sources, layout, grid, work, 1, C.queries, False, C.packed)
    sequence = place.sequence
    if start < sequence.q_len:
        queries = load_queries(sources, upstream, layout, up, place, head, start, True, C)
        i, valid = queries.i, queries.q.valid
        sweep = places.key_sweep(sequence, start, start + C.queries, C.keys)
        sweep = trimmed(sweep, sources, layout, place, head, i, valid, C.keys)

        sums = rows.zeros(C.queries, C.head_size, C), tl.zeros((C.queries,), tl.float32)
        spoiled = True
        if C.quick:
            for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
                sums = _query_step(sums, queries, tile * C.keys, sources, layout, False, C)
            for n in tl.range(places.edge_count(sweep), num_stages=C.stages):
                first = places.edge_tile(sweep, n) * C.keys
                sums = _query_step(sums, queries, first, sources, layout, True, C)
            spoiled = rows.any_row(valid & rows.has_nan(sums[0]))
            sums = rows.only(sums[0], valid & ~spoiled), tl.where(spoiled, 0.0, sums[1])
        stop = tl.where(spoiled, sweep.stop, 0) * C.keys
        for first in tl.range(sweep.start * C.keys, stop, CAREFUL.keys, num_stages=CAREFUL.stages):
            sums = _query_step(sums, queries, first, sources, layout, True, CAREFUL)

        at = places.result_rows(layout.q_rows, layout, place.index, head, sequence.q_first + i)
        dq = rows.only([x * layout.scale for x in sums[0]], valid)
        rows.store(gradients.q, at, i < sequence.q_len, dq, C.head_size, C)
        if gradients.alibi_slopes is not None:
            terms = terms_of(upstream, layout, up, place, head, C.packed) + D_SLOPE * up.pitch
            inside = (i < sequence.q_len) & (tl.program_id(1) == 0)
            tl.store(terms + i, tl.where(valid, sums[1], 0.0), inside)


@triton.jit
def _query_step(
    sums: tl.tuple,
    queries: Queries,
    start: tl.tensor,
    sources: Sources,
    layout: Layout,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    dq, d_slope = sums
    keys = rows.load_keys(
        sources, layout, queries.place, queries.head // layout.group, start, edge, C
    )
    pairs = pairs_of(queries, keys, False)
    bias = load_pairs(sources.bias, layout.strides.bias, layout, pairs)
    d = derivatives(queries, keys, pairs, bias, sources, layout, edge, False, C)
    k = keys.k.pieces
    if not C.quick and (sources.mask is not None or sources.bias is not None):
        k = rows.only(k, rows.any_of(d.visible, 0))
    if sources.alibi_slopes is not None:
        d_slope += tl.sum(rules.alibi(0.0, d.d_scores, distances(pairs), rules.absolute), 1)
    return rows.accumulate(dq, d.d_products, k, C), d_slope


@triton.jit
def key_gradients(
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    alarm: tl.tensor,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    """dk and dv, summed over the query heads of the group. One of them may be None."""
    if alarm is None:
        _key_work(tl.program_id(0), sources, upstream, gradients, layout, up, grid, C, CAREFUL)
    else:
        for work in range(
            tl.program_id(0), places.to_redo(grid.lanes * grid.tiles, alarm), tl.num_programs(0)
        ):
            _key_work(work, sources, upstream, gradients, layout, up, grid, C, CAREFUL)


@triton.jit
def _key_work(
    work: tl.tensor,
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: tl.constexpr,
    CAREFUL: tl.constexpr,
) -> None:
    place, kv_head, start = places.locate(sources, layout, grid, work, 1, C.keys, True, C.packed)
    sequence = place.sequence
    if start < sequence.k_len:
        keys = rows.load_keys(sources, layout, place, kv_head, start, True, C)
        j, valid, head = keys.j, keys.k.valid, kv_head * layout.group
        sweep = places.query_sweep(sequence, start, start + C.keys, C.queries)
        sweep = trimmed(sweep, sources, layout, place, head, j, valid, C.queries)

        sums: tl.tuple = rows.zeros(C.keys, C.head_size, C), rows.zeros(C.keys, C.value_size, C)
        spoiled = True
        if C.quick:
            tiles = sweep.inner_stop - sweep.inner_start
            for n in tl.range(tiles * layout.group, num_stages=C.stages):
                first = (sweep.inner_start + n % tiles) * C.queries
                sums = _key_step(
                    sums,
                    head + n // tiles,
                    first,
                    keys,
                    place,
                    sources,
                    upstream,
                    layout,
                    up,
                    False,
                    C,
                )
            tiles = places.edge_count(sweep)
            for n in tl.range(tiles * layout.group, num_stages=C.stages):
                first = places.edge_tile(sweep, n % tiles) * C.queries
                sums = _key_step(
                    sums,
                    head + n // tiles,
                    first,
                    keys,
                    place,
                    sources,
                    upstream,
                    layout,
                    up,
                    True,
                    C,
                )
            spoiled = False
            if gradients.k is not None:
                spoiled |= rows.any_row(valid & rows.has_nan(sums[0]))
            if gradients.v is not None:
                spoiled |= rows.any_row(valid & rows.has_nan(sums[1]))
            sums = [rows.only(pieces, valid & ~spoiled) for pieces in sums]
        tiles = tl.where(spoiled, sweep.stop - sweep.start, 0) * (C.queries // CAREFUL.queries)
        for n in tl.range(tiles * layout.group, num_stages=CAREFUL.stages):
            first = sweep.start * C.queries + n % tiles * CAREFUL.queries
            sums = _key_step(
                sums,
                head + n // tiles,
                first,
                keys,
                place,
                sources,
                upstream,
                layout,
                up,
                True,
                CAREFUL,
            )

        at = places.result_rows(layout.k_rows, layout, place.index, kv_head, sequence.k_first + j)
        if gradients.k is not None:  # the compiler drops the sum that is not stored
            dk = rows.only([x * layout.scale for x in sums[0]], valid)
            rows.store(gradients.k, at, j < sequence.k_len, dk, C.head_size, C)
        if gradients.v is not None:
            dv = rows.only([x * layout.kept_gain for x in sums[1]], valid)
            rows.store(gradients.v, at, j < sequence.k_len, dv, C.value_size, C)


@triton.jit
def _key_step(
    sums: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    keys: Keys,
    place: Place,
    sources: Sources,
    upstream: Upstream,
    layout: Layout,
    up: UpstreamLayout,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    queries = load_queries(sources, upstream, layout, up, place, head, start, edge, C)
    pairs = pairs_of(queries, keys, True)
    bias = load_pairs(sources.bias, layout.strides.bias, layout, pairs)
    d = derivatives(queries, keys, pairs, bias, sources, layout, edge, True, C)
    q, d_out = queries.q.pieces, queries.d_out.pieces
    if not C.quick and (sources.mask is not None or sources.bias is not None):
        seeing = rows.any_of(d.visible, 0)
        q, d_out = rows.only(q, seeing), rows.only(d_out, seeing)
    dv = rows.accumulate(sums[1], d.kept, d_out, C)
    return rows.accumulate(sums[0], d.d_products, q, C), dv


@triton.jit
def load_queries(
    sources: Sources,
    upstream: Upstream,
    layout: Layout,
    up: UpstreamLayout,
    place: Place,
    head: tl.tensor,
    start: tl.tensor,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Queries:
    i, valid = rows.run(start, place.sequence.q_start, place.sequence.q_stop, C.queries, edge)
    q = rows.load_queries(sources, layout, place, head, i, valid, C)
    starts = rows.query_starts(upstream.d_out, up.d_out, layout, place, head, i)
    d_out = rows.load(starts, valid, up.d_out.column, C.value_size, q.pieces[0].dtype, C)
    terms = terms_of(upstream, layout, up, place, head, C.packed) + i
    planes = [tl.load(terms + n * up.pitch, valid, 0.0) for n in (LSE2, BASE, FACTOR, DELTA)]
    return Queries(place, head, i, q, d_out, planes)


@triton.jit
def pairs_of(queries: Queries, keys: Keys, by_key: tl.constexpr) -> Pairs:
    i, j = _spread(queries.i, by_key), _spread(keys.j, not by_key)
    valid = _spread(queries.q.valid, by_key) & _spread(keys.k.valid, not by_key)
    return Pairs(queries.place, queries.head, i, j, valid)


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
    layout: Layout,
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
    scores = score(products, bias, pairs, sources, layout, edge, by_key, C)
    weights = softmax.rebuild(scores, lse2, base, factor, C)
    kept, d_scores, d_products = softmax.derivatives(
        weights, d_kept, delta, scores, pairs, sources, layout, C
    )
    return Derivatives(kept, d_scores, d_products, scores.visible)
