"""Prefetching, spread thinly over the matmuls so that memory is read while the cores compute."""

from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import page_runs, row_address
from tilewise.cpu.kernels.structure import TILE_HEIGHT
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import I64, U8, Value, ceil_div, maximum, minimum, where

Names = tuple[str, ...]


class Agenda:
    """A list of addresses, each the start of `lines` cache lines that will soon be needed."""

    def __init__(self, task: Task, capacity: int, lines: int) -> None:
        self.span = lines * CACHE_LINE
        self._state = task.worker.allocate(I64, 3)  # the next entry, the entries, the pace
        self._entries = task.worker.allocate(I64, capacity)

    def clear(self) -> None:
        self._state[0] = self._state[1] = self._state[2] = 0

    def add(self, address: Value, stride: Index, count: Index) -> None:
        end = self._entries + self._state[1]
        for i in loop(0, count):
            end[i] = address + i * stride
        self._state[1] += count

    def add_rows(self, address: Value, stride: Value, rows: Value, row_bytes: int) -> None:
        each = ceil_div(row_bytes, self.span)
        end = self._entries + self._state[1]
        for i in loop(0, rows):
            for j in range(each) if each <= 4 else loop(0, each):
                end[i * each + j] = address + i * stride + j * self.span
        self._state[1] += rows * each

    def spread(self, steps: Value) -> None:
        """Get through the list in so many calls of `step`."""
        self._state[2] = ceil_div(self._state[1], steps)

    def step(self) -> None:
        start = self._state[0]
        self._state[0] = stop = minimum(start + self._state[2], self._state[1])
        for i in loop(start, stop):
            pointer = Pointer.at(self._entries[i], U8)
            for offset in range(0, self.span, CACHE_LINE):
                (pointer + offset).prefetch(2)


class Lookahead:
    """Fetches the next chunk; during the last one, the outputs and the next task's inputs."""

    def __init__(self, panel: Panel, size: int, inputs: Names, outputs: Names) -> None:
        """`inputs` and `outputs` name the arrays that have the panel's rows."""
        task, structure = panel.task, panel.structure
        self._panel, self._size, self._inputs = panel, size, inputs
        self._outputs = tuple(filter(structure.has, outputs))
        self._keys = ("k", "v")
        self._bytes = {
            name: structure.size_of(name) * task[name].element.bits // 8
            for name in self._keys + inputs + self._outputs
        }
        lines = min(ceil_div(min(self._bytes.values()), CACHE_LINE), 4)
        capacity = sum(
            ceil_div(row, lines * CACHE_LINE) * (size if name in self._keys else structure.panel)
            for name, row in self._bytes.items()
        )
        self._agenda = Agenda(task, capacity, lines)
        self.step = self._agenda.step

    def plan(self, chunk: Chunk) -> None:
        panel, task = self._panel, self._panel.task
        last = chunk.origin + self._size >= panel.keys.stop
        following = Variable(task.number)
        with when(last):
            following.value = task.worker.claim_early(task)
        number = following.value
        with subroutine():
            self._agenda.clear()
            with when((number >= 0) & (number < task.worker.frame.stop)):
                ahead = Task(task.worker, number)
                with when(last):
                    self._add_rows(ahead, self._inputs)
                start = where(last, ahead.item.key_start, chunk.origin + self._size)
                stop = minimum((start // self._size + 1) * self._size, ahead.item.key_stop)
                self._add_keys(ahead, start, stop)
            with when(last & (task.item.parts == 1)):
                self._add_rows(task, self._outputs)
            seen = minimum(
                panel.seen_by_any(Range(panel.rows.stop - 1, panel.rows.stop)).count,
                chunk.keys.count,
            )
            blocks = ceil_div(panel.rows.stop, panel.structure.block)
            self._agenda.spread(maximum(blocks * seen, TILE_HEIGHT) // TILE_HEIGHT)

    def _add_keys(self, task: Task, start: Value, stop: Value) -> None:
        for _, count, page, row in page_runs(task, start, stop):
            for name in self._keys:
                address, stride = row_address(task, name, page, row), task[name].strides.row
                self._agenda.add_rows(address, stride, count, self._bytes[name])

    def _add_rows(self, task: Task, names: Names) -> None:
        group, item = task.worker.constants.group, task.item
        for head in loop(0, group):
            first, stop = (ceil_div(row - head, group) for row in (item.row_start, item.row_stop))
            for name in names:
                address = task[name].address(task.kv_head * group + head, first)
                self._agenda.add_rows(
                    address, task[name].strides.row, stop - first, self._bytes[name]
                )


class BiasLookahead:
    """Fetches a tile's bias while its scores are multiplied."""

    def __init__(self, panel: Panel, largest: int) -> None:
        self._panel, structure = panel, panel.structure
        self._name = "bias" if structure.has("bias") else "mask"
        self._width = panel.task[self._name].element.bits // 8
        entries = ceil_div(largest * self._width, 2 * CACHE_LINE) + 1
        self._agenda = Agenda(panel.task, structure.block * entries, 2)
        self.step = self._agenda.step

    def plan(self, tile: Tile) -> None:
        agenda = self._agenda
        agenda.clear()
        with when(tile.masked), when(self._panel.task[self._name].strides.row != 0), subroutine():
            entries = ceil_div(tile.keys.count * self._width + CACHE_LINE // 2, agenda.span)
            for row in loop(*tile.block):
                agenda.add(
                    self._panel.row(self._name, row, tile.keys.start).address, agenda.span, entries
                )
            agenda.spread(ceil_div(tile.keys.count, 8))
