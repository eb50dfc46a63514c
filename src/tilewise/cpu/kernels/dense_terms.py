"""The values of a rule that lie in memory along the keys: a bias, say, or a table of diagonals.

A tile has its rows along the lanes, so these are read a row at a time and then transposed.
"""

from collections.abc import Callable, Sequence

from tilewise.cpu.kernels.hoisting import Buffer, Hoisted, before, is_dense
from tilewise.cpu.kernels.matmul import SLACK, TRIP, Matrix
from tilewise.cpu.kernels.pack import transpose_matrix
from tilewise.cpu.kernels.prefetch import MAX_LINES, PrefetchQueue
from tilewise.cpu.kernels.rule_arrays import RuleArray
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.simd.values import Value, ceil_div, round_up
from tilewise.rules.graph import Node


class DenseTerms:
    def __init__(self, hoisted: Hoisted, nodes: Sequence[Node], tile_size: int) -> None:
        self._hoisted, self._panel, self._nodes = hoisted, hoisted.panel, nodes
        panel, lanes = self._panel, self._panel.structure.lanes
        self._keys = keys = round_up(tile_size + SLACK, lanes)
        self._by_row, self._by_key = (
            [Buffer(panel, x, keys * lanes) for x in nodes] for _ in range(2)
        )
        # The cache lines of a tile's row, for each read of an array that has a row for each query.
        self._lines = {
            x: min(ceil_div(tile_size * panel.task[x.key].element.bits // 8, CACHE_LINE), MAX_LINES)
            + 1
            for x in nodes
            if is_dense(x) and x not in hoisted.diagonals and x.inputs & {"q_idx", "row"}
        }
        if self._lines:
            self._queue = PrefetchQueue(
                panel.task, panel.structure.block * sum(self._lines.values())
            )

    def prefetch(self, tile: Tile) -> PrefetchQueue | None:
        if not self._lines:
            return None
        panel, structure = self._panel, self._panel.structure
        with subroutine():
            self._queue.clear()
            for read, lines in self._lines.items():
                array = RuleArray(panel.task, read.key, range(len(read.args)))
                indices = self._hoisted.along_keys(read.args, 0)
                of_keys = indices.of_keys(tile.keys.start)
                with when(read.key != "bias" or panel.task["bias"].strides.row != 0):
                    for row in loop(*tile.block):
                        found = indices.evaluate(
                            row, tile.keys.start, indices.of_row(row) | of_keys
                        )
                        self._queue.add(array.locate(found)[0], 0, 1, lines)
            depth = ceil_div(structure.head_size, structure.per_word)
            self._queue.spread(panel.strip_count(tile.block) * tile.keys.count * depth // TRIP)
        return self._queue

    def of_strip(self, strip: Value, tile: Tile) -> Callable[[Value], dict[Node, Value]]:
        """Gives each node's vector for a key of the tile, by its rank."""
        structure, lanes = self._panel.structure, self._panel.structure.lanes
        if self._nodes:
            self._read(strip, tile)
        for source, to in zip(self._by_row, self._by_key, strict=True):
            rows = Matrix(source.pointer, self._keys)
            transpose_matrix(structure, Matrix(to.pointer, lanes), rows, lanes, tile.keys.count)
        buffers = dict(zip(self._nodes, self._by_key, strict=True))
        return lambda rank: {x: buffer.load(rank * lanes, lanes) for x, buffer in buffers.items()}

    def _read(self, strip: Value, tile: Tile) -> None:
        lanes = self._panel.structure.lanes
        with subroutine():
            rule = self._hoisted.along_keys(self._nodes, lanes)
            for lane in loop(0, lanes):
                row = strip + lane
                of_row = rule.of_row(row)
                for key in loop(*tile.keys, lanes):
                    active = before(key, tile.keys.stop, lanes)
                    values = rule.evaluate(row, key, of_row | rule.of_keys(key), active)
                    for buffer, x in zip(self._by_row, values, strict=True):
                        buffer.store(lane * self._keys + (key - tile.keys.start), x)
