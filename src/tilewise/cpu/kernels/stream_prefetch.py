"""Prefetching from the decode kernel's products, which read the cache in place."""

import math
from collections.abc import Iterator, Sequence

from tilewise.cpu.kernels.prefetch import FRACTION, touch_pages
from tilewise.cpu.kernels.rows import KeyRows
from tilewise.cpu.kernels.structure import LATENT_WIDTH
from tilewise.cpu.simd.control import Variable, loop, when
from tilewise.cpu.simd.memory import CACHE_LINE, Pointer
from tilewise.cpu.simd.values import BOOL, I64, U8, Value, ceil_div, constant, shuffle, where

AHEAD = 2  # tiles whose addresses are needed beyond the current one
LEAD_BYTES = 2048  # how much further ahead a first request goes, with AVX-512


class StreamPrefetcher:
    """Chooses a tile's worth of rows for each of the two products to fetch.

    As a rule, each fetches what the other reads next. But a Zen core reads a quarter faster from
    two places at once. So where a task waits for memory, both fetch keys and values by turns.
    """

    def __init__(self, arrays: Sequence[KeyRows], tile: int, groups: Value) -> None:
        """`arrays` are the keys, and the values if there are any."""
        self._arrays, self._tile, self._groups = arrays, tile, groups
        self._keys, self._values, task = arrays[0], arrays[-1], arrays[0].task
        self._by_turns, self._turns = constant(BOOL, False), task.worker.allocate(I64, 3 * tile)
        alike = len(arrays) == 2 and _row_bytes(self._keys) == _row_bytes(self._values)
        if alike and task.structure.target.name == "avx2":
            # With more than one multiply-add for each byte, a task waits for those instead.
            few = task.rows <= min(self._keys.array.element.bits // 8, 4)
            self._by_turns = few & (task.worker.launch.small == 0)

    def during_keys(self, slot: Value, twice: bool) -> "RowPrefetcher":
        """For the product with the tile of keys at `slot`. It must come first."""
        with when(self._by_turns):
            for i in loop(0, self._tile, 4):
                keys, values = (
                    (x.addresses + slot + self._tile + i).load(4)
                    for x in (self._keys, self._values)
                )
                self._turns[2 * i] = shuffle(keys, values, [0, 4, 1, 5, 2, 6, 3, 7])
        with when(self._keys.task.structure.selects or ~self._by_turns):
            for rows in self._arrays:
                touch_pages(rows, slot + AHEAD * self._tile, self._tile)
        self._keys.await_scattered(slot, self._tile)
        ahead = slot + self._tile if self._values is self._keys else slot
        return self._fetch(self._values, ahead, 0, twice)

    def during_values(self, slot: Value) -> "RowPrefetcher":
        self._values.await_scattered(slot, self._tile)
        return self._fetch(self._keys, slot + self._tile, self._tile, twice=False)

    def _fetch(self, rows: KeyRows, slot: Value, turn: int, twice: bool) -> "RowPrefetcher":
        table = where(self._by_turns, (self._turns + turn).address, (rows.addresses + slot).address)
        leads, structure = [0, 0] if twice else [0], rows.task.structure
        # Lists and latent caches serve so many groups that each line is asked for often enough.
        many_groups = structure.selects or structure.head_size > LATENT_WIDTH
        if structure.target.vector_bytes == CACHE_LINE and not many_groups:
            leads = [min(ceil_div(LEAD_BYTES, _row_bytes(rows)), self._tile // 2), 0]
        return RowPrefetcher(Pointer.at(table, I64), _row_bytes(rows), self._groups, leads)


class RowPrefetcher:
    """Fetches a tile of rows in order from a decode product, at one pace over all its groups."""

    def __init__(self, addresses: Pointer, row_bytes: int, groups: Value, leads: list[int]) -> None:
        """It asks for each line once for each of `leads`, so many rows early.

        A second request helps, because a core drops some when many are under way.
        """
        self._addresses, self._lines = addresses, ceil_div(row_bytes, CACHE_LINE)
        self._leads = leads
        self._position = Variable(0)  # in rows, with `FRACTION` fractional bits
        self._pace = constant(I64, 1 << FRACTION) // groups

    def steps(self, count: int, rows: float) -> Iterator[int]:
        """`range(count)`, for unrolled steps in which a group reads `rows` rows' worth of data."""
        lines = list(self._next_lines(rows))
        self._position.value += self._pace * math.ceil(rows * 2**FRACTION) >> FRACTION
        for step in range(count):
            start, stop = (ceil_div(i * len(lines), count) for i in (step, step + 1))
            for line in lines[start:stop]:
                line.prefetch(1)
            yield step

    def _next_lines(self, rows: float) -> Iterator[Pointer]:
        """Those of whole rows, or of the smallest half, quarter or eighth of one that is enough."""
        position = self._position.value
        halvings = min(max(-math.ceil(math.log2(rows)), 0), self._lines.bit_length() - 1)
        lines = ceil_div(self._lines, 1 << halvings)
        offset = (position >> FRACTION - halvings) % (1 << halvings) * (lines * CACHE_LINE)
        addresses = self._addresses + (position >> FRACTION)
        for row in range(math.ceil(rows)):
            starts = {x: Pointer.at(addresses[row + x], U8) + offset for x in self._leads}
            for line in range(lines):
                yield from (starts[lead] + line * CACHE_LINE for lead in self._leads)


def _row_bytes(rows: KeyRows) -> int:
    return rows.size * rows.array.element.bits // 8
