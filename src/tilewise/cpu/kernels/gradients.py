"""Where gradients are summed, and how they reach their arrays."""

from tilewise.cpu.kernels.matmul import SLACK, Matrix, Product, word
from tilewise.cpu.kernels.pack import (
    PackedKeys,
    Source,
    TransposedRows,
    pack_across,
    transpose_matrix,
)
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.rows import Row, blank, columns, runs
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.turns import Turn, bias_turn
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.lanes import sum_each
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, ceil_div, constant, minimum, round_up, where


class QueryGradient:
    """dQ^T += K^T dS."""

    def __init__(self, panel: Panel) -> None:
        self._panel, self._sums = panel, TransposedRows(panel, panel.structure.head_size)
        for strip in panel.strips(panel.rows):
            self._sums.clear(strip)

    def add(self, keys: PackedKeys, d_products: Matrix, tile: Tile) -> None:
        panel, structure = self._panel, self._panel.structure
        depth = ceil_div(tile.keys.count, structure.per_word)
        product = Product(structure, structure.head_size, depth, panel.strip_count(tile.block))
        product.add(self._sums[tile.block.start], keys.across(tile).T, d_products)

    def fill(self, strip: Value, sums: Matrix) -> None:
        structure = self._panel.structure
        transpose_matrix(structure, sums, self._sums[strip], structure.head_size, structure.lanes)


def write_row_gradients(panel: Panel, d_q: QueryGradient | None, d_slope: PerRow) -> None:
    """Partial results whose `row_max` is the same join by plain addition."""
    structure, lanes = panel.structure, panel.structure.lanes

    def fill(strip: Value, partial: Partial) -> None:
        partial.row_max.store(constant(structure.vector, 0.0))
        partial.row_sum.store(d_slope[strip])
        if d_q is not None:
            d_q.fill(strip, partial.sums)

    def finish(strip: Value, partial: Partial) -> None:
        if structure.has("d_alibi_slopes"):
            panel.scatter("d_alibi_slopes", strip, partial.row_sum.load(lanes))
        if d_q is not None:
            for lane in loop(0, panel.rows_of(strip)):
                row = panel.row("d_q", strip + lane)
                for column, count in columns(structure.head_size, lanes):
                    row.store(column, partial.sums.at(lane, column).load(lanes), count)

    deliver(panel, fill, finish)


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

    def commit(self, chunk: Chunk, turn: Turn) -> None:
        """Add to the running total; the last panel to do so writes the gradient itself."""
        task, lanes = self._panel.task, self._panel.structure.lanes
        totals, results = task[f"{self._name}_total"], task[f"d_{self._name}"]
        with subroutine():
            for slot in loop(0, self._count(chunk)):
                total = Row(totals, totals.address(task.kv_head, chunk.origin + slot))
                result = Row(results, results.address(task.kv_head, chunk.origin + slot))
                before = Row(totals, where(turn.first, blank(), total.address))
                for destination, chosen in ((result, turn.last), (total, ~turn.last)):
                    with when(chosen):
                        for column, count in columns(self._size, lanes):
                            x = self._sums.at(slot, column).load(lanes) + before.load(column, count)
                            destination.store(column, x, count)

    def _count(self, chunk: Chunk) -> Value:
        task = self._panel.task
        return minimum(task.sequence.k_len - chunk.origin, task.structure.backward_chunk)


class BiasGradient:
    """Adds dS to the bias's gradient, in this task's turn."""

    def __init__(self, panel: Panel, largest: int) -> None:
        task, structure = panel.task, panel.structure
        self._panel = panel
        keys = round_up(largest + SLACK, structure.lanes)
        self.tile = Matrix.allocate(task, structure.real, keys, structure.lanes)
        self._rows = Matrix.padded(task, structure.real, structure.lanes, keys)
        self._copy = bias_turn(task).copy

    def add(self, strip: Value, tile: Tile) -> None:
        panel, structure, lanes = self._panel, self._panel.structure, self._panel.structure.lanes
        transpose_matrix(structure, self._rows, self.tile, tile.keys.count, lanes)
        for lane in loop(0, panel.rows_of(strip)):
            row = panel.row("d_bias", strip + lane, tile.keys.start)
            to = Pointer.at(row.address + self._copy, structure.real)
            total = Variable(constant(structure.vector, 0.0))
            for rank, count in runs(tile.keys.count, lanes):
                x = self._rows.at(lane, rank).load(lanes, count)
                if row.array.contiguous:
                    (to + rank).store((to + rank).load(lanes, count) + x, count)
                total.value += x
            if not row.array.contiguous:  # one bias for all keys
                to[0] += sum_each([total.value])[0]
