"""The two products whose results have a panel's rows along the lanes."""

from dataclasses import replace

from tilewise.cpu.kernels.matmul import SLACK, Matrix, Product
from tilewise.cpu.kernels.pack import PackedKeys, TransposedRows, transpose_matrix
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.prefetch import PrefetchQueue
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, ceil_div, round_up


class DotProducts:
    """K Q^T or V dO^T, a tile at a time: a row for each key, a lane for each row of the block."""

    def __init__(self, panel: Panel, name: str, largest: int, scale: Value | None = None) -> None:
        """Packs the panel's rows of the array `name`. A tile has at most `largest` keys."""
        self._panel, structure = panel, panel.structure
        keys = round_up(largest + SLACK, structure.lanes)
        self._result = Matrix.allocate(panel.task, structure.real, keys, structure.block)
        # bfloat16 would round the scale's product with a row, so there it follows the matmul.
        folded = structure.per_word == 1
        self._scale = None if folded else scale
        self._rows = TransposedRows(panel, structure.size_of(name), packed=True)
        with when(panel.keys.some):
            self._rows.pack(
                lambda row: replace(panel.row(name, row), scale=scale if folded else None)
            )

    def multiply(self, keys: PackedKeys, tile: Tile, prefetch: PrefetchQueue) -> Matrix:
        panel, rows = self._panel, self._rows
        strips = panel.strip_count(tile.block)
        product = Product(panel.structure, tile.keys.count, rows.depth, strips, prefetch)
        product.assign(self._result, keys.along(tile), rows[tile.block.start], self._scale)
        return self._result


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
        """`rescale` has a factor for each row of the block; see `Product.add`."""
        panel, structure = self._panel, self._panel.structure
        depth = ceil_div(tile.keys.count, structure.per_word)
        product = Product(structure, self._size, depth, panel.strip_count(tile.block), prefetch)
        product.add(self._sums[tile.block.start], keys.across(tile).T, weights, rescale)

    def copy(self, strip: Value, to: Matrix) -> None:
        """Write a strip's sums as ordinary rows."""
        structure = self._panel.structure
        transpose_matrix(structure, to, self._sums[strip], self._size, structure.lanes)
