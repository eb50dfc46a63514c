"""Joins the results of split keys."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, softmax
from tilewise.gpu.kernels.arguments import Outputs, Writes
from tilewise.gpu.kernels.formulas import INF
from tilewise.gpu.kernels.softmax import Statistics

COLUMNS = tl.constexpr(64)
PARTS = tl.constexpr(64)  # that a program reads at once: many splits of a row, or a few of many
MOST_ROWS = tl.constexpr(16)


def rows_at_once(splits: int) -> int:
    return 16 if splits <= 4 else 4 if splits <= 16 else 1


@triton.jit
def join(
    parts: Outputs,
    outputs: Outputs,
    writes: Writes,
    splits: tl.tensor,
    count: tl.tensor,
    rows: tl.tensor,
    size: tl.constexpr,
) -> None:
    """A program takes `COLUMNS` of `size`, and `rows` (from `rows_at_once`) of `count`."""
    for power in tl.static_range(3):
        if rows == 4**power:
            _join(parts, outputs, writes, splits, count, 4**power, size)
    if outputs.max is not None:
        _join_max(parts.max, outputs.max, splits, count, rows)


@triton.jit
def _join_max(
    parts: tl.tensor, largest: tl.tensor, splits: tl.tensor, count: tl.tensor, rows: tl.tensor
) -> None:
    n = tl.arange(0, MOST_ROWS)
    row = tl.program_id(0).to(tl.int64) * rows + n
    owned = (n < rows) & (row < count) & (tl.program_id(1) == 0)
    total = tl.full((MOST_ROWS,), -INF, tl.float32)
    for split in range(splits):
        part = tl.load(parts + tl.cast(split, tl.int64) * count + row, owned, -INF)
        total = tl.maximum(total, part, tl.PropagateNan.ALL)
    tl.store(largest + row, total, owned)


@triton.jit
def _join(
    parts: Outputs,
    outputs: Outputs,
    writes: Writes,
    splits: tl.tensor,
    count: tl.tensor,
    rows: tl.constexpr,
    size: tl.constexpr,
) -> None:
    row = tl.program_id(0) * rows + tl.arange(0, rows).to(tl.int64)[:, None, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    row_sum, total = tl.zeros((rows, 1, 1), tl.float32), tl.zeros((rows, 1, COLUMNS), tl.float32)
    row_max = row_sum - INF
    for first in range(0, splits, PARTS // rows):
        split = first + tl.arange(0, PARTS // rows)[None, :, None]
        at, present = split.to(tl.int64) * count + row, (split < splits) & (row < count)
        outs = tl.load(parts.unrounded + at * size + column, present & (column < size), 0.0)
        maxima = tl.load(parts.row_max + at, present, -INF)
        sums = tl.load(parts.row_sum + at, present, 0.0)
        top = tl.max(maxima, 1, keep_dims=True)
        row_max, base, rescale = formulas.advance(
            row_max, top, formulas.maximum, formulas.where, formulas.exp
        )
        weights = sums * formulas.exp(maxima - base)
        row_sum = row_sum * rescale + tl.sum(weights, 1, keep_dims=True)
        total = total * rescale + tl.sum(outs * weights, 1, keep_dims=True)

    factor, lse = formulas.normalise(row_max, row_sum, formulas.where, formulas.log)
    inside = (row < count) & (column < size)
    tl.store(outputs.out + row * size + column, total * factor, inside)
    tl.store(
        outputs.unrounded + row * size + column, total * factor, inside & (writes.unrounded != 0)
    )
    owned = (row < count) & (tl.program_id(1) == 0)
    softmax.store(outputs, writes, row, owned, Statistics(row_max, row_sum), lse)
