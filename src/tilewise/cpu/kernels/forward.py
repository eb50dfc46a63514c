"""The forward kernel."""

import functools
import math

from tilewise.cpu.kernels import sweep
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.matmul import Matrix, Product
from tilewise.cpu.kernels.outputs import write_outputs
from tilewise.cpu.kernels.pack import PackedKeys, TransposedRows, transpose_matrix
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.prefetch import ChunkPrefetcher, PrefetchQueue
from tilewise.cpu.kernels.scores import TileScores
from tilewise.cpu.kernels.softmax import OnlineSoftmax
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.lanes import bitmask
from tilewise.cpu.simd.values import Value, ceil_div


def forward(worker: Worker) -> None:
    structure = worker.structure
    for task in worker.tasks():
        panel = Panel(task)
        keys = PackedKeys(panel, "k", structure.chunk, along=True)
        values = PackedKeys(panel, "v", structure.chunk, across=True)
        scores = TileScores(panel, structure.tile)
        softmax = OnlineSoftmax(panel)
        dropout = Dropout(panel, structure.chunk)
        out = _WeightedSums(panel, softmax)
        prefetcher = ChunkPrefetcher(panel, structure.chunk, inputs=("q",), outputs=("out",))

        for chunk in sweep.chunks(panel, structure.chunk):
            with when(chunk.keys.some):
                keys.pack(chunk)
                values.pack(chunk)
                dropout.enter(chunk)
                prefetcher.plan(chunk)
                for tile in sweep.tiles(panel, chunk, structure.tile):
                    scores.multiply(keys.along(tile), tile, prefetcher.queue)
                    weights = softmax.update(scores, dropout, tile)
                    out.add(values.across(tile), weights, tile, prefetcher.queue)

        deliver(panel, out.fill, functools.partial(write_outputs, panel))


class _WeightedSums:
    """out^T = out^T * rescale + V^T P."""

    def __init__(self, panel: Panel, softmax: OnlineSoftmax) -> None:
        self._panel, self._softmax = panel, softmax
        self._sums = TransposedRows(panel, panel.structure.value_size)

    def add(self, values: Matrix, weights: Matrix, tile: sweep.Tile, queue: PrefetchQueue) -> None:
        structure, block = self._panel.structure, tile.block
        depth = ceil_div(tile.keys.count, structure.per_word)
        strips = self._panel.strip_count(block)
        rescale = self._softmax.rescale.pointer + block.start
        product = Product(structure, structure.value_size, depth, strips, queue)
        product.add(self._sums[block.start], values.T, weights, rescale)

    def fill(self, strip: Value, partial: Partial) -> None:
        structure, row_max = self._panel.structure, self._softmax.row_max[strip]
        partial.row_max.store(row_max)
        partial.row_sum.store(self._softmax.row_sum[strip])
        with when(bitmask(row_max != -math.inf) == 0):  # no tile may have written these sums
            self._sums.clear(strip)
        transpose_matrix(
            structure, partial.sums, self._sums[strip], structure.value_size, structure.lanes
        )
