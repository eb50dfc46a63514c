"""The tangent of the forward pass, from the rows' statistics that the forward pass has saved.

With tS for the tangent of the scores, that of the lse is the row sum of P * tS, and that of the
output is (P * tS) V + P tV - t_lse * O. Subtracting a number from all of a row's tS changes only
the rounding of that, and "t_row_max" may give such a number.
"""

from tilewise.cpu.kernels import sweep
from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.dual_products import DualDotProducts, DualKeys, DualWeightedSums
from tilewise.cpu.kernels.dual_rules import DualRules
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.prefetch import ChunkPrefetcher
from tilewise.cpu.kernels.softmax_tangent import SoftmaxTangent
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.simd.control import when


def forward_tangent(worker: Worker) -> None:
    """An input that has no tangent traces no product for one."""
    chunk_size, tile_size = worker.structure.chunk, worker.structure.tile
    for task in worker.tasks():
        panel = Panel(task)
        q = DualDotProducts(panel, "q", tile_size, worker.real("scale"))
        k = DualKeys(panel, "k", chunk_size, along=True)
        v = DualKeys(panel, "v", chunk_size, across=True)
        rules = DualRules(panel, chunk_size, tile_size)
        dropout = Dropout(panel, chunk_size)
        softmax = SoftmaxTangent(panel, rules, dropout, tile_size)
        t_out = DualWeightedSums(panel, "out")
        prefetcher = ChunkPrefetcher(panel, chunk_size, inputs=("q",), outputs=("unrounded",))

        for chunk in sweep.chunks(rules.mask):
            with when(chunk.keys.some):
                k.pack(chunk)
                v.pack(chunk)
                dropout.enter(chunk)
                prefetcher.plan(chunk)
                for tile in sweep.tiles(rules.mask, chunk, tile_size):
                    prefetch = rules.prefetch(tile) or prefetcher.queue
                    products = q.multiply(k, tile, prefetch)  # S and tS
                    weights = softmax.weigh(products, tile)  # P and P * tS
                    t_out.accumulate(weights, v, tile, prefetcher.queue)  # (P * tS) V + P tV

        softmax.write(t_out)
