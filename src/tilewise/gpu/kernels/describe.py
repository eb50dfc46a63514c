"""`check_sequences` and `check_pages` for indices that lie on the device, where nothing can raise.

A sequence with an index out of bounds is marked bad and left with nothing to read or append. This
is the only kernel that trusts no index, and the others reach memory only through what it writes.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas
from tilewise.gpu.kernels.arguments import Indices, Sequence
from tilewise.gpu.kernels.formulas import maximum, minimum
from tilewise.gpu.kernels.schedule import FIELDS, batch_offset
from tilewise.problem import visibility

BLOCK = tl.constexpr(1024)
MAX_OFFSET = tl.constexpr(visibility.MAX_OFFSET)


class Bounds(NamedTuple):
    batch: tuple[int, ...]
    sequences: int
    q_len: int
    k_len: int
    appended: int  # in a pack, 1 if each query's key is appended
    pages: int
    page_size: int
    left: int
    right: int


@triton.jit
def describe(
    indices: Indices,
    table: tl.tensor,
    steps: Indices,
    bounds: Bounds,
    cached: tl.constexpr,
    equal_lengths: tl.constexpr,
) -> None:
    """A program for each row of `table`. `steps` holds an index's strides, or else its value."""
    n = tl.program_id(0)
    real = n < bounds.sequences
    zero = tl.cast(0, tl.int64)
    q_first, k_first, bad = zero, zero, False
    q_len, k_len, appended = zero + bounds.q_len, zero + bounds.k_len, zero + bounds.appended
    if indices.cu_seqlens_q is not None:
        q_first, q_len, bad = _unpack(indices.cu_seqlens_q, steps.cu_seqlens_q[0], q_len, bounds)
        appended *= q_len
    if indices.cu_seqlens_k is not None:
        k_first, k_len, bad_k = _unpack(indices.cu_seqlens_k, steps.cu_seqlens_k[0], k_len, bounds)
        bad |= bad_k
    if cached:
        stored = _read(indices.cache_lens, steps.cache_lens, bounds)
        bad |= (stored < 0) | (stored > k_len - appended)
        k_len = tl.where(bad, 0, stored + appended)
    if equal_lengths:
        bad |= q_len != k_len

    k_offset = _read(indices.k_offset, steps.k_offset, bounds)
    if steps.q_offset is None:
        q_offset = k_len - q_len
        bad |= k_offset != 0
    else:
        q_offset = _read(indices.q_offset, steps.q_offset, bounds)
        bad |= tl.maximum(q_offset, k_offset) > MAX_OFFSET
        bad |= tl.minimum(q_offset, k_offset) < -MAX_OFFSET
    lower, upper = formulas.band(
        q_offset - k_offset, bounds.left, bounds.right, q_len, k_len, minimum, maximum
    )

    queries = (
        _clamp(_read(indices.q_start, steps.q_start, bounds), q_len),
        _clamp(_read(indices.q_stop, steps.q_stop, bounds), q_len),
    )
    keys = (
        _clamp(_read(indices.k_start, steps.k_start, bounds), k_len),
        _clamp(_read(indices.k_stop, steps.k_stop, bounds), k_len),
    )
    ranges = formulas.live_ranges(lower, upper, queries, keys, minimum, maximum, formulas.where)
    if indices.block_table is not None:
        pages = indices.block_table + n.to(tl.int64) * steps.block_table[0]
        written = (k_len - appended, k_len)
        if real & ~bad:
            bad = _bad_page(pages, steps.block_table[1], ranges[2:], bounds)
            bad |= _bad_page(pages, steps.block_table[1], written, bounds)

    live = (real & ~bad).to(tl.int64)
    rows = (q_first, k_first, q_len, k_len, appended * live)
    kept = (ranges[0] * live, ranges[1] * live, ranges[2] * live, ranges[3] * live)
    sequence = Sequence(*rows, q_offset, k_offset, lower, upper, *kept, real & bad)
    for field in tl.static_range(FIELDS):
        tl.store(table + n.to(tl.int64) * FIELDS + field, sequence[field].to(tl.int64))


@triton.jit
def _read(x: tl.tensor, steps: tl.tuple, bounds: Bounds) -> tl.tensor:
    if x is None:
        value = steps
    else:
        n = tl.program_id(0)
        value = tl.load(x + batch_offset(steps, bounds.batch, n), n < bounds.sequences, 0)
    return value.to(tl.int64)


@triton.jit
def _clamp(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0), limit)


@triton.jit
def _unpack(
    offsets: tl.tensor, step: tl.tensor, rows: tl.tensor, bounds: Bounds
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """(first row, length, bad). A decreasing offset is clamped, so no row has two sequences."""
    n = tl.program_id(0)
    highest = tl.zeros((BLOCK,), tl.int64)
    for start in range(1, n + 1, BLOCK):
        m = start + tl.arange(0, BLOCK)
        earlier = tl.load(offsets + m.to(tl.int64) * step, m <= n, 0).to(tl.int64)
        highest = tl.maximum(highest, earlier)
    first = tl.minimum(tl.max(highest), rows)
    own = offsets + n.to(tl.int64) * step
    stop = tl.where(
        n < bounds.sequences, tl.load(own + step, n < bounds.sequences, 0).to(tl.int64), rows
    )
    length = _clamp(tl.maximum(stop, first) - first, rows - first)
    return first, length, (tl.load(own).to(tl.int64) != first) | (stop != first + length)


@triton.jit
def _bad_page(pages: tl.tensor, step: tl.tensor, rows: tl.tuple, bounds: Bounds) -> tl.tensor:
    start, stop = rows[0].to(tl.int32), rows[1].to(tl.int32)
    stop = tl.where(start < stop, tl.cdiv(stop, bounds.page_size), 0)
    bad = tl.zeros((BLOCK,), tl.int32)
    for first in range(start // bounds.page_size, stop, BLOCK):
        m = first + tl.arange(0, BLOCK)
        page = tl.load(pages + m.to(tl.int64) * step, m < stop, 0).to(tl.int64)
        bad |= ((m < stop) & ((page < 0) | (page >= bounds.pages))).to(tl.int32)
    return tl.max(bad) != 0
