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

from tilewise.gpu.kernels import formulas, schedule, softmax
from tilewise.gpu.kernels.arguments import Context, Grid, Params, Sources
from tilewise.gpu.kernels.hopper import pipeline, registers
from tilewise.gpu.kernels.hopper.backward import load_terms
from tilewise.gpu.kernels.hopper.pipeline import (
    ROWS,
    Consumer,
    Job,
    JobQueue,
    Producer,
    Ring,
    matrix,
)
from tilewise.gpu.kernels.schedule import Entry
from tilewise.gpu.kernels.scores import Pairs, load_pairs, score
from tilewise.gpu.kernels.terms import Upstream, UpstreamArrays, UpstreamParams


class Shared(NamedTuple):
    queue: JobQueue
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
    arrays: UpstreamArrays,
    shares: gl.tensor,
    signals: gl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    """In `grid`, and so in a job's entry, a tile of keys stands for a sequence."""
    shared = Shared(
        pipeline.new_queue(2),
        pipeline.new_ring(C.stages, 2),
        pipeline.new_ring(2 * C.stages - 1, 2),
        pipeline.new_tiles(q, 2 * C.stages),
        pipeline.new_tiles(d_out, 2 * C.stages),
        pipeline.new_tiles(k, 2 * C.stages - 1),
        pipeline.new_tiles(v, 2 * C.stages - 1),
    )
    fence_async_shared()
    pipeline.run_warps(
        Consumer(_compute, (shared, Upstream(*arrays, *up), shares)),
        Producer(_stream, (), (shared, q, d_out, k, v), 3),
        signals,
        Context(sources, params),
        grid,
        False,
        C,
    )


@gluon.jit
def _members(entry: Entry, start: gl.tensor, params: Params, C: gl.constexpr) -> gl.tensor:
    """The sequences to sum over: none, if the band hides the tile."""
    sweep = schedule.key_sweep(entry.sequence, start, start + C.queries, C.keys)
    return gl.where(formulas.visible(entry.index, sweep.start, sweep.stop), params.sequences, 0)


@gluon.jit
def _stream(job: Job, n: gl.tensor, own: gl.tuple, params: Params, C: gl.constexpr) -> gl.tensor:
    shared, q, d_out, k, v = own
    _, entry, head, start = job
    for index in range(_members(entry, start, params, C)):
        slot, full = pipeline.producer_acquire(shared.queries, n)
        mbarrier.expect(full, 2 * (q.block_type.nbytes + d_out.block_type.nbytes))
        for part in gl.static_range(2):
            at = index, head, start + part * ROWS
            pipeline.fetch(q, *at, 0, shared.q.index(2 * slot + part), full)
            pipeline.fetch(d_out, *at, 0, shared.d_out.index(2 * slot + part), full)
        for half in gl.static_range(2):
            keys = pipeline.producer_acquire(shared.keys, 2 * n + half)
            at = index, head // params.group, entry.index * C.keys + half * ROWS
            pipeline.fetch_slot((k, v, None), (shared.k, shared.v), keys, at, at, False, C)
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
    shared, upstream, gradient = own
    number, tile, head, start = job
    pipeline.consumer_release(shared.queue.ring, number)
    sequence, first = tile.sequence, start + part * ROWS
    i, starts = registers.down(first, ROWS), (tile.index * C.keys, tile.index * C.keys + ROWS)
    valid = formulas.visible(i, sequence.q_start, sequence.q_stop)
    halves = [_pairs(Entry(0 * number, sequence), head, i, j) for j in starts]
    bias = [
        load_pairs(ctx.sources.bias, ctx.params.strides.bias, ctx.params, pairs) for pairs in halves
    ]

    totals: gl.tuple = registers.zeros(ROWS), registers.zeros(ROWS)
    for index in range(_members(tile, start, ctx.params, C)):
        entry = Entry(index, sequence)
        lse2, base, delta = load_terms(upstream, ctx.params, entry, head, i, valid, C)
        slot = 2 * pipeline.consumer_wait(shared.queries, n) + part
        q, d_out = matrix(shared.q, slot), matrix(shared.d_out, slot)
        sums: gl.tuple = ()
        for half in gl.static_range(2):
            slot = pipeline.consumer_wait(shared.keys, 2 * n + half)
            products = registers.start_products(q, matrix(shared.k, slot))
            d_kept = registers.start_products(d_out, matrix(shared.v, slot))
            products, d_kept = warpgroup_mma_wait(0, [products, d_kept])
            pipeline.consumer_release(shared.keys, 2 * n + half)
            if half == 1:
                pipeline.consumer_release(shared.queries, n)
            pairs = _pairs(entry, head, i, starts[half])
            scores = score(products, bias[half], pairs, ctx, False, False, C)
            weights = softmax.rebuild(scores, lse2, base, None, C)
            d = softmax.derivatives(weights, d_kept, delta, scores, pairs, ctx, C)
            sums += (totals[half] + d.d_scores,)
        totals, n = sums, n + 1

    for half in gl.static_range(2):  # the band is the same for all sequences, so it comes last
        j = registers.across(starts[half], ROWS)[None, :]
        visible = formulas.visible(j, *schedule.key_span(sequence, i[:, None]))
        total = registers.checked(gl.where(visible, totals[half], 0.0), valid, redo, 0, ctx)
        row = gradient + (head.to(gl.int64) * sequence.q_len + i[:, None]) * sequence.k_len
        gl.store(row + j, total, (i[:, None] < sequence.q_len) & (j < sequence.k_len))
    return n


@gluon.jit
def _pairs(entry: Entry, head: gl.tensor, i: gl.tensor, start: gl.tensor) -> Pairs:
    j, sequence = registers.across(start, ROWS)[None, :], entry.sequence
    return Pairs(entry, head, i[:, None], j, (i[:, None] < sequence.q_len) & (j < sequence.k_len))
