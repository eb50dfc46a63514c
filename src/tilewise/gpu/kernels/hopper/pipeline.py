"""The producer warp, and the ring buffers through which it feeds the consumer warp groups."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from tilewise.gpu.kernels import schedule
from tilewise.gpu.kernels.arguments import Context, Grid
from tilewise.gpu.kernels.schedule import Entry, Sweep

ROWS = gl.constexpr(64)  # of a warp group's product
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Ring(NamedTuple):
    """A ring buffer in shared memory. Its nth use takes the slot `n % stages`."""

    full: gl.shared_memory_descriptor  # a barrier for each slot
    empty: gl.shared_memory_descriptor


class Slot(NamedTuple):
    number: gl.tensor
    full: gl.shared_memory_descriptor  # its barrier


class Consumer(NamedTuple):
    compute: gl.constexpr  # does a job, and returns its count of the uses of the rings
    own: gl.tuple  # its arguments, of which the first holds the job queue


class Producer(NamedTuple):
    stream: gl.constexpr  # loads a job's other tiles, and returns that count too
    resident: gl.tuple  # (descriptor, tiles) for each array whose rows stay for a whole job
    own: gl.tuple
    counter: gl.constexpr  # which of the signals counts the jobs taken; it must start at zero


class JobQueue(NamedTuple):
    """Where a job is handed over, together with the tiles that stay for all of it."""

    ring: Ring
    message: gl.shared_memory_descriptor  # sequence (or -1 for no more jobs), head, first row


class Job(NamedTuple):
    number: gl.tensor  # how many jobs the queue has held before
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
def producer_acquire(ring: Ring, n: gl.tensor) -> Slot:
    """Wait until a slot is empty."""
    mbarrier.wait(ring.empty.index(slot_of(ring, n)), _phase(ring, n) ^ 1)
    return Slot(slot_of(ring, n), ring.full.index(slot_of(ring, n)))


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
    producer: Producer,
    counter: gl.tensor,
    ctx: Context,
    grid: Grid,
    by_key: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """The warp that takes jobs from `counter`, posts them, and loads their tiles."""
    resident, own = producer.resident, producer.own
    size: gl.constexpr = C.keys if by_key else C.queries
    work, job, n = gl.program_id(0), 0, 0
    first_bytes: gl.constexpr = resident[0][0].block_type.nbytes if len(resident) > 0 else 0
    second_bytes: gl.constexpr = resident[1][0].block_type.nbytes if len(resident) > 1 else 0
    queue = own[0].queue
    full = queue.ring.full.index(0)
    while work < grid.batch_heads * grid.tiles:
        entry, head, start = schedule.locate(ctx, grid, work, 1, size, by_key, C.packed)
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
            n = producer.stream(Job(job, entry, head, start), n, own, ctx.params, C)
            job += 1
        work = gl.num_programs(0) + gl.atomic_add(counter, 1, sem="relaxed")
    post(queue, job, -1, 0, 0)
    mbarrier.arrive(full)


@gluon.jit
def fetch_slot(
    arrays: gl.tuple,
    tiles: gl.tuple,
    slot: Slot,
    at: gl.tuple,
    corner: gl.tuple,
    by_key: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Fill a slot with the rows `at` of one or two arrays, and with each group's tile of the bias.

    `arrays` holds those three descriptors, of which the last two may be None. `at` is (sequence,
    head, row), and `corner` is the bias's (head, query, key).
    """
    first, second, bias = arrays
    number, full = slot
    groups: gl.constexpr = (C.keys if by_key else C.queries) // ROWS
    second_bytes: gl.constexpr = 0 if second is None else second.block_type.nbytes
    bias_bytes: gl.constexpr = 0 if bias is None else groups * bias.block_type.nbytes
    mbarrier.expect(full, first.block_type.nbytes + second_bytes + bias_bytes)
    fetch(first, *at, 0, tiles[0].index(number), full)
    if second is not None:
        fetch(second, *at, 0, tiles[1].index(number), full)
    if bias is not None:
        head, i, j = corner
        for part in gl.static_range(groups):
            row, column = (i, j + part * ROWS) if by_key else (i + part * ROWS, j)
            fetch(bias, at[0], head, row, column, tiles[2].index(number * groups + part), full)


@gluon.jit
def run_warps(
    consumer: Consumer,
    producer: Producer,
    signals: gl.tensor,
    ctx: Context,
    grid: Grid,
    by_key: gl.constexpr,
    C: gl.constexpr,
) -> None:
    """Start the two consumers and the producer. `signals[0]` is the redo flag.

    The producer's warp counts as a whole group, and the three groups share 512 registers a thread.
    """
    gl.warp_specialize(
        [
            (_consumer, (consumer.compute, 0, consumer.own, signals, ctx, C)),
            (_consumer, (consumer.compute, 1, consumer.own, signals, ctx, C)),
            (_producer, (producer, signals + producer.counter, ctx, grid, by_key, C)),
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
    ctx: Context,
    C: gl.constexpr,
) -> None:
    """The warp group that owns the `part`th `ROWS` rows of each job."""
    queue = own[0].queue
    job, n = 0, 0
    index, head, start = receive(queue, job)
    while index >= 0:
        n = compute(
            Job(job, schedule.entry_of(ctx, index), head, start), n, part, own, redo, ctx, C
        )
        job += 1
        index, head, start = receive(queue, job)
