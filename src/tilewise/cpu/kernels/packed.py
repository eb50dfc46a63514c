"""A chunk of keys or values, packed."""

from tilewise.cpu.kernels.bias import hide_unseen
from tilewise.cpu.kernels.matmul import SLACK, Matrix, word
from tilewise.cpu.kernels.pack import pack_across, pack_along
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.rows import KeyRows
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.simd.control import subroutine
from tilewise.cpu.simd.values import ceil_div


class PackedKeys:
    """For products that sum `along` each key, `across` the keys, or both."""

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
