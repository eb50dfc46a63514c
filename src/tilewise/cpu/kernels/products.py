"""The products of attention, each with the packing of its operands. No target shows in them."""

from dataclasses import replace

from tilewise.cpu.kernels.matmul import SLACK, Matrix, Product, word
from tilewise.cpu.kernels.pack import (
    PackedKeys,
    Source,
    TransposedRows,
    pack_across,
    transpose_matrix,
)
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.prefetch import PrefetchQueue
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, ceil_div, round_up


def allocate_tile(panel: Panel, largest: int) -> Matrix:
    """Room for a row for each of so many keys, and a lane for each row of a block."""
    structure = panel.structure
    keys = round_up(largest + SLACK, structure.lanes)
    return Matrix.allocate(panel.task, structure.real, keys, structure.block)


class DotProducts:
    """K Q^T or V dO^T, a tile at a time: a row for each key, a lane for each row of the block."""

    def __init__(self, panel: Panel, name: str, largest: int, scale: Value | None = None) -> None:
        """Packs the panel's rows of the array `name`. A tile has at most `largest` keys."""
        self._panel, self._largest, structure = panel, largest, panel.structure
        # bfloat16 would round the scale's product with a row, so there it follows the matmul.
        folded = structure.per_word == 1
        self._scale = None if folded else scale
        self._rows = TransposedRows(panel, structure.size_of(name), packed=True)
        with when(panel.keys.some):
            self._rows.pack(
                lambda row: replace(panel.row(name, row), scale=scale if folded else None)
            )

    def multiply(self, keys: PackedKeys, tile: Tile, prefetch: PrefetchQueue) -> Matrix:
        """Each place that calls this gets a tile of its own."""
        panel, rows = self._panel, self._rows
        result, strips = allocate_tile(panel, self._largest), panel.strip_count(tile.block)
        product = Product(panel.task, tile.keys.count, rows.depth, strips, prefetch)
        product.assign(result, keys.along(tile), rows[tile.block.start], self._scale)
        return result


class WeightedSums:
    """O^T += V^T P or dQ^T += K^T dS: for each row of the panel, a weighted sum of keys."""

    def __init__(self, panel: Panel, name: str) -> None:
        self._panel, self._size = panel, panel.structure.size_of(name)
        self._sums = TransposedRows(panel, self._size)

    def clear(self, strip: Value) -> None:
        self._sums.clear(strip)

    def accumulate(
        self,
        weights: Matrix,
        keys: PackedKeys,
        tile: Tile,
        rescale: Pointer | None = None,
        prefetch: PrefetchQueue | None = None,
    ) -> None:
        """`rescale` has a factor for each row of the block; see `Epilogue.rescale`."""
        panel, structure = self._panel, self._panel.structure
        depth = structure.words(tile.keys.count)
        product = Product(panel.task, self._size, depth, panel.strip_count(tile.block), prefetch)
        product.add(self._sums[tile.block.start], keys.across(tile).T, weights, rescale)

    def copy(self, strip: Value, to: Matrix) -> None:
        """Write a strip's sums as ordinary rows."""
        structure = self._panel.structure
        transpose_matrix(structure, to, self._sums[strip], self._size, structure.lanes)


class KeySums:
    """dK += dS^T Q or dV += P^T dO: for each key of a tile, a weighted sum of the block's rows."""

    def __init__(self, panel: Panel, rows: Source, size: int) -> None:
        """Packs the panel's `rows`, which have `size` columns."""
        self._panel, self._size, structure = panel, size, panel.structure
        height = structure.words(structure.panel)
        self._rows = Matrix.padded(panel.task, word(structure), height, size)
        with when(panel.keys.some):
            whole = Range.upto(round_up(panel.rows.stop, structure.per_word))
            pack_across(structure, self._rows, rows, whole, size)

    def add(self, to: Matrix, factors: Matrix, tile: Tile) -> None:
        """`to` has a row for each key, and `factors` is `Factors.along_rows`."""
        structure = self._panel.structure
        depth, vectors = structure.words(tile.block.count), ceil_div(self._size, structure.lanes)
        product = Product(self._panel.task, tile.keys.count, depth, vectors)
        product.add(to, factors, self._rows[tile.block.start // structure.per_word, 0])
