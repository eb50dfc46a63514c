"""Which keys a rank needs from each other rank, and which of its queries see them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilewise.distributed import shards
from tilewise.problem import visibility
from tilewise.problem.call import Arrays
from tilewise.problem.sequences import Integers


class Rows(NamedTuple):
    """Consecutive positions of a sequence, and their rows in the array that holds them."""

    positions: range
    first: int

    @property
    def extent(self) -> tuple[int, int]:
        """The first row, and the number of rows."""
        return self.first, len(self.positions)

    def part(self, positions: range) -> "Rows":
        return Rows(positions, self.first + positions.start - self.positions.start)


class Piece(NamedTuple):
    """One kernel call. The queries lie in the rank's q, and the keys in a `Block`."""

    queries: Rows
    keys: Rows
    indices: Arrays


class Block(NamedTuple):
    """Consecutive keys that a rank's queries see, as rows of their owner's array."""

    keys: Rows
    pieces: list[Piece]


@dataclass(frozen=True)
class Pattern:
    """Which keys each query sees, over the whole sequence."""

    q_len: int
    k_len: int
    left: int
    right: int
    q_offset: int
    k_offset: int
    cu_seqlens: Integers | None = None

    def between(self, ranks: int, rank: int, owner: int, parcels: int = 1) -> list[list[Block]]:
        """The keys of `owner` that the queries of `rank` see, in parcels of equal length."""
        q_runs = shards.chunks(self.q_len, ranks, rank)
        seen = [x.keys for x in self.blocks(q_runs, shards.chunks(self.k_len, ranks, owner))]
        return [self._blocks(q_runs, parcel) for parcel in _cut(seen, parcels)]

    def blocks(self, q_runs: list[range], k_runs: list[range]) -> list[Block]:
        """A block for each run of keys that some of the queries see, cut down to the keys seen."""
        return self._blocks(q_runs, _end_to_end(k_runs))

    def _blocks(self, q_runs: list[range], k_runs: list[Rows]) -> list[Block]:
        shift, sizes = self.q_offset - self.k_offset, (self.q_len, self.k_len)
        lower, upper = visibility.band(shift, self.left, self.right, *sizes, min, max)
        blocks = []
        for held in k_runs:
            pairs = []
            for own in _end_to_end(q_runs):
                keys = self._reach(own.positions, lower, upper, held.positions)
                if queries := self._reach(keys, 1 - upper, 1 - lower, own.positions):
                    pairs.append((own.part(queries), keys))
            if pairs:
                seen = range(min(k.start for _, k in pairs), max(k.stop for _, k in pairs))
                pieces = [self.piece(queries, Rows(seen, 0).part(keys)) for queries, keys in pairs]
                blocks.append(Block(held.part(seen), pieces))
        return blocks

    def without_keys(self, q_runs: list[range]) -> list[Piece]:
        """Pieces that have no keys. Their results hold only the sinks, and start the sums."""
        return [self.piece(own, Rows(range(0), 0)) for own in _end_to_end(q_runs)]

    def piece(self, queries: Rows, keys: Rows) -> Piece:
        """Offsets keep every row at its position, so the rules apply as in a single call."""
        if self.cu_seqlens is None:
            offsets = self._offsets(queries.positions.start, keys.positions.start)
            return Piece(queries, keys, offsets)
        # Documents with no rows here are listed too, so that each keeps its index.
        cu, runs = self.cu_seqlens, (queries.positions, keys.positions)
        cu_q, cu_k = (np.clip(cu - run.start, 0, len(run)) for run in runs)
        q_offset, k_offset = (np.maximum(run.start - cu[:-1], 0) for run in runs)
        offsets = self._offsets(q_offset, k_offset)
        return Piece(queries, keys, offsets | {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k})

    def _offsets(self, q_offset: int | Integers, k_offset: int | Integers) -> Arrays:
        return {"q_offset": self.q_offset + q_offset, "k_offset": self.k_offset + k_offset}

    def _reach(self, sources: range, lower: int, upper: int, targets: range) -> range:
        """The `targets` within `lower` to `upper` of some source, in that source's document."""
        start, stop, cu = targets.start, targets.stop, self.cu_seqlens
        if cu is not None:
            sources = range(sources.start, min(sources.stop, int(cu[-1])))
        if not sources or lower >= upper:
            return range(0)
        if cu is not None:
            first, last = cu.searchsorted([sources[0], sources[-1]], side="right")
            start, stop = max(start, int(cu[first - 1])), min(stop, int(cu[last]))
        start, _ = visibility.span(sources[0], lower, upper, start, stop, min, max)
        _, stop = visibility.span(sources[-1], lower, upper, start, stop, min, max)
        return range(start, stop)


def _end_to_end(runs: list[range]) -> list[Rows]:
    return [Rows(run, sum(map(len, runs[:i]))) for i, run in enumerate(runs)]


def _cut(runs: list[Rows], parcels: int) -> list[list[Rows]]:
    size = max(-(-sum(len(run.positions) for run in runs) // parcels), 1)
    laid_out = list(zip(runs, _end_to_end([run.positions for run in runs]), strict=True))
    return [
        [
            run.part(run.positions[max(start - laid.first, 0) : max(start + size - laid.first, 0)])
            for run, laid in laid_out
        ]
        for start in range(0, size * parcels, size)
    ]
