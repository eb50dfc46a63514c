"""The numbers that the backward pass needs for each query, and the gradients that sum over them."""

# mypy: disable-error-code="untyped-decorator"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, schedule
from tilewise.gpu.kernels.arguments import Context, Gradients, Outputs, Params, Sources
from tilewise.gpu.kernels.formulas import INF, LOG2E
from tilewise.gpu.kernels.schedule import Entry
from tilewise.gpu.kernels.softmax import FAST_LIMIT
from tilewise.problem.shapes import Strides

# The planes of `Upstream.terms`. A probability is `exp(score - BASE) * FACTOR`. The fast path has
# `exp2(x * log2(e) - LSE2)`, where x is the score if fused and else `score - BASE`. LSE2 is NaN
# where that would be too coarse.
LSE2 = tl.constexpr(0)
DELTA = tl.constexpr(1)  # d_out . out - d_lse
BASE = tl.constexpr(2)
FACTOR = tl.constexpr(3)
D_SLOPE = tl.constexpr(4)  # the row's share of the gradient of its ALiBi slope
PLANES = tl.constexpr(5)

ROWS = tl.constexpr(32)
COLUMNS = tl.constexpr(64)
SUMMED = tl.constexpr(512)


class UpstreamArrays(NamedTuple):
    d_out: Any
    terms: Any  # (heads of the batch, PLANES, pitch), where a pack is one sequence


class UpstreamParams(NamedTuple):
    strides: Strides  # of `d_out`
    pitch: int


class Upstream(NamedTuple):
    """The two together. A launch takes them apart, since only the arrays change with each call."""

    d_out: Any
    terms: Any
    strides: Strides
    pitch: int


@triton.jit
def row_terms(
    upstream: UpstreamArrays,
    saved: Outputs,
    d_lse: tl.tensor,
    params: Params,
    up: UpstreamParams,
    length: tl.tensor,
    size: tl.constexpr,
    fused: tl.constexpr,
) -> None:
    tiles = tl.cdiv(length, ROWS)
    batch_head, i = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    index, head, inside = batch_head // params.heads, batch_head % params.heads, i < length
    at = schedule.result_rows(params.q_rows, params, index, head, i)
    starts = upstream.d_out + schedule.result_rows(up.strides, params, index, head, i)

    products = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in tl.static_range(0, size, COLUMNS):
        columns = first + tl.arange(0, COLUMNS).to(tl.int64)[None, :]
        present = inside[:, None] & (columns < size)
        out = tl.load(saved.unrounded + at[:, None] * size + columns, present, 0.0)
        d_out = tl.load(starts[:, None] + columns * schedule.step(up.strides.column), present, 0.0)
        products += tl.where(out == 0.0, 0.0, out * d_out.to(tl.float32))  # padding may hold NaN
    delta = tl.sum(products, 1)
    if d_lse is not None:
        delta -= tl.load(d_lse + at, inside, 0.0)

    row_max = tl.load(saved.row_max + at, inside, 0.0)
    row_sum = tl.load(saved.row_sum + at, inside, 0.0)
    _, base, _ = formulas.advance(row_max, row_max, formulas.maximum, formulas.where, formulas.exp)
    absorbed = base if fused else 0.0
    factor, lse = formulas.normalise(absorbed, row_sum, formulas.where, formulas.log)
    lse2 = tl.where(tl.abs(absorbed) > FAST_LIMIT, float("nan"), lse * LOG2E)
    terms = upstream.terms + batch_head.to(tl.int64) * PLANES * up.pitch + i
    tl.store(terms + LSE2 * up.pitch, tl.where(factor == 0.0, INF, lse2), inside)
    tl.store(terms + DELTA * up.pitch, delta, inside)
    tl.store(terms + BASE * up.pitch, base, inside)
    tl.store(terms + FACTOR * up.pitch, factor, inside)


@triton.jit
def terms_of(
    upstream: Upstream, params: Params, entry: Entry, head: tl.tensor, packed: tl.constexpr
) -> tl.tensor:
    """Where the first plane begins for a head of a sequence."""
    if packed:
        start = (head * PLANES).to(tl.int64) * upstream.pitch + entry.sequence.q_first
    else:
        start = (entry.index * params.heads + head).to(tl.int64) * PLANES * upstream.pitch
    return upstream.terms + start


@triton.jit
def head_gradients(
    sources: Sources,
    arrays: UpstreamArrays,
    gradients: Gradients,
    params: Params,
    up: UpstreamParams,
    packed: tl.constexpr,
) -> None:
    """The gradients of the sink and the slope, with a program for each head of each sequence."""
    batch_head = tl.program_id(0)
    entry = schedule.entry_of(Context(sources, params), batch_head // params.heads)
    head = batch_head % params.heads
    d_sink, d_slope = tl.zeros((SUMMED,), tl.float32), tl.zeros((SUMMED,), tl.float32)
    for start in range(0, entry.sequence.q_len, SUMMED):
        i = start + tl.arange(0, SUMMED)
        terms = terms_of(Upstream(*arrays, *up), params, entry, head, packed) + i
        inside = i < entry.sequence.q_len
        if gradients.sinks is not None:
            at = schedule.offset(params.strides.sinks, params, entry.index, head)
            sink = formulas.narrowed(tl.load(sources.sinks + at))
            weight = formulas.exp(sink - tl.load(terms + BASE * up.pitch, inside, 0.0))
            weight *= tl.load(terms + FACTOR * up.pitch, inside, 0.0)
            d_sink -= tl.where(inside, weight * tl.load(terms + DELTA * up.pitch, inside, 0.0), 0.0)
        if gradients.alibi_slopes is not None:
            d_slope += tl.load(terms + D_SLOPE * up.pitch, inside, 0.0)
    if gradients.sinks is not None:
        tl.store(gradients.sinks + batch_head, tl.sum(d_sink))
    if gradients.alibi_slopes is not None:
        tl.store(gradients.alibi_slopes + batch_head, tl.sum(d_slope))
