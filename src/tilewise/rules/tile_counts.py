"""Counts the pairs and tiles that a `mask_mod` leaves visible, with NumPy.

The kernels find their tiles by themselves. This serves pictures and FlexAttention's block lists.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.rules import analysis, bounds, graph
from tilewise.rules.evaluate import evaluate, numpy_operations
from tilewise.rules.tables import tables_of
from tilewise.rules.trace import Traced

Counts = NDArray[np.int64]
Size = tuple[int, int]  # in queries and in keys

_PAIRS_AT_ONCE = 2**17  # so that each intermediate result stays in L2


class TileCounts(NamedTuple):
    """Two counts for each cell of the score matrix. A cell is a square of whole tiles."""

    tiles: Counts  # that hold a visible pair
    pairs: Counts  # that are visible


class Mask:
    """A traced `mask_mod` over `lengths` queries and keys."""

    def __init__(
        self, traced: Traced, lengths: Size, q_offset: int = 0, causal: bool = False
    ) -> None:
        self._rules, self._numbers = traced.rules, traced.numbers
        self._lengths, self._q_offset = lengths, q_offset
        self._allowed = graph.KV_IDX <= graph.Q_IDX if causal else None
        self.root = graph.all_of(self._allowed, traced.rules.mask if traced.rules else None)
        names = (array.name for array in traced.rules.arrays) if traced.rules else ()
        self._arrays = dict(zip(names, map(_on_host, traced.arrays), strict=True))
        # There is no q to set the precision, and float32 would merge the entries of a float64.
        wide = any(array.dtype == np.float64 for array in self._arrays.values())
        self._operations = numpy_operations("float64" if wide else "float32")
        self._test = bounds.tile_test(self.root)
        for table in tables_of(*self._test):
            self._arrays[table.name] = table.build(self._arrays[table.array], np)

    def count(self, b: int, h: int, tile: Size, doublings: int = 0) -> TileCounts:
        """A cell is `2**doublings` tiles wide. A square that bounds cannot decide is halved."""
        cell = [side << doublings for side in tile]
        shape = [-(-length // side) for length, side in zip(self._lengths, cell, strict=True)]
        totals = TileCounts(np.zeros(shape, np.int64), np.zeros(shape, np.int64))
        head, lengths = {graph.B: np.int64(b), graph.H: np.int64(h)}, np.c_[list(self._lengths)]
        first = np.indices(shape).reshape(2, -1) * np.c_[cell]  # of each square: a row, a column

        def count(first: Counts, tiles: Any, pairs: Any) -> None:
            for counts, more in zip(totals, (tiles, pairs), strict=True):
                np.add.at(counts, tuple(first // np.c_[cell]), more)

        for level in range(doublings, -1, -1):
            side = np.c_[list(tile)] << level
            size = np.minimum(side, lengths - first)
            some, every = self._bound(head, first, first + size - 1)
            tiles = -(-size[:, every] // np.c_[list(tile)])
            count(first[:, every], tiles.prod(0), size[:, every].prod(0))
            first = first[:, some & ~every]
            if level:
                quarters = np.indices((2, 2)).reshape(2, 4, 1) * (side[..., None] // 2)
                first = (first[:, None] + quarters).reshape(2, -1)
                first = first[:, (first < lengths).all(0)]
        for corners, pairs in self._scan(head, first, tile):
            count(corners, pairs > 0, pairs)
        return totals

    def _bound(self, head: Any, first: Counts, last: Counts) -> list[NDArray[np.bool_]]:
        ends = {
            bounds.Q_FIRST: first[0] + self._q_offset,
            bounds.Q_LAST: last[0] + self._q_offset,
            bounds.KV_FIRST: first[1],
            bounds.KV_LAST: last[1],
        }
        return [np.broadcast_to(x, first[0].shape) for x in self._evaluate(self._test, head | ends)]

    def _scan(self, head: Any, first: Counts, tile: Size) -> Iterator[tuple[Counts, Counts]]:
        """Yields batches of tiles, with the number of visible pairs in each."""
        fallible = self._rules.fallible if self._rules else ()
        failures = [graph.all_of(self._allowed, analysis.fails(node)) for node in fallible]
        step = max(_PAIRS_AT_ONCE // (tile[0] * tile[1]), 1)
        for start in range(0, first.shape[1], step):
            corners = first[:, start : start + step]
            rows = corners[0, :, None, None] + np.arange(min(tile[0], self._lengths[0]))[:, None]
            columns = corners[1, :, None, None] + np.arange(min(tile[1], self._lengths[1]))
            inside = (rows < self._lengths[0]) & (columns < self._lengths[1])
            pairs = {graph.Q_IDX: rows + self._q_offset, graph.KV_IDX: columns}
            visible, *failed = self._evaluate([self.root, *failures], head | pairs)
            for place, fails in enumerate(failed):
                if self._rules and fails.any() and (fails & inside).any():
                    raise self._rules.error(place)
            yield corners, np.count_nonzero(visible & inside, axis=(1, 2))

    def _evaluate(self, roots: Any, inputs: Any) -> list[Any]:
        return evaluate(roots, inputs, self._arrays, self._numbers, self._operations)


def _on_host(array: Any) -> NDArray[Any]:
    if hasattr(array, "detach"):  # a torch tensor, whose bfloat16 NumPy cannot read
        half = array.is_floating_point() and array.itemsize < 4
        array = (array.float() if half else array).numpy(force=True)
    return np.asarray(array)
