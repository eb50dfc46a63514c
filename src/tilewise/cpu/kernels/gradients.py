"""Where gradients are summed, and how they reach their arrays in an order that never varies."""

from collections.abc import Iterator
from contextlib import contextmanager

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.matmul import SLACK, Matrix, Product, word
from tilewise.cpu.kernels.pack import Blocks, Source, pack_across, turn
from tilewise.cpu.kernels.packed import PackedKeys
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import Row, blank, columns, runs
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.task import Task, read
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.lanes import sum_each
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I64, Value, ceil_div, constant, minimum, round_up, where

FINISHED = 2**62  # a task's ticket holds a key that it has passed, and at last this


class QueryGradient:
    """dQ^T += K^T dS. A task sees all of its rows' keys, so it owns their gradient."""

    def __init__(self, panel: Panel) -> None:
        self._panel, self._sums = panel, Blocks(panel, panel.structure.head_size)
        for strip in panel.strips(panel.rows):
            self._sums.clear(strip)

    def add(self, keys: PackedKeys, d_products: Matrix, tile: Tile) -> None:
        panel, structure = self._panel, self._panel.structure
        depth = ceil_div(tile.keys.count, structure.per_word)
        product = Product(structure, structure.head_size, depth, panel.strip_count(tile.block))
        product.add(self._sums[tile.block.start], keys.across(tile).T, d_products)

    def write(self) -> None:
        panel, structure = self._panel, self._panel.structure
        lanes, size = structure.lanes, structure.head_size
        staging = Matrix.padded(panel.task, structure.real, lanes, size)
        for strip in panel.strips(panel.rows):
            turn(structure, staging, self._sums[strip], size, lanes)
            for lane in loop(0, panel.rows_of(strip)):
                row = panel.row("d_q", strip + lane)
                for column, count in columns(size, lanes):
                    row.store(column, staging.at(lane, column).load(lanes), count)


class KeyGradient:
    """dK += dS^T Q, or dV += P^T dO, for one chunk at a time."""

    def __init__(self, panel: Panel, name: str, rows: Source) -> None:
        task, structure = panel.task, panel.structure
        self._panel, self._name = panel, name
        self._size = size = structure.size_of(name)
        self._sums = Matrix.padded(task, structure.real, structure.backward_chunk + SLACK, size)
        self._rows = Matrix.padded(
            task, word(structure), structure.panel // structure.per_word, size
        )
        with when(panel.keys.some):
            whole = Range.upto(round_up(panel.rows.stop, structure.per_word))
            pack_across(structure, self._rows, rows, whole, size)

    def clear(self, chunk: Chunk) -> None:
        structure = self._panel.structure
        for slot in loop(0, self._count(chunk)):
            for column, _ in columns(self._size, structure.lanes):
                self._sums.at(slot, column).store(constant(structure.vector, 0.0))

    def add(self, factors: Matrix, tile: Tile) -> None:
        structure = self._panel.structure
        depth = ceil_div(tile.block.count, structure.per_word)
        product = Product(structure, tile.keys.count, depth, ceil_div(self._size, structure.lanes))
        rows = self._rows[tile.block.start // structure.per_word, 0]
        product.add(self._sums[tile.slot, 0], factors, rows)

    def commit(self, chunk: Chunk, first: Value, last: Value) -> None:
        """Add to the running total; the last panel to do so writes the gradient itself."""
        task, lanes = self._panel.task, self._panel.structure.lanes
        totals, results = task[f"{self._name}_total"], task[f"d_{self._name}"]
        with subroutine():
            for slot in loop(0, self._count(chunk)):
                total = Row(totals, totals.address(task.kv_head, chunk.origin + slot))
                result = Row(results, results.address(task.kv_head, chunk.origin + slot))
                before = Row(totals, where(first, blank(), total.address))
                for destination, chosen in ((result, last), (total, ~last)):
                    with when(chosen):
                        for column, count in columns(self._size, lanes):
                            x = self._sums.at(slot, column).load(lanes) + before.load(column, count)
                            destination.store(column, x, count)

    def _count(self, chunk: Chunk) -> Value:
        task = self._panel.task
        return minimum(task.sequence.k_len - chunk.origin, task.structure.backward_chunk)


@contextmanager
def turn_at(task: Task, chunk: Chunk) -> Iterator[tuple[Value, Value]]:
    """Wait for the panel before this one to pass the chunk. Yields (is first, is last) there.

    That panel was handed out earlier, so it is running or done, and is seldom behind.
    """
    first = task.item.previous_start >= chunk.origin + task.structure.backward_chunk
    with when(~first):
        task.ticket(task.item.previous).await_at_least(chunk.origin + 1)
    yield first, task.item.next_stop <= chunk.origin
    _own_ticket(task).publish(chunk.origin + 1)


def announce_finished(task: Task) -> None:
    _own_ticket(task).publish(FINISHED)


class BiasGradient:
    """Adds dS to the bias's gradient, once the task that shares those entries has finished."""

    def __init__(self, panel: Panel, largest: int) -> None:
        task, structure = panel.task, panel.structure
        self._panel = panel
        keys = round_up(largest + SLACK, structure.lanes)
        self.tile = Matrix.allocate(task, structure.real, keys, structure.lanes)
        self._rows = Matrix.padded(task, structure.real, structure.lanes, keys)
        self._turn = read(records.BiasTurn, task["bias_turns"].pointer(), task.number)
        with when(self._turn.after >= 0):
            tickets = Pointer.at(task.worker.frame.tickets, I64)
            (tickets + self._turn.after).await_at_least(FINISHED)

    def add(self, strip: Value, tile: Tile) -> None:
        panel, structure, lanes = self._panel, self._panel.structure, self._panel.structure.lanes
        turn(structure, self._rows, self.tile, tile.keys.count, lanes)
        for lane in loop(0, panel.rows_of(strip)):
            row = panel.row("d_bias", strip + lane, tile.keys.start)
            to = Pointer.at(row.address + self._turn.copy, structure.real)
            total = Variable(constant(structure.vector, 0.0))
            for rank, count in runs(tile.keys.count, lanes):
                x = self._rows.at(lane, rank).load(lanes, count)
                if row.array.contiguous:
                    (to + rank).store((to + rank).load(lanes, count) + x, count)
                total.value += x
            if not row.array.contiguous:  # one bias for all keys
                to[0] += sum_each([total.value])[0]


def _own_ticket(task: Task) -> Pointer:
    return Pointer.at(task.worker.frame.tickets, I64) + task.number
