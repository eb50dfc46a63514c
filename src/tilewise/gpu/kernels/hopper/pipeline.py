"""The rings of shared memory between the loading warp and the warp groups, and that warp's work."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewise.gpu.kernels import schedule
from tilewise.gpu.kernels.arguments import Grid, Params, Sources
from tilewise.gpu.kernels.schedule import Entry, Sweep

ROWS = gl.constexpr(64)  # of a warp group's product
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """The nth use of a ring takes the slot `n % stages`."""

    full: gl.shared_memory_descriptor  # a barrier for each slot
    empty: gl.shared_memory_descriptor


class JobQueue(NamedTuple):
    """Where a job is handed over, together with the tiles that stay for all of it."""

    ring: Ring
    message: gl.shared_memory_descriptor  # sequence (or -1 for no more work), head, first row


class Job(NamedTuple):
    number: gl.tensor  # the use of the desk
    entry: Entry
    head: gl.tensor
    start: gl.tensor  # the first row of the first group


@gluon.jit
def new_barriers(count: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [count, 1], mbarrier.MBarrierLayout())
    for n in gl.static_range(count):
        mbarrier.init(barriers.index(n), count=arrivals)
    return barriers


@gluon.jit
def new_ring(stages: gl.constexpr, groups: gl.constexpr) -> Ring:
    return Ring(new_barriers(stages, 1), new_barriers(stages, groups))


@gluon.jit
def new_queue(groups: gl.constexpr) -> JobQueue:
    return JobQueue(new_ring(1, groups), gl.allocate_shared_memory(gl.int32, [3, 1], PLAIN))


@gluon.jit
def new_tiles(source: tma.tensor_descriptor, count: gl.constexpr) -> gl.shared_memory_descriptor:
    """Room for `count` blocks of `source`; a 0 if that is None."""
    if source is None:
        tiles = 0
    else:
        shape: gl.constexpr = source.block_shape
        tiles = gl.allocate_shared_memory(
            source.dtype, [count, 1, 1, shape[2], shape[3]], source.layout
        )
    return tiles


@gluon.jit
def matrix(tiles: gl.shared_memory_descriptor, n: gl.tensor) -> gl.shared_memory_descriptor:
    return tiles.index(n).reshape([tiles.shape[3], tiles.shape[4]])


@gluon.jit
def slot_of(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase(ring: Ring, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32)


@gluon.jit
def opaque_zero(n: gl.tensor) -> gl.tensor:
    """A 0 that seems to change with `n`: what it is added to is not hoisted into a register."""
    return n >> 30


@gluon.jit
def consumer_wait(ring: Ring, n: gl.tensor) -> gl.tensor:
    """Wait until a slot is full."""
    mbarrier.wait(ring.full.index(slot_of(ring, n)), _phase(ring, n))
    return slot_of(ring, n)


@gluon.jit
def pin_order(ring: Ring, n: gl.tensor) -> None:
    """Keep ptxas from moving the next wait for a product ahead of the work meant to overlap it.

    The slot is already taken, so this returns at once, but nothing is moved across its branch.
    """
    consumer_wait(ring, n)


@gluon.jit
def consumer_release(ring: Ring, n: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(slot_of(ring, n)))


@gluon.jit
def producer_acquire(ring: Ring, n: gl.tensor) -> gl.tensor:
    """Wait until a slot is empty."""
    mbarrier.wait(ring.empty.index(slot_of(ring, n)), _phase(ring, n) ^ 1)
    return slot_of(ring, n)


@gluon.jit
def fetch(
    source: tma.tensor_descriptor,
    index: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    tile: gl.shared_memory_descriptor,
    full: gl.shared_memory_descriptor,
) -> None:
    """An axis that is broadcast has the size 1. What lies beyond the array arrives as zeros."""
    index, head = gl.minimum(index + 1, source.shape[0]), gl.minimum(head + 1, source.shape[1])
    tma.async_copy_global_to_shared(source, [index - 1, head - 1, row, column], full, tile)


@gluon.jit
def post(
    queue: JobQueue, job: gl.tensor, index: gl.tensor, head: gl.tensor, start: gl.tensor
) -> None:
    producer_acquire(queue.ring, job)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    fields = (index, head, start)
    for n in gl.static_range(3):
        queue.message.index(n).store(gl.full([1], fields[n], gl.int32, layout))


@gluon.jit
def receive(queue: JobQueue, job: gl.tensor) -> gl.tuple:
    consumer_wait(queue.ring, job)
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    return [gl.max(queue.message.index(n).load(layout), 0) for n in (0, 1, 2)]


@gluon.jit
def job_sweep(entry: Entry, start: gl.tensor, by_key: gl.constexpr, C: gl.constexpr) -> Sweep:
    """Never empty: a job that sees nothing takes one tile, which it masks."""
    if by_key:
        sweep = schedule.query_sweep(entry.sequence, start, start + C.keys, C.queries)
    else:
        sweep = schedule.key_sweep(entry.sequence, start, start + C.queries, C.keys)
    return Sweep(
        sweep.start, sweep.inner_start, sweep.inner_stop, gl.maximum(sweep.stop, sweep.start + 1)
    )


@gluon.jit
def _producer(
    stream: gl.constexpr,
    resident: gl.tuple,
    own: gl.tuple,
    counter: gl.tensor,
    sources: Sources,
    params: Params,
    grid: Grid,
    by_key: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The loading warp.

    `staying` pairs each descriptor whose rows stay for a job with its tiles. `stream` loads the
    rest, and returns its count of the uses of its rings.
    """
    size: gl.constexpr = C.keys if by_key else C.queries
    work, job, n = gl.program_id(0), 0, 0
    first_bytes: gl.constexpr = resident[0][0].block_type.nbytes if len(resident) > 0 else 0
    second_bytes: gl.constexpr = resident[1][0].block_type.nbytes if len(resident) > 1 else 0
    queue = own[0].queue
    full = queue.ring.full.index(0)
    while work < grid.batch_heads * grid.tiles:
        entry, head, start = schedule.locate(sources, params, grid, work, 1, size, by_key, C.packed)
        sequence = entry.sequence
        if start < (sequence.k_len if by_key else sequence.q_len):
            post(queue, job, entry.index, head, start)
            first = (sequence.k_first if by_key else sequence.q_first) + start
            mbarrier.expect(full, size // ROWS * (first_bytes + second_bytes))
            for m in gl.static_range(len(resident)):
                source, tiles = resident[m]
                for part in gl.static_range(size // ROWS):
                    fetch(
                        source, entry.index, head, first + part * ROWS, 0, tiles.index(part), full
                    )
            n = stream(Job(job, entry, head, start), n, own, params, C)
            job += 1
        work = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    post(queue, job, -1, 0, 0)
    mbarrier.arrive(full)


@gluon.jit
def fetch_pair(
    first: tma.tensor_descriptor,
    second: tma.tensor_descriptor,
    bias: tma.tensor_descriptor,
    tiles: gl.tuple,
    slot: gl.tensor,
    full: gl.shared_memory_descriptor,
    at: gl.tuple,
    corner: gl.tuple,
    by_key: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Fill a slot with the rows `at` of one or two arrays, and with each group's tile of the bias.

    `at` is (sequence, head, row), and `corner` the bias's (head, query, key).
    """
    groups: gl.constexpr = (C.keys if by_key else C.queries) // ROWS
    second_bytes: gl.constexpr = 0 if second is None else second.block_type.nbytes
    bias_bytes: gl.constexpr = 0 if bias is None else groups * bias.block_type.nbytes
    mbarrier.expect(full, first.block_type.nbytes + second_bytes + bias_bytes)
    fetch(first, *at, 0, tiles[0].index(slot), full)
    if second is not None:
        fetch(second, *at, 0, tiles[1].index(slot), full)
    if bias is not None:
        head, i, j = corner
        for part in gl.static_range(groups):
            row, column = (i, j + part * ROWS) if by_key else (i + part * ROWS, j)
            fetch(bias, at[0], head, row, column, tiles[2].index(slot * groups + part), full)


@gluon.jit
def run_warps(
    compute: gl.constexpr,
    own: gl.tuple,
    stream: gl.constexpr,
    streamed: gl.tuple,
    resident: gl.tuple,
    signals: gl.tensor,
    counter: gl.constexpr,
    sources: Sources,
    params: Params,
    grid: Grid,
    by_key: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Start the groups and the loading warp. `signals[0]` is the alarm; `counter` names a 0.

    The loading warp counts as a third group, and the three share 512 registers for each lane.
    """
    gl.warp_specialize(
        [
            (_consumer, (compute, 0, own, signals, sources, params, C)),
            (_consumer, (compute, 1, own, signals, sources, params, C)),
            (
                _producer,
                (stream, resident, streamed, signals + counter, sources, params, grid, by_key, C),
            ),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _consumer(
    compute: gl.constexpr,
    part: gl.constexpr,
    own: gl.tuple,
    redo: gl.tensor,
    sources: Sources,
    params: Params,
    C: gl.constexpr,
) -> None:
    """A warp group. `compute` does a job, and returns its count of the uses of its rings."""
    queue = own[0].queue
    job, n = 0, 0
    index, head, start = receive(queue, job)
    while index >= 0:
        n = compute(
            Job(job, schedule.entry_of(sources, params, index), head, start),
            n,
            part,
            own,
            redo,
            sources,
            params,
            C,
        )
        job += 1
        index, head, start = receive(queue, job)
