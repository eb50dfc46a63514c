"""The kernel for a few rows, which reads each key and value once, in place.

The rows would not fill a vector, so the products run along the head and the softmax along the keys.
"""

import functools
import math

from tilewise.cpu.kernels.decode_scores import RowRules
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.outputs import write_outputs
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.stream import Stream
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.elementary import EXP_DEGREE, exp
from tilewise.cpu.simd.lanes import bitmask, reduce, sum_each
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, constant, maximum, where
from tilewise.problem import softmax


def decode(worker: Worker) -> None:
    for task in worker.tasks():
        panel = Panel(task)
        stream = Stream(panel)
        rules = RowRules(panel, stream)
        softmax = _RowSoftmax(panel, stream)
        for slot, keys in stream.tiles(rules.may_see):
            with when(rules.any_visible(keys)):
                stream.multiply_keys(slot, keys.count)  # Q K^T
                with subroutine():
                    for row in loop(*panel.rows):
                        scores, lane_max = rules.apply(row, slot, keys)
                        softmax.update(row, scores, lane_max, slot, keys)
                    rules.hide_unseen_values(slot, keys)
                stream.add_values(slot, keys.count, softmax.rescale)  # out = out * rescale + P V
            rules.check(keys)
        deliver(panel, softmax.fill, functools.partial(write_outputs, panel))


class _RowSoftmax:
    """The online softmax with keys along the lanes."""

    def __init__(self, panel: Panel, stream: Stream) -> None:
        self._panel, self._stream = panel, stream
        structure = self._structure = panel.structure
        task, real, lanes = panel.task, structure.real, structure.lanes
        # A vector for each row. Each lane of `row_sum` sums its own keys.
        self._row_max, self._row_sum, self.rescale = (
            Matrix.allocate(task, real, stream.height, lanes) for _ in range(3)
        )
        for row in loop(0, stream.height):
            self.rescale.at(row).store(constant(structure.vector, 0.0))  # a group's spare rows too
            self._row_max.at(row).store(constant(structure.vector, -math.inf))
            self._row_sum.at(row).store(constant(structure.vector, 0.0))

    def update(
        self, row: Value, scores: Pointer, lane_max: Value, slot: Value, keys: Range
    ) -> None:
        """Turn a row's scores into weights, in place, with any scale of the values folded in."""
        structure, stream, lanes = self._structure, self._stream, self._structure.lanes
        base, rescale = self._advance(row, lane_max)
        total = Variable(self._row_sum.at(row).load(lanes) * rescale)
        for rank in loop(0, keys.count, lanes):
            weight = exp((scores + rank).load(lanes) - base, EXP_DEGREE[structure.dtype])
            total.value += weight
            if stream.values.scales is not None:
                scales = (stream.values.scales + slot + rank).load(lanes)
                weight = where(weight == 0.0, 0.0, weight * scales)
            stream.set_weights(row, rank, weight)
        self._row_sum.at(row).store(total.value)
        self.rescale.at(row).store(rescale)

    def fill(self, strip: Value, partial: Partial) -> None:
        structure, lanes = self._structure, self._structure.lanes
        partial.row_max[0] = partial.row_sum[0] = constant(structure.vector, 0.0)
        for lane in loop(0, self._panel.rows_of(strip)):
            row = strip + lane
            partial.row_max[lane] = self._row_max.at(row).load()
            partial.row_sum[lane] = sum_each([self._row_sum.at(row).load(lanes)])[0]
            for column in loop(0, structure.value_size, lanes):
                partial.sums.at(lane, column).store(self._stream.out.at(row, column).load(lanes))

    def _advance(self, row: Value, lane_max: Value) -> tuple[Value, Value]:
        """(base, rescale). Few tiles raise a row's maximum, and the others skip the reduction."""
        place, lanes = self._row_max.at(row), self._structure.lanes
        before = place.load(lanes)
        base, rescale = Variable(before), Variable(constant(before.type, 1.0))
        with when(bitmask((lane_max > before) | (before == -math.inf)) != 0):
            row_max, base.value, rescale.value = softmax.advance(
                before, reduce(lane_max, maximum), maximum, where, exp
            )
            place.store(row_max)
        return base.value, rescale.value
