"""Page tables, for many sequences at once. Nothing here changes any state.

A page holds a run of tokens for one group of layers. The layers of a group have the same window, so
they release their pages together. All groups have as many layers, so all pages are alike and one
pool serves the whole model. A sequence has a table for each group, which lists the pages that it
still holds: those of the tokens that `keep_first` keeps, and then those that the window reaches.
"""

import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from tilewise.problem.sequences import enumerate_runs

Integers = NDArray[np.int64]

# One sequence: its length, its floor, and its tables end to end as int64. The floor is the least
# length above `keep_first` from which the windows would reach no token that was released. Plain
# tuples and bytes let a step gather and replace thousands of records with no Python call for each.
Record = tuple[int, int, bytes]
EMPTY: Record = (0, 0, b"")
NO_PAGES: Integers = np.zeros(0, np.int64)

_NEVER = 2**60  # a window or rollback that no length reaches
_HUGE_PAGES = 2**22  # the bytes from which NumPy asks for huge pages


class Place(NamedTuple):
    """Where a layer's keys and values are stored."""

    group: int
    slab: int  # the layer's index within its group
    window: int | None


class Layout:
    """How a model's layers share pages, and when their windows release them."""

    def __init__(
        self, windows: Sequence[int | None], page_size: int, rollback: int, keep_first: int
    ) -> None:
        self.page_size, self.rollback = page_size, min(rollback, _NEVER)
        self.layer_windows = [min(window or 0, _NEVER) for window in windows]  # 0 for none
        self.keep_first, self.kept_pages = keep_first, -(-keep_first // page_size)
        self.depth = math.gcd(*map(windows.count, set(windows)))  # the layers in a group
        groups: dict[tuple[int | None, int], int] = {}
        self.places = []
        for layer, window in enumerate(windows):
            nth, slab = divmod(windows[:layer].count(window), self.depth)
            self.places.append(Place(groups.setdefault((window, nth), len(groups)), slab, window))
        self.windows = np.array([min(window or _NEVER, _NEVER) for window, _ in groups], np.int64)
        self.narrowest = int(self.windows.min())
        self.windowed = self.narrowest < _NEVER

    def has_window(self, group: int) -> bool:
        return bool(self.windows[group] < _NEVER)

    def widths(self, lengths: Integers, released: Integers) -> Integers:
        """`(sequences, groups)`: how many pages each table lists."""
        pages = (lengths[:, None] + (self.page_size - 1)) // self.page_size
        return pages - released if self.windowed else pages

    def released(self, floors: Integers) -> Integers:
        """`(sequences, groups)`: how many pages after the kept ones a window has released."""
        if not self.windowed:
            return np.zeros((len(floors), len(self.windows)), np.int64)
        behind: Integers = (floors[:, None] + (1 - self.windows)) // self.page_size
        return np.maximum(behind - self.kept_pages, 0)

    def live_ranges(self, group: int, length: int, floor: int) -> tuple[range, range]:
        """The positions that a later query may still see, whatever the page size."""
        start = max(floor + 1 - int(self.windows[group]), self.keep_first)
        return range(min(self.keep_first, length)), range(start, length)

    def raise_floors(self, floors: Integers, lengths: Integers) -> Integers:
        """The floors once the sequences have reached `lengths`."""
        shortest = lengths - self.rollback
        outgrown = shortest >= self.narrowest + self.keep_first
        return np.where(outgrown, np.maximum(floors, shortest), floors)


class Tables(NamedTuple):
    """The page tables of some sequences."""

    layout: Layout
    lengths: Integers  # (sequences,)
    floors: Integers
    released: Integers  # (sequences, groups): how many pages each table has released
    widths: Integers  # (sequences, groups): how many pages it lists
    pages: Integers  # every table's entries end to end, by sequence and then by group
    serialised: Sequence[bytes] | None  # `pages` as the records hold it, if that is known

    @classmethod
    def build(
        cls,
        layout: Layout,
        lengths: Integers,
        floors: Integers,
        pages: Integers,
        serialised: Sequence[bytes] | None = None,
    ) -> Self:
        released = layout.released(floors)
        return cls(
            layout, lengths, floors, released, layout.widths(lengths, released), pages, serialised
        )

    @classmethod
    def of(cls, layout: Layout, records: Iterable[Record]) -> Self:
        fields: list[Any] = list(chain.from_iterable(records))
        lengths, floors = np.array(fields[0::3], np.int64), np.array(fields[1::3], np.int64)
        serialised = fields[2::3]
        pages = np.frombuffer(bytearray().join(serialised), np.int64)
        return cls.build(layout, lengths, floors, pages, serialised)

    def serialise(self) -> Self:
        if self.serialised is not None:
            return self
        data, bounds = self.pages.tobytes(), [0, *(8 * self._ends()[:, -1]).tolist()]
        return self._replace(serialised=[data[start:stop] for start, stop in pairwise(bounds)])

    def records(self) -> Iterator[Record]:
        serialised = self.serialise().serialised or ()
        return zip(self.lengths.tolist(), self.floors.tolist(), serialised, strict=True)

    def must_copy(self, counts: Integers, holders: Integers) -> Integers:
        """The entries of `pages` that more tokens would be written to, and that are shared."""
        writing = np.logical_and(counts, self.lengths % self.layout.page_size)
        last = self._ends()[writing] - 1
        shared = holders[self.pages[last]] > 1
        entries: Integers = last[shared]
        if not len(entries):
            return entries
        # If every holder of a page writes, one may keep it. That must be the longest, whose new
        # tokens overwrite nothing that the others need should the step be undone.
        entries = entries[np.argsort(-self.lengths[writing][shared.nonzero()[0]], kind="stable")]
        pages, longest, writers = np.unique(
            self.pages[entries], return_index=True, return_counts=True
        )
        return np.delete(entries, longest[writers == holders[pages]])

    def longer(self, counts: Integers) -> "Tables":
        """The tables with `counts` more tokens. `with_pages` must supply any new pages."""
        layout, lengths = self.layout, self.lengths + counts
        widths = layout.widths(lengths, self.released)
        return Tables(layout, lengths, self.floors, self.released, widths, *self[5:])

    def with_pages(self, old: "Tables", copied: Integers, fresh: Integers) -> "Tables":
        """`fresh` pages replace the entries `copied` of the `old` tables, then lengthen them."""
        places = old._ends().ravel().repeat((self.widths - old.widths).ravel())
        pages = old.pages.copy()
        pages[copied] = fresh[: len(copied)]
        return self._replace(pages=np.insert(pages, places, fresh[len(copied) :]), serialised=None)

    def trim(self, lengths: Integers, floors: Integers) -> tuple["Tables", Integers]:
        """Cuts the tables to shorter lengths or higher floors. Also returns the pages lost."""
        trimmed = Tables.build(self.layout, lengths, floors, self.pages, self.serialised)
        if trimmed.widths.tobytes() == self.widths.tobytes():
            return trimmed, NO_PAGES
        table, number = self._numbers()
        released, width = trimmed.released.ravel()[table], trimmed.widths.ravel()[table]
        after_first = number - self.layout.kept_pages
        kept = ((after_first < 0) | (after_first >= released)) & (number < released + width)
        return trimmed._replace(pages=self.pages[kept], serialised=None), self.pages[~kept]

    def filled(self) -> Integers:
        """For each entry of `pages`, how many of its slots hold the sequence's tokens."""
        table, number = self._numbers()
        size = self.layout.page_size
        rest: Integers = self.lengths[table // self.widths.shape[1]] - number * size
        return np.minimum(rest, size)

    def slots(
        self, group: int, sequences: Integers, positions: Integers
    ) -> tuple[Integers, Integers]:
        """(the page, the row in it) of tokens that are still held."""
        number, row = np.divmod(positions, self.layout.page_size)
        column = number - self.released[sequences, group] * (number >= self.layout.kept_pages)
        return self.pages[(self._ends() - self.widths)[sequences, group] + column], row

    def block_tables(self) -> Integers:
        """`(groups, sequences, widest)`. The rest of a shorter row is neither set nor read."""
        shape = (*self.widths.shape, max(self.widths.ravel().tolist(), default=0))
        if len(self.pages) == math.prod(shape):
            return self.pages.reshape(shape).swapaxes(0, 1)
        rows = _untouched(math.prod(shape)).reshape(-1, shape[2])
        rows[enumerate_runs(self.widths.ravel())] = self.pages
        return rows.reshape(shape).swapaxes(0, 1)

    def _ends(self) -> Integers:
        """`(sequences, groups)`: where each table ends in `pages`."""
        return self.widths.cumsum().reshape(self.widths.shape)

    def _numbers(self) -> tuple[Integers, Integers]:
        """For each entry of `pages`: its table, and which page of its sequence it is."""
        table, column = enumerate_runs(self.widths.ravel())
        return table, column + self.released.ravel()[table] * (column >= self.layout.kept_pages)


def _untouched(size: int) -> Integers:
    """An array that costs only what is written to it, for one long table among many short ones."""
    if 8 * size < _HUGE_PAGES:
        return np.empty(size, np.int64)
    return np.frombuffer(mmap.mmap(-1, 8 * size, access=mmap.ACCESS_COPY), np.int64)
