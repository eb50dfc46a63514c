"""The gradients of the weights and of q, k and v: their products, sums and way to their arrays."""

from tilewise.cpu.kernels.dual import Dual, result_terms
from tilewise.cpu.kernels.dual_products import (
    DualDotProducts,
    DualFactors,
    DualKeys,
    DualTile,
    DualWeightedSums,
)
from tilewise.cpu.kernels.key_list import key_at
from tilewise.cpu.kernels.matmul import SLACK, Matrix
from tilewise.cpu.kernels.ordering import Turn
from tilewise.cpu.kernels.pack import Source
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.partials import Partial, deliver
from tilewise.cpu.kernels.prefetch import PrefetchQueue
from tilewise.cpu.kernels.products import KeySums
from tilewise.cpu.kernels.rows import Row, blank, columns
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.kernels.weight_rows import TilePrefetcher, load_weight_gradients
from tilewise.cpu.simd.control import loop, subroutine, when
from tilewise.cpu.simd.values import Value, constant, minimum, where


class WeightGradient:
    """dP = V dO^T. A call without v returns the weights, so there dO is dP itself."""

    def __init__(self, panel: Panel, chunk_size: int, tile_size: int) -> None:
        self._panel, self._tile_size, self._given = panel, tile_size, not panel.structure.has("v")
        if self._given:
            self._prefetcher = TilePrefetcher(panel, "d_out", tile_size)
        else:
            self._v = DualKeys(panel, "v", chunk_size, along=True)
            self._d_out = DualDotProducts(panel, "d_out", tile_size)

    def enter(self, chunk: Chunk) -> None:
        if not self._given:
            self._v.pack(chunk)

    def prefetch(self, tile: Tile) -> PrefetchQueue | None:
        return self._prefetcher.plan(tile) if self._given else None

    def of_tile(self, tile: Tile, queue: PrefetchQueue) -> DualTile:
        if self._given:
            return DualTile(load_weight_gradients(self._panel, tile, self._tile_size))
        return self._d_out.multiply(self._v, tile, queue)


class QueryGradient:
    """dQ += dS K."""

    def __init__(self, panel: Panel) -> None:
        self._panel = panel
        self._sums = DualWeightedSums(panel, "d_q") if panel.structure.has("d_q") else None

    def accumulate(self, d_products: DualFactors, keys: DualKeys, tile: Tile) -> None:
        if self._sums:
            self._sums.accumulate(d_products, keys, tile)

    def write(self, d_slope: PerRow | None) -> None:
        """Split keys join as partial results do: with equal `row_max`, that is plain addition."""
        panel, structure, lanes = self._panel, self._panel.structure, self._panel.structure.lanes

        def fill(strip: Value, partial: Partial) -> None:
            partial.row_max.store(constant(structure.vector, 0.0))
            partial.row_sum.store(d_slope[strip] if d_slope else constant(structure.vector, 0.0))
            if self._sums:
                self._sums.copy(strip, partial.sums)

        def finish(strip: Value, partial: Partial) -> None:
            if structure.has("d_alibi_slopes"):
                panel.scatter("d_alibi_slopes", strip, partial.row_sum.load(lanes))
            if self._sums:
                for lane in loop(0, panel.rows_of(strip)):
                    row = panel.row("d_q", strip + lane)
                    for column, count in columns(structure.head_size, lanes):
                        row.store(column, partial.sums.at(lane, column).load(lanes), count)

        deliver(panel, fill, finish)


class KeyGradient:
    """dK += dS^T Q, or dV += P^T dO, for one chunk at a time."""

    def __init__(self, panel: Panel, name: str, rows: Dual[Source]) -> None:
        task, structure = panel.task, panel.structure
        self._panel, self._name, self._wanted = panel, name, structure.has(f"d_{name}")
        if not self._wanted:
            return
        self._size = size = structure.size_of(name)
        self._sums = Matrix.padded(task, structure.real, structure.backward_chunk + SLACK, size)
        self._products = rows.map(lambda source: KeySums(panel, source, size))

    def clear(self, chunk: Chunk, turn: Turn) -> None:
        if not self._wanted:
            return
        structure = self._panel.structure
        for slot in loop(0, self._count(chunk, turn)):
            for column, _ in columns(self._size, structure.lanes):
                self._sums.at(slot, column).store(constant(structure.vector, 0.0))

    def accumulate(self, factors: DualFactors, tile: Tile) -> None:
        if self._wanted:
            for x, product in result_terms(self._panel.structure, factors.tiles, self._products):
                product.add(self._sums[tile.slot, 0], x.along_rows, tile)

    def commit(self, chunk: Chunk, turn: Turn) -> None:
        """Add to the running total; the last panel to do so writes the gradient itself."""
        if not self._wanted:
            return
        task, lanes = self._panel.task, self._panel.structure.lanes
        totals, results = task[f"{self._name}_total"], task[f"d_{self._name}"]
        with subroutine():
            for slot in loop(0, self._count(chunk, turn)):
                key = key_at(task, chunk.origin + slot)
                total = Row(totals, totals.address(task.kv_head, key))
                result = Row(results, results.address(task.kv_head, key))
                before = Row(totals, where(turn.first, blank(), total.address))
                for destination, chosen in ((result, turn.last), (total, ~turn.last)):
                    with when(chosen):
                        for column, count in columns(self._size, lanes):
                            x = self._sums.at(slot, column).load(lanes) + before.load(column, count)
                            destination.store(column, x, count)

    def _count(self, chunk: Chunk, turn: Turn) -> Value:
        """A panel that sees none of a chunk's keys skips it, unless it starts or ends the sum."""
        task = self._panel.task
        if task.structure.selects:
            return chunk.keys.count
        keys = minimum(task.sequence.k_len - chunk.origin, task.structure.backward_chunk)
        return where(chunk.keys.some | turn.first | turn.last, keys, 0)
