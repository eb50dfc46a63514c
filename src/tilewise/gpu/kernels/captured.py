"""The gradients of the arrays that `score_mod` reads, and under `key_indices` that of the bias.

Any pair may add to any element, so no program can own a gradient. The sums are atomic instead, and
in fixed point, where their order cannot change a bit. A first launch counts the terms and finds
each element's largest, which sets that element's unit. A second launch adds them.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import lists, loops, rows, schedule
from tilewise.gpu.kernels.arguments import Context, Grid, Params, Sources
from tilewise.gpu.kernels.backward import Operands, Queries, derivatives, own_queries, pairs_of
from tilewise.gpu.kernels.rows import Rows
from tilewise.gpu.kernels.schedule import Entry
from tilewise.gpu.kernels.scores import load_pairs, rule_indices
from tilewise.gpu.kernels.terms import Upstream, UpstreamArrays, UpstreamParams

BLOCK = tl.constexpr(1024)
INFINITE = tl.constexpr(0x7F800000)  # the bits of a float32, which those of a NaN exceed


class Sums(NamedTuple):
    """The wanted gradients, flattened and laid end to end. Every entry starts at zero."""

    largest: Any  # int32: the bits of the largest magnitude among an element's terms
    totals: Any  # int64
    count: Any  # one int64: the terms of all the elements together
    adding: Any  # 0 in the first launch, and 1 in the second
    bias: Any = None  # the strides of its gradient, if that is the one that is wanted


class _Own(NamedTuple):
    """The fields of `Queries` by which `loops` finds the tiles, and what a step needs."""

    entry: Entry
    head: tl.tensor
    i: tl.tensor
    q: Rows
    queries: Queries
    sums: Sums


@triton.jit
def captured_gradients(
    sources: Sources,
    arrays: UpstreamArrays,
    sums: Sums,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    grid: Grid,
    C: tl.constexpr,
) -> None:
    """A program takes a tile of queries, on the safe path. No Hopper kernel sets `redo` here."""
    ctx = Context(sources, params)
    job, fold = tl.program_id(0), lists.rows_per_query(ctx, 1, C)
    entry, owner, start = schedule.locate(ctx, grid, job, fold, C.queries, False, C.packed)
    if start < entry.sequence.q_len * fold:
        queries, sweep = own_queries(ctx, Upstream(*arrays, *up), entry, owner, start, C)
        own = _Own(entry, queries.head, queries.i, queries.q, queries, sums)
        count = loops.over_keys(_step, tl.cast(0, tl.int64), own, sweep, ctx, True, C)
        if sums.adding == 0:
            tl.atomic_add(sums.count, count, sem="relaxed")


@triton.jit
def _step(
    count: tl.tensor, own: _Own, start: tl.tensor, ctx: Context, edge: tl.constexpr, C: tl.constexpr
) -> tl.tensor:
    keys = rows.meet_keys(ctx, own.queries, own.head // ctx.params.group, start, edge, C)
    pairs = pairs_of(own.queries, keys, False)
    bias = load_pairs(ctx.sources.bias, ctx.params.strides.bias, ctx.params, pairs)
    d = derivatives(Operands(own.queries, keys, pairs, bias), ctx, edge, False, C)
    if own.sums.bias is None:
        reads = C.rules.array_gradients(
            d.d_modified, d.forward.unmodified, *rule_indices(pairs), ctx.sources.captured
        )
    else:
        strides = own.sums.bias
        row = schedule.result_rows(strides, ctx.params, own.entry.index, pairs.head, pairs.i)
        reads = row + pairs.j.to(tl.int64) * strides.column, d.d_scores
    for n in tl.static_range(0, len(reads), 2):
        elements = reads[n] + tl.zeros((1, 1), tl.int64)  # -1 outside the array
        terms = tl.where(d.forward.visible & (elements >= 0), reads[n + 1], 0.0)
        count += _scatter(own.sums, elements, terms)
    return count


@triton.jit
def _scatter(sums: Sums, elements: tl.tensor, terms: tl.tensor) -> tl.tensor:
    """Sum first where a whole row, column or tile goes to one element. Returns the atomics made."""
    for axis in tl.static_range(2):
        if elements.shape[axis] == 1:
            terms = tl.sum(terms, axis, keep_dims=True)
    counting = terms != 0.0
    first, last = (
        tl.min(tl.where(counting, elements, 2**62)),
        tl.max(tl.where(counting, elements, -1)),
    )
    count = tl.cast(0, tl.int64)
    if first == last:  # as in a relative bias, for a tile far from the diagonal
        _add(sums, first, tl.sum(terms))
        count += 1
    elif first < last:
        _add(sums, elements, terms)
        count += terms.numel
    return count


@triton.jit
def _add(sums: Sums, elements: tl.tensor, terms: tl.tensor) -> None:
    counting = terms != 0.0
    if sums.adding == 0:
        bits = terms.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        tl.atomic_max(sums.largest + elements, bits, counting, sem="relaxed")
    else:
        largest = tl.load(sums.largest + elements, counting, 0)
        counting &= largest < INFINITE
        scaled = tl.where(counting, terms, 0.0).to(tl.float64) * _power(_shift(largest, sums))
        units = (scaled + tl.where(scaled < 0, -0.5, 0.5)).to(tl.int64)
        tl.atomic_add(sums.totals + elements, units, counting, sem="relaxed")


@triton.jit
def _shift(largest: tl.tensor, sums: Sums) -> tl.tensor:
    """Times 2 to this power, the sum of all of an element's terms stays below 2^62."""
    count_bits = ((tl.load(sums.count) + 1).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126
    return 62 - count_bits - ((largest >> 23) - 126)


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 1023).to(tl.int64) << 52).to(tl.float64, bitcast=True)


@triton.jit
def read_sums(sums: Sums, gradient: tl.tensor, start: tl.tensor, size: tl.tensor) -> None:
    """Write the gradient that begins at `start`. A term that is not finite makes a NaN."""
    n = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    largest = tl.load(sums.largest + start + n, n < size, 0)
    total = tl.load(sums.totals + start + n, n < size, 0).to(tl.float64)
    total = (total * _power(-_shift(largest, sums))).to(tl.float32)
    tl.store(gradient + n, tl.where(largest < INFINITE, total, float("nan")), n < size)
