"""Joins the results of split keys."""

import triton
import triton.language as tl

from tilewise.gpu.kernels import rules, softmax
from tilewise.gpu.kernels.arguments import Writes
from tilewise.gpu.kernels.rules import INF
from tilewise.gpu.kernels.softmax import Statistics
from tilewise.problem.call import Outputs

COLUMNS = tl.constexpr(128)
SPLITS = tl.constexpr(16)  # at a time


@triton.jit
def join(
    parts: Outputs, outputs: Outputs, writes: Writes, splits: tl.tensor, size: tl.constexpr
) -> None:
    """A program for each row and each `COLUMNS` of its `size`."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    row_max, row_sum, total = -INF, 0.0, tl.zeros((COLUMNS,), tl.float32)
    for first in tl.range(0, splits, SPLITS, num_stages=3):
        split = first + tl.arange(0, SPLITS)
        at = split.to(tl.int64) * tl.num_programs(0) + row
        inside = (split < splits)[:, None] & (columns < size)[None, :]
        outs = tl.load(parts.unrounded + at[:, None] * size + columns[None, :], inside, 0.0)
        maxima = tl.load(parts.row_max + at, split < splits, -INF)
        sums = tl.load(parts.row_sum + at, split < splits, 0.0)
        top = tl.max(maxima)
        row_max, base, rescale = rules.advance(row_max, top, rules.maximum, rules.where, rules.exp)
        weights = sums * rules.exp(maxima - base)
        row_sum = row_sum * rescale + tl.sum(weights)
        total = total * rescale + tl.sum(outs * weights[:, None], 0)

    factor, lse = rules.normalise(row_max, row_sum, rules.where, rules.log)
    tl.store(outputs.out + row * size + columns, total * factor, columns < size)
    if writes.unrounded != 0:
        tl.store(outputs.unrounded + row * size + columns, total * factor, columns < size)
    softmax.store(outputs, writes, row, tl.program_id(1) == 0, Statistics(row_max, row_sum), lse)
