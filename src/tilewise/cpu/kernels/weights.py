"""The kernels for the weights: `forward` and `decode` without their products with the values.

The scores are computed once. They wait in the result's rows until each row's maximum is known.
"""

from tilewise.cpu.kernels import sweep
from tilewise.cpu.kernels.decode_scores import RowRules
from tilewise.cpu.kernels.pack import PackedKeys
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.partials import deliver
from tilewise.cpu.kernels.products import DotProducts
from tilewise.cpu.kernels.scores import TileRules
from tilewise.cpu.kernels.stream import Stream
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.kernels.weight_rows import TilePrefetcher, WeightRows
from tilewise.cpu.simd.control import loop, subroutine, when


def weights(worker: Worker) -> None:
    chunk_size, tile_size = worker.structure.chunk, worker.structure.tile
    for task in worker.tasks():
        panel = Panel(task)
        q = DotProducts(panel, "q", tile_size, worker.real("scale"))
        k = PackedKeys(panel, "k", chunk_size, along=True)
        rules = TileRules(panel, chunk_size, tile_size)
        rows = WeightRows(panel)
        prefetcher = TilePrefetcher(panel, rows.wide, tile_size)

        for chunk in sweep.chunks(rules.mask):
            with when(chunk.keys.some):
                k.pack(chunk)
                for tile in sweep.tiles(rules.mask, chunk, tile_size):
                    products = q.multiply(k, tile, rules.prefetch(tile) or prefetcher.plan(tile))
                    rows.store_tile(rules.apply(products, tile), tile)
            rules.check(chunk)
        deliver(panel, rows.collect, rows.softmax)


def decode_weights(worker: Worker) -> None:
    """For a few rows, with the keys read in place."""
    for task in worker.tasks():
        panel = Panel(task)
        stream = Stream(panel)
        rules = RowRules(panel, stream)
        rows = WeightRows(panel)
        for slot, keys in stream.tiles(rules.may_see):
            with when(rules.any_visible(keys)):
                stream.multiply_keys(slot, keys.count)
                with subroutine():
                    for row in loop(*panel.rows):
                        rows.store_row(row, *rules.apply(row, slot, keys), keys)
            rules.check(keys)
        deliver(panel, rows.collect, rows.softmax)
