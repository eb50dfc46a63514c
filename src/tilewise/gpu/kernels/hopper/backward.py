"""The backward kernels. One group's products run while another works on its scores."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tilewise.gpu.kernels import formulas, schedule, softmax
from tilewise.gpu.kernels.arguments import Context, Gradients, Grid, Params, Sources
from tilewise.gpu.kernels.hopper import pipeline, registers
from tilewise.gpu.kernels.hopper.pipeline import (
    PLAIN,
    ROWS,
    Consumer,
    Job,
    JobQueue,
    Producer,
    Ring,
    matrix,
)
from tilewise.gpu.kernels.schedule import Entry
from tilewise.gpu.kernels.scores import Pairs, score
from tilewise.gpu.kernels.terms import (
    BASE,
    DELTA,
    LSE2,
    Upstream,
    UpstreamArrays,
    UpstreamParams,
    terms_of,
)

TERMS = gl.constexpr(3)  # the planes up to `BASE`, which are all that the fast path needs


class Shared(NamedTuple):
    queue: JobQueue
    ring: Ring
    q: gl.shared_memory_descriptor
    d_out: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    bias: gl.shared_memory_descriptor


@gluon.jit
def _new_shared(descriptors: gl.tuple, by_key: gl.constexpr, C: gl.constexpr) -> Shared:
    groups: gl.constexpr = (C.keys if by_key else C.queries) // ROWS
    shared = Shared(
        pipeline.new_queue(groups),
        pipeline.new_ring(C.stages, groups),
        pipeline.new_tiles(descriptors[0], C.stages if by_key else groups),
        pipeline.new_tiles(descriptors[1], C.stages if by_key else groups),
        pipeline.new_tiles(descriptors[2], groups if by_key else C.stages),
        pipeline.new_tiles(descriptors[3], groups if by_key else C.stages),
        pipeline.new_tiles(descriptors[4], C.stages * groups),
    )
    fence_async_shared()
    return shared


@gluon.jit
def hopper_query_gradients(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    sources: Sources,
    arrays: UpstreamArrays,
    gradients: Gradients,
    signals: gl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    shared = _new_shared((q, d_out, k, v, bias), False, C)
    pipeline.run_warps(
        Consumer(_compute_dq, (shared, arrays, gradients, up)),
        Producer(_stream_keys, ((q, shared.q), (d_out, shared.d_out)), (shared, k, v, bias), 1),
        signals,
        Context(sources, params),
        grid,
        False,
        C,
    )


@gluon.jit
def _stream_keys(
    job: Job, n: gl.tensor, own: gl.tuple, params: Params, C: gl.constexpr
) -> gl.tensor:
    shared, k, v, bias = own
    _, entry, head, start = job
    sweep = pipeline.job_sweep(entry, start, False, C)
    for tile in range(sweep.start, sweep.stop):
        at = entry.index, head // params.group, entry.sequence.k_first + tile * C.keys
        slot = pipeline.producer_acquire(shared.ring, n)
        tiles, corner = (shared.k, shared.v, shared.bias), (head, start, tile * C.keys)
        pipeline.fetch_slot((k, v, bias), tiles, slot, at, corner, False, C)
        n += 1
    return n


@gluon.jit
def _compute_dq(
    job: Job,
    n: gl.tensor,
    part: gl.constexpr,
    own: gl.tuple,
    redo: gl.tensor,
    ctx: Context,
    C: gl.constexpr,
) -> gl.tensor:
    shared, arrays, gradients, up = own
    _, entry, head, start = job
    sequence = entry.sequence
    sweep, first = pipeline.job_sweep(entry, start, False, C), start + part * ROWS
    inner = schedule.key_sweep(sequence, first, first + ROWS, C.keys)
    i = registers.down(first, C.keys)
    valid = formulas.visible(i, sequence.q_start, sequence.q_stop)
    lse2, base, delta = load_terms(Upstream(*arrays, *up), ctx.params, entry, head, i, valid, C)

    q, d_out = matrix(shared.q, part), matrix(shared.d_out, part)
    dq = registers.zeros(shared.k.shape[4])
    for tile in range(sweep.start, sweep.stop):
        slot = pipeline.consumer_wait(shared.ring, n)
        k = matrix(shared.k, slot)
        products = registers.start_products(q, k)
        d_kept = registers.start_products(d_out, matrix(shared.v, slot))
        products = warpgroup_mma_wait(1, [products])
        pairs = Pairs(
            entry, head, i[:, None], registers.across(tile * C.keys, C.keys)[None, :], True
        )
        own_slot = slot * (C.queries // ROWS) + part
        bias = registers.bias_tile(
            shared.bias, own_slot, products, ctx.sources.bias is not None, False
        )
        scores = score(products, bias, pairs, ctx, False, False, C)
        scores = registers.band_masked(
            scores, schedule.key_span(sequence, i), tile * C.keys, schedule.on_edge(inner, tile)
        )
        weights = softmax.rebuild(scores, lse2, base, None, C)
        pipeline.pin_order(shared.ring, n)
        d_kept, weights = warpgroup_mma_wait(0, [d_kept, weights])
        if tile == sweep.stop - 1:
            pipeline.consumer_release(shared.queue.ring, job.number)
        d = softmax.derivatives(weights, d_kept, delta, scores, pairs, ctx, C)
        left = registers.operand(d.d_products, dq, k.dtype)
        dq, left = warpgroup_mma_wait(0, [warpgroup_mma(left, k, dq, is_async=True), left])
        pipeline.consumer_release(shared.ring, n)
        n += 1

    at, count = (entry.index, head, sequence.q_first + first), sequence.q_len - first
    flag = schedule.head_flag(ctx.params, entry, head)
    dq = registers.checked(dq * ctx.params.scale, valid, redo, flag, ctx)
    registers.store(gradients.q, dq, ctx.params.q_rows, ctx.params, at, count, C.head_size)
    return n


@gluon.jit
def hopper_key_gradients(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    sources: Sources,
    arrays: UpstreamArrays,
    gradients: Gradients,
    signals: gl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    terms = gl.allocate_shared_memory(gl.float32, [C.stages * TERMS, C.queries], PLAIN)
    shared = _new_shared((q, d_out, k, v, bias), True, C)
    streamed = shared, terms, q, d_out, bias, arrays, up
    pipeline.run_warps(
        Consumer(_compute_dkv, (shared, terms, gradients)),
        Producer(_stream_queries, ((k, shared.k), (v, shared.v)), streamed, 2),
        signals,
        Context(sources, params),
        grid,
        True,
        C,
    )


@gluon.jit
def _stream_queries(
    job: Job, n: gl.tensor, own: gl.tuple, params: Params, C: gl.constexpr
) -> gl.tensor:
    shared, terms, q, d_out, bias, arrays, up = own
    _, entry, kv_head, start = job
    sweep = pipeline.job_sweep(entry, start, True, C)
    upstream = Upstream(*arrays, up.strides, up.pitch + pipeline.opaque_zero(n))  # type: ignore[call-arg]
    for head in range(kv_head * params.group, (kv_head + 1) * params.group):
        planes = terms_of(upstream, params, entry, head, C.packed)
        for tile in range(sweep.start, sweep.stop):
            slot = pipeline.producer_acquire(shared.ring, n)
            # Not by TMA, for which a packed sequence would have to begin on 16 bytes.
            i = tile * C.queries + gl.arange(0, C.queries, gl.BlockedLayout([1], [32], [1], [0]))
            for plane in gl.static_range(TERMS):
                if plane != BASE or not C.fused:
                    into = terms.index(slot.number * TERMS + plane)
                    inside = i < entry.sequence.q_len
                    async_copy.async_copy_global_to_shared(
                        into, planes + plane * upstream.pitch + i, inside
                    )
            async_copy.mbarrier_arrive(slot.full)
            at = entry.index, head, entry.sequence.q_first + tile * C.queries
            corner = head, tile * C.queries, start
            tiles = shared.q, shared.d_out, shared.bias
            pipeline.fetch_slot((q, d_out, bias), tiles, slot, at, corner, True, C)
            n += 1
    return n


@gluon.jit
def _compute_dkv(
    job: Job,
    n: gl.tensor,
    part: gl.constexpr,
    own: gl.tuple,
    redo: gl.tensor,
    ctx: Context,
    C: gl.constexpr,
) -> gl.tensor:
    shared, terms, gradients = own
    _, entry, kv_head, start = job
    sequence = entry.sequence
    sweep, first = pipeline.job_sweep(entry, start, True, C), start + part * ROWS
    inner = schedule.query_sweep(sequence, first, first + ROWS, C.queries)

    k, v = [registers.resident(x, part, C.queries, C) for x in (shared.k, shared.v)]
    if C.in_registers:
        pipeline.consumer_release(shared.queue.ring, job.number)
    dk, dv = registers.zeros(shared.k.shape[4]), registers.zeros(shared.v.shape[4])
    head, tile = kv_head * ctx.params.group, sweep.start
    last = n + (sweep.stop - sweep.start) * ctx.params.group - 1
    while n <= last:
        slot = pipeline.consumer_wait(shared.ring, n)
        j = registers.down(first + pipeline.opaque_zero(n), C.queries)
        if not C.in_registers:
            k, v = [matrix(x, part + pipeline.opaque_zero(n)) for x in (shared.k, shared.v)]
        q, d_out = matrix(shared.q, slot), matrix(shared.d_out, slot)
        products = registers.start_products(registers.opaque_copy(k, n, C), q)
        d_kept = registers.start_products(registers.opaque_copy(v, n, C), d_out)
        i = registers.across(tile * C.queries, C.queries)
        lse2, base = [
            terms.index(slot * TERMS + plane).load(i.type.layout)[None, :] for plane in (LSE2, BASE)
        ]
        products = warpgroup_mma_wait(1, [products])
        pairs = Pairs(entry, head, i[None, :], j[:, None], True)
        own_slot = slot * (C.keys // ROWS) + part
        bias = registers.bias_tile(
            shared.bias, own_slot, products, ctx.sources.bias is not None, True
        )
        scores = score(products, bias, pairs, ctx, False, True, C)
        scores = registers.band_masked(
            scores,
            schedule.query_span(sequence, j),
            tile * C.queries,
            schedule.on_edge(inner, tile),
        )
        weights = softmax.rebuild(scores, lse2, base, None, C)
        delta = terms.index(slot * TERMS + DELTA).load(i.type.layout)[None, :]
        pipeline.pin_order(shared.ring, n)
        d_kept, weights = warpgroup_mma_wait(0, [d_kept, weights])
        if not C.in_registers and n == last:
            pipeline.consumer_release(shared.queue.ring, job.number)
        d = softmax.derivatives(weights, d_kept, delta, scores, pairs, ctx, C)
        kept = registers.operand(d.kept, dv, q.dtype)
        summing_dv = warpgroup_mma(kept, d_out, dv, is_async=True)
        left = registers.operand(d.d_products, dk, q.dtype)
        summing_dk = warpgroup_mma(left, q, dk, is_async=True)
        dv, dk, kept, left = warpgroup_mma_wait(0, [summing_dv, summing_dk, kept, left])
        pipeline.consumer_release(shared.ring, n)
        wraps = tile + 1 == sweep.stop
        n, head, tile = n + 1, head + wraps, gl.where(wraps, sweep.start, tile + 1)

    valid = formulas.visible(registers.down(first, C.queries), sequence.k_start, sequence.k_stop)
    at, count = (entry.index, kv_head, sequence.k_first + first), sequence.k_len - first
    flag = schedule.head_flag(ctx.params, entry, kv_head * ctx.params.group)
    dv = registers.checked(dv * ctx.params.kept_gain, valid, redo, flag, ctx)
    registers.store(gradients.v, dv, ctx.params.k_rows, ctx.params, at, count, C.value_size)
    dk = registers.checked(dk * ctx.params.scale, valid, redo, flag, ctx)
    registers.store(gradients.k, dk, ctx.params.k_rows, ctx.params, at, count, C.head_size)
    return n


@gluon.jit
def load_terms(
    upstream: Upstream,
    params: Params,
    entry: Entry,
    head: gl.tensor,
    i: gl.tensor,
    valid: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:
    """(lse2, base, delta), as columns."""
    terms = terms_of(upstream, params, entry, head, C.packed) + i
    return [gl.load(terms + n * upstream.pitch, valid, 0.0)[:, None] for n in (LSE2, BASE, DELTA)]
