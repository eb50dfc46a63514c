"""What to prefetch, and when."""

from tilewise.cpu.kernels.agenda import Agenda
from tilewise.cpu.kernels.matmul import TRIP
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import page_runs, row_address
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.simd.values import Value, ceil_div, minimum, where

Names = tuple[str, ...]
MAX_LINES = 16  # of a row; the hardware follows a longer one by itself


class Lookahead:
    """Fetches the next chunk; during the last one, the outputs and the next task's inputs."""

    def __init__(self, panel: Panel, size: int, inputs: Names, outputs: Names) -> None:
        """`inputs` and `outputs` name the arrays that have the panel's rows."""
        task, structure = panel.task, panel.structure
        self._panel, self._size, self._inputs = panel, size, inputs
        self._outputs = tuple(filter(structure.has, outputs))
        self._lines = {
            name: _lines(structure.size_of(name) * task[name].element.bits // 8)
            for name in ("k", "v", *inputs, *self._outputs)
        }
        self.agenda = Agenda(task, sum(self._lines.values()) * max(size, structure.panel))

    def plan(self, chunk: Chunk) -> None:
        self.agenda.clear()
        with when(self._panel.task.worker.constants.brief == 0):
            self._plan(chunk)

    def _plan(self, chunk: Chunk) -> None:
        panel, task, structure = self._panel, self._panel.task, self._panel.structure
        # With a bias, the product with the keys is busy fetching that.
        depth = structure.value_size + (0 if structure.has("bias") else structure.head_size)
        last = chunk.origin + self._size >= panel.keys.stop
        following = Variable(task.number)
        with when(last):
            following.value = task.worker.claim_early(task)
        number = following.value
        with subroutine():
            with when(last & (task.item.parts == 1)):
                self._add_rows(task, self._outputs)
            with when((number >= 0) & (number < task.worker.frame.stop)):
                ahead = Task(task.worker, number)
                with when(last):
                    self._add_rows(ahead, self._inputs)
                start = where(last, ahead.item.key_start, chunk.origin + self._size)
                stop = minimum((start // self._size + 1) * self._size, ahead.item.key_stop)
                self._add_keys(ahead, start, stop)
            middle = panel.rows.stop // 2
            keys = panel.seen_by_any(Range(middle, middle + 1)).clip(chunk.keys).count
            work = panel.strip_count(panel.rows) * keys * depth // structure.per_word
            self.agenda.spread(where(keys > 0, work // TRIP, 0))

    def _add_keys(self, task: Task, start: Value, stop: Value) -> None:
        for name in "kv":
            for _, count, page, row in page_runs(task, start, stop):
                address = row_address(task, name, page, row)
                self.agenda.add(address, task[name].strides.row, count, self._lines[name])

    def _add_rows(self, task: Task, names: Names) -> None:
        group, item = task.worker.constants.group, task.item
        for head in loop(0, group):
            first, stop = (ceil_div(row - head, group) for row in (item.row_start, item.row_stop))
            for name in names:
                array = task[name]
                address = array.address(task.kv_head * group + head, first)
                self.agenda.add(address, array.strides.row, stop - first, self._lines[name])


class BiasLookahead:
    """Fetches a tile's bias while its scores are multiplied."""

    def __init__(self, panel: Panel, largest: int) -> None:
        self._panel, structure = panel, panel.structure
        self._lines = _lines(largest * panel.task["bias"].element.bits // 8) + 1
        self.agenda = Agenda(panel.task, structure.block * self._lines)

    def plan(self, tile: Tile, depth: int) -> None:
        panel = self._panel
        with subroutine():
            self.agenda.clear()
            with when(panel.task["bias"].strides.row != 0):
                for row in loop(*tile.block):
                    address = panel.row("bias", row, tile.keys.start).address
                    self.agenda.add(address, 0, 1, self._lines)
            self.agenda.spread(panel.strip_count(tile.block) * tile.keys.count * depth // TRIP)


def _lines(size: int) -> int:
    return min(int(ceil_div(size, CACHE_LINE)), MAX_LINES)
