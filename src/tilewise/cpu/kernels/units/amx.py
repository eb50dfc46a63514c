"""Products with Intel's AMX, whose eight registers each hold a square of 16 by 16 words.

Four registers sum a piece of C of two squares by two. Two take A, and two take B.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from tilewise.cpu.kernels.units.epilogue import Epilogue
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.lanes import any_lane
from tilewise.cpu.simd.matrix import SIDE, tile_registers
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import U32, Value, ceil_div, constant, where

if TYPE_CHECKING:
    from tilewise.cpu.kernels.matmul import Matrix, Product

A, B = 4, 6  # the first register of each operand


class AmxUnit:
    """An instruction always takes 16 words of depth.

    Packed rows end in zeros, so a depth that is known while tracing is rounded up. The tail of a
    traced one is copied, and filled with zeros, since what follows it in memory may be NaN.
    """

    def __init__(self, product: "Product") -> None:
        self._product, self._allocate = product, partial(product.task.worker.allocate, U32)
        self._tiles = tile_registers(self._allocate)

    def multiply(self, c: "Matrix", a: "Matrix", b: "Matrix", epilogue: Epilogue) -> None:
        assert a.column_stride == 1
        product = self._product
        with subroutine():
            if epilogue.rescale is not None:
                self._rescale(c, epilogue, epilogue.rescale)
            b_tail = self._tail_of_b(b)
            for row, height in _pieces(ceil_div(product.rows, SIDE)):
                a_tail = self._tail_of_a(a[row, 0], height)
                for column, width in _pieces(product.vectors):
                    piece, squares = c[row, column], _squares(height, width)
                    for tile, m, n in squares:
                        if epilogue.adds:
                            self._tiles.load(tile, piece.at(m * SIDE, n * SIDE), c.row_stride)
                        else:
                            self._tiles.zero(tile)
                    self._sum(a[row, 0], b[0, column], squares, self._whole_depth())
                    if a_tail and b_tail:
                        self._sum(a_tail, b_tail[0, column], squares, self._rest())
                    for tile, m, n in squares:
                        self._tiles.store(tile, piece.at(m * SIDE, n * SIDE), c.row_stride)
                    if epilogue.scale is not None:  # it overlaps the next piece's products
                        _apply(epilogue, piece, column, height, width)

    def _sum(
        self, a: "Matrix", b: "Matrix", squares: list[tuple[int, int, int]], depth: Index
    ) -> None:
        with self._product.prefetching() as prefetch:
            for k in loop(0, depth, SIDE):
                for tile, m, n in squares:  # each operand is loaded just before its first use
                    if n == 0:
                        self._tiles.load(A + m, a.at(m * SIDE, k), a.row_stride)
                    if m == 0:
                        self._tiles.load(B + n, b.at(k, n * SIDE), b.row_stride)
                    self._tiles.multiply_add(tile, A + m, B + n)
                    prefetch()

    def _rescale(self, c: "Matrix", epilogue: Epilogue, factors: Pointer) -> None:
        """Few tiles raise a strip's maxima, and for the others this touches nothing."""
        zero = constant(self._product.task.structure.vector, 0.0)
        for column in loop(0, self._product.vectors * SIDE, SIDE):
            with when(any_lane((factors + column).load(SIDE) != 1.0)):
                for row in loop(0, self._product.rows):
                    old = c.at(row, column)
                    old.store(epilogue.apply(zero, old, column))

    def _whole_depth(self) -> Index:
        depth = self._product.depth
        return depth if isinstance(depth, int) else depth & -SIDE

    def _rest(self) -> Index:
        return self._product.depth % SIDE

    def _tail_of_a(self, a: "Matrix", height: int) -> "Matrix | None":
        if isinstance(self._product.depth, int):
            return None
        tail = replace(a, pointer=self._allocate(height * SIDE * SIDE), row_stride=SIDE)
        with when(self._rest() != 0):
            for row in loop(0, height * SIDE):
                tail.at(row).store(a.at(row, self._whole_depth()).load(SIDE, self._rest()))
        return tail

    def _tail_of_b(self, b: "Matrix") -> "Matrix | None":
        if isinstance(self._product.depth, int):
            return None
        tail = replace(b, pointer=self._allocate(SIDE * b.row_stride))
        with when(self._rest() != 0):
            for k in loop(0, SIDE):
                count = where(k < self._rest(), SIDE, 0)
                for column in loop(0, self._product.vectors * SIDE, SIDE):
                    words = b.at(k + self._whole_depth(), column).load(SIDE, count)
                    tail.at(k, column).store(words)
        return tail


def _pieces(squares: Index) -> Iterator[tuple[Index, int]]:
    """(first row or column, squares) of each piece along one side of C, in its loop or branch."""
    whole = squares // 2 * 2
    for start in loop(0, whole * SIDE, 2 * SIDE):
        yield start, 2
    odd = whole < squares
    if isinstance(odd, Value) or odd:
        with when(odd):
            yield whole * SIDE, 1


def _squares(height: int, width: int) -> list[tuple[int, int, int]]:
    """(register, row, column) of each square of a piece."""
    return [(2 * m + n, m, n) for m, n in itertools.product(range(height), range(width))]


def _apply(epilogue: Epilogue, piece: "Matrix", column: Index, height: int, width: int) -> None:
    for row in loop(0, height * SIDE, 4):
        for m, n in itertools.product(range(4), range(0, width * SIDE, SIDE)):
            place = piece[row, 0].at(m, n)
            place.store(epilogue.apply(place.load(SIDE), place, column + n))
