"""Products on any vector unit: broadcast a word of A, and multiply it by vectors of B."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tilewise.cpu.kernels.units.epilogue import Epilogue
from tilewise.cpu.simd.casts import dot_pairs
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import Value, constant, fma

if TYPE_CHECKING:
    from tilewise.cpu.kernels.matmul import Matrix, Product

NARROW_HEIGHT = 8  # rows of a register tile of fewer vectors: enough sums to hide an FMA's latency
SLICE = 96  # of a long depth: so much of B stays in L1, and shorter sums round less


def multiply_add(a: Value, b: Value, total: Value) -> Value:
    """`total` plus the products of two vectors of words, lane by lane."""
    if a.type.kind == "float":
        return fma(a, b, total)
    return dot_pairs(a.spread(total.type.lanes), b, total)


def add_outer_product(sums: list[list[Variable]], a: "Matrix", b: list[Value]) -> None:
    """One step of a register tile: sums[m][n] += a[m, 0] * b[n]."""
    for m, row in enumerate(sums):
        left = a.at(m).load().spread(b[0].type.lanes)
        for total, right in zip(row, b, strict=True):
            total.value = multiply_add(left, right, total.value)


class VectorUnit:
    """Cuts C into register tiles, and sums each of them over the whole depth."""

    def __init__(self, product: "Product") -> None:
        self._product, self._structure = product, product.task.structure
        self._height, _, self._trip = self._structure.vector_unit

    def multiply(self, c: "Matrix", a: "Matrix", b: "Matrix", epilogue: Epilogue) -> None:
        product, depth = self._product, self._product.depth
        if (
            isinstance(depth, int)
            and depth > 2 * SLICE
            and not epilogue.adds
            and epilogue.scale is None
        ):
            first = (depth - 1) % SLICE + 1
            replace(product, depth=first).assign(c, a, b)
            for k in loop(first, depth, SLICE):
                replace(product, depth=SLICE).add(c, a[0, k], b[k, 0])
            return
        with subroutine():
            for column, width, tallest in self._columns():
                right = self._arrange(b[0, column], width)
                for row, height in self._rows(tallest):
                    sums = self._sum(a[row, 0], right, height, width)
                    self._store(c[row, column], sums, column, epilogue)

    def _arrange(self, b: "Matrix", width: int) -> "Matrix":
        """So many vectors of B in the order in which `_sum` reads them."""
        return b

    def _sum(self, a: "Matrix", b: "Matrix", height: int, width: int) -> list[list[Value]]:
        """A register tile of A B, by row and vector."""
        lanes, zero = self._structure.lanes, constant(self._structure.vector, 0.0)
        sums = [[Variable(zero) for _ in range(width)] for _ in range(height)]
        for k in self._steps(max(self._trip // (width * height), 1)):
            vectors = [(b.at(k) + n * lanes).load(lanes) for n in range(width)]
            add_outer_product(sums, a[0, k], vectors)
        return [[total.value for total in row] for row in sums]

    def _store(
        self, c: "Matrix", sums: list[list[Value]], column: Index, epilogue: Epilogue
    ) -> None:
        lanes = self._structure.lanes
        for places in self._store_order(len(sums), len(sums[0])):
            olds = [c.at(m, n * lanes) for m, n in places]
            news = [
                epilogue.apply(sums[m][n], old, column + n * lanes)
                for (m, n), old in zip(places, olds, strict=True)
            ]
            for old, new in zip(olds, news, strict=True):
                old.store(new)

    def _store_order(self, height: int, width: int) -> list[list[tuple[int, int]]]:
        """A register tile's (row, vector) in groups, each of which is read before it is written."""
        if self._structure.target.name == "avx2":  # finish a cache line before starting the next
            return [[(m, n)] for m in range(height) for n in range(width)]
        return [[(m, n) for m in range(height)] for n in range(width)]

    def _steps(self, unroll: int) -> Iterator[Value]:
        depth = self._product.depth
        whole = depth // unroll * unroll
        with self._product.prefetching() as prefetch:
            for k in loop(0, whole, unroll):
                prefetch()
                yield from (k + i for i in range(unroll))
        if unroll > 1:
            yield from loop(whole, depth)

    def _columns(self) -> Iterator[tuple[Index, int, int]]:
        """(column, vectors, rows) of each shape of register tile, inside its loop or branch."""
        lanes, widest = self._structure.lanes, self._structure.block_strips
        vectors = self._product.vectors
        if isinstance(vectors, Value):
            for width in range(1, widest + 1):
                with when(vectors == width):
                    yield 0, width, self._height if width == widest else NARROW_HEIGHT
            return
        whole = vectors // widest * widest
        for column in loop(0, whole * lanes, widest * lanes):
            yield column, widest, self._height
        if whole < vectors:
            yield whole * lanes, vectors - whole, self._height

    def _rows(self, height: int) -> Iterator[tuple[Index, int]]:
        rows = self._product.rows
        whole = rows // height * height if isinstance(rows, int) else rows
        for row in loop(0, whole, height):
            yield row, height
        if isinstance(rows, int) and isinstance(whole, int) and whole < rows:
            yield whole, rows - whole
