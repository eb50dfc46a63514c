"""Prefetching from a matmul's innermost loop, so that memory is read while the core computes.

It has to be a line at a time, as a core drops many prefetches of a burst. Forward and backward,
a prefetcher fills a queue with the cache lines that will soon be needed, and the matmul drains it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

from tilewise.cpu.kernels.latent import values_are_keys
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.rows import PAGE_BYTES, KeyRows, page_runs, row_address
from tilewise.cpu.kernels.sweep import Chunk
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.lanes import lane_numbers
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import I64, U8, Value, ceil_div, maximum, minimum, where

Names = tuple[str, ...]

FRACTION = 16  # fractional bits of the position in the queue, and of the pace
OVERRUN = 2048  # entries that the longest inner loop may run past the queue's end
MAX_LINES = 16  # of a query or an output; the hardware follows a longer one by itself


class PrefetchQueue:
    """The addresses of the cache lines that will soon be needed."""

    def __init__(self, task: Task, capacity: int) -> None:
        self._position, self._length, self._pace = (task.worker.allocate(I64, 1) for _ in range(3))
        self._lines = task.worker.allocate(I64, capacity + OVERRUN)

    def clear(self) -> None:
        self._position[0] = self._length[0] = 0
        self._lines[0] = self._lines.address

    def add(self, address: Value, stride: Index, rows: Index, lines: int) -> None:
        """Rows of so many lines each."""
        self._add(lambda i: address + i * stride, rows, lines)

    def add_each(self, addresses: Pointer, rows: Index, lines: int) -> None:
        """Likewise, for rows that lie anywhere."""
        self._add(addresses.__getitem__, rows, lines)

    def _add(self, address: Callable[[Value], Value], rows: Index, lines: int) -> None:
        end, offsets = self._lines + self._length[0], lane_numbers(I64, lines) * CACHE_LINE
        for i in loop(0, rows):
            end[i * lines] = offsets + address(i)
        self._length[0] += rows * lines

    def spread(self, steps: Value) -> None:
        """Close the queue. It is to be fetched in so many steps, but at most a line a step."""
        length = self._length[0]
        self._pace[0] = minimum(ceil_div(length << FRACTION, maximum(steps, 1)), 1 << FRACTION)
        self._lines[length] = self._lines.address  # where to idle: a line that is at hand

    @contextmanager
    def draining(self) -> Iterator[Callable[[], None]]:
        """Around an inner loop, which calls what this yields once a step."""
        end = self._length[0] << FRACTION
        position = Variable(minimum(self._position[0], end))
        pace = where(position.value < end, self._pace[0], 0)

        def step() -> None:
            Pointer.at(self._lines[position.value >> FRACTION], U8).prefetch(1)
            position.value += pace

        yield step
        self._position[0] = position.value


class ChunkPrefetcher:
    """Fetches the next chunk; during the last one, the outputs and the next task's inputs."""

    def __init__(self, panel: Panel, size: int, inputs: Names, outputs: Names) -> None:
        """`inputs` and `outputs` name the arrays that have the panel's rows."""
        task, structure = panel.task, panel.structure
        self._panel, self._size = panel, size

        def has_rows(name: str) -> bool:  # without v, `TilePrefetcher` sees to the outputs' rows
            return structure.has(name) and structure.size_of(name) > 0

        self._keys, self._inputs, self._outputs = (
            tuple(filter(has_rows, (*names, *(f"t_{name}" for name in names))))
            for names in (("k", "v"), inputs, outputs)
        )
        self._lines = {
            name: _lines(task, name, whole=name in self._keys)
            for name in (*self._keys, *self._inputs, *self._outputs)
        }
        self.queue = PrefetchQueue(task, sum(self._lines.values()) * max(size, structure.panel))
        self._first_seen = task.worker.allocate(I64, 1)
        self._first_seen[0] = panel.keys.stop

    def plan(self, chunk: Chunk) -> None:
        self.queue.clear()
        self._first_seen[0] = minimum(self._first_seen[0], chunk.keys.start)
        with when(self._panel.task.worker.launch.small == 0):
            self._plan(chunk)

    def _plan(self, chunk: Chunk) -> None:
        panel, task, structure = self._panel, self._panel.task, self._panel.structure
        # With a bias, the product with the keys is busy fetching that.
        depth = structure.value_size + (0 if structure.has("bias") else structure.head_size)
        last = chunk.following >= panel.keys.stop
        following = Variable(task.number)
        with when(last):
            following.value = task.worker.claim_early(task)
        number = following.value
        with subroutine():
            with when(last & (task.item.parts == 1)):
                self._add_rows(task, self._outputs)
            with when((number >= 0) & (number < task.worker.launch.stop)):
                ahead = Task(task.worker, number)
                with when(last):
                    self._add_rows(ahead, self._inputs)
                if structure.selects:  # the next task's keys are not known before it sorts them
                    self._add_listed(chunk.following)
                else:
                    start = where(last, self._first_key(ahead), chunk.following)
                    stop = minimum((start // self._size + 1) * self._size, ahead.item.key_stop)
                    self._add_keys(ahead, start, stop)
            self.queue.spread(structure.trips(chunk.vectors, depth))

    def _first_key(self, ahead: Task) -> Value:
        """Under a `mask_mod`, guess that it lies as far from its rows as this task's did."""
        task, start = self._panel.task, ahead.item.key_start
        if task.structure.searches:
            rows = ahead.item.row_start // task.worker.constants.group - self._panel.query.of(0)
            start = minimum(maximum(self._first_seen[0] + rows, start), ahead.item.key_stop)
        return cast(Value, start)

    def _add_keys(self, task: Task, start: Value, stop: Value) -> None:
        for name in self._keys:
            for _, count, page, row in page_runs(task, start, _stop(task, name, start, stop)):
                address = row_address(task, name, page, row)
                self.queue.add(address, task[name].strides.row, count, self._lines[name])

    def _add_listed(self, start: Value) -> None:
        stop = minimum(start + self._size, self._panel.keys.stop)
        for name in self._keys:
            rows = KeyRows(self._panel.task, name, self._size)
            rows.locate(start, stop, start)
            count = maximum(_stop(self._panel.task, name, start, stop) - start, 0)
            self.queue.add_each(rows.addresses, count, self._lines[name])
            touch_pages(rows, 0, count)

    def _add_rows(self, task: Task, names: Names) -> None:
        group, item = task.worker.constants.group, task.item
        for head in loop(0, group):
            first, stop = (ceil_div(row - head, group) for row in (item.row_start, item.row_stop))
            for name in names:
                array = task[name]
                address = array.address(task.kv_head * group + head, first)
                self.queue.add(address, array.strides.row, stop - first, self._lines[name])


def touch_pages(rows: KeyRows, slot: Index, count: Index) -> None:
    """Fetch a line of each page that these rows lie in, which has its address translated in time.

    In such a burst the translations overlap. Each listed block is taken to start a new page.
    """
    step: Index = min(max(8 * PAGE_BYTES // (rows.size * rows.array.element.bits), 1), 16)
    if rows.task.structure.selects:
        step = minimum(rows.task.worker.constants.key_block, step)
    for i in loop(0, count, step):
        Pointer.at(rows.addresses[slot + i], U8).prefetch(2)


def _lines(task: Task, name: str, whole: bool) -> int:
    """The cache lines to fetch of each row. Packing waits for any line of a key that is missing."""
    lines = int(ceil_div(task.structure.size_of(name) * task[name].element.bits // 8, CACHE_LINE))
    return lines if whole else min(lines, MAX_LINES)


def _stop(task: Task, name: str, start: Value, stop: Value) -> Value:
    """Where to stop fetching an array's rows. Latent values arrive with their keys."""
    shared = values_are_keys(task) if name == "v" else None
    return stop if shared is None else where(shared, start, stop)
