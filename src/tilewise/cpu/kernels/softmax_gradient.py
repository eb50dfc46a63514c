"""The gradient of a tile's scores: dS = P * (dP - delta), with dP = V dO^T, delta = dO . O."""

import math
from collections.abc import Callable

from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.factors import Factors, word_ranks
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.pack import Source
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.products import allocate_tile
from tilewise.cpu.kernels.rows import Row, blank, columns
from tilewise.cpu.kernels.rule_gradients import RuleGradients, ThroughRules
from tilewise.cpu.kernels.scores import TileRules
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import Variable, loop, subroutine
from tilewise.cpu.simd.elementary import EXP_DEGREE, exp, log
from tilewise.cpu.simd.lanes import lane_numbers, sum_each
from tilewise.cpu.simd.values import I32, Value, constant, fma, minimum, where
from tilewise.problem import softmax, visibility


class SoftmaxGradient:
    def __init__(
        self,
        panel: Panel,
        rules: TileRules,
        d_arrays: RuleGradients,
        dropout: Dropout,
        largest: int,
    ) -> None:
        self._panel, self._rules, self._d_arrays, self._dropout = panel, rules, d_arrays, dropout
        task, structure = panel.task, panel.structure
        # A row that saw nothing, or a lane that is no row, is marked by a base of +inf.
        self._base, self._factor, self._delta, self._sole_gradient = (
            PerRow(task, structure.real) for _ in range(4)
        )
        with subroutine():
            for strip in panel.strips(panel.rows):
                self._prepare(strip)
        self.needs_d_weights = structure.has("d_q") or structure.has("d_k") or d_arrays.wanted
        self._largest = largest

    def live_rows(self, name: str) -> Source:
        """The rows of an array, with zeros for a row that saw nothing, which may hold anything."""

        def source(row: Value) -> Row:
            stored, empty = self._panel.row(name, row), self._base.of(row) == math.inf
            return Row(stored.array, where(empty, blank(), stored.address))

        return source

    def differentiate(
        self, products: Matrix, d_weights: Matrix | None, tile: Tile
    ) -> tuple[Factors, Factors]:
        """(P after dropout, the gradient of q . k), in the place of the arguments if they fit."""
        panel, structure, largest = self._panel, self._panel.structure, self._largest
        d_weights = d_weights or allocate_tile(panel, largest)
        weights = Factors(panel, products, largest, along_rows=True)
        d_products = Factors(panel, d_weights, largest, along_keys=True, along_rows=True)
        with subroutine():
            for strip in panel.strips(tile.block):
                lane = strip - tile.block.start
                step = self._of_strip(products[0, lane], d_weights[0, lane], strip, tile)
                with self._d_arrays.of_strip(strip, tile) as through_rules:
                    for ranks in word_ranks(structure, tile):
                        results = [step(rank, through_rules) for rank in ranks]
                        weights.store(ranks[0], lane, [weight for weight, _ in results])
                        d_products.store(ranks[0], lane, [d_product for _, d_product in results])
        return weights, d_products

    def _of_strip(
        self, products: Matrix, d_weights: Matrix, strip: Value, tile: Tile
    ) -> Callable[[Value, ThroughRules], tuple[Value, Value]]:
        """Gives a key's (weight after dropout, gradient of q . k), by its rank in the tile."""
        panel, structure = self._panel, self._panel.structure
        score_of = self._rules.of_strip(products, strip, tile)
        drop = self._dropout.of_strip(strip, tile)
        base, factor, delta = self._base[strip], self._factor[strip], self._delta[strip]
        sole = self._sole_gradient[strip]
        scale, gain = (panel.task.worker.real(name) for name in ("scale", "dropout_gain"))
        first, last = panel.first[strip], minimum(panel.last[strip], tile.keys.stop.to(I32))
        last = where(base == math.inf, first, last)
        shown = None
        if tile.masked is not False:
            shown = self._rules.mask.visible(tile.block, strip, tile.slot, tile.masked)

        def step(rank: Value, through_rules: ThroughRules) -> tuple[Value, Value]:
            score, *extras = score_of(rank)
            live = visibility.visible((tile.keys.start + rank).to(I32), first, last)
            live &= score != -math.inf
            if shown is not None:
                live &= shown(rank)
            weight = exp(score - base, EXP_DEGREE[structure.dtype]) * factor
            weight = kept = where(live, weight, 0.0)
            d_weight = d_weights.at(rank).load(structure.lanes)
            if self._dropout.active:
                keep = drop(rank, gain.spread(structure.lanes))
                kept, d_weight = weight * keep, d_weight * keep
            d_score = where(live, weight * where(weight == 1.0, sole, d_weight - delta), 0.0)
            return kept, through_rules(rank, d_score, live, extras) * scale

        return step

    def _prepare(self, strip: Value) -> None:
        panel, structure = self._panel, self._panel.structure
        row_max, row_sum = panel.gather("row_max", strip), panel.gather("row_sum", strip)
        factor, _ = softmax.normalise(row_max, row_sum, where, log)
        self._dot_rows(self._delta, strip, "d_out", "unrounded")
        delta = self._delta[strip]
        # For a key that has all the weight, dP is dO . O again, and only their roundings differ.
        self._sole_gradient[strip] = 0.0 * delta  # which keeps a NaN
        if structure.has("d_lse"):
            d_lse = panel.gather("d_lse", strip)
            delta -= d_lse
            self._sole_gradient[strip] += d_lse
        empty = row_sum == 0.0
        if structure.has("d_sinks"):
            weight = exp(panel.gather("sinks", strip) - row_max) * factor
            panel.scatter("d_sinks", strip, where(empty, 0.0, -weight * delta))
        if structure.has("sinks") and structure.hides_pairs:
            # Here the sum does not show an empty row. But a bad query that saw a key spoils it.
            self._dot_rows(self._base, strip, "q", None)
            empty |= (self._base[strip] != self._base[strip]) & (row_sum == row_sum)
        spare = lane_numbers(I32, structure.lanes) >= panel.rows_of(strip).to(I32)
        overflowed = row_max == math.inf  # its output was NaN, and so must its gradients be
        self._base[strip] = where(empty | spare, math.inf, where(overflowed, math.nan, row_max))
        self._factor[strip], self._delta[strip] = factor, delta

    def _dot_rows(self, to: PerRow, strip: Value, left: str, right: str | None) -> None:
        """With None for `right`, against zeros: 0 for a finite row, and else NaN."""
        panel, structure = self._panel, self._panel.structure
        for row in loop(strip, strip + structure.lanes):
            a = panel.row(left, row)
            b = Row(a.array, blank()) if right is None else panel.row(right, row)
            total = Variable(constant(structure.vector, 0.0))
            for column, count in columns(structure.size_of(left), structure.lanes, unroll=4):
                total.value = fma(a.load(column, count), b.load(column, count), total.value)
            to.pointer[row] = sum_each([total.value])[0]
