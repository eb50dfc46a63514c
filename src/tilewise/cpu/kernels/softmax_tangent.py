"""The softmax's part in the tangent of the forward pass: P * tS, its row sums, and the results."""

from tilewise.cpu.kernels import dual
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.dual import Dual
from tilewise.cpu.kernels.dual_products import DualFactors, DualTile, DualWeightedSums
from tilewise.cpu.kernels.dual_rules import DualRules
from tilewise.cpu.kernels.factors import word_ranks
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.rows import columns
from tilewise.cpu.kernels.saved_softmax import SavedSoftmax
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import Variable, loop, subroutine
from tilewise.cpu.simd.values import Value, constant, fma, where


class SoftmaxTangent:
    def __init__(self, panel: Panel, rules: DualRules, dropout: Dropout, largest: int) -> None:
        self._panel, self._rules, self._largest = panel, rules, largest
        self._softmax, structure = SavedSoftmax(panel, rules, dropout), panel.structure
        self._zeros = constant(structure.vector, 0.0)
        # Where one key has all the weight, (P * tS) V and t_lse * O differ only by their roundings.
        # Both are then multiplied by a `_spread` of 0, which keeps a NaN, and otherwise by 1.
        self._t_lse, self._spread = (PerRow(panel.task, structure.real) for _ in range(2))
        for strip in panel.strips(panel.rows):
            sole = panel.gather("row_sum", strip) == 1.0
            if structure.has("sinks"):
                sole &= panel.gather("row_max", strip) != panel.gather("sinks", strip)
            self._t_lse[strip], self._spread[strip] = self._zeros, where(sole, self._zeros, 1.0)

    def weigh(self, products: DualTile, tile: Tile) -> DualFactors:
        """P and P * tS after dropout, in the place of the products."""
        panel, structure = self._panel, self._panel.structure
        moves = self._rules.score_has_tangent or structure.has("t_row_max")
        weights = DualFactors(panel, products, self._largest, moves, along_keys=True)
        with subroutine():
            for strip in panel.strips(tile.block):
                pairs_of = self._softmax.of_strip(products, strip, tile)
                spread, total = self._spread[strip], Variable(self._zeros)
                for ranks in word_ranks(structure, tile):
                    kept = []
                    for pairs in map(pairs_of, ranks):
                        weight = pairs.weight
                        if weight.tangent is not None:
                            total.value += weight.tangent
                            weight = Dual(weight.primal, weight.tangent * spread)
                        kept.append(pairs.drop(weight))
                    weights.store(ranks[0], strip - tile.block.start, kept)
                self._t_lse[strip] += total.value
        return weights

    def write(self, sums: DualWeightedSums) -> None:
        """Split keys join as partial results do: with equal `row_max`, that is plain addition."""

        def fill(strip: Value, partial: Partial) -> None:
            partial.row_max.store(self._zeros)
            partial.row_sum.store(self._t_lse[strip])
            sums.copy(strip, partial.sums)

        deliver(self._panel, fill, self._finish)

    def _finish(self, strip: Value, partial: Partial) -> None:
        panel, structure, lanes = self._panel, self._panel.structure, self._panel.structure.lanes
        t_lse = partial.row_sum.load(lanes)
        self._t_lse[strip] = t_lse * self._spread[strip]
        centre = self._softmax.centre(strip)
        if structure.has("t_sinks") or (structure.has("sinks") and centre is not None):
            share = self._softmax.weigh_sink(strip, Dual(constant(structure.vector, 1.0)))
            t_lse += dual.result(structure, share)
            self._t_lse[strip] += dual.result(structure, share)
        panel.scatter("t_lse", strip, t_lse if centre is None else t_lse + centre)
        for lane in loop(0, panel.rows_of(strip)):
            out, factor = panel.row("unrounded", strip + lane), -self._t_lse.of(strip + lane)
            rows = [
                panel.row(x, strip + lane) for x in ("t_out", "t_unrounded") if structure.has(x)
            ]
            for column, count in columns(structure.value_size, lanes):
                x = fma(out.load(column, count), factor, partial.sums.at(lane, column).load(lanes))
                for row in rows:
                    row.store(column, x, count)
