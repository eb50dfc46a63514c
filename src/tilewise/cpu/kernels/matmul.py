"""The one matrix product: broadcast an element of A, and multiply it by vectors of B."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilewise.cpu.kernels.structure import TILE_HEIGHT, Structure
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.casts import dot_pairs
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import U32, Type, Value, ceil_div, constant, fma, round_up, where

if TYPE_CHECKING:
    from tilewise.cpu.kernels.prefetch import PrefetchQueue

NARROW_HEIGHT = 8  # rows of a register tile of fewer vectors: enough sums to hide an FMA's latency
TRIP = 24  # multiply-adds in a trip of the inner loop, or nearly: a small tile is unrolled
SLICE = 96  # of a long depth: so much of B stays in L1, and shorter sums round less
SLACK = 8  # spare rows of a buffer, for a register tile that overhangs its end


@dataclass(frozen=True)
class Matrix:
    """Scratch memory, with strides in elements that are known while tracing."""

    pointer: Pointer
    row_stride: int
    column_stride: int = 1

    @staticmethod
    def allocate(task: Task, element: Type, rows: int, columns: int) -> "Matrix":
        return Matrix(task.worker.allocate(element, rows * columns), columns)

    @staticmethod
    def padded(task: Task, element: Type, rows: int, columns: int) -> "Matrix":
        """Rows of whole vectors and an odd number of cache lines: a column then uses all of L1."""
        per_line = CACHE_LINE * 8 // element.bits
        lines = ceil_div(round_up(columns, task.structure.lanes), per_line) | 1
        return Matrix.allocate(task, element, rows, lines * per_line)

    def at(self, row: Index, column: Index = 0) -> Pointer:
        return self.pointer + row * self.row_stride + column * self.column_stride

    def __getitem__(self, corner: tuple[Index, Index]) -> "Matrix":
        """What lies from this row and column on."""
        return Matrix(self.at(*corner), self.row_stride, self.column_stride)

    def view(self, element: Type) -> "Matrix":
        return Matrix(self.pointer.view(element), self.row_stride, self.column_stride)

    @property
    def T(self) -> "Matrix":
        return Matrix(self.pointer, self.column_stride, self.row_stride)


def word(structure: Structure) -> Type:
    """The element of a product's operands: a number, or a pair of bfloat16."""
    return U32 if structure.per_word == 2 else structure.real


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    if a.type.kind == "float":
        return fma(a, b, total)
    return dot_pairs(a.spread(total.type.lanes), b, total)


def add_outer_product(sums: list[list[Variable]], a: Matrix, b: list[Value]) -> None:
    """One step of a register tile: sums[m][n] += a[m, 0] * b[n]."""
    for m, row in enumerate(sums):
        left = a.at(m).load().spread(b[0].type.lanes)
        for total, right in zip(row, b, strict=True):
            total.value = multiply_add(left, right, total.value)


@dataclass(frozen=True)
class Product:
    """C = A B, where A is `rows` by `depth` words and B is `depth` words by `vectors` vectors.

    A traced `rows` is rounded up to whole register tiles. A traced `vectors` is at most a block's.
    """

    structure: Structure
    rows: Index
    depth: Index
    vectors: Index
    queue: "PrefetchQueue | None" = None  # what to prefetch meanwhile

    def assign(self, c: Matrix, a: Matrix, b: Matrix, scale: Value | None = None) -> None:
        """C = A B * scale."""
        if isinstance(self.depth, int) and self.depth > 2 * SLICE and scale is None:
            first = (self.depth - 1) % SLICE + 1
            replace(self, depth=first).assign(c, a, b)
            for k in loop(first, self.depth, SLICE):
                replace(self, depth=SLICE).add(c, a[0, k], b[k, 0])
            return
        self._run(c, a, b, lambda total, old, column: total if scale is None else total * scale)

    def add(self, c: Matrix, a: Matrix, b: Matrix, rescale: Pointer | None = None) -> None:
        """C = C * rescale + A B, with a number in `rescale` for each column.

        A negative one stands for a column of C that is not yet written, and counts as zeros.
        C joins last, so rounding errors pile up over a tile and over the tiles, not over all keys.
        """
        lanes = self.structure.lanes

        def result(total: Value, old: Pointer, column: Index) -> Value:
            if rescale is None:
                return total + old.load(lanes)
            factor = (rescale + column).load(lanes)
            return fma(where(factor < 0.0, 0.0, old.load(lanes)), factor, total)

        self._run(c, a, b, result)

    def _run(
        self, c: Matrix, a: Matrix, b: Matrix, result: Callable[[Value, Pointer, Index], Value]
    ) -> None:
        lanes, zero = self.structure.lanes, constant(self.structure.vector, 0.0)
        with subroutine():
            for column, width, row, height in self._register_tiles():
                left, right, out = a[row, 0], b[0, column], c[row, column]
                sums = [[Variable(zero) for _ in range(width)] for _ in range(height)]
                for k in self._steps(max(TRIP // (width * height), 1)):
                    vectors = [(right.at(k) + n * lanes).load(lanes) for n in range(width)]
                    add_outer_product(sums, left[0, k], vectors)
                for places in self._store_order(height, width):
                    olds = [out.at(m, n * lanes) for m, n in places]
                    news = [
                        result(sums[m][n].value, old, column + n * lanes)
                        for (m, n), old in zip(places, olds, strict=True)
                    ]
                    for old, new in zip(olds, news, strict=True):
                        old.store(new)

    def _store_order(self, height: int, width: int) -> list[list[tuple[int, int]]]:
        """A register tile's (row, vector) in groups, each of which is read before it is written."""
        if self.structure.target.name == "avx2":  # finish a cache line before starting the next
            return [[(m, n)] for m in range(height) for n in range(width)]
        return [[(m, n) for m in range(height)] for n in range(width)]

    def _steps(self, unroll: int) -> Iterator[Value]:
        whole = self.depth // unroll * unroll
        with self.queue.draining() if self.queue else nullcontext(lambda: None) as prefetch:
            for k in loop(0, whole, unroll):
                prefetch()
                yield from (k + i for i in range(unroll))
        if unroll > 1:
            yield from loop(whole, self.depth)

    def _register_tiles(self) -> Iterator[tuple[Index, int, Index, int]]:
        """(column, vectors, row, rows) of each shape of register tile, inside its loops."""
        lanes, widest = self.structure.lanes, self.structure.block_strips
        if isinstance(self.vectors, Value):
            for width in range(1, widest + 1):
                with when(self.vectors == width):
                    for row, height in self._rows(
                        TILE_HEIGHT if width == widest else NARROW_HEIGHT
                    ):
                        yield 0, width, row, height
            return
        whole = self.vectors // widest * widest
        for column in loop(0, whole * lanes, widest * lanes):
            for row, height in self._rows(TILE_HEIGHT):
                yield column, widest, row, height
        if whole < self.vectors:
            for row, height in self._rows(TILE_HEIGHT):
                yield whole * lanes, self.vectors - whole, row, height

    def _rows(self, height: int) -> Iterator[tuple[Index, int]]:
        whole = self.rows // height * height if isinstance(self.rows, int) else self.rows
        for row in loop(0, whole, height):
            yield row, height
        if isinstance(self.rows, int) and isinstance(whole, int) and whole < self.rows:
            yield whole, self.rows - whole
