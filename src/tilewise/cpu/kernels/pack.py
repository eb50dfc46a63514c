"""Rows of an array into the forms that a matmul takes.

A word holds neighbours along the axis that the product sums over. So with bfloat16 pairs, rows are
packed differently for a sum over their columns and for a sum over the rows themselves.
"""

from collections.abc import Callable, Iterator

from tilewise.cpu.kernels.matmul import SLACK, Matrix, ScatteredRows, word
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import KeyRows, Row, blank, columns
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.unseen import hide_unseen
from tilewise.cpu.simd.casts import interleave, narrow, round_to_pairs
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.lanes import transpose
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import (
    U16,
    U32,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    round_up,
    where,
)

Source = Callable[[Value], Row]


def row_words(structure: Structure, row: Row, column: Index, count: int) -> Value:
    """A vector of words that run along the row."""
    if structure.per_word == 1:
        return row.load(column, count)
    return row.bfloat16(column, count, 2 * structure.lanes).view(U32)


def pack_along(structure: Structure, to: Matrix, source: Source, rows: Range, size: int) -> None:
    """For a product that sums over the columns."""
    span = structure.lanes * structure.per_word

    def by_rows(rows: Range) -> None:
        for i, vectors in _walk(source, rows, size, span):
            row, start = source(i), to.at(i)
            for column, count in vectors:
                words = row_words(structure, row, column, count)
                (start + column // structure.per_word).store(words)

    with subroutine():
        for i, column, square in _squares(structure, source, rows, size, by_rows):
            for n, stored in enumerate(square):
                x = source(i + n).dequantise(stored)
                if structure.per_word == 2:
                    (to[i, 0].at(n).view(U16) + column).store(narrow(x, "bfloat16"))
                else:
                    to[i, column].at(n).store(x)


def pack_across(structure: Structure, to: Matrix, source: Source, rows: Range, size: int) -> None:
    """For a product that sums over the rows, which must start and stop at whole words."""
    if structure.per_word == 1:
        pack_along(structure, to, source, rows, size)
        return

    def by_rows(rows: Range) -> None:
        for i, vectors in _walk(source, rows, size, structure.lanes, step=2):
            pair = source(i), source(i + 1)
            for column, count in vectors:
                words = interleave(*(row.bfloat16(column, count) for row in pair))
                to.at(i // 2, column).store(words)

    with subroutine():
        for i, column, square in _squares(structure.unpaired(), source, rows, size, by_rows):
            for n in range(0, structure.lanes, 2):
                even, odd = (source(i + m).dequantise(square[m]) for m in (n, n + 1))
                to[i // 2, column].at(n // 2).store(round_to_pairs(even, odd))


def copy_rows(structure: Structure, to: Matrix, source: Source, rows: Range, size: int) -> None:
    """As they are stored, but contiguous."""

    def by_rows(rows: Range) -> None:
        for i, vectors in _walk(source, rows, size, structure.lanes):
            row, start = source(i), to.at(i)
            for column, count in vectors:
                (start + column).store(row.stored(column, count))

    with subroutine():
        for i, column, square in _squares(structure.unpaired(), source, rows, size, by_rows):
            for n, stored in enumerate(square):
                to[i, column].at(n).store(stored)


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
        self._panel, self._rows = panel, KeyRows(task, name, size + SLACK)
        columns, per_word = self._rows.size, structure.per_word
        self._along: Matrix | None = None
        self._across: Matrix | None = None
        self._by_column: Matrix | None = None
        if structure.reads_in_place(name):
            rows = ScatteredRows(self._rows.addresses, 1, 0, element=structure.real)
            self._along, self._across = rows if along else None, rows if across else None
            return
        if along:
            self._along = Matrix.padded(
                task, word(structure), size + SLACK, ceil_div(columns, per_word)
            )
        if across and along and per_word == 1:
            self._across = self._along
        elif across:
            self._across = Matrix.padded(task, word(structure), size // per_word, columns)
        if across and structure.matrix:  # whose instructions load a run of keys for each column
            height = round_up(columns, structure.lanes)
            self._by_column = Matrix.padded(task, word(structure), height, size // per_word)

    def pack(self, chunk: Chunk) -> None:
        structure, rows = self._panel.structure, self._rows
        with subroutine():
            # The slot at either end may be there only to fill a word.
            rows.hide(chunk.slots.start)
            rows.locate(*chunk.keys, chunk.origin)
            rows.hide(chunk.keys.stop - chunk.origin)
        if self._across is not None and structure.hides_pairs:
            hide_unseen(self._panel, rows, chunk)
        if structure.reads_in_place(rows.name):
            rows.addresses[chunk.slots.stop] = blank().spread(SLACK)
            return
        if self._along is not None:
            pack_along(structure, self._along, rows.__getitem__, chunk.slots, rows.size)
        if self._across is not None and self._across is not self._along:
            pack_across(structure, self._across, rows.__getitem__, chunk.slots, rows.size)
        if self._across is not None and self._by_column is not None:
            first = structure.words(chunk.slots.start) & -structure.lanes
            count = structure.words(chunk.slots.stop) - first
            source, to = self._across[first, 0], self._by_column[0, first]
            transpose_matrix(structure, to, source, count, rows.size)

    def along(self, tile: Tile) -> Matrix:
        assert self._along is not None
        return self._along[tile.slot, 0]

    def across(self, tile: Tile) -> Matrix:
        """A row for each word of keys. Its transpose is the left operand of a product."""
        matrix = self._across if self._by_column is None else self._by_column.T
        assert matrix is not None
        return matrix[tile.slot // self._panel.structure.per_word, 0]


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


def _walk(
    source: Source, rows: Range, size: int, span: int, step: int = 1
) -> Iterator[tuple[Value, Iterator[tuple[Index, int]]]]:
    """(row, some of its `columns`), in an order that follows the array's shorter stride."""
    array, whole = source(rows.start).array, size // span * span
    if array.contiguous:
        yield from ((i, columns(size, span)) for i in loop(*rows, step))
        return

    def between(start: Value, stop: Value) -> Iterator[tuple[Index, int]]:
        yield from ((column, span) for column in loop(start, minimum(stop, whole), span))
        if whole < size:
            with when(stop > whole):
                yield whole, size - whole

    row, column = (maximum(x, -x) for x in (array.strides.row, array.strides.column))
    width = where(row < column, span, size)
    for start in loop(0, size, width):
        yield from ((i, between(start, start + width)) for i in loop(*rows, step))


def _squares(
    structure: Structure, source: Source, rows: Range, size: int, by_rows: Callable[[Range], None]
) -> Iterator[tuple[Value, Index, list[Value]]]:
    """Reads the rows that lie side by side, as in a transposed array. `by_rows` gets the others.

    Gives (first row, first column, each row's stored vector). Zeros fill the last vector of words.
    """
    if source(rows.start).array.contiguous:
        by_rows(rows)
        return
    lanes, start = structure.lanes, Variable(rows.start)
    with repeat_while(lambda: start.value < rows.stop):
        run = Range(start.value, _end_of_run(source, Range(start.value, rows.stop), lanes))
        first = source(run.start)
        for whole, count in columns(size, lanes * structure.per_word, unroll=1):
            for offset in range(0, lanes * structure.per_word, lanes):
                column = whole + offset
                square = first.squares(column, count - offset)
                for i in loop(*run, lanes):
                    yield i, column, square(i - run.start)
        may_resume = first.array.strides.row == first.array.element.bits // 8
        rest = where(may_resume, minimum(run.start + lanes, rows.stop), rows.stop)
        start.value = where(run.some, run.stop, rest)
        by_rows(Range(run.stop, start.value))


def _end_of_run(source: Source, rows: Range, lanes: int) -> Value:
    """Where the rows stop lying side by side, rounded down to whole vectors."""
    first, end = source(rows.start), Variable(rows.start)

    def follows() -> Value:
        i = end.value
        address = first.address + (i - rows.start) * (first.array.element.bits // 8)
        return (i < rows.stop) & (source(minimum(i, rows.stop - 1)).address == address)

    with repeat_while(follows):
        end.value += 1
    return end.value - (end.value - rows.start) % lanes
