"""Where a program works: its sequence, head and tile, and the tiles that it meets there."""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas
from tilewise.gpu.kernels.arguments import Context, Grid, Params, Sequence, Sources
from tilewise.problem.shapes import Strides

FIELDS = tl.constexpr(len(Sequence._fields))
Q_OFFSET = tl.constexpr(Sequence._fields.index("q_offset"))
K_OFFSET = tl.constexpr(Sequence._fields.index("k_offset"))
BAD = tl.constexpr(Sequence._fields.index("bad"))

# A Hopper kernel's signals are a flag that some work must be redone, three counters of jobs, and
# then a flag for each KV head of each sequence. In a large batch, several heads share a flag.
COUNTERS = tl.constexpr(3)
HEAD_FLAGS = tl.constexpr(1021)


class Entry(NamedTuple):
    """One entry of the batch."""

    index: tl.tensor  # of the sequence, in the flattened batch
    sequence: Sequence


class Sweep(NamedTuple):
    """The tiles [start, stop), of which [inner_start, inner_stop) need no masking."""

    start: tl.tensor
    inner_start: tl.tensor
    inner_stop: tl.tensor
    stop: tl.tensor


@triton.jit
def offset(strides: Strides, params: Params, index: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Where a head of a sequence begins."""
    return batch_offset(strides.batch, params.batch, index) + head.to(tl.int64) * strides.head


@triton.jit
def step(stride: tl.tensor) -> tl.tensor:
    """None stands for a stride that the compiler knows to be 1."""
    return 1 if stride is None else stride


@triton.jit
def batch_offset(steps: tl.tuple, batch: tl.tuple, index: tl.tensor) -> tl.tensor:
    total = tl.cast(0, tl.int64)
    for axis in tl.static_range(len(batch) - 1, 0, -1):
        total += (index % batch[axis]).to(tl.int64) * steps[axis]
        index //= batch[axis]
    return total + index.to(tl.int64) * steps[0]


@triton.jit
def result_rows(
    rows: Strides, params: Params, index: tl.tensor, head: tl.tensor, i: tl.tensor
) -> tl.tensor:
    return offset(rows, params, index, head) + i.to(tl.int64) * rows.row


@triton.jit
def entry_of(ctx: Context, index: tl.tensor) -> Entry:
    """Only the offsets need 64 bits."""
    if ctx.sources.sequences is None:
        wide: tl.tuple = ctx.params.sequence
    else:
        wide = ()
        for field in tl.static_range(FIELDS):
            wide += (tl.load(ctx.sources.sequences + index.to(tl.int64) * FIELDS + field),)
    fields: tl.tuple = ()
    for field in tl.static_range(FIELDS):
        fields += (
            wide[field].to(tl.int64 if field >= Q_OFFSET and field <= K_OFFSET else tl.int32),
        )
    return Entry(index, Sequence(*fields))


@triton.jit
def mark_bad(sources: Sources, entry: Entry, condition: tl.tensor) -> None:
    """Have the kernels that follow give NaN for this sequence."""
    tl.store(sources.sequences + entry.index.to(tl.int64) * FIELDS + BAD, 1, condition)


@triton.jit
def run_jobs(
    work: tl.constexpr,
    own: tl.tuple,
    jobs: tl.tuple,
    redo: tl.tensor,
    ctx: Context,
    C: tl.constexpr,
) -> None:
    """Call `work` for this program's job. `jobs` holds two factors of their number.

    After a Hopper kernel, a few programs share all the jobs, and only if that kernel set `redo`.
    """
    if redo is None:
        work(tl.program_id(0), own, ctx, C)
    else:
        first, count = tl.program_id(0), jobs[0] * jobs[1]
        for job in range(first, tl.where(tl.load(redo) != 0, count, 0), tl.num_programs(0)):
            work(job, own, ctx, C)


@triton.jit
def head_flag(params: Params, entry: Entry, head: tl.tensor) -> tl.tensor:
    """Which of the signals asks to redo the KV head that the query head `head` reads."""
    kv_head = (entry.index * params.heads + head) // params.group
    return 1 + COUNTERS + kv_head % HEAD_FLAGS


@triton.jit
def is_due(redo: tl.tensor, params: Params, entry: Entry, head: tl.tensor) -> tl.tensor:
    """After a Hopper kernel, a head is computed only if that kernel asked for it."""
    return True if redo is None else tl.load(redo + head_flag(params, entry, head)) != 0


@triton.jit
def head_and_tile(grid: Grid, job: tl.tensor, of_keys: tl.constexpr) -> tuple[tl.tensor, ...]:
    """In each group of heads that share L2, the tiles that causality makes longest come first."""
    first = job // (grid.l2_group * grid.tiles) * grid.l2_group
    rank = job - first * grid.tiles
    width = tl.minimum(grid.l2_group, grid.batch_heads - first)
    tile = rank // width
    return first + rank % width, tile if of_keys else grid.tiles - 1 - tile


@triton.jit
def locate(
    ctx: Context,
    grid: Grid,
    job: tl.tensor,
    fold: tl.tensor,
    size: tl.constexpr,
    of_keys: tl.constexpr,
    packed: tl.constexpr,
) -> tuple[Entry, tl.tensor, tl.tensor]:
    """The (entry, head, first row) of `job`, in tiles of `size` rows at `fold` rows a token.

    In a pack, sequence n owns the tiles from `first_row // size + n`. That wastes at most one
    for each sequence, and needs neither the longest length nor a sum over the lengths.
    """
    batch_head, tile = head_and_tile(grid, job, of_keys)
    count = grid.batch_heads // grid.heads
    index = tl.where(grid.by_head != 0, batch_head % count, batch_head // grid.heads)
    head = tl.where(grid.by_head != 0, batch_head // count, batch_head % grid.heads)
    if packed:
        firsts = ctx.sources.sequences + (1 if of_keys else 0)
        beyond, own_start = ctx.params.sequences + 1, 0
        while index + 1 < beyond:
            middle = (index + beyond) // 2
            start = (tl.load(firsts + middle * FIELDS) * fold // size).to(tl.int32) + middle
            own_start = tl.where(start <= tile, start, own_start)
            index = tl.where(start <= tile, middle, index)
            beyond = tl.where(start <= tile, beyond, middle)
        tile -= own_start
    return entry_of(ctx, index), head, tile * size


@triton.jit
def key_span(s: Sequence, i: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return formulas.span(
        i, s.lower, s.upper, s.k_start, s.k_stop, formulas.minimum, formulas.maximum
    )


@triton.jit
def query_span(s: Sequence, j: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    lower, upper = 1 - s.upper, 1 - s.lower
    return formulas.span(j, lower, upper, s.q_start, s.q_stop, formulas.minimum, formulas.maximum)


@triton.jit
def key_sweep(s: Sequence, start: tl.tensor, stop: tl.tensor, size: tl.constexpr) -> Sweep:
    """The tiles of keys that the queries [start, stop) see."""
    start, stop = tl.maximum(start, s.q_start), tl.minimum(stop, s.q_stop)
    return _sweep(key_span(s, start), key_span(s, stop - 1), start < stop, size)


@triton.jit
def query_sweep(s: Sequence, start: tl.tensor, stop: tl.tensor, size: tl.constexpr) -> Sweep:
    """The tiles of queries that see the keys [start, stop)."""
    start, stop = tl.maximum(start, s.k_start), tl.minimum(stop, s.k_stop)
    return _sweep(query_span(s, start), query_span(s, stop - 1), start < stop, size)


@triton.jit
def _sweep(earliest: tl.tuple, latest: tl.tuple, some: tl.tensor, size: tl.constexpr) -> Sweep:
    start = earliest[0] // size
    stop = tl.where(some, tl.cdiv(latest[1], size), start)
    return within(Sweep(start, tl.cdiv(latest[0], size), earliest[1] // size, stop), start, stop)


@triton.jit
def within(sweep: Sweep, start: tl.tensor, stop: tl.tensor) -> Sweep:
    """The part of `sweep` in the tiles [start, stop)."""
    start = tl.maximum(sweep.start, start)
    stop = tl.maximum(tl.minimum(sweep.stop, stop), start)
    inner_start = tl.minimum(tl.maximum(sweep.inner_start, start), stop)
    inner_stop = tl.minimum(tl.maximum(sweep.inner_stop, inner_start), stop)
    return Sweep(start, inner_start, inner_stop, stop)


@triton.jit
def on_edge(sweep: Sweep, tile: tl.tensor) -> tl.tensor:
    return (tile < sweep.inner_start) | (tile >= sweep.inner_stop)


@triton.jit
def edge_count(sweep: Sweep) -> tl.tensor:
    return sweep.stop - sweep.start - (sweep.inner_stop - sweep.inner_start)


@triton.jit
def edge_tile(sweep: Sweep, n: tl.tensor) -> tl.tensor:
    tile = sweep.start + n
    return tl.where(tile < sweep.inner_start, tile, tile + sweep.inner_stop - sweep.inner_start)
