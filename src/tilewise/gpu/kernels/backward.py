"""The backward kernels. Each owns a tile of its gradient and sums into it in a fixed order.

That takes seven products for a pair of tiles where atomic additions would take five, and gives the
same bits on every run.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import places, rows, rules
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources
from tilewise.gpu.kernels.places import Place
from tilewise.gpu.kernels.rows import Tile
from tilewise.gpu.kernels.rules import LOG2E
from tilewise.gpu.kernels.scores import Pairs, distances, load_pairs, score, survives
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
    head: tl.tensor
    i: tl.tensor
    q: Tile
    d_out: Tile
    lse2: tl.tensor
    delta: tl.tensor
    base: tl.tensor
    factor: tl.tensor


class Keys(NamedTuple):
    j: tl.tensor
    k: Tile
    v: Tile


class Derivatives(NamedTuple):
    weights: tl.tensor  # the probabilities that dropout keeps
    d_scores: tl.tensor
    d_products: tl.tensor  # not yet scaled
    visible: tl.tensor


@triton.jit
def query_gradients(
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: tl.constexpr,
) -> None:
    """dq, and each row's share of the gradient of its slope."""
    place, head, start = places.locate(sources, layout, grid, 1, C.queries, False, C.packed)
    sequence = place.sequence
    if start >= sequence.q_len:
        return
    queries = load_queries(sources, upstream, layout, up, place, head, start, True, C)
    i, valid = queries.i, queries.q.valid
    sweep = places.key_sweep(sequence, start, start + C.queries, C.keys)
    sweep = trimmed(sweep, sources, layout, place, head, i, valid, C.keys)

    dq, d_slope = rows.zeros(C.queries, C.head_size, C), tl.zeros((C.queries,), tl.float32)
    spoiled = True
    if C.quick:
        for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
            dq, d_slope = _query_step(dq, d_slope, place, queries, tile, sources, layout, False, C)
        spoiled = rows.any_of(valid & rows.has_nan(dq), 0)
        dq, d_slope = rows.only(dq, valid & ~spoiled), tl.where(spoiled, 0.0, d_slope)
    sweep = places.reopened(sweep, spoiled)
    for n in tl.range(places.edge_count(sweep), num_stages=C.stages):
        edge = places.edge_tile(sweep, n)
        dq, d_slope = _query_step(dq, d_slope, place, queries, edge, sources, layout, True, C)

    at = places.result_rows(layout.q_rows, layout, place.index, head, sequence.q_first + i)
    dq = rows.only([x * layout.scale for x in dq], valid)
    rows.store(gradients.q, at, i < sequence.q_len, dq, C.head_size, C)
    if gradients.alibi_slopes is not None:
        terms = terms_of(upstream, layout, up, place, head, C.packed) + D_SLOPE * up.pitch
        inside = (i < sequence.q_len) & (tl.program_id(1) == 0)
        tl.store(terms + i, tl.where(valid, d_slope, 0.0), inside)


@triton.jit
def _query_step(
    dq: tl.tuple,
    d_slope: tl.tensor,
    place: Place,
    queries: Queries,
    tile: tl.tensor,
    sources: Sources,
    layout: Layout,
    careful: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    keys = load_keys(
        sources, layout, place, queries.head // layout.group, tile * C.keys, careful, C
    )
    pairs = pairs_of(place, queries, keys, False)
    bias = load_pairs(sources.bias, layout.strides.bias, layout, pairs)
    d = derivatives(queries, keys, pairs, bias, sources, layout, False, careful, C)
    k = keys.k.pieces
    if careful and (sources.mask is not None or sources.bias is not None):
        k = rows.only(k, rows.any_of(d.visible, 0))
    if sources.alibi_slopes is not None:
        d_slope += tl.sum(rules.alibi(0.0, d.d_scores, distances(pairs), rules.absolute), 1)
    return rows.accumulate(dq, d.d_products, k, C), d_slope


@triton.jit
def key_gradients(
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: tl.constexpr,
) -> None:
    """dk and dv, summed over the query heads of the group."""
    place, kv_head, start = places.locate(sources, layout, grid, 1, C.keys, True, C.packed)
    sequence = place.sequence
    if start >= sequence.k_len:
        return
    keys = load_keys(sources, layout, place, kv_head, start, True, C)
    head, valid = kv_head * layout.group, keys.k.valid
    sweep = places.query_sweep(sequence, start, start + C.keys, C.queries)
    sweep = trimmed(sweep, sources, layout, place, head, keys.j, valid, C.queries)

    dk, dv = rows.zeros(C.keys, C.head_size, C), rows.zeros(C.keys, C.value_size, C)
    spoiled = True
    if C.quick:
        tiles = sweep.inner_stop - sweep.inner_start
        for n in tl.range(tiles * layout.group, num_stages=C.stages):
            first = (sweep.inner_start + n % tiles) * C.queries
            queries = load_queries(
                sources, upstream, layout, up, place, head + n // tiles, first, False, C
            )
            dk, dv = _key_step(dk, dv, place, queries, keys, sources, layout, False, C)
        spoiled = rows.any_of(valid & (rows.has_nan(dk) | rows.has_nan(dv)), 0)
        dk, dv = rows.only(dk, valid & ~spoiled), rows.only(dv, valid & ~spoiled)
    sweep = places.reopened(sweep, spoiled)
    tiles = places.edge_count(sweep)
    for n in tl.range(tiles * layout.group, num_stages=C.stages):
        first = places.edge_tile(sweep, n % tiles) * C.queries
        queries = load_queries(
            sources, upstream, layout, up, place, head + n // tiles, first, True, C
        )
        dk, dv = _key_step(dk, dv, place, queries, keys, sources, layout, True, C)

    at = places.result_rows(layout.k_rows, layout, place.index, kv_head, sequence.k_first + keys.j)
    dk = rows.only([x * layout.scale for x in dk], valid)
    dv = rows.only([x * layout.kept_gain for x in dv], valid)
    rows.store(gradients.k, at, keys.j < sequence.k_len, dk, C.head_size, C)
    rows.store(gradients.v, at, keys.j < sequence.k_len, dv, C.value_size, C)


@triton.jit
def _key_step(
    dk: tl.tuple,
    dv: tl.tuple,
    place: Place,
    queries: Queries,
    keys: Keys,
    sources: Sources,
    layout: Layout,
    careful: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple]:
    pairs = pairs_of(place, queries, keys, True)
    bias = load_pairs(sources.bias, layout.strides.bias, layout, pairs)
    d = derivatives(queries, keys, pairs, bias, sources, layout, True, careful, C)
    q, d_out = queries.q.pieces, queries.d_out.pieces
    if careful and (sources.mask is not None or sources.bias is not None):
        seeing = rows.any_of(d.visible, 0)
        q, d_out = rows.only(q, seeing), rows.only(d_out, seeing)
    dv = rows.accumulate(dv, d.weights, d_out, C)
    return rows.accumulate(dk, d.d_products, q, C), dv


@triton.jit
def load_queries(
    sources: Sources,
    upstream: Upstream,
    layout: Layout,
    up: UpstreamLayout,
    place: Place,
    head: tl.tensor,
    start: tl.tensor,
    careful: tl.constexpr,
    C: tl.constexpr,
) -> Queries:
    i = start + tl.arange(0, C.queries)
    valid = tl.full((C.queries,), True, tl.int1)
    if careful:
        valid = rules.visible(i, place.sequence.q_start, place.sequence.q_stop)
    q = rows.load_queries(sources, layout, place, head, i, valid, C)
    starts = rows.query_starts(upstream.d_out, up.d_out, layout, place, head, i)
    d_out = rows.load(starts, valid, up.d_out.column, C.value_size, q.pieces[0].dtype, C)
    terms = terms_of(upstream, layout, up, place, head, C.packed) + i
    loaded = [
        tl.load(terms + plane * up.pitch, valid, 0.0) for plane in (LSE2, DELTA, BASE, FACTOR)
    ]
    return Queries(head, i, q, d_out, *loaded)


@triton.jit
def load_keys(
    sources: Sources,
    layout: Layout,
    place: Place,
    kv_head: tl.tensor,
    start: tl.tensor,
    careful: tl.constexpr,
    C: tl.constexpr,
) -> Keys:
    j = start + tl.arange(0, C.keys)
    valid = tl.full((C.keys,), True, tl.int1)
    if careful:
        valid = rules.visible(j, place.sequence.k_start, place.sequence.k_stop)
    slots = rows.key_slots(sources, layout, place, j, valid, C)
    k, v = rows.load_keys(sources, layout, place, kv_head, slots, valid, C)
    return Keys(j, k, v)


@triton.jit
def pairs_of(place: Place, queries: Queries, keys: Keys, by_key: tl.constexpr) -> Pairs:
    """`by_key` puts the keys down the rows."""
    valid = _spread(queries.q.valid, by_key) & _spread(keys.k.valid, not by_key)
    return Pairs(
        place, queries.head, _spread(queries.i, by_key), _spread(keys.j, not by_key), valid
    )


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
    by_key: tl.constexpr,
    careful: tl.constexpr,
    C: tl.constexpr,
) -> Derivatives:
    if by_key and C.quick:
        products = rows.products(keys.k, queries.q, C.head_size, C)
    else:
        products = rows.products(queries.q, keys.k, C.head_size, C)
        if by_key:  # a product of float32 has the forward pass's bits only in the same order
            products = tl.trans(products)
    if by_key:
        d_weights = rows.products(keys.v, queries.d_out, C.value_size, C)
    else:
        d_weights = rows.products(queries.d_out, keys.v, C.value_size, C)

    scores, gain, visible, cap_slope = score(products, bias, pairs, sources, layout, careful, C)
    if careful:
        weights = rules.exp(scores - _spread(queries.base, by_key)) * _spread(
            queries.factor, by_key
        )
    else:
        weights = tl.exp2(tl.fma(scores, gain * LOG2E, -_spread(queries.lse2, by_key)))
    kept = weights
    if sources.seed is not None:
        survivors = survives(pairs, sources, layout)
        kept = tl.where(survivors, weights, 0.0)
        d_weights = tl.where(survivors, d_weights * layout.kept_gain, 0.0)
    d_scores = weights * (d_weights - _spread(queries.delta, by_key))
    if careful:
        d_scores = tl.where(visible, d_scores, 0.0)
    d_products = d_scores
    if C.softcap:
        d_products *= tl.where(visible, cap_slope, 0.0) if careful else cap_slope
    return Derivatives(kept, d_scores, d_products, visible)
