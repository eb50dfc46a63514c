"""The online softmax with rows along the lanes, so that no step reduces across a vector."""

import functools
import math

from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.factors import store_along_keys
from tilewise.cpu.kernels.matmul import Matrix, word
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import Variable, loop, subroutine
from tilewise.cpu.simd.elementary import EXP_DEGREE, exp
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, constant, maximum, where
from tilewise.problem import softmax

MAXIMA = 4  # running maxima, to hide the latency of one


class OnlineSoftmax:
    def __init__(self, panel: Panel, dropout: Dropout) -> None:
        self._panel, self._dropout, structure = panel, dropout, panel.structure
        self.row_max, self.row_sum, self._rescale, self._base = (
            PerRow(panel.task, structure.real) for _ in range(4)
        )
        for strip in panel.strips(panel.rows):
            self.row_max[strip] = constant(structure.vector, -math.inf)
            self.row_sum[strip] = constant(structure.vector, 0.0)

    def update(self, scores: Matrix, tile: Tile) -> tuple[Matrix, Pointer]:
        """(the tile's weights, in the place of its scores; a factor for each row's earlier sums).

        A factor of -1 marks a row that has no earlier sums; see `Epilogue.rescale`.
        """
        structure = self._panel.structure
        with subroutine():
            for strip in self._panel.strips(tile.block):
                column = scores[0, strip - tile.block.start]
                for i in range(MAXIMA - 1):
                    column.at(tile.keys.count + i).store(constant(structure.vector, -math.inf))
                tile_max = self._maximum(column, tile.keys.count)
                before = self.row_max[strip]
                self.row_max[strip], base, rescale = softmax.advance(
                    before, tile_max, maximum, where, exp
                )
                self._rescale[strip] = where(before == -math.inf, -1.0, rescale)
                self._base[strip] = base
                self.row_sum[strip] *= rescale
            # In a loop of their own, the weights do not wait for the chain that gives their base.
            for strip in self._panel.strips(tile.block):
                column = scores[0, strip - tile.block.start]
                self.row_sum[strip] += self._weigh(column, self._base[strip], tile, strip)
        return scores.view(word(structure)), self._rescale.pointer + tile.block.start

    def _maximum(self, column: Matrix, count: Value) -> Value:
        structure = self._panel.structure
        maxima = [Variable(constant(structure.vector, -math.inf)) for _ in range(MAXIMA)]
        for rank in loop(0, count, MAXIMA):
            for i, top in enumerate(maxima):
                top.value = maximum(top.value, column[rank, 0].at(i).load(structure.lanes))
        return functools.reduce(maximum, [top.value for top in maxima])

    def _weigh(self, column: Matrix, base: Value, tile: Tile, strip: Value) -> Value:
        """Returns the weights' sum, from before dropout."""
        structure = self._panel.structure
        drop = self._dropout.of_strip(strip, tile)
        total = Variable(constant(structure.vector, 0.0))
        for rank in loop(0, tile.keys.count, 2):
            even, odd = (
                exp(column[rank, 0].at(i).load(structure.lanes) - base, EXP_DEGREE[structure.dtype])
                for i in range(2)
            )
            total.value += even + odd
            store_along_keys(structure, column, rank, [drop(rank, even), drop(rank + 1, odd)])
        return total.value
