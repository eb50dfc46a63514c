"""Rows of an array into the forms that a matmul takes.

A word holds neighbours along the axis that the product sums over. So with bfloat16 pairs, rows are
packed differently for a sum over their columns and for a sum over the rows themselves.
"""

from collections.abc import Callable, Iterator

from tilewise.cpu.kernels.matmul import SLACK, Matrix, word
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import KeyRows, Row, columns
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.unseen import hide_unseen
from tilewise.cpu.simd.casts import interleave
from tilewise.cpu.simd.control import loop, subroutine
from tilewise.cpu.simd.lanes import transpose
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import U32, Value, ceil_div, constant, round_up

Source = Callable[[Value], Row]


def row_words(structure: Structure, row: Row, column: Index, count: int) -> Value:
    """A vector of words that run along the row."""
    if structure.per_word == 1:
        return row.load(column, count)
    return row.bfloat16(column, count, 2 * structure.lanes).view(U32)


def pack_along(structure: Structure, to: Matrix, source: Source, rows: Range, size: int) -> None:
    """For a product that sums over the columns."""
    with subroutine():
        span = structure.lanes * structure.per_word
        for i, (row,), column, count in _pieces(source, rows, 1, size, span):
            to.at(i, column // structure.per_word).store(row_words(structure, row, column, count))


def pack_across(structure: Structure, to: Matrix, source: Source, rows: Range, size: int) -> None:
    """For a product that sums over the rows, which must start and stop at whole words."""
    if structure.per_word == 1:
        pack_along(structure, to, source, rows, size)
        return
    with subroutine():
        for i, pair, column, count in _pieces(source, rows, 2, size, structure.lanes):
            to.at(i // 2, column).store(interleave(*(row.bfloat16(column, count) for row in pair)))


def transpose_matrix(
    structure: Structure, to: Matrix, source: Matrix, rows: Index, columns: Index
) -> None:
    """Transpose, in whole squares of vectors."""
    lanes = structure.lanes
    with subroutine():
        for row in loop(0, rows, lanes):
            for column in loop(0, columns, lanes):
                square, mirror = source[row, column], to[column, row]
                for i, x in enumerate(transpose([square.at(i).load(lanes) for i in range(lanes)])):
                    mirror.at(i).store(x)


class PackedKeys:
    """A chunk of keys or values, for products that sum `along` each, `across` them, or both."""

    def __init__(
        self, panel: Panel, name: str, size: int, along: bool = False, across: bool = False
    ) -> None:
        task, structure = panel.task, panel.structure
        self._panel, self._rows = panel, KeyRows(task, name, size)
        columns, per_word = self._rows.size, structure.per_word
        self._along = self._across = None
        if along:
            self._along = Matrix.padded(
                task, word(structure), size + SLACK, ceil_div(columns, per_word)
            )
        if across and along and per_word == 1:
            self._across = self._along
        elif across:
            self._across = Matrix.padded(task, word(structure), size // per_word, columns)

    def pack(self, chunk: Chunk) -> None:
        structure, rows = self._panel.structure, self._rows
        with subroutine():
            # The slot at either end may be there only to fill a word.
            rows.hide(chunk.slots.start)
            rows.locate(*chunk.keys, chunk.origin)
            rows.hide(chunk.keys.stop - chunk.origin)
        if self._across is not None and structure.hides_pairs:
            hide_unseen(self._panel, rows, chunk.keys, chunk.origin)
        if self._along is not None:
            pack_along(structure, self._along, rows.__getitem__, chunk.slots, rows.size)
        if self._across is not None and self._across is not self._along:
            pack_across(structure, self._across, rows.__getitem__, chunk.slots, rows.size)

    def along(self, tile: Tile) -> Matrix:
        assert self._along is not None
        return self._along[tile.slot, 0]

    def across(self, tile: Tile) -> Matrix:
        assert self._across is not None
        return self._across[tile.slot // self._panel.structure.per_word, 0]


class TransposedRows:
    """A panel's rows, transposed: for each block, a matrix of `depth` by its rows."""

    def __init__(self, panel: Panel, size: int, packed: bool = False) -> None:
        structure = self._structure = panel.structure
        self._panel, self._size = panel, size
        self.depth: int = ceil_div(size, structure.per_word) if packed else size
        self._height = round_up(self.depth, structure.lanes)
        element = word(structure) if packed else structure.real
        self._pointer = panel.task.worker.allocate(element, structure.panel * self._height)

    def __getitem__(self, row: Value) -> Matrix:
        """From this row to the end of its block."""
        lane = row % self._structure.block
        return Matrix(self._pointer + ((row - lane) * self._height + lane), self._structure.block)

    def clear(self, strip: Value) -> None:
        matrix = self[strip]
        for i in loop(0, self.depth):
            matrix.at(i).store(constant(self._structure.vector, 0.0))

    def pack(self, source: Source) -> None:
        panel, structure = self._panel, self._structure
        staging = Matrix.padded(panel.task, word(structure), structure.lanes, self.depth)
        for strip in panel.strips(panel.rows):
            rows = Range(strip, strip + structure.lanes)
            pack_along(structure, staging[-strip, 0], source, rows, self._size)
            transpose_matrix(structure, self[strip], staging, structure.lanes, self.depth)


def _pieces(
    source: Source, rows: Range, step: int, size: int, span: int
) -> Iterator[tuple[Value, list[Row], Index, int]]:
    """(row number, `step` rows from there, column, count), in the order that memory likes.

    Where the columns are strided, as in a transposed array, it is the rows that share cache lines.
    """
    if source(rows.start).array.contiguous:
        for i in loop(*rows, step):
            some = [source(i + n) for n in range(step)]
            yield from ((i, some, *piece) for piece in columns(size, span))
    else:
        for piece in columns(size, span, unroll=1):
            for i in loop(*rows, step):
                yield i, [source(i + n) for n in range(step)], *piece
