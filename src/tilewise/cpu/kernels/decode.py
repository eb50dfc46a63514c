"""The kernel for a few rows, which reads each key and value once, in place.

The rows would not fill a vector, so the products run along the head and the softmax along the keys.
"""

import functools
import math

from tilewise.cpu.kernels.bias import load_bias
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.outputs import write_outputs
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.rows import blank
from tilewise.cpu.kernels.scores import Rules
from tilewise.cpu.kernels.stream import Stream
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.elementary import EXP_DEGREE, exp
from tilewise.cpu.simd.lanes import bitmask, lane_numbers, reduce, sum_each
from tilewise.cpu.simd.values import I32, U64, Value, constant, maximum, minimum, where
from tilewise.problem import softmax, visibility


def decode(worker: Worker) -> None:
    for task in worker.tasks():
        panel = Panel(task)
        stream = Stream(panel)
        rows = _RowSoftmax(panel, stream)
        for slot, tile in stream.tiles():
            with when(rows.load_bias(tile)):
                stream.multiply_keys(slot, tile.count)
                rows.update(slot, tile)
                stream.add_values(slot, tile.count, rows.rescale)
        deliver(panel, rows.fill, functools.partial(write_outputs, panel))


class _RowSoftmax:
    """The online softmax with keys along the lanes."""

    def __init__(self, panel: Panel, stream: Stream) -> None:
        self._panel, self._stream = panel, stream
        structure = self._structure = panel.structure
        task, real, lanes = panel.task, structure.real, structure.lanes
        self._bias = Matrix.allocate(task, real, stream.height, stream.tile)
        # A vector for each row. Each lane of `row_sum` sums its own keys.
        self._row_max, self._row_sum, self.rescale = (
            Matrix.allocate(task, real, stream.height, lanes) for _ in range(3)
        )
        for row in loop(0, stream.height):
            self.rescale.at(row).store(constant(structure.vector, 0.0))  # a group's spare rows too
            self._row_max.at(row).store(constant(structure.vector, -math.inf))
            self._row_sum.at(row).store(constant(structure.vector, 0.0))
        self._slopes = PerRow(task, real)
        if structure.has("alibi_slopes"):
            for strip in panel.strips(panel.rows):
                self._slopes[strip] = panel.gather("alibi_slopes", strip)

    def load_bias(self, tile: Range) -> Value | bool:
        """Returns whether any row may see any key of the tile."""
        if not self._structure.hides_pairs:
            return True
        lanes, seen = self._structure.lanes, Variable(0, U64)
        for row in loop(*self._panel.rows):
            load_bias(self._panel, row, tile, self._bias.at(row))
            for rank in loop(0, tile.count, lanes):
                seen.value |= bitmask(self._bias.at(row, rank).load(lanes) != -math.inf)
        return seen.value != 0

    def update(self, slot: Value, tile: Range) -> None:
        """Turn the products into weights, in place, with any scale of the values folded in."""
        structure, stream, lanes = self._structure, self._stream, self._structure.lanes
        with subroutine():
            for row in loop(*self._panel.rows):
                base, rescale = self._advance(row, self._apply_rules(row, slot, tile))
                total = Variable(self._row_sum.at(row).load(lanes) * rescale)
                for rank in loop(0, tile.count, lanes):
                    score = stream.scores.at(row, rank).load(lanes)
                    weight = exp(score - base, EXP_DEGREE[structure.dtype])
                    total.value += weight
                    if stream.values.scales is not None:
                        scales = (stream.values.scales + slot + rank).load(lanes)
                        weight = where(weight == 0.0, 0.0, weight * scales)
                    stream.set_weights(row, rank, weight)
                self._row_sum.at(row).store(total.value)
                self.rescale.at(row).store(rescale)
            if structure.hides_pairs:
                self._hide_unseen(slot, tile)

    def fill(self, strip: Value, partial: Partial) -> None:
        structure, lanes = self._structure, self._structure.lanes
        partial.row_max[0] = partial.row_sum[0] = constant(structure.vector, 0.0)
        for lane in loop(0, self._panel.rows_of(strip)):
            row = strip + lane
            partial.row_max[lane] = self._row_max.at(row).load()
            partial.row_sum[lane] = sum_each([self._row_sum.at(row).load(lanes)])[0]
            for column in loop(0, structure.value_size, lanes):
                partial.sums.at(lane, column).store(self._stream.out.at(row, column).load(lanes))

    def _advance(self, row: Value, tops: Value) -> tuple[Value, Value]:
        """(base, rescale). Few tiles raise a row's maximum, and the others skip the reduction."""
        place, lanes = self._row_max.at(row), self._structure.lanes
        before = place.load(lanes)
        base, rescale = Variable(before), Variable(constant(before.type, 1.0))
        with when(bitmask((tops > before) | (before == -math.inf)) != 0):
            row_max, base.value, rescale.value = softmax.advance(
                before, reduce(tops, maximum), maximum, where, exp
            )
            place.store(row_max)
        return base.value, rescale.value

    def _apply_rules(self, row: Value, slot: Value, tile: Range) -> Value:
        """Returns each lane's largest score."""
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
        return top.value

    def _hide_unseen(self, slot: Value, tile: Range) -> None:
        """Blank each value that no row sees, since 0 * NaN is NaN."""
        panel, lanes = self._panel, self._structure.lanes
        for rank in loop(0, tile.count, lanes):
            j = lane_numbers(I32, lanes) + (tile.start + rank).to(I32)
            seen = Variable(j >= tile.stop.to(I32))
            for row in loop(*panel.rows):
                inside = visibility.visible(j, panel.first.pointer[row], panel.last.pointer[row])
                seen.value |= inside & (self._bias.at(row, rank).load(lanes) != -math.inf)
            addresses = self._stream.values.addresses + slot + rank
            addresses.store(where(seen.value, addresses.load(lanes), blank()))
