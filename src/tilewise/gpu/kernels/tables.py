"""Builds the tables of `rules.tables`, several levels in each launch."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas

LEVELS = tl.constexpr(10)  # that a launch adds
BLOCK = tl.constexpr(1 << LEVELS.value)


@triton.jit
def table_levels(
    runs: tl.tensor,
    table: tl.tensor,
    pitches: tl.tuple,
    length: tl.tensor,
    level: tl.tensor,
    greatest: tl.constexpr,
) -> None:
    """Write the levels from `level` to `level + LEVELS`, given the first of them in `runs`.

    Both arrays have contiguous rows, `pitches` apart. Level 0 has `length` entries in each.
    """
    count = tl.cdiv(length, 1 << level)
    blocks = tl.cdiv(count, BLOCK)
    row, first = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK
    lane = tl.arange(0, BLOCK)
    table += row * pitches[1]
    below, inside = table + formulas.level_start(length, level), first + lane < count
    x = tl.load(runs + row * pitches[0] + first + lane, inside, 0)
    tl.store(below + first + lane, x.to(table.dtype.element_ty), inside)
    for n in tl.range(1, LEVELS + 1, num_stages=1):
        tl.debug_barrier()  # Other threads of this program wrote the level below.
        at = (first >> n) + lane
        exists = 2 * length >> (level + n) > 0
        inside = (lane << n < BLOCK) & (2 * at < count) & exists
        left = tl.load(below + 2 * at, inside, 0)
        right = tl.load(below + tl.minimum(2 * at + 1, count - 1), inside, 0)
        if greatest:
            extreme = tl.maximum(left, right, tl.PropagateNan.ALL)
        else:
            extreme = tl.minimum(left, right, tl.PropagateNan.ALL)
        below, count = table + formulas.level_start(length, level + n), tl.cdiv(count, 2)
        tl.store(below + at, extreme, inside)
