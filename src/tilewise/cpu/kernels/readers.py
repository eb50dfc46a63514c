"""How the decode kernel reads a tile of keys or values: in place if it can, or else from a copy."""

import copy
from collections.abc import Callable

from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.pack import copy_rows, row_words
from tilewise.cpu.kernels.panel import Range
from tilewise.cpu.kernels.rows import KeyRows, Row, columns
from tilewise.cpu.kernels.task import Operand, Task
from tilewise.cpu.simd.casts import float8_to_half, interleave, widen
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.lanes import section
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import U16, Value, minimum, round_up

TILE_BYTES = 8 * 1024  # of keys, or of values: one being read and one arriving share L1

Words = Callable[[Index, int], list[Value]]  # (column, count) -> those columns of a row, as vectors


def tile_size(task: Task) -> int:
    """The keys in a tile, a power of 2."""
    structure, arrays = task.structure, [task[x] for x in "kv" if task.structure.has(x)]
    bits = max(structure.size_of(x.name) * (16 if _via_half(x) else x.element.bits) for x in arrays)
    return min(max(1 << (8 * TILE_BYTES // bits).bit_length() - 1, 16), 128)


def tile_reader(rows: KeyRows, tile: int, across: bool) -> "TileReader":
    """With `across`, a word holds a column of neighbouring rows, and else neighbouring columns."""
    return (_HalfReader if _via_half(rows.array) else TileReader)(rows, tile, across)


class TileReader:
    """Reads in place, and leaves out the scales of a quantised cache."""

    def __init__(self, rows: KeyRows, tile: int, across: bool) -> None:
        self._rows, self._across, structure = rows, across, rows.task.structure
        # Only a bfloat16 cache is multiplied in pairs; a quantised one widens straight to float.
        self.structure = structure if rows.array.dtype == "bfloat16" else structure.unpaired()
        # The columns to load at once. float8 takes several steps, on lanes of half the width.
        halves = rows.array.dtype == "float8_e4m3fn"
        self.span = structure.lanes * (2 if halves else self.structure.per_word)
        self._array = copy.copy(rows.array)
        if not rows.array.contiguous:
            self._array.contiguous, self._run = True, max(structure.chunk, tile)
            self._gathered = Matrix.padded(rows.task, rows.array.element, self._run, rows.size)

    def make_contiguous(self, slot: Value, stop: Value) -> None:
        """Where a run of strided rows starts at `slot`, copy it, and point its slots at the copy.

        A run is longer than a tile, so that a transposed cache is read in long pieces.
        """
        rows = self._rows
        if rows.array.contiguous:
            return
        with when(slot % self._run == 0):
            run = Range.upto(minimum(stop - slot, self._run))
            copy_rows(self.structure, self._gathered, lambda i: rows[slot + i], run, rows.size)
            for i in loop(*run):
                rows.addresses[slot + i] = self._gathered.at(i).address

    def enter(self, slot: Value, count: Value) -> None:
        """Go to the tile of `count` rows from `slot` on."""
        self._slot = slot

    def row(self, rank: Value) -> Words:
        structure, lanes = self.structure, self.structure.lanes
        rows = [self._stored(rank + i) for i in range(structure.per_word if self._across else 1)]

        def words(column: Index, count: int) -> list[Value]:
            if len(rows) == 2:
                return [
                    interleave(*(row.bfloat16(column + i, min(count - i, lanes)) for row in rows))
                    for i in range(0, count, lanes)
                ]
            if structure.per_word == 2:
                return [row_words(structure, rows[0], column, count)]
            vectors = []
            for start in range(0, count, self.span):
                size = min(count - start, self.span)
                x = rows[0].load(column + start, size, self.span)
                vectors += [section(x, lane, lanes) for lane in range(0, size, lanes)]
            return vectors

        return words

    def _stored(self, rank: Value) -> Row:
        return Row(self._array, self._rows.addresses[self._slot + rank])


class _HalfReader(TileReader):
    """Copies float8 as float16, which AVX2 widens from memory twice as fast as from a register."""

    def __init__(self, rows: KeyRows, tile: int, across: bool) -> None:
        super().__init__(rows, tile, across)
        self._halves = Matrix.allocate(rows.task, U16, tile, round_up(rows.size, self.span))

    def enter(self, slot: Value, count: Value) -> None:
        super().enter(slot, count)
        with subroutine():
            for rank in loop(0, round_up(count, self.structure.lanes)):
                row, to = self._stored(rank), self._halves.at(rank)
                for column, size in columns(self._rows.size, self.span):
                    (to + column).store(float8_to_half(row.stored(column, size, self.span)))

    def row(self, rank: Value) -> Words:
        start, lanes, real = self._halves.at(rank), self.structure.lanes, self.structure.real
        return lambda column, count: [
            widen((start + column + i).load(lanes), "float16", real) for i in range(0, count, lanes)
        ]


def _via_half(array: Operand) -> bool:
    return array.dtype == "float8_e4m3fn" and array.structure.target.name == "avx2"
