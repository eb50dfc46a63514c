"""The gradient of a bias that the batch shares. A job is a tile of it, summed over the sequences.

The tile is as large as the registers allow, since the limit is the rate at which L2 delivers the
four operands. Its keys come in two halves.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma_wait,
)

from tilewise.gpu.kernels import places, rules, softmax
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources
from tilewise.gpu.kernels.hopper import pipeline, registers
from tilewise.gpu.kernels.hopper.backward import load_terms
from tilewise.gpu.kernels.hopper.pipeline import ROWS, Desk, Job, Ring, matrix
from tilewise.gpu.kernels.places import Place
from tilewise.gpu.kernels.scores import Pairs, load_pairs, score
from tilewise.gpu.kernels.terms import Upstream, UpstreamLayout


class Shared(NamedTuple):
    desk: Desk
    queries: Ring
    keys: Ring  # used twice for each use of `queries`
    q: gl.shared_memory_descriptor
    d_out: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor


@gluon.jit
def hopper_bias_gradient(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    sources: Sources,
    upstream: Upstream,
    shares: gl.tensor,
    signals: gl.tensor,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    """In `grid`, and so in a job's place, a tile of keys stands for a sequence."""
    shared = Shared(
        pipeline.new_desk(2),
        pipeline.new_ring(C.stages, 2),
        pipeline.new_ring(2 * C.stages - 1, 2),
        pipeline.new_tiles(q, 2 * C.stages),
        pipeline.new_tiles(d_out, 2 * C.stages),
        pipeline.new_tiles(k, 2 * C.stages - 1),
        pipeline.new_tiles(v, 2 * C.stages - 1),
    )
    fence_async_shared()
    computing, streaming = (shared, upstream, up, shares), (shared, q, d_out, k, v)
    pipeline.specialise(
        _compute, computing, _stream, streaming, (), signals, 3, sources, layout, grid, False, C
    )


@gluon.jit
def _members(place: Place, start: gl.tensor, layout: Layout, C: gl.constexpr) -> gl.tensor:
    """The sequences to sum over: none, if the band hides the tile."""
    sweep = places.key_sweep(place.sequence, start, start + C.queries, C.keys)
    return gl.where(rules.visible(place.index, sweep.start, sweep.stop), layout.sequences, 0)


@gluon.jit
def _stream(job: Job, n: gl.tensor, own: gl.tuple, layout: Layout, C: gl.constexpr) -> gl.tensor:
    shared, q, d_out, k, v = own
    _, place, head, start = job
    for index in range(_members(place, start, layout, C)):
        slot = pipeline.claim(shared.queries, n)
        full = shared.queries.full.index(slot)
        mbarrier.expect(full, 2 * (q.block_type.nbytes + d_out.block_type.nbytes))
        for part in gl.static_range(2):
            at = index, head, start + part * ROWS
            pipeline.fetch(q, *at, 0, shared.q.index(2 * slot + part), full)
            pipeline.fetch(d_out, *at, 0, shared.d_out.index(2 * slot + part), full)
        for half in gl.static_range(2):
            slot = pipeline.claim(shared.keys, 2 * n + half)
            at = index, head // layout.group, place.index * C.keys + half * ROWS
            full = shared.keys.full.index(slot)
            pipeline.fetch_pair(k, v, None, (shared.k, shared.v), slot, full, at, at, False, C)
        n += 1
    return n


@gluon.jit
def _compute(
    job: Job,
    n: gl.tensor,
    part: gl.constexpr,
    own: gl.tuple,
    alarm: gl.tensor,
    sources: Sources,
    layout: Layout,
    C: gl.constexpr,
) -> gl.tensor:
    shared, upstream, up, gradient = own
    number, tile, head, start = job
    pipeline.release(shared.desk.ring, number)
    sequence, first = tile.sequence, start + part * ROWS
    i, starts = registers.down(first, ROWS), (tile.index * C.keys, tile.index * C.keys + ROWS)
    valid = rules.visible(i, sequence.q_start, sequence.q_stop)
    halves = [_pairs(Place(0 * number, sequence), head, i, j) for j in starts]
    bias = [load_pairs(sources.bias, layout.strides.bias, layout, pairs) for pairs in halves]

    totals: gl.tuple = registers.zeros(ROWS), registers.zeros(ROWS)
    for index in range(_members(tile, start, layout, C)):
        place = Place(index, sequence)
        lse2, base, delta = load_terms(upstream, layout, up, place, head, i, valid, C)
        slot = 2 * pipeline.take(shared.queries, n) + part
        q, d_out = matrix(shared.q, slot), matrix(shared.d_out, slot)
        sums: gl.tuple = ()
        for half in gl.static_range(2):
            slot = pipeline.take(shared.keys, 2 * n + half)
            products = registers.start_products(q, matrix(shared.k, slot))
            d_kept = registers.start_products(d_out, matrix(shared.v, slot))
            products, d_kept = warpgroup_mma_wait(0, [products, d_kept])
            pipeline.release(shared.keys, 2 * n + half)
            if half == 1:
                pipeline.release(shared.queries, n)
            pairs = _pairs(place, head, i, starts[half])
            scores = score(products, bias[half], pairs, sources, layout, False, False, C)
            weights = softmax.rebuild(scores, lse2, base, None, C)
            d = softmax.derivatives(weights, d_kept, delta, scores, pairs, sources, layout, C)
            sums += (totals[half] + d[1],)
        totals, n = sums, n + 1

    for half in gl.static_range(2):  # the band is the same for all sequences, so it comes last
        j = registers.across(starts[half], ROWS)[None, :]
        visible = rules.visible(j, *places.key_span(sequence, i[:, None]))
        total = registers.checked(gl.where(visible, totals[half], 0.0), valid, alarm)
        row = gradient + (head.to(gl.int64) * sequence.q_len + i[:, None]) * sequence.k_len
        gl.store(row + j, total, (i[:, None] < sequence.q_len) & (j < sequence.k_len))
    return n


@gluon.jit
def _pairs(place: Place, head: gl.tensor, i: gl.tensor, start: gl.tensor) -> Pairs:
    j, sequence = registers.across(start, ROWS)[None, :], place.sequence
    return Pairs(place, head, i[:, None], j, (i[:, None] < sequence.q_len) & (j < sequence.k_len))
