"""From dot products to scores, for a tile that has a row for each key and a lane for each row.

The forward and backward kernels share every step, so that a score is rebuilt bit for bit.
"""

import math
from collections.abc import Callable, Sequence

from tilewise.cpu.kernels import faults
from tilewise.cpu.kernels.block_mask import BlockMask
from tilewise.cpu.kernels.dense_terms import DenseTerms
from tilewise.cpu.kernels.hoisting import Hoisted, frontier, is_per_row
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.prefetch import PrefetchQueue
from tilewise.cpu.kernels.rule import Renderer
from tilewise.cpu.kernels.rule_inputs import KEY_INPUTS, key_inputs
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.tile_search import bounded_roots
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I32, Value, where
from tilewise.problem import visibility
from tilewise.rules.graph import SCORE, Node


class TileRules:
    """Softcap, ALiBi, the bias, the mask and the user's rules, as one graph."""

    def __init__(
        self, panel: Panel, chunk_size: int, tile_size: int, extras: Sequence[Node] | None = None
    ) -> None:
        """`of_strip` gives the `extras` beside each score. By default they are its faults."""
        self._panel, structure, composed = panel, panel.structure, panel.structure.composed
        extras = faults.fault_codes(structure, by_score=True) if extras is None else extras
        self._roots = [composed.final(masked=False), *extras]
        masks = [] if composed.mask is None else [composed.mask]
        hoisted = Hoisted(panel, self._roots + masks, chunk_size, bounded_roots(structure.rules))
        self.hoisted, self.mask = hoisted, BlockMask(hoisted)
        self._leaves = frontier(self._roots, hoisted.holds)
        dense = [x for x in self._leaves if x in hoisted.diagonals or x in hoisted.dense]
        self._terms = DenseTerms(hoisted, dense, tile_size)

    def prefetch(self, tile: Tile) -> PrefetchQueue | None:
        """What the rules will read for this tile, to be fetched during its first product."""
        return self._terms.prefetch(tile)

    def apply(self, products: Matrix, tile: Tile) -> Matrix:
        """Turn the products into scores, in place, with -inf for each hidden pair."""
        panel = self._panel
        with subroutine():
            for strip in panel.strips(tile.block):
                column = products[0, strip - tile.block.start]
                if self._roots != [SCORE]:
                    self._transform(column, strip, tile)
                if isinstance(tile.masked, Value):
                    with when(tile.masked):
                        self._mask(column, strip, tile)
                with when(~tile.masked if isinstance(tile.masked, Value) else True):
                    self._mask_band(column, strip, tile)
        return products

    def check(self, chunk: Chunk) -> None:
        """After a chunk's tiles, report an operation that has failed for a pair that counts."""
        keys = Range(chunk.origin, chunk.origin + self.hoisted.chunk_size).clip(self._panel.keys)
        faults.check(self.hoisted, keys)

    def of_strip(
        self, products: Matrix, strip: Value, tile: Tile
    ) -> Callable[[Value], list[Value]]:
        """Gives the score and the extras for the tile's key of some rank, as if it were visible."""
        panel, hoisted, lanes = self._panel, self.hoisted, self._panel.structure.lanes
        terms = self._terms.of_strip(strip, tile)
        of_rows = {x: hoisted.of_row(x, strip, lanes) for x in self._leaves if is_per_row(x)}
        of_keys = [x for x in self._leaves if x in hoisted.keys]
        given = *self._leaves, *KEY_INPUTS, SCORE
        renderer = Renderer(panel.task, self._roots, given, hoisted.suspect)

        def evaluate(rank: Value) -> list[Value]:
            known = {x: hoisted.keys[x].load(tile.slot + rank) for x in of_keys}
            known |= {SCORE: products.at(rank).load(lanes), **of_rows, **terms(rank)}
            return renderer.evaluate({**known, **key_inputs(panel, tile.keys.start + rank)}, lanes)

        return evaluate

    def _transform(self, column: Matrix, strip: Value, tile: Tile) -> None:
        panel, evaluate = self._panel, self.of_strip(column, strip, tile)
        for rank in loop(0, tile.keys.count):
            score, *codes = evaluate(rank)
            column.at(rank).store(score)
            if codes:
                j = (tile.keys.start + rank).to(I32)
                faults.report(
                    panel.task, codes, visibility.visible(j, panel.first[strip], panel.last[strip])
                )

    def _mask(self, column: Matrix, strip: Value, tile: Tile) -> None:
        visible = self.mask.visible(tile.block, strip, tile.slot)
        for rank in loop(0, tile.keys.count):
            _hide(column.at(rank), visible(rank))

    def _mask_band(self, column: Matrix, strip: Value, tile: Tile) -> None:
        """Only the keys at the edges of a strip's band pay for causal and window masking."""
        panel, lanes = self._panel, self._panel.structure.lanes
        common = panel.seen_by_all(Range(strip, strip + lanes))
        first, last = panel.first[strip], panel.last[strip]
        for edge in (Range(tile.keys.start, common.start), Range(common.stop, tile.keys.stop)):
            for j in loop(*edge.clip(tile.keys)):
                visible = visibility.visible(j.to(I32), first, last)
                _hide(column.at(j - tile.keys.start), visible)


def _hide(scores: Pointer, visible: Value) -> None:
    """LLVM would turn a plain load, choice and store into a masked store, which is slow on AMD."""
    scores.store(where(visible, scores.load(visible.type.lanes, volatile=True), -math.inf))
