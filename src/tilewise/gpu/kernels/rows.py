"""Tiles of the rows of q, k, v and their like: where they lie, their loads and their products.

A row is held in one or two pieces whose widths are powers of two, so that a head of 96 or 192
wastes no work. Of a head too wide for that, a program holds one slab of columns, and streams the
whole rows from memory for a product over them.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import float8, formulas, lists, schedule
from tilewise.gpu.kernels.arguments import Context, Params
from tilewise.gpu.kernels.schedule import Entry, offset
from tilewise.problem.shapes import Strides

STREAMED = tl.constexpr(64)  # columns at a time


class Rows(NamedTuple):
    starts: tl.tensor  # a pointer for each row
    valid: tl.tensor  # the other rows are not read, and count as zeros
    step: tl.tensor  # between columns
    pieces: tl.tuple


class Keys(NamedTuple):
    j: tl.tensor
    slots: tl.tuple
    k: Rows
    v: Rows


@triton.constexpr_function
def piece_width(size: int, slab: int, n: int) -> int:
    """The width of piece 0 or 1; 0 if there is none."""
    whole = max(1 << (size - 1).bit_length(), 16)
    # Beside 128 columns, only a second piece of 64 has been checked on hardware.
    rest = max(1 << (size - whole // 2 - 1).bit_length(), 16 if whole < 256 else 64)
    if slab or 2 * rest >= whole:
        return 0 if n else min(slab or whole, whole)
    return rest if n else whole // 2


@triton.jit
def piece_columns(size: tl.constexpr, n: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    first = tl.program_id(1) * C.slab if C.slab else n * piece_width(size, 0, 0)
    return first + tl.arange(0, piece_width(size, C.slab, n))


@triton.jit
def zeros(rows: tl.constexpr, size: tl.constexpr, C: tl.constexpr) -> tl.tuple:
    pieces: tl.tuple = (tl.zeros((rows, piece_width(size, C.slab, 0)), tl.float32),)
    if piece_width(size, C.slab, 1):
        pieces += (tl.zeros((rows, piece_width(size, C.slab, 1)), tl.float32),)
    return pieces


@triton.jit
def query_starts(
    x: tl.tensor, strides: Strides, params: Params, entry: Entry, head: tl.tensor, i: tl.tensor
) -> tl.tensor:
    x += offset(strides, params, entry.index, head)
    return x + (entry.sequence.q_first + i).to(tl.int64) * strides.row


@triton.jit
def key_starts(
    x: tl.tensor,
    strides: Strides,
    params: Params,
    entry: Entry,
    head: tl.tensor,
    slots: tl.tuple,
    C: tl.constexpr,
) -> tl.tensor:
    page, row = slots
    if C.paged:
        x += head.to(tl.int64) * strides.head + page.to(tl.int64) * strides.batch[0]
    else:
        x += offset(strides, params, entry.index, head)
    return x + row.to(tl.int64) * strides.row


@triton.jit
def key_slots(
    ctx: Context, entry: Entry, j: tl.tensor, valid: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each key's (page, row)."""
    if C.paged:
        strides, size = ctx.params.strides.block_table, C.page_size or ctx.params.page_size
        pages = ctx.sources.block_table + entry.index.to(tl.int64) * strides.row
        slots = tl.load(pages + j // size * strides.column, valid, 0), j % size
    else:
        slots = j, entry.sequence.k_first + j
    return slots


@triton.jit
def load(
    starts: tl.tensor,
    valid: tl.tensor,
    stride: tl.tensor,
    size: tl.constexpr,
    dtype: tl.constexpr,
    C: tl.constexpr,
) -> Rows:
    pieces: tl.tuple = ()
    step = schedule.step(stride)
    for n in tl.static_range(2 if piece_width(size, C.slab, 1) else 1):
        pieces += (_load(starts, valid, step, piece_columns(size, n, C), size, dtype, C),)
    return Rows(starts, valid, step, pieces)


@triton.jit
def load_queries(
    ctx: Context, entry: Entry, head: tl.tensor, i: tl.tensor, valid: tl.tensor, C: tl.constexpr
) -> Rows:
    starts = query_starts(ctx.sources.q, ctx.params.strides.q, ctx.params, entry, head, i)
    return load(
        starts, valid, ctx.params.strides.q.column, C.head_size, ctx.sources.q.dtype.element_ty, C
    )


@triton.jit
def load_keys(
    ctx: Context,
    entry: Entry,
    head: tl.tensor,
    start: tl.tensor,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Keys:
    """The keys from `start` on."""
    j, valid = run(start, entry.sequence.k_start, entry.sequence.k_stop, C.keys, edge)
    return _keys_at(ctx, entry, head, j, valid, C)


@triton.jit
def meet_keys(
    ctx: Context,
    queries: tl.tuple,
    head: tl.tensor,
    start: tl.tensor,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> Keys:
    """The keys that `queries` meet at `start`, which under `key_indices` counts in their list."""
    if ctx.sources.lists is None:
        keys = load_keys(ctx, queries.entry, head, start, edge, C)
    else:
        j, valid = lists.listed_keys(ctx, queries.own_list, start, C.keys)
        keys = _keys_at(ctx, queries.entry, queries.own_list.kv_head, j, valid, C)
    return keys


@triton.jit
def _keys_at(
    ctx: Context, entry: Entry, head: tl.tensor, j: tl.tensor, valid: tl.tensor, C: tl.constexpr
) -> Keys:
    """In the dtype of q. Those of a quantised cache are not yet scaled."""
    dtype: tl.constexpr = ctx.sources.q.dtype.element_ty
    slots = key_slots(ctx, entry, j, valid, C)
    k = key_starts(ctx.sources.k, ctx.params.strides.k, ctx.params, entry, head, slots, C)
    v = key_starts(ctx.sources.v, ctx.params.strides.v, ctx.params, entry, head, slots, C)
    return Keys(
        j,
        slots,
        load(k, valid, ctx.params.strides.k.column, C.head_size, dtype, C),
        load(v, valid, ctx.params.strides.v.column, C.value_size, dtype, C),
    )


@triton.jit
def run(
    start: tl.tensor, first: tl.tensor, last: tl.tensor, size: tl.constexpr, edge: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The rows of a tile, and which lie in [first, last), as all do unless it is on an edge."""
    rows = start + tl.arange(0, size)
    return rows, formulas.visible(rows, first, last) if edge else tl.full((size,), True, tl.int1)


@triton.jit
def _load(
    starts: tl.tensor,
    valid: tl.tensor,
    step: tl.tensor,
    columns: tl.tensor,
    size: tl.constexpr,
    dtype: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    inside = valid[:, None] & (columns < size)[None, :]
    x = tl.load(starts[:, None] + columns.to(tl.int64)[None, :] * step, inside, 0)
    if x.dtype == tl.uint8:
        x = float8.decode(x, C.native_float8)
    return x.to(dtype)


@triton.jit
def store(
    x: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    pieces: tl.tuple,
    size: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Into a contiguous array."""
    for n in tl.static_range(len(pieces)):
        columns = piece_columns(size, n, C)[None, :]
        tl.store(x + rows[:, None] * size + columns, pieces[n], valid[:, None] & (columns < size))


@triton.jit
def products(a: Rows, b: Rows, size: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """The dot product of each row of `a` with each row of `b`."""
    dtype: tl.constexpr = a.pieces[0].dtype
    total = tl.zeros((a.valid.shape[0], b.valid.shape[0]), tl.float32)
    if C.slab:
        for first in tl.range(0, size, STREAMED, num_stages=1):
            columns = first + tl.arange(0, STREAMED)
            left = _load(a.starts, a.valid, a.step, columns, size, dtype, C)
            right = _load(b.starts, b.valid, b.step, columns, size, dtype, C)
            total = tl.dot(left, tl.trans(right), total, C.precision)
    else:
        for n in tl.static_range(len(a.pieces)):
            total = tl.dot(a.pieces[n], tl.trans(b.pieces[n]), total, C.precision)
    return total


@triton.jit
def accumulate(totals: tl.tuple, weights: tl.tensor, pieces: tl.tuple, C: tl.constexpr) -> tl.tuple:
    """totals + weights @ pieces."""
    weights = weights.to(pieces[0].dtype)
    sums: tl.tuple = ()
    for n in tl.static_range(len(pieces)):
        sums += (tl.dot(weights, pieces[n], totals[n], C.precision),)
    return sums


@triton.jit
def scaled(pieces: tl.tuple, factors: tl.tensor) -> tl.tuple:
    return [(x * factors[:, None]).to(x.dtype) for x in pieces]


@triton.jit
def only(pieces: tl.tuple, kept: tl.tensor) -> tl.tuple:
    """With zeros in the rows that are not `kept`, whatever they held."""
    return [tl.where(kept[:, None], x, 0.0) for x in pieces]


@triton.jit
def has_nan(pieces: tl.tuple) -> tl.tensor:
    """Whether each row holds a NaN, or infinities of both signs."""
    total = tl.sum(pieces[0], 1)
    if len(pieces) > 1:
        total += tl.sum(pieces[1], 1)
    return total != total


@triton.jit
def has_overflowed(gradient: tl.tuple, ctx: Context) -> tl.tensor:
    """Whether a row holds a NaN, or an infinity that may come from rounding dS to float16."""
    if ctx.sources.q.dtype.element_ty == tl.float16:
        gradient = [x - x for x in gradient]
    return has_nan(gradient)


@triton.jit
def any_of(flags: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return tl.max(flags.to(tl.int32), axis) != 0


@triton.jit
def any_row(flags: tl.tensor) -> tl.tensor:
    """With no axis named: along axis 0, Triton 3.6 fails on sm_100 for flags from a product."""
    return tl.max(flags.to(tl.int32)) != 0
