"""From dot products to scores in the decode kernel, where keys lie along the lanes."""

import math

from tilewise.cpu.kernels.bias import load_bias
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.rows import blank
from tilewise.cpu.kernels.scores import Rules
from tilewise.cpu.kernels.stream import Stream
from tilewise.cpu.simd.control import Variable, loop
from tilewise.cpu.simd.lanes import bitmask, lane_numbers
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I32, U64, Value, constant, maximum, minimum, where
from tilewise.problem import visibility


class RowRules:
    def __init__(self, panel: Panel, stream: Stream) -> None:
        self._panel, self._stream = panel, stream
        task, structure = panel.task, panel.structure
        self._structure = structure
        self._bias = Matrix.allocate(task, structure.real, stream.height, stream.tile)
        self._slopes = PerRow(task, structure.real)
        if structure.has("alibi_slopes"):
            for strip in panel.strips(panel.rows):
                self._slopes[strip] = panel.gather("alibi_slopes", strip)

    def any_visible(self, tile: Range) -> Value | bool:
        """Whether any row may see any key of the tile."""
        if not self._structure.hides_pairs:
            return True
        lanes, seen = self._structure.lanes, Variable(0, U64)
        for row in loop(*self._panel.rows):
            load_bias(self._panel, row, tile, self._bias.at(row))
            for rank in loop(0, tile.count, lanes):
                seen.value |= bitmask(self._bias.at(row, rank).load(lanes) != -math.inf)
        return seen.value != 0

    def apply(self, row: Value, slot: Value, tile: Range) -> tuple[Pointer, Value]:
        """(a row's scores, in the place of its products; each lane's largest score)."""
        panel, structure, stream = self._panel, self._structure, self._stream
        lanes, scale = structure.lanes, panel.task.worker.real("scale")
        slope = self._slopes.of(row) if structure.has("alibi_slopes") else None
        rules = Rules(panel.task, panel.query.pointer[row], slope)
        first, last = panel.first.pointer[row], minimum(panel.last.of(row), tile.stop).to(I32)
        top = Variable(constant(structure.vector, -math.inf))
        for rank in loop(0, tile.count, lanes):
            j = lane_numbers(I32, lanes) + (tile.start + rank).to(I32)
            product = stream.scores.at(row, rank).load(lanes) * scale
            if stream.keys.scales is not None:
                product *= (stream.keys.scales + slot + rank).load(lanes)
            bias = self._bias.at(row, rank).load(lanes) if structure.hides_pairs else None
            score = rules.apply(product, j, bias).value
            score = where(visibility.visible(j, first, last), score, -math.inf)
            stream.scores.at(row, rank).store(score)
            top.value = maximum(top.value, score)
        return stream.scores.at(row), top.value

    def hide_unseen_values(self, slot: Value, tile: Range) -> None:
        """Blank each value that no row sees, since 0 * NaN is NaN."""
        if not self._structure.hides_pairs:
            return
        panel, lanes = self._panel, self._structure.lanes
        for rank in loop(0, tile.count, lanes):
            j = lane_numbers(I32, lanes) + (tile.start + rank).to(I32)
            seen = Variable(j >= tile.stop.to(I32))
            for row in loop(*panel.rows):
                inside = visibility.visible(j, panel.first.pointer[row], panel.last.pointer[row])
                seen.value |= inside & (self._bias.at(row, rank).load(lanes) != -math.inf)
            addresses = self._stream.values.addresses + slot + rank
            addresses.store(where(seen.value, addresses.load(lanes), blank()))
