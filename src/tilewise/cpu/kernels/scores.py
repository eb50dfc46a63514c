"""From dot products to scores. The forward and backward kernels share every step, so that the
backward pass rebuilds a score bit for bit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilewise.cpu.kernels.bias import load_transposed_bias
from tilewise.cpu.kernels.matmul import SLACK, Matrix
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.prefetch import BiasPrefetcher, PrefetchQueue
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.elementary import tanh
from tilewise.cpu.simd.values import I32, Value, ceil_div, maximum, minimum, round_up, where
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


class TileRules:
    """The rules for a tile that has a row for each key and a lane for each row of the block."""

    def __init__(self, panel: Panel, largest: int) -> None:
        self._panel, task, structure = panel, panel.task, panel.structure
        self._slopes = PerRow(task, structure.real)
        if structure.has("alibi_slopes"):
            for strip in panel.strips(panel.rows):
                self._slopes[strip] = panel.gather("alibi_slopes", strip)
        if structure.has("bias"):
            self._prefetcher = BiasPrefetcher(panel, largest)
        if structure.hides_pairs:
            keys = round_up(largest + SLACK, structure.lanes)
            self._bias = Matrix.allocate(task, structure.real, keys, structure.lanes)

    def prefetch(self, tile: Tile) -> PrefetchQueue | None:
        """What the rules will read for this tile, to be fetched during its first product."""
        structure = self._panel.structure
        if not structure.has("bias"):
            return None
        self._prefetcher.plan(tile, ceil_div(structure.head_size, structure.per_word))
        return self._prefetcher.queue

    def apply(self, products: Matrix, tile: Tile) -> Matrix:
        """Turn the products into scores, in place, with -inf for each hidden pair."""
        panel, structure = self._panel, self._panel.structure
        always = structure.softcap or structure.has("alibi_slopes")
        with subroutine():
            for strip in panel.strips(tile.block):
                column = products[0, strip - tile.block.start]
                if always or structure.hides_pairs:
                    with when(always or tile.masked):
                        score = self.of_strip(column, strip, tile)
                        for rank in loop(0, tile.keys.count):
                            column.at(rank).store(score(rank).value)
                self._mask_band(column, strip, tile)
        return products

    def _mask_band(self, column: Matrix, strip: Value, tile: Tile) -> None:
        """Only the keys at the edges of a strip's band pay for causal and window masking."""
        panel, lanes = self._panel, self._panel.structure.lanes
        common = panel.seen_by_all(Range(strip, strip + lanes))
        first, last = panel.first[strip], panel.last[strip]
        for edge in (Range(tile.keys.start, common.start), Range(common.stop, tile.keys.stop)):
            for j in loop(*edge.clip(tile.keys)):
                place = column.at(j - tile.keys.start)
                visible = visibility.visible(j.to(I32), first, last)
                place.store(where(visible, place.load(lanes), -math.inf))

    def of_strip(self, products: Matrix, strip: Value, tile: Tile) -> Callable[[Value], Score]:
        """Gives the strip's score for a key of the tile, by its rank, as if no edge hid it."""
        panel, structure = self._panel, self._panel.structure
        if structure.hides_pairs:
            with when(tile.masked):
                load_transposed_bias(panel, strip, tile.keys, self._bias)
        slope = self._slopes[strip] if structure.has("alibi_slopes") else None
        rules = Rules(panel.task, panel.query[strip], slope)

        def score(rank: Value) -> Score:
            j, bias = (tile.keys.start + rank).to(I32), None
            if structure.hides_pairs:
                bias = self._bias.at(rank).load(structure.lanes)
                if isinstance(tile.masked, Value):
                    bias = where(tile.masked, bias, 0.0)
            return rules.apply(products.at(rank).load(structure.lanes), j, bias)

        return score
