"""The weights P again, from the `row_max` and `row_sum` that the forward pass has saved."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tilewise.cpu.kernels import dual
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.dual import Dual
from tilewise.cpu.kernels.dual_products import DualTile
from tilewise.cpu.kernels.dual_rules import DualRules
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.pack import Source
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.rows import Row, blank, columns
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import Variable, loop, subroutine
from tilewise.cpu.simd.elementary import EXP_DEGREE, log
from tilewise.cpu.simd.lanes import any_lane, lane_numbers, sum_each
from tilewise.cpu.simd.values import I32, Value, constant, fma, maximum, minimum, round_up, where
from tilewise.problem import softmax, visibility


class Pairs(NamedTuple):
    """One key with the rows of a strip."""

    live: Value  # the lanes whose row sees the key
    weight: Dual[Value]  # before dropout, and 0 in the other lanes
    drop: Callable[[Dual[Value]], Dual[Value]]  # applies the dropout pattern and its gain
    extras: list[Dual[Value]]  # of the rules


class SavedSoftmax:
    def __init__(self, panel: Panel, rules: DualRules, dropout: Dropout) -> None:
        """A weight's tangent is P (tS - t_lse).

        The kernel that is to find t_lse gets P tS, or P (tS - t_row_max) if it has that estimate.
        """
        self._panel, self._rules, self._dropout = panel, rules, dropout
        task, structure = panel.task, panel.structure
        # A row that saw nothing, or a lane that is no row, is marked by a base of +inf.
        self._base, self._factor = (PerRow(task, structure.real) for _ in range(2))
        self._centre = "t_lse" if structure.has("d_out") else "t_row_max"
        with subroutine():
            for strip in panel.strips(panel.rows):
                self._prepare(strip)

    def interior(self, strip: Value, tile: Tile) -> Range:
        """The ranks of the keys that every lane sees and none gives all its weight, in whole words.

        It is for scores that no rule changes. These keys need no test, and most keys are such.
        """
        panel, structure = self._panel, self._panel.structure
        special = any_lane((self._base[strip] == math.inf) | (self._factor[strip] >= 1.0))
        keys = panel.seen_by_all(Range(strip, strip + structure.lanes)).clip(tile.keys)
        start = round_up(keys.start - tile.keys.start, structure.per_word)
        stop = (keys.stop - tile.keys.start) & -structure.per_word
        return Range(start, where(special | tile.masked, start, maximum(start, stop)))

    def of_strip(
        self, products: DualTile, strip: Value, tile: Tile, interior: bool = False
    ) -> Callable[[Value], Pairs]:
        """Gives the pairs of the tile's key of some rank. Past the tile's end, none is live."""
        panel, structure = self._panel, self._panel.structure
        score_of = self._rules.duals_of_strip(products, strip, tile)
        drop, gain = self._dropout.of_strip(strip, tile), panel.task.worker.real("dropout_gain")
        base, factor = Dual(self._base[strip], self.centre(strip)), self._factor[strip]
        first, last = panel.first[strip], minimum(panel.last[strip], tile.keys.stop.to(I32))
        last = where(base.primal == math.inf, first, last)
        shown = None
        if tile.masked is not False:
            shown = self._rules.mask.visible(tile.block, strip, tile.slot, tile.masked)

        def pairs(rank: Value) -> Pairs:
            score, *extras = score_of(rank)
            live = visibility.visible((tile.keys.start + rank).to(I32), first, last)
            live &= score.primal != -math.inf
            if shown is not None:
                live &= shown(rank)
            live = constant(live.type, True) if interior else live
            weight = dual.where(live, dual.exp(score - base, EXP_DEGREE[structure.dtype]) * factor)
            keep = drop(rank, gain.spread(structure.lanes)) if self._dropout.active else None
            return Pairs(live, weight, lambda x: x if keep is None else x * keep, extras)

        return pairs

    def weigh_sink(self, strip: Value, x: Dual[Value]) -> Dual[Value]:
        """`x` times the weight of the sink."""
        panel = self._panel
        sink = Dual.of(panel.structure, "sinks", partial(panel.gather, strip=strip))
        base = Dual(panel.gather("row_max", strip), self.centre(strip))
        weight = dual.exp(sink - base) * self._factor[strip]
        return dual.where(panel.gather("row_sum", strip) != 0.0, weight * x)

    def live_rows(self, name: str) -> Dual[Source]:
        """The rows of an array, with zeros for a row that saw nothing, which may hold anything."""

        def source(name: str, row: Value) -> Row:
            stored, empty = self._panel.row(name, row), self._base.of(row) == math.inf
            return Row(stored.array, where(empty, blank(), stored.address))

        return Dual.of(self._panel.structure, name, lambda name: partial(source, name))

    def centre(self, strip: Value) -> Value | None:
        """What is subtracted from the tangents of a strip's scores."""
        panel = self._panel
        return panel.gather(self._centre, strip) if panel.structure.has(self._centre) else None

    def _prepare(self, strip: Value) -> None:
        panel, structure = self._panel, self._panel.structure
        row_max, row_sum = panel.gather("row_max", strip), panel.gather("row_sum", strip)
        self._factor[strip], _ = softmax.normalise(row_max, row_sum, where, log)
        empty = row_sum == 0.0
        if structure.has("sinks") and structure.hides_pairs:
            # Here an empty row looks like one whose keys weigh next to nothing beside the sink.
            # It matters only if the query or its tangent is not finite, and has left no trace.
            sink_alone = (row_sum == 1.0) & (row_max == panel.gather("sinks", strip))
            probe = dot_rows(panel, strip, "q", None)
            if structure.has("t_q") and (t_lse := self.centre(strip)) is not None:
                probe += where(t_lse == t_lse, dot_rows(panel, strip, "t_q", None), 0.0)
            empty |= sink_alone & (probe != probe)
        spare = lane_numbers(I32, structure.lanes) >= panel.rows_of(strip).to(I32)
        overflowed = row_max == math.inf  # its output was NaN, and so must its derivatives be
        self._base[strip] = where(empty | spare, math.inf, where(overflowed, math.nan, row_max))


def dot_rows(panel: Panel, strip: Value, left: str, right: str | None) -> Value:
    """For a strip's rows of two arrays. None stands for zeros: 0 for a finite row, and else NaN."""
    structure = panel.structure
    totals = Matrix.allocate(panel.task, structure.real, structure.lanes, structure.lanes)
    for lane in loop(0, structure.lanes):
        a = panel.row(left, strip + lane)
        b = Row(a.array, blank()) if right is None else panel.row(right, strip + lane)
        total = Variable(constant(structure.vector, 0.0))
        for column, count in columns(structure.size_of(left), structure.lanes, unroll=4):
            total.value = fma(a.load(column, count), b.load(column, count), total.value)
        totals.at(lane).store(total.value)
    return sum_each([totals.at(lane).load(structure.lanes) for lane in range(structure.lanes)])
