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

from tilewise.gpu.kernels import places, rules, softmax
from tilewise.gpu.kernels.arguments import Grid, Layout, Sources
from tilewise.gpu.kernels.hopper import pipeline, registers
from tilewise.gpu.kernels.hopper.pipeline import PLAIN, ROWS, Desk, Job, Ring, matrix
from tilewise.gpu.kernels.places import Place
from tilewise.gpu.kernels.scores import Pairs, score
from tilewise.gpu.kernels.terms import BASE, DELTA, LSE2, Upstream, UpstreamLayout, terms_of
from tilewise.problem.call import Gradients

TERMS = gl.constexpr(3)  # the planes up to `BASE`, which are all that the quick path needs


class Shared(NamedTuple):
    desk: Desk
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
        pipeline.new_desk(groups),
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
    upstream: Upstream,
    gradients: Gradients,
    signals: gl.tensor,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    shared = _new_shared((q, d_out, k, v, bias), False, C)
    pipeline.specialise(
        _compute_dq,
        (shared, upstream, gradients, up),
        _stream_keys,
        (shared, k, v, bias),
        ((q, shared.q), (d_out, shared.d_out)),
        signals,
        1,
        sources,
        layout,
        grid,
        False,
        C,
    )


@gluon.jit
def _stream_keys(
    job: Job, n: gl.tensor, own: gl.tuple, layout: Layout, C: gl.constexpr
) -> gl.tensor:
    shared, k, v, bias = own
    _, place, head, start = job
    sweep = pipeline.job_sweep(place, start, False, C)
    for tile in range(sweep.start, sweep.stop):
        at = place.index, head // layout.group, place.sequence.k_first + tile * C.keys
        slot = pipeline.claim(shared.ring, n)
        tiles, full = (shared.k, shared.v, shared.bias), shared.ring.full.index(slot)
        pipeline.fetch_pair(
            k, v, bias, tiles, slot, full, at, (head, start, tile * C.keys), False, C
        )
        n += 1
    return n


@gluon.jit
def _compute_dq(
    job: Job,
    n: gl.tensor,
    part: gl.constexpr,
    own: gl.tuple,
    alarm: gl.tensor,
    sources: Sources,
    layout: Layout,
    C: gl.constexpr,
) -> gl.tensor:
    shared, upstream, gradients, up = own
    _, place, head, start = job
    sequence = place.sequence
    sweep, first = pipeline.job_sweep(place, start, False, C), start + part * ROWS
    inner = places.key_sweep(sequence, first, first + ROWS, C.keys)
    i = registers.down(first, C.keys)
    valid = rules.visible(i, sequence.q_start, sequence.q_stop)
    lse2, base, delta = load_terms(upstream, layout, up, place, head, i, valid, C)

    q, d_out = matrix(shared.q, part), matrix(shared.d_out, part)
    dq = registers.zeros(shared.k.shape[4])
    for tile in range(sweep.start, sweep.stop):
        slot = pipeline.take(shared.ring, n)
        k = matrix(shared.k, slot)
        products = registers.start_products(q, k)
        d_kept = registers.start_products(d_out, matrix(shared.v, slot))
        products = warpgroup_mma_wait(1, [products])
        pairs = Pairs(
            place, head, i[:, None], registers.across(tile * C.keys, C.keys)[None, :], True
        )
        own_slot = slot * (C.queries // ROWS) + part
        bias = registers.bias_tile(shared.bias, own_slot, products, sources.bias is not None, False)
        scores = score(products, bias, pairs, sources, layout, False, False, C)
        scores = registers.banded(
            scores, places.key_span(sequence, i), tile * C.keys, places.on_edge(inner, tile)
        )
        weights = softmax.rebuild(scores, lse2, base, None, C)
        pipeline.hold(shared.ring, n)
        d_kept, weights = warpgroup_mma_wait(0, [d_kept, weights])
        if tile == sweep.stop - 1:
            pipeline.release(shared.desk.ring, job.number)
        d = softmax.derivatives(weights, d_kept, delta, scores, pairs, sources, layout, C)
        left = registers.operand(d[2], dq, k.dtype)
        dq, left = warpgroup_mma_wait(0, [warpgroup_mma(left, k, dq, is_async=True), left])
        pipeline.release(shared.ring, n)
        n += 1

    at, count = (place.index, head, sequence.q_first + first), sequence.q_len - first
    dq = registers.checked(dq * layout.scale, valid, alarm)
    registers.store(gradients.q, dq, layout.q_rows, layout, at, count, C.head_size)
    return n


@gluon.jit
def hopper_key_gradients(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    sources: Sources,
    upstream: Upstream,
    gradients: Gradients,
    signals: gl.tensor,
    layout: Layout,
    up: UpstreamLayout,
    grid: Grid,
    C: gl.constexpr,
) -> None:
    terms = gl.allocate_shared_memory(gl.float32, [C.stages * TERMS, C.queries], PLAIN)
    shared = _new_shared((q, d_out, k, v, bias), True, C)
    pipeline.specialise(
        _compute_dkv,
        (shared, terms, gradients),
        _stream_queries,
        (shared, terms, q, d_out, bias, upstream, up),
        ((k, shared.k), (v, shared.v)),
        signals,
        2,
        sources,
        layout,
        grid,
        True,
        C,
    )


@gluon.jit
def _stream_queries(
    job: Job, n: gl.tensor, own: gl.tuple, layout: Layout, C: gl.constexpr
) -> gl.tensor:
    shared, terms, q, d_out, bias, upstream, up = own
    _, place, kv_head, start = job
    sweep = pipeline.job_sweep(place, start, True, C)
    up = UpstreamLayout(up.d_out, up.pitch + pipeline.zero(n))
    for head in range(kv_head * layout.group, (kv_head + 1) * layout.group):
        planes = terms_of(upstream, layout, up, place, head, C.packed)
        for tile in range(sweep.start, sweep.stop):
            slot = pipeline.claim(shared.ring, n)
            tiles, full = (shared.q, shared.d_out, shared.bias), shared.ring.full.index(slot)
            # Not by TMA, for which a packed sequence would have to begin on 16 bytes.
            i = tile * C.queries + gl.arange(0, C.queries, gl.BlockedLayout([1], [32], [1], [0]))
            for plane in gl.static_range(TERMS):
                if plane != BASE or not C.fused:
                    into, inside = terms.index(slot * TERMS + plane), i < place.sequence.q_len
                    async_copy.async_copy_global_to_shared(
                        into, planes + plane * up.pitch + i, inside
                    )
            async_copy.mbarrier_arrive(full)
            at = place.index, head, place.sequence.q_first + tile * C.queries
            corner = head, tile * C.queries, start
            pipeline.fetch_pair(q, d_out, bias, tiles, slot, full, at, corner, True, C)
            n += 1
    return n


@gluon.jit
def _compute_dkv(
    job: Job,
    n: gl.tensor,
    part: gl.constexpr,
    own: gl.tuple,
    alarm: gl.tensor,
    sources: Sources,
    layout: Layout,
    C: gl.constexpr,
) -> gl.tensor:
    shared, terms, gradients = own
    _, place, kv_head, start = job
    sequence = place.sequence
    sweep, first = pipeline.job_sweep(place, start, True, C), start + part * ROWS
    inner = places.query_sweep(sequence, first, first + ROWS, C.queries)

    k, v = [registers.staying(x, part, C.queries, C) for x in (shared.k, shared.v)]
    if C.held:
        pipeline.release(shared.desk.ring, job.number)
    dk, dv = registers.zeros(shared.k.shape[4]), registers.zeros(shared.v.shape[4])
    head, tile = kv_head * layout.group, sweep.start
    last = n + (sweep.stop - sweep.start) * layout.group - 1
    while n <= last:
        slot = pipeline.take(shared.ring, n)
        j = registers.down(first + pipeline.zero(n), C.queries)
        if not C.held:
            k, v = [matrix(x, part + pipeline.zero(n)) for x in (shared.k, shared.v)]
        q, d_out = matrix(shared.q, slot), matrix(shared.d_out, slot)
        products = registers.start_products(registers.renewed(k, n, C), q)
        d_kept = registers.start_products(registers.renewed(v, n, C), d_out)
        i = registers.across(tile * C.queries, C.queries)
        lse2, base = [
            terms.index(slot * TERMS + plane).load(i.type.layout)[None, :] for plane in (LSE2, BASE)
        ]
        products = warpgroup_mma_wait(1, [products])
        pairs = Pairs(place, head, i[None, :], j[:, None], True)
        own_slot = slot * (C.keys // ROWS) + part
        bias = registers.bias_tile(shared.bias, own_slot, products, sources.bias is not None, True)
        scores = score(products, bias, pairs, sources, layout, False, True, C)
        scores = registers.banded(
            scores, places.query_span(sequence, j), tile * C.queries, places.on_edge(inner, tile)
        )
        weights = softmax.rebuild(scores, lse2, base, None, C)
        delta = terms.index(slot * TERMS + DELTA).load(i.type.layout)[None, :]
        pipeline.hold(shared.ring, n)
        d_kept, weights = warpgroup_mma_wait(0, [d_kept, weights])
        if not C.held and n == last:
            pipeline.release(shared.desk.ring, job.number)
        d = softmax.derivatives(weights, d_kept, delta, scores, pairs, sources, layout, C)
        kept = registers.operand(d[0], dv, q.dtype)
        summing_dv = warpgroup_mma(kept, d_out, dv, is_async=True)
        left = registers.operand(d[2], dk, q.dtype)
        summing_dk = warpgroup_mma(left, q, dk, is_async=True)
        dv, dk, kept, left = warpgroup_mma_wait(0, [summing_dv, summing_dk, kept, left])
        pipeline.release(shared.ring, n)
        wraps = tile + 1 == sweep.stop
        n, head, tile = n + 1, head + wraps, gl.where(wraps, sweep.start, tile + 1)

    valid = rules.visible(registers.down(first, C.queries), sequence.k_start, sequence.k_stop)
    at, count = (place.index, kv_head, sequence.k_first + first), sequence.k_len - first
    dv = registers.checked(dv * layout.kept_gain, valid, alarm)
    registers.store(gradients.v, dv, layout.k_rows, layout, at, count, C.value_size)
    dk = registers.checked(dk * layout.scale, valid, alarm)
    registers.store(gradients.k, dk, layout.k_rows, layout, at, count, C.head_size)
    return n


@gluon.jit
def load_terms(
    upstream: Upstream,
    layout: Layout,
    up: UpstreamLayout,
    place: Place,
    head: gl.tensor,
    i: gl.tensor,
    valid: gl.tensor,
    C: gl.constexpr,
) -> gl.tuple:
    """(lse2, base, delta), as columns."""
    terms = terms_of(upstream, layout, up, place, head, C.packed) + i
    return [gl.load(terms + n * up.pitch, valid, 0.0)[:, None] for n in (LSE2, BASE, DELTA)]
