"""The rules on dual numbers: each result's tangent is derived from its graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewise.cpu.kernels.dual import Dual, total
from tilewise.cpu.kernels.dual_products import DualTile
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.scores import TileRules
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.values import Value
from tilewise.rules import derivative, graph
from tilewise.rules.derivative import ONE, ZERO
from tilewise.rules.graph import SCORE, Node


class _Tangent(NamedTuple):
    """A node's tangent is `slope` times that of q . k, plus `shift`."""

    slope: Node
    shift: Node  # reads the arrays' tangents where the node reads the arrays

    @staticmethod
    def of(structure: Structure, node: Node) -> "_Tangent":
        moves = structure.has("t_q") or structure.has("t_k")
        reads = [x for x in derivative.leaves(node)[1:] if structure.has(f"t_{x.key}")]
        tangents = {x: graph.read(f"t_{x.key}", x.type, *x.args) for x in reads}
        slope = derivative.gradients(node, wrt=[SCORE])[SCORE] if moves else ZERO
        return _Tangent(slope, derivative.tangent(node, tangents))


class DualRules(TileRules):
    def __init__(
        self, panel: Panel, chunk_size: int, tile_size: int, extras: Sequence[Node] = ()
    ) -> None:
        structure = panel.structure
        self._tangents = [_Tangent.of(structure, x) for x in (structure.composed.score, *extras)]
        self._parts = [x for tangent in self._tangents for x in tangent if x not in (ZERO, ONE)]
        self.score_has_tangent = self._tangents[0] != (ZERO, ZERO)
        super().__init__(panel, chunk_size, tile_size, [*extras, *self._parts])

    def duals_of_strip(
        self, products: DualTile, strip: Value, tile: Tile
    ) -> Callable[[Value], list[Dual[Value]]]:
        """Gives the score and the extras for the tile's key of some rank, as if it were visible."""
        lane, lanes = strip - tile.block.start, self._panel.structure.lanes
        primals_of = self.of_strip(products.primal[0, lane], strip, tile)

        def evaluate(rank: Value) -> list[Dual[Value]]:
            results, t_product = primals_of(rank), products.load(rank, lane, lanes).tangent
            parts = dict(zip(self._parts, results[len(self._tangents) :], strict=True))

            def tangent(slope: Node, shift: Node) -> Value | None:
                if slope is ZERO or t_product is None:
                    return parts.get(shift)
                moved = t_product if slope is ONE else t_product * parts[slope]
                return total([moved, parts.get(shift)])

            return [Dual(x, tangent(*t)) for x, t in zip(results, self._tangents, strict=False)]

        return evaluate
