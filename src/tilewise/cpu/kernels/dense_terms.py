"""The values of a rule that lie in memory along the keys: a bias, say, or a table of diagonals.

A tile has its rows along the lanes, so these are read a row at a time and then transposed.
"""

from collections.abc import Callable, Sequence
from functools import partial

from tilewise.cpu.kernels.hoisting import Buffer, Hoisted
from tilewise.cpu.kernels.matmul import SLACK
from tilewise.cpu.kernels.prefetch import MAX_LINES, PrefetchQueue
from tilewise.cpu.kernels.rule_inputs import (
    before,
)
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.lanes import transpose
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.simd.values import I64, Value, ceil_div, constant, round_up
from tilewise.rules.graph import Node


class DenseTerms:
    def __init__(self, hoisted: Hoisted, nodes: Sequence[Node], tile_size: int) -> None:
        self._hoisted, self._panel = hoisted, hoisted.panel
        panel, lanes = self._panel, self._panel.structure.lanes
        self._buffers = {
            x: Buffer(panel, x, round_up(tile_size + SLACK, lanes) * lanes) for x in nodes
        }
        # The cache lines of a tile's row, for each read of an array that has a row for each query.
        self._lines = {
            x: min(ceil_div(tile_size * panel.task[x.key].element.bits // 8, CACHE_LINE), MAX_LINES)
            + 1
            for x in nodes
            if x in hoisted.dense and x.inputs & {"q_idx", "row"}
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
                with when(read.key != "bias" or panel.task["bias"].strides.row != 0):
                    for row in loop(*tile.block):
                        address = self._hoisted.dense[read].address(row, tile.keys.start)
                        self._queue.add(address, 0, 1, lines)
            vectors = panel.strip_count(tile.block) * tile.keys.count
            self._queue.spread(structure.trips(vectors, structure.head_size))
        return self._queue

    def of_strip(self, strip: Value, tile: Tile) -> Callable[[Value], dict[Node, Value]]:
        """Gives each node's vector for a key of the tile, by its rank."""
        lanes, buffers = self._panel.structure.lanes, self._buffers
        for node, buffer in buffers.items():
            with subroutine():
                load = self._loader(node, strip)
                for key in loop(*tile.keys, lanes):
                    rows = load(key, before(key, tile.keys.stop, lanes))
                    to = buffer.pointer + (key - tile.keys.start) * lanes
                    for i, x in enumerate(transpose(list(map(buffer.encode, rows)))):
                        to[i * lanes] = x
        return lambda rank: {x: buffer.load(rank * lanes, lanes) for x, buffer in buffers.items()}

    def _loader(self, node: Node, strip: Value) -> Callable[[Value, Value], list[Value]]:
        """Gives a vector for each row of the strip, from the first key and the active lanes."""
        hoisted, lanes = self._hoisted, self._panel.structure.lanes
        if node in hoisted.dense:
            return partial(hoisted.dense[node].loader(lanes, lanes, hoisted.suspect), strip)
        places = [hoisted.diagonal_place(strip + lane, constant(I64, 0)) for lane in range(lanes)]
        return lambda key, active: [hoisted.diagonals[node].load(x + key, lanes) for x in places]
