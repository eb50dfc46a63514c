"""Finds the tiles that `mask_mod` leaves, from its bounds over ranges of queries and keys.

A program tests `WIDTH` ranges of tiles at once, and descends into the first that may hold a visible
pair. So it needs no list of tiles in memory, and passes over a hidden range of any length in a few
tests.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels.arguments import Context
from tilewise.gpu.kernels.schedule import Entry, Sweep, within

WIDTH = tl.constexpr(128)  # a range for each thread of four warps
FEW = tl.constexpr(2)  # So few tiles are masked without a test, which costs about as much.


class Owned(NamedTuple):
    """The query heads and the rows, of queries or of keys, that a program owns. Ends included."""

    entry: Entry
    first_head: tl.tensor
    last_head: tl.tensor
    first: tl.tensor
    last: tl.tensor


@triton.jit
def owned(entry: Entry, heads: tl.tuple, rows: tl.tensor, valid: tl.tensor) -> Owned:
    first, last = tl.min(tl.where(valid, rows, 2**30)), tl.max(tl.where(valid, rows, 0))
    return Owned(entry, heads[0], heads[1], tl.minimum(first, last), last)


@triton.jit
def next_run(
    sweep: Sweep, start: tl.tensor, own: Owned, ctx: Context, by_key: tl.constexpr, C: tl.constexpr
) -> Sweep:
    """The first consecutive tiles of `sweep`, from `start` on, that `mask_mod` may not hide.

    Its inner tiles are inner in `sweep`, and `mask_mod` hides nothing in them. If no tile is left,
    the run is empty and lies at the end of `sweep`.
    """
    lane, left = tl.arange(0, WIDTH), sweep.stop - start
    stride = tl.where(left > WIDTH * WIDTH, WIDTH * WIDTH, tl.where(left > WIDTH, WIDTH, 1))
    run = Sweep(sweep.stop, sweep.stop, sweep.stop, sweep.stop)
    if left <= FEW:
        run, start = Sweep(start, start, start, sweep.stop), sweep.stop
    while start < sweep.stop:
        firsts = start + lane * stride
        some, every = _test(own, (firsts, tl.minimum(firsts + stride, sweep.stop)), ctx, by_key, C)
        some &= firsts < sweep.stop
        skipped = _first(some, 0)
        if (stride == 1) & (skipped < WIDTH):
            stop = _first(~some, skipped)
            every &= (firsts >= sweep.inner_start) & (firsts < sweep.inner_stop)
            inner = _first(every, skipped)
            run = Sweep(start + skipped, start + inner, start + _first(~every, inner), start + stop)
            start = sweep.stop
        else:  # Look closer at the range that was found, or else go on with longer ranges.
            start += skipped * stride
            stride = tl.where(skipped < WIDTH, stride // WIDTH, stride * WIDTH)
    return within(run, run.start, run.stop)


@triton.jit
def _first(flags: tl.tensor, start: tl.tensor) -> tl.tensor:
    """The first lane from `start` on whose flag is set, or else `WIDTH`."""
    lane = tl.arange(0, WIDTH)
    return tl.min(tl.where(flags & (lane >= start), lane, WIDTH))


@triton.jit
def _test(
    own: Owned, tiles: tl.tuple, ctx: Context, by_key: tl.constexpr, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For each range [start, stop) of `tiles`: whether some pair may be visible, and all are."""
    index, sequence = own.entry
    size: tl.constexpr = C.queries if by_key else C.keys
    first, last = tiles[0].to(tl.int64) * size, tiles[1].to(tl.int64) * size - 1
    if by_key:
        queries = tl.maximum(first, sequence.q_start), tl.minimum(last, sequence.q_stop - 1)
        keys = own.first, own.last
    else:
        queries = own.first, own.last
        keys = tl.maximum(first, sequence.k_start), tl.minimum(last, sequence.k_stop - 1)
    q_idx, kv_idx = [sequence.q_offset + i for i in queries], [sequence.k_offset + j for j in keys]
    some, every = tl.full((WIDTH,), False, tl.int1), tl.full((WIDTH,), True, tl.int1)
    last_head = own.last_head if C.rules.mask_by_head else own.first_head
    for head in tl.range(own.first_head, last_head + 1, num_stages=1):
        b, h = index.to(tl.int64), tl.cast(head, tl.int64)
        verdict = C.rules.tile_test(b, h, *q_idx, *kv_idx, ctx.sources.captured)
        some, every = some | verdict[0], every & verdict[1]
    return some, every
