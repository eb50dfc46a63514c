"""The forward kernel: FlashAttention's online softmax, for a panel of rows at a time."""

import math
from functools import partial

from tilewise.cpu.kernels import sweep
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.latent import packed_keys_and_values
from tilewise.cpu.kernels.outputs import write_outputs
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.prefetch import ChunkPrefetcher
from tilewise.cpu.kernels.products import DotProducts, WeightedSums
from tilewise.cpu.kernels.scores import TileRules
from tilewise.cpu.kernels.softmax import OnlineSoftmax
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.lanes import bitmask
from tilewise.cpu.simd.values import Value


def forward(worker: Worker) -> None:
    chunk_size, tile_size = worker.structure.chunk, worker.structure.tile
    for task in worker.tasks():
        panel = Panel(task)
        q = DotProducts(panel, "q", tile_size, worker.real("scale"))
        k, v = packed_keys_and_values(panel, chunk_size)
        rules = TileRules(panel, chunk_size, tile_size)
        dropout = Dropout(panel, chunk_size)
        softmax = OnlineSoftmax(panel, dropout)
        out = WeightedSums(panel, "out")
        prefetcher = ChunkPrefetcher(panel, chunk_size, inputs=("q",), outputs=("out",))

        for chunk in sweep.chunks(rules.mask):
            with when(chunk.keys.some):
                k.pack(chunk)
                v.pack(chunk)
                dropout.enter(chunk)
                prefetcher.plan(chunk)
                for tile in sweep.tiles(rules.mask, chunk, tile_size):
                    products = q.multiply(k, tile, rules.prefetch(tile) or prefetcher.queue)
                    scores = rules.apply(products, tile)
                    weights, rescale = softmax.update(scores, tile)
                    out.accumulate(weights, v, tile, rescale, prefetcher.queue)
            rules.check(chunk)

        deliver(panel, partial(_collect, softmax, out), partial(write_outputs, panel))


def _collect(softmax: OnlineSoftmax, out: WeightedSums, strip: Value, result: Partial) -> None:
    row_max = softmax.row_max[strip]
    result.row_max.store(row_max)
    result.row_sum.store(softmax.row_sum[strip])
    with when(bitmask(row_max != -math.inf) == 0):  # no tile may have written these sums
        out.clear(strip)
    out.copy(strip, result.sums)
