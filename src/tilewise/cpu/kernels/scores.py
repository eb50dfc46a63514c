"""A tile's scores: the product with the keys, then the rules. Forward and backward share every
step, so that the backward pass rebuilds a score bit for bit."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from tilewise.cpu.kernels.bias import load_turned_bias
from tilewise.cpu.kernels.matmul import SLACK, Matrix, Product
from tilewise.cpu.kernels.pack import TransposedRows
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.prefetch import BiasPrefetcher, PrefetchQueue
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import loop, when
from tilewise.cpu.simd.elementary import tanh
from tilewise.cpu.simd.values import I32, Value, maximum, minimum, round_up, where
from tilewise.problem import scores, visibility
from tilewise.problem.shapes import MAX_LENGTH


@dataclass(frozen=True)
class Score:
    value: Value
    capped: Value  # before ALiBi and the bias
    distance: Value | None  # p - t, with ALiBi


class Rules:
    """The rules for some queries. Either they or the keys lie along the lanes."""

    def __init__(self, task: Task, query: Value, slope: Value | None) -> None:
        self._real, self._slope = task.structure.real, slope
        self._softcap = task.worker.real("softcap") if task.structure.softcap else None
        # Take what fits of p - t in int32, so that the distance to a near key is exact.
        shift = task.sequence.q_offset - task.sequence.k_offset
        near = minimum(maximum(shift, -MAX_LENGTH), MAX_LENGTH)
        self._position, self._far = query + near.to(I32), (shift - near).to(self._real)

    def apply(self, product: Value, j: Value, bias: Value | None) -> Score:
        x = capped = product if self._softcap is None else scores.cap(product, self._softcap, tanh)
        distance = None
        if self._slope is not None:
            distance = (self._position - j).to(self._real) + self._far
            x = scores.alibi(x, self._slope, distance, abs)
        return Score(x if bias is None else scores.add_bias(x, bias, where), capped, distance)


class TileScores:
    """K Q^T for one tile at a time: a row for each key, a lane for each row of the block."""

    def __init__(self, panel: Panel, largest: int) -> None:
        self.panel, task, structure = panel, panel.task, panel.structure
        keys = round_up(largest + SLACK, structure.lanes)
        self.matrix = Matrix.allocate(task, structure.real, keys, structure.block)
        # bfloat16 would round the scale's product with q, so there it follows the matmul.
        scale, folded = task.worker.real("scale"), structure.per_word == 1
        self._scale = None if folded else scale
        self._slopes = PerRow(task, structure.real)
        self._queries = TransposedRows(panel, structure.head_size, packed=True)
        with when(panel.keys.some):
            self._queries.pack(
                lambda row: replace(panel.row("q", row), scale=scale if folded else None)
            )
            if structure.has("alibi_slopes"):
                for strip in panel.strips(panel.rows):
                    self._slopes[strip] = panel.gather("alibi_slopes", strip)
        if structure.has("bias"):
            self._prefetcher = BiasPrefetcher(panel, largest)
        if structure.hides_pairs:
            self._bias = Matrix.allocate(task, structure.real, keys, structure.lanes)

    def multiply(self, keys: Matrix, tile: Tile, queue: PrefetchQueue) -> None:
        """Drains `queue`, unless it has a bias to fetch."""
        panel = self.panel
        if panel.structure.has("bias"):
            self._prefetcher.plan(tile, self._queries.depth)
            queue = self._prefetcher.queue
        strips = panel.strip_count(tile.block)
        product = Product(panel.structure, tile.keys.count, self._queries.depth, strips, queue)
        product.assign(self.matrix, keys, self._queries[tile.block.start], self._scale)

    def finish(self, strip: Value, tile: Tile) -> Matrix:
        """Turn a strip's products into scores, in place. Only keys at its edges pay for masking."""
        panel, structure = self.panel, self.panel.structure
        column = self.matrix[0, strip - tile.block.start]
        always = structure.softcap or structure.has("alibi_slopes")
        if always or structure.hides_pairs:
            with when(always or tile.masked):
                score = self.of_strip(strip, tile)
                for rank in loop(0, tile.keys.count):
                    column.at(rank).store(score(rank).value)
        common = panel.seen_by_all(Range(strip, strip + structure.lanes))
        first, last = panel.first[strip], panel.last[strip]
        for edge in (Range(tile.keys.start, common.start), Range(common.stop, tile.keys.stop)):
            for j in loop(*edge.clip(tile.keys)):
                place, visible = (
                    column.at(j - tile.keys.start),
                    visibility.visible(j.to(I32), first, last),
                )
                place.store(where(visible, place.load(structure.lanes), -math.inf))
        return column

    def of_strip(self, strip: Value, tile: Tile) -> Callable[[Value], Score]:
        """Gives the strip's score for a key of the tile, by its rank, as if no edge hid it."""
        panel, structure = self.panel, self.panel.structure
        if structure.hides_pairs:
            with when(tile.masked):
                load_turned_bias(panel, strip, tile.keys, self._bias)
        slope = self._slopes[strip] if structure.has("alibi_slopes") else None
        rules = Rules(panel.task, panel.query[strip], slope)
        products = self.matrix[0, strip - tile.block.start]

        def score(rank: Value) -> Score:
            j, bias = (tile.keys.start + rank).to(I32), None
            if structure.hides_pairs:
                bias = self._bias.at(rank).load(structure.lanes)
                if isinstance(tile.masked, Value):
                    bias = where(tile.masked, bias, 0.0)
            return rules.apply(products.at(rank).load(structure.lanes), j, bias)

        return score
