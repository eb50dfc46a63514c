"""The dropout pattern of a tile."""

from collections.abc import Callable

from tilewise.cpu.kernels.key_list import key_at
from tilewise.cpu.kernels.matmul import SLACK
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.simd.control import loop
from tilewise.cpu.simd.lanes import lane_numbers
from tilewise.cpu.simd.values import U32, Value, where
from tilewise.problem import dropout


class Dropout:
    """Hashes each row once a task and each key once a chunk. Without a seed it traces nothing."""

    def __init__(self, panel: Panel, chunk_size: int) -> None:
        self._task = task = panel.task
        self.active = task.structure.has("seed")
        if not self.active:
            return
        self._rows = PerRow(task, U32), PerRow(task, U32)
        self._columns = task.worker.allocate(U32, chunk_size + SLACK + task.structure.lanes)
        seed = task["seed"].pointer().load()
        low, high = seed.to(U32), (seed >> 32).to(U32)
        apart = (1 - task.worker.constants.broadcast_dropout).to(U32)  # 0 if all share a pattern
        for strip in panel.strips(panel.rows):
            p = panel.query[strip].to(U32) + task.sequence.q_offset.to(U32)
            sequence, head = task.item.sequence.to(U32) * apart, panel.head[strip].to(U32) * apart
            key = dropout.row_key(low, high, sequence, head, p, dropout.mix)
            self._rows[0][strip], self._rows[1][strip] = key

    def enter(self, chunk: Chunk) -> None:
        if self.active:
            lanes = self._task.structure.lanes
            for slot in loop(*chunk.slots, lanes):
                self._columns[slot] = self._hash(key_at(self._task, chunk.origin + slot, lanes))

    def of_strip(self, strip: Value, tile: Tile) -> Callable[[Value, Value], Value]:
        """Gives a vector with its dropped lanes at 0, for a key of the tile by its rank."""
        if not self.active:
            return lambda rank, x: x
        first, second = (part[strip] for part in self._rows)
        columns = self._columns + tile.slot
        threshold = self._threshold
        return lambda rank, x: where(dropout.keeps(first, second, columns[rank], threshold), x, 0.0)

    def of_row(self, row: Value) -> Callable[[Value, Value], Value]:
        """The same for a vector that runs along the rows of k, by the first of them."""
        if not self.active:
            return lambda key, x: x
        first, second = (part.of(row) for part in self._rows)
        threshold, steps = self._threshold, lane_numbers(U32, self._task.structure.lanes)
        return lambda key, x: where(
            dropout.keeps(first, second, self._hash(steps + key.to(U32)), threshold), x, 0.0
        )

    @property
    def _threshold(self) -> Value:
        threshold: Value = self._task.worker.constants.dropout_threshold.to(U32)
        return threshold

    def _hash(self, keys: Value) -> Value:
        """Of these rows of k."""
        t = keys.to(U32) + self._task.sequence.k_offset.to(U32)
        hashes: Value = dropout.column_key(t, dropout.mix)
        return hashes
