"""The forward kernel. A group takes the softmax of one tile while it multiplies the one before."""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewise.gpu.kernels import places, rows, rules, softmax
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources, Writes
from tilewise.gpu.kernels.hopper import pipeline, registers
from tilewise.gpu.kernels.hopper.pipeline import ROWS, Desk, Job, Ring, matrix
from tilewise.gpu.kernels.places import Place, Sweep
from tilewise.gpu.kernels.rules import INF
from tilewise.gpu.kernels.scores import Pairs, score
from tilewise.gpu.kernels.softmax import Statistics
from tilewise.problem.call import Outputs


class Shared(NamedTuple):
    desk: Desk
    keys: Ring  # and the bias
    later: Ring  # the values, which are needed a step later
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor


class Queries(NamedTuple):
    place: Place
    head: gl.tensor
    i: gl.tensor
    sweep: Sweep  # of this group's rows alone


@gluon.jit
def hopper_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    sources: Sources,
    outputs: Outputs,
    signals: gl.tensor,
    layout: Layout,
    writes: Writes,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    groups: gl.constexpr = C.queries // ROWS
    shared = Shared(
        pipeline.new_desk(groups),
        pipeline.new_ring(C.stages, groups),
        pipeline.new_ring(C.stages, groups),
        pipeline.new_tiles(q, groups),
        pipeline.new_tiles(k, C.stages),
        pipeline.new_tiles(v, C.stages),
        pipeline.new_tiles(bias, C.stages * groups),
    )
    fence_async_shared()
    pipeline.specialise(
        _compute,
        (shared, outputs, writes),
        _stream,
        (shared, k, v, bias),
        ((q, shared.q),),
        signals,
        1,
        sources,
        layout,
        grid,
        False,
        C,
    )


@gluon.jit
def _stream(job: Job, n: gl.tensor, own: gl.tuple, layout: Layout, C: gl.constexpr) -> gl.tensor:
    shared, k, v, bias = own
    _, place, head, start = job
    sweep = pipeline.job_sweep(place, start, False, C)
    for tile in range(sweep.start, sweep.stop):
        at = place.index, head // layout.group, place.sequence.k_first + tile * C.keys
        corner = head, start, tile * C.keys
        slot = pipeline.claim(shared.keys, n)
        full = shared.keys.full.index(slot)
        pipeline.fetch_pair(
            k, None, bias, (shared.k, 0, shared.bias), slot, full, at, corner, False, C
        )
        full = shared.later.full.index(pipeline.claim(shared.later, n))
        pipeline.fetch_pair(v, None, None, (shared.v,), slot, full, at, corner, False, C)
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
    shared, outputs, writes = own
    _, place, head, start = job
    sweep, first = pipeline.job_sweep(place, start, False, C), start + part * ROWS
    inner = places.key_sweep(place.sequence, first, first + ROWS, C.keys)
    queries = Queries(place, head, registers.down(first, C.keys), inner)
    q, total = registers.staying(shared.q, part, C.keys, C), registers.zeros(shared.v.shape[4])
    if C.held:
        pipeline.release(shared.desk.ring, job.number)
    nothing = gl.zeros_like(queries.i, dtype=gl.float32)

    k = matrix(shared.k, pipeline.take(shared.keys, n))
    products = registers.start_products(q, k)
    products = warpgroup_mma_wait(0, [products])
    statistics = Statistics(nothing - INF, nothing)
    statistics, weights, rescale = _weigh(
        statistics, products, queries, sweep.start, n, part, shared, sources, layout, C
    )
    left = registers.operand(weights, total, q.dtype)
    for tile in range(sweep.start + 1, sweep.stop):
        k = matrix(shared.k, pipeline.take(shared.keys, n + 1))
        pending = registers.start_products(registers.renewed(q, n, C), k)
        total *= registers.beside(rescale, total)
        v = matrix(shared.v, pipeline.take(shared.later, n))
        summing = warpgroup_mma(left, v, total, is_async=True)
        products = warpgroup_mma_wait(1, [pending])
        statistics, weights, rescale = _weigh(
            statistics, products, queries, tile, n + 1, part, shared, sources, layout, C
        )
        pipeline.hold(shared.later, n)
        total, left, weights = warpgroup_mma_wait(0, [summing, left, weights])
        pipeline.release(shared.later, n)
        left = registers.operand(weights, total, q.dtype)
        n += 1
    if not C.held:
        pipeline.release(shared.desk.ring, job.number)
    total *= registers.beside(rescale, total)
    v = matrix(shared.v, pipeline.take(shared.later, n))
    total, left = warpgroup_mma_wait(0, [warpgroup_mma(left, v, total, is_async=True), left])
    pipeline.release(shared.later, n)

    _finish(statistics, total, queries, first, alarm, outputs, writes, sources, layout, C)
    return n + 1


@gluon.jit
def _weigh(
    statistics: Statistics,
    products: gl.tensor,
    queries: Queries,
    tile: gl.tensor,
    n: gl.tensor,
    part: gl.constexpr,
    shared: Shared,
    sources: Sources,
    layout: Layout,
    C: gl.constexpr,
) -> tuple[Statistics, gl.tensor, gl.tensor]:
    slot = pipeline.slot_of(shared.keys, n) * (C.queries // ROWS) + part
    bias = registers.bias_tile(shared.bias, slot, products, sources.bias is not None, False)
    pipeline.release(shared.keys, n)
    j = registers.across(tile * C.keys, C.keys)
    pairs = Pairs(queries.place, queries.head, queries.i[:, None], j[None, :], True)
    scores = score(products, bias, pairs, sources, layout, False, False, C)
    scores = registers.banded(
        scores,
        places.key_span(queries.place.sequence, queries.i),
        tile * C.keys,
        places.on_edge(queries.sweep, tile),
    )
    return softmax.update(statistics, scores, pairs, sources, layout, C)


@gluon.jit
def _finish(
    statistics: Statistics,
    total: gl.tensor,
    queries: Queries,
    first: gl.tensor,
    alarm: gl.tensor,
    outputs: Outputs,
    writes: Writes,
    sources: Sources,
    layout: Layout,
    C: gl.constexpr,
) -> None:
    place, head, i, _ = queries
    sequence = place.sequence
    valid = rules.visible(i, sequence.q_start, sequence.q_stop)
    spoiled = gl.convert_layout(rows.has_nan((total,)), i.type.layout)
    registers.raise_alarm(alarm, valid & (softmax.unsound(statistics, C) | spoiled))
    statistics, factor, lse = softmax.conclude(
        softmax.only(statistics, valid), place, head, sources, layout
    )
    out = gl.where(registers.beside(valid, total), total, 0.0) * registers.beside(factor, total)
    at, count = (place.index, head, sequence.q_first + first), sequence.q_len - first
    registers.store(outputs.out, out, layout.q_rows, layout, at, count, C.value_size)
    if writes.unrounded != 0:
        registers.store(outputs.unrounded, out, layout.q_rows, layout, at, count, C.value_size)
    row = places.result_rows(layout.q_rows, layout, place.index, head, sequence.q_first + i)
    softmax.store(outputs, writes, row, i < sequence.q_len, statistics, lse)
