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

from tilewise.gpu.kernels import formulas, rows, schedule, softmax
from tilewise.gpu.kernels.arguments import Context, Grid, Outputs, Params, Sources, Writes
from tilewise.gpu.kernels.formulas import INF
from tilewise.gpu.kernels.hopper import pipeline, registers
from tilewise.gpu.kernels.hopper.pipeline import (
    ROWS,
    Consumer,
    Job,
    JobQueue,
    Producer,
    Ring,
    Slot,
    matrix,
)
from tilewise.gpu.kernels.schedule import Entry, Sweep
from tilewise.gpu.kernels.scores import Pairs, score
from tilewise.gpu.kernels.softmax import Statistics


class Shared(NamedTuple):
    queue: JobQueue
    k_ring: Ring  # also for the bias
    v_ring: Ring  # apart, since the values are needed a step later
    q: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor


class Queries(NamedTuple):
    entry: Entry
    head: gl.tensor
    i: gl.tensor
    sweep: Sweep  # of this group's rows alone
    first: gl.tensor  # of those rows


@gluon.jit
def hopper_forward(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    sources: Sources,
    outputs: Outputs,
    signals: gl.tensor,
    params: Params,
    writes: Writes,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    groups: gl.constexpr = C.queries // ROWS
    shared = Shared(
        pipeline.new_queue(groups),
        pipeline.new_ring(C.stages, groups),
        pipeline.new_ring(C.stages, groups),
        pipeline.new_tiles(q, groups),
        pipeline.new_tiles(k, C.stages),
        pipeline.new_tiles(v, C.stages),
        pipeline.new_tiles(bias, C.stages * groups),
    )
    fence_async_shared()
    pipeline.run_warps(
        Consumer(_compute, (shared, outputs, writes)),
        Producer(_stream, ((q, shared.q),), (shared, k, v, bias), 1),
        signals,
        Context(sources, params),
        grid,
        False,
        C,
    )


@gluon.jit
def _stream(job: Job, n: gl.tensor, own: gl.tuple, params: Params, C: gl.constexpr) -> gl.tensor:
    shared, k, v, bias = own
    _, entry, head, start = job
    sweep = pipeline.job_sweep(entry, start, False, C)
    for tile in range(sweep.start, sweep.stop):
        at = entry.index, head // params.group, entry.sequence.k_first + tile * C.keys
        corner = head, start, tile * C.keys
        slot = pipeline.producer_acquire(shared.k_ring, n)
        pipeline.fetch_slot((k, None, bias), (shared.k, 0, shared.bias), slot, at, corner, False, C)
        slot = Slot(slot.number, pipeline.producer_acquire(shared.v_ring, n).full)
        pipeline.fetch_slot((v, None, None), (shared.v,), slot, at, corner, False, C)
        n += 1
    return n


@gluon.jit
def _compute(
    job: Job,
    n: gl.tensor,
    part: gl.constexpr,
    own: gl.tuple,
    redo: gl.tensor,
    ctx: Context,
    C: gl.constexpr,
) -> gl.tensor:
    shared = own[0]
    _, entry, head, start = job
    sweep, first = pipeline.job_sweep(entry, start, False, C), start + part * ROWS
    inner = schedule.key_sweep(entry.sequence, first, first + ROWS, C.keys)
    queries = Queries(entry, head, registers.down(first, C.keys), inner, first)
    q, total = registers.resident(shared.q, part, C.keys, C), registers.zeros(shared.v.shape[4])
    if C.in_registers:
        pipeline.consumer_release(shared.queue.ring, job.number)
    nothing = gl.zeros_like(queries.i, dtype=gl.float32)

    k = matrix(shared.k, pipeline.consumer_wait(shared.k_ring, n))
    products = registers.start_products(q, k)
    products = warpgroup_mma_wait(0, [products])
    statistics = Statistics(nothing - INF, nothing)
    statistics, weights, rescale = _weigh(
        statistics, products, queries, (sweep.start, n, part), shared, ctx, C
    )
    left = registers.operand(weights, total, q.dtype)
    for tile in range(sweep.start + 1, sweep.stop):
        k = matrix(shared.k, pipeline.consumer_wait(shared.k_ring, n + 1))
        pending = registers.start_products(registers.opaque_copy(q, n, C), k)
        total *= registers.beside(rescale, total)
        v = matrix(shared.v, pipeline.consumer_wait(shared.v_ring, n))
        summing = warpgroup_mma(left, v, total, is_async=True)
        products = warpgroup_mma_wait(1, [pending])
        statistics, weights, rescale = _weigh(
            statistics, products, queries, (tile, n + 1, part), shared, ctx, C
        )
        pipeline.pin_order(shared.v_ring, n)
        total, left, weights = warpgroup_mma_wait(0, [summing, left, weights])
        pipeline.consumer_release(shared.v_ring, n)
        left = registers.operand(weights, total, q.dtype)
        n += 1
    if not C.in_registers:
        pipeline.consumer_release(shared.queue.ring, job.number)
    total *= registers.beside(rescale, total)
    v = matrix(shared.v, pipeline.consumer_wait(shared.v_ring, n))
    total, left = warpgroup_mma_wait(0, [warpgroup_mma(left, v, total, is_async=True), left])
    pipeline.consumer_release(shared.v_ring, n)

    _finish(statistics, total, queries, redo, own, ctx, C)
    return n + 1


@gluon.jit
def _weigh(
    statistics: Statistics,
    products: gl.tensor,
    queries: Queries,
    step: gl.tuple,
    shared: Shared,
    ctx: Context,
    C: gl.constexpr,
) -> tuple[Statistics, gl.tensor, gl.tensor]:
    """`step` is the tile of keys, its use of the ring, and this group's number."""
    tile, n, part = step
    slot = pipeline.slot_of(shared.k_ring, n) * (C.queries // ROWS) + part
    bias = registers.bias_tile(shared.bias, slot, products, ctx.sources.bias is not None, False)
    pipeline.consumer_release(shared.k_ring, n)
    j = registers.across(tile * C.keys, C.keys)
    pairs = Pairs(queries.entry, queries.head, queries.i[:, None], j[None, :], True)
    scores = score(products, bias, pairs, ctx, False, False, C)
    scores = registers.band_masked(
        scores,
        schedule.key_span(queries.entry.sequence, queries.i),
        tile * C.keys,
        schedule.on_edge(queries.sweep, tile),
    )
    return softmax.update(statistics, scores, pairs, ctx, C)


@gluon.jit
def _finish(
    statistics: Statistics,
    total: gl.tensor,
    queries: Queries,
    redo: gl.tensor,
    own: gl.tuple,
    ctx: Context,
    C: gl.constexpr,
) -> None:
    _, outputs, writes = own
    entry, head, i, _, first = queries
    sequence = entry.sequence
    valid = formulas.visible(i, sequence.q_start, sequence.q_stop)
    suspect = gl.convert_layout(rows.has_nan((total,)), i.type.layout)
    flag = schedule.head_flag(ctx.params, entry, head)
    registers.ask_redo(redo, flag, valid & (softmax.inexact(statistics, C) | suspect))
    statistics, factor, lse = softmax.conclude(softmax.only(statistics, valid), entry, head, ctx)
    out = gl.where(registers.beside(valid, total), total, 0.0) * registers.beside(factor, total)
    at, count = (entry.index, head, sequence.q_first + first), sequence.q_len - first
    registers.store(outputs.out, out, ctx.params.q_rows, ctx.params, at, count, C.value_size)
    if writes.unrounded != 0:
        registers.store(
            outputs.unrounded, out, ctx.params.q_rows, ctx.params, at, count, C.value_size
        )
    row = schedule.result_rows(
        ctx.params.q_rows, ctx.params, entry.index, head, sequence.q_first + i
    )
    softmax.store(outputs, writes, row, i < sequence.q_len, statistics, lse)
