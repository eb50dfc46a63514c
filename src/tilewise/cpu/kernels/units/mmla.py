"""Products with Arm's BFMMLA, which multiplies two rows by two columns, over two words of depth."""

from dataclasses import replace
from typing import TYPE_CHECKING

from tilewise.cpu.kernels.units.vector import VectorUnit
from tilewise.cpu.simd.control import Variable, loop, when
from tilewise.cpu.simd.lanes import join
from tilewise.cpu.simd.matrix import multiply_2x2
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import I64, U32, Value, constant, shuffle

if TYPE_CHECKING:
    from tilewise.cpu.kernels.matmul import Matrix

LANES = 4


class MmlaUnit(VectorUnit):
    """The register tiles are the vector unit's, but each register holds a square of four sums."""

    def _arrange(self, b: "Matrix", width: int) -> "Matrix":
        """Put each column's two words side by side, once for all of A's rows."""
        product, structure = self._product, self._structure
        most = product.depth if isinstance(product.depth, int) else structure.longest_depth
        room = product.task.worker.allocate(U32, (most + 1) * width * LANES)
        arranged, whole = replace(b, pointer=room, row_stride=width * LANES), self._even_depth()

        def arrange(k: Index, words: int) -> None:
            for n in range(width):
                first = b.at(k, n * LANES).load(LANES)
                second = (
                    b.at(k + 1, n * LANES).load(LANES) if words == 2 else constant(first.type, 0)
                )
                for half, lanes in enumerate(([0, 4, 1, 5], [2, 6, 3, 7])):
                    arranged.at(k, (2 * n + half) * LANES).store(shuffle(first, second, lanes))

        for k in loop(0, whole, 2):
            arrange(k, words=2)
        with when(whole < product.depth):
            arrange(whole, words=1)
        return arranged

    def _sum(self, a: "Matrix", b: "Matrix", height: int, width: int) -> list[list[Value]]:
        assert a.column_stride == 1
        zero, whole = constant(self._structure.vector, 0.0), self._even_depth()
        squares = [[Variable(zero) for _ in range(2 * width)] for _ in range(0, height, 2)]

        def step(k: Index, words: int) -> None:
            rows = [a[0, k].at(m).load(2, words) for m in range(height)]
            lefts = [join(rows[m], rows[min(m + 1, height - 1)]) for m in range(0, height, 2)]
            for n in range(2 * width):
                right = b.at(k, n * LANES).load(LANES)
                for left, row in zip(lefts, squares, strict=True):
                    row[n].value = multiply_2x2(left, right, row[n].value)

        with self._product.prefetching() as prefetch:
            for k in loop(0, whole, 2):
                prefetch()
                step(k, words=2)
        with when(whole < self._product.depth):
            step(whole, words=1)
        return [_row(squares[m // 2], m % 2) for m in range(height)]

    def _even_depth(self) -> Value:
        return constant(I64, self._product.depth // 2 * 2)


def _row(squares: list[Variable], which: int) -> list[Value]:
    """The upper or the lower row of some squares that lie side by side, as vectors."""
    lanes = [2 * which + lane for lane in (0, 1, 4, 5)]
    pairs = zip(squares[::2], squares[1::2], strict=True)
    return [shuffle(left.value, right.value, lanes) for left, right in pairs]
