"""The one matrix product, as the kernels see it. The modules in `units` compute it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.kernels.units.amx import AmxUnit
from tilewise.cpu.kernels.units.epilogue import Epilogue
from tilewise.cpu.kernels.units.mmla import MmlaUnit
from tilewise.cpu.kernels.units.vector import VectorUnit
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import U32, Type, Value, ceil_div, round_up

if TYPE_CHECKING:
    from tilewise.cpu.kernels.prefetch import PrefetchQueue

SLACK = 16  # spare rows of a buffer, for a register tile that overhangs its end
_UNITS: dict[str | None, type[VectorUnit | AmxUnit]] = {
    None: VectorUnit,
    "mmla": MmlaUnit,
    "amx": AmxUnit,
}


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


@dataclass(frozen=True, kw_only=True)
class ScatteredRows(Matrix):
    """A left operand that is read in place. `pointer` leads to the addresses of its stored rows.

    The strides step through those addresses, so they are (1, 0), or (0, 1) for the transpose.
    """

    element: Type
    skipped: Index = 0  # elements of each stored row

    def at(self, row: Index, column: Index = 0) -> Pointer:
        start = Pointer.at(super().at(row, column).load(), self.element)
        return start + self._along(row, column)

    def __getitem__(self, corner: tuple[Index, Index]) -> Matrix:
        return replace(self, pointer=super().at(*corner), skipped=self._along(*corner))

    @property
    def T(self) -> Matrix:
        return replace(self, row_stride=self.column_stride, column_stride=self.row_stride)

    def _along(self, row: Index, column: Index) -> Index:
        return self.skipped + (column if self.row_stride else row)


def word(structure: Structure) -> Type:
    """The element of a product's operands: a number, or a pair of bfloat16."""
    return U32 if structure.per_word == 2 else structure.real


@dataclass(frozen=True)
class Product:
    """C = A B, where A is `rows` by `depth` words and B is `depth` words by `vectors` vectors.

    A traced `rows` is rounded up to whole register tiles. A traced `vectors` is at most a block's,
    and a traced `depth` at most a tile's or a block's. Operands come from `pack` and `factors`,
    which lay them out as the target's unit needs them. An A of floats may have any strides.
    """

    task: Task
    rows: Index
    depth: Index
    vectors: Index
    queue: "PrefetchQueue | None" = None  # what to prefetch meanwhile

    def assign(self, c: Matrix, a: Matrix, b: Matrix, scale: Value | None = None) -> None:
        """C = A B * scale."""
        self._run(c, a, b, Epilogue(scale=scale))

    def add(self, c: Matrix, a: Matrix, b: Matrix, rescale: Pointer | None = None) -> None:
        """C = C * rescale + A B; see `Epilogue.rescale`."""
        self._run(c, a, b, Epilogue(adds=True, rescale=rescale))

    def _run(self, c: Matrix, a: Matrix, b: Matrix, epilogue: Epilogue) -> None:
        matrix = self.task.structure.matrix if b.pointer.element == U32 else None
        _UNITS[matrix](self).multiply(c, a, b, epilogue)

    def prefetching(self) -> AbstractContextManager[Callable[[], None]]:
        """Around a unit's inner loop, which calls what this yields once in each `Unit.trip`."""
        return self.queue.draining() if self.queue else nullcontext(lambda: None)
