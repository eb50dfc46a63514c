"""Prefetching from a matmul's innermost loop, so that memory is read while the core computes.

It has to be a line at a time: of a burst of prefetches, a core drops many.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import Variable, loop
from tilewise.cpu.simd.lanes import lane_numbers
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import I64, U8, Value, ceil_div, maximum, minimum, where

FRACTION = 16  # bits, of the position in the list and of the pace
OVERRUN = 2048  # entries that the longest inner loop may run past the list's end


class Agenda:
    """A list of the cache lines that will soon be needed."""

    def __init__(self, task: Task, capacity: int) -> None:
        self._position, self._length, self._pace = (task.worker.allocate(I64, 1) for _ in range(3))
        self._lines = task.worker.allocate(I64, capacity + OVERRUN)

    def clear(self) -> None:
        self._position[0] = self._length[0] = 0
        self._lines[0] = self._lines.address

    def add(self, address: Value, stride: Index, rows: Index, lines: int) -> None:
        """Rows of so many lines each."""
        end, offsets = self._lines + self._length[0], lane_numbers(I64, lines) * CACHE_LINE
        for i in loop(0, rows):
            end[i * lines] = offsets + (address + i * stride)
        self._length[0] += rows * lines

    def spread(self, steps: Value) -> None:
        """Close the list. It is to be fetched in so many steps, but at most a line a step."""
        length = self._length[0]
        self._pace[0] = minimum(ceil_div(length << FRACTION, maximum(steps, 1)), 1 << FRACTION)
        self._lines[length] = self._lines.address  # where to idle: a line that is at hand

    @contextmanager
    def walk(self) -> Iterator[Callable[[], None]]:
        """Around an inner loop, which calls what this yields once a step."""
        end = self._length[0] << FRACTION
        position = Variable(minimum(self._position[0], end))
        pace = where(position.value < end, self._pace[0], 0)

        def step() -> None:
            Pointer.at(self._lines[position.value >> FRACTION], U8).prefetch(1)
            position.value += pace

        yield step
        self._position[0] = position.value
