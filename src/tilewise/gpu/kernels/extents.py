"""The extent of each row of a mask, so that the tiles before and after it can be skipped."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from tilewise.gpu.kernels.arguments import Context
from tilewise.gpu.kernels.schedule import Entry, Sweep, batch_offset, offset, step, within
from tilewise.problem.shapes import Strides

ROWS = tl.constexpr(32)
COLUMNS = tl.constexpr(256)


@triton.jit
def mask_extents(
    mask: tl.tensor,
    extents: tl.tensor,
    strides: Strides,
    batch: tl.tuple,
    heads: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> None:
    """Write [first, last) for each row. The sizes are the mask's own."""
    tiles = tl.cdiv(rows, ROWS)
    batch_head, i = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    mask += (
        batch_offset(strides.batch, batch, batch_head // heads)
        + (batch_head % heads).to(tl.int64) * strides.head
    )
    mask += i[:, None].to(tl.int64) * step(strides.row)
    first = tl.zeros((ROWS, COLUMNS), tl.int32) + columns
    last = tl.zeros((ROWS, COLUMNS), tl.int32)
    for start in range(0, columns, COLUMNS):
        j = start + tl.arange(0, COLUMNS)[None, :]
        inside = (i[:, None] < rows) & (j < columns)
        allowed = tl.load(mask + j.to(tl.int64) * step(strides.column), inside, 0) != 0
        first = tl.where(allowed, tl.minimum(first, j), first)
        last = tl.where(allowed, j + 1, last)
    extents += (batch_head.to(tl.int64) * rows + i) * 2
    tl.store(extents, tl.min(first, 1), i < rows)
    tl.store(extents + 1, tl.max(last, 1), i < rows)


@triton.jit
def trimmed(
    sweep: Sweep,
    ctx: Context,
    entry: Entry,
    head: tl.tensor,
    rows: tl.tensor,
    valid: tl.tensor,
    size: tl.constexpr,
) -> Sweep:
    """`sweep` without the tiles at its ends that the mask hides from all of `rows`."""
    if ctx.sources.extents is not None:
        strides = ctx.params.strides.extents
        extents = ctx.sources.extents + offset(strides, ctx.params, entry.index, head)
        extents += rows.to(tl.int64) * strides.row
        first, last = tl.min(tl.load(extents, valid, 2**30)), tl.max(tl.load(extents + 1, valid, 0))
        sweep = within(sweep, first // size, tl.cdiv(last, size))
    return sweep
