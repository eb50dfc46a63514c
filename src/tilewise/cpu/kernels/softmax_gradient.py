"""The gradient of a tile's scores: dS = P * (dP - delta), with dP = V dO^T, delta = dO . O."""

from collections.abc import Callable, Iterator
from functools import partial

from tilewise.cpu.kernels import dual
from tilewise.cpu.kernels.dual import Dual
from tilewise.cpu.kernels.dual_products import DualFactors, DualTile
from tilewise.cpu.kernels.factors import word_ranks
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.products import allocate_tile
from tilewise.cpu.kernels.rule_gradients import RuleGradients, ThroughRules
from tilewise.cpu.kernels.saved_softmax import SavedSoftmax, dot_rows
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.kernels.weight_rows import dot_weights
from tilewise.cpu.simd.control import loop, subroutine
from tilewise.cpu.simd.values import Value, round_up, where
from tilewise.rules.graph import SCORE


class SoftmaxGradient:
    def __init__(
        self, panel: Panel, softmax: SavedSoftmax, d_arrays: RuleGradients, largest: int
    ) -> None:
        self._panel, self._softmax, self._d_arrays = panel, softmax, d_arrays
        structure, self._largest = panel.structure, largest
        self._delta, self._sole_gradient = (
            Dual.of(structure, "unrounded", lambda _: PerRow(panel.task, structure.real))
            for _ in range(2)
        )
        with subroutine():
            for strip in panel.strips(panel.rows):
                self._prepare(strip)
        self.needs_d_weights = structure.has("d_q") or structure.has("d_k") or d_arrays.wanted

    def differentiate(
        self, products: DualTile, d_weights: DualTile | None, tile: Tile
    ) -> tuple[DualFactors, DualFactors]:
        """(P after dropout, the gradient of q . k), in the place of the arguments if they fit."""
        panel, structure, largest = self._panel, self._panel.structure, self._largest
        d_weights = d_weights or DualTile(allocate_tile(panel, largest))
        factors = partial(DualFactors, panel, largest=largest, has_tangent=structure.has_tangents)
        weights = factors(products, along_rows=True)
        d_products = factors(d_weights, along_keys=True, along_rows=True)
        with subroutine():
            for strip in panel.strips(tile.block):
                lane = strip - tile.block.start
                with self._d_arrays.of_strip(strip, tile) as through_rules:
                    for interior, words in self._loops(strip, tile):
                        step = self._of_strip(products, d_weights, strip, tile, interior)
                        for ranks in words:
                            results = [step(rank, through_rules) for rank in ranks]
                            weights.store(ranks[0], lane, [weight for weight, _ in results])
                            d_products.store(ranks[0], lane, [d_score for _, d_score in results])
        return weights, d_products

    def _loops(self, strip: Value, tile: Tile) -> Iterator[tuple[bool, Iterator[list[Value]]]]:
        """(whether they are `SavedSoftmax.interior`, a loop over ranks), to cover the tile's keys.

        The ranks must rise, because pairs of bfloat16 are stored over the rows of earlier keys.
        Beside a rule or a tangent, the tests cost too little to repay compiling a second loop.
        """
        structure = self._panel.structure
        ranks = partial(word_ranks, structure, tile)
        if structure.composed.final(masked=False) is not SCORE or structure.has_tangents:
            yield False, ranks()
            return
        interior = self._softmax.interior(strip, tile)
        start, stop = (where(interior.some, rank, 0) for rank in interior)
        end = round_up(tile.keys.count, structure.unit.height)
        for edge in loop(0, 2):  # so that both edges share their code
            yield False, ranks(where(edge == 0, 0, stop), where(edge == 0, start, end))
            yield True, ranks(start, where(edge == 0, stop, start))

    def _of_strip(
        self, products: DualTile, d_weights: DualTile, strip: Value, tile: Tile, interior: bool
    ) -> Callable[[Value, ThroughRules], tuple[Dual[Value], Dual[Value]]]:
        """Gives a key's (weight after dropout, gradient of q . k), by its rank in the tile."""
        pairs_of = self._softmax.of_strip(products, strip, tile, interior)
        delta, sole = (x.map(lambda rows: rows[strip]) for x in (self._delta, self._sole_gradient))
        scale, lanes = self._panel.task.worker.real("scale"), self._panel.structure.lanes

        def step(rank: Value, through_rules: ThroughRules) -> tuple[Dual[Value], Dual[Value]]:
            live, weight, drop, extras = pairs_of(rank)
            d_weight = drop(d_weights.load(rank, strip - tile.block.start, lanes))
            centred = d_weight - delta
            centred = centred if interior else dual.where(weight.primal == 1.0, sole, centred)
            d_score = dual.where(live, weight * centred)
            return drop(weight), through_rules(rank, d_score, live, extras) * scale

        return step

    def _prepare(self, strip: Value) -> None:
        panel, structure = self._panel, self._panel.structure
        d_out, out = (Dual.of(structure, name, str) for name in ("d_out", "unrounded"))
        terms = [dot_rows(panel, strip, *names) for names in dual.product_rule(d_out, out)]
        if structure.has("v"):
            delta = Dual(dot_rows(panel, strip, d_out.primal, out.primal), dual.total(terms))
        else:
            delta = Dual(dot_weights(panel, strip), None)
        # For a key that has all the weight, dP is dO . O again, and only their roundings differ.
        sole = delta.map(lambda x: 0.0 * x)  # which keeps a NaN
        if structure.has("d_lse"):
            d_lse = Dual.of(structure, "d_lse", partial(panel.gather, strip=strip))
            delta, sole = delta - d_lse, sole + d_lse
        if structure.has("d_sinks"):
            d_sink = self._softmax.weigh_sink(strip, -delta)
            panel.scatter("d_sinks", strip, dual.result(structure, d_sink))
        for rows, x in zip((*self._delta, *self._sole_gradient), (*delta, *sole), strict=True):
            rows[strip] = x
