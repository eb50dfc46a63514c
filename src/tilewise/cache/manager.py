"""Tracks which sequence holds which page, and stays correct if Ctrl-C strikes at any moment.

The state consists of each sequence's record and the pages that open steps have taken. Every change
to it is a single assignment. The pages' reference counts are derived from that state. An operation
removes the counts from the manager while it updates them, so after an interrupt they are missing,
and the next operation counts again. No change ever has to be undone.
"""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, KeysView, Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from tilewise.cache.pool import CacheFullError, Pool
from tilewise.cache.tables import EMPTY, NO_PAGES, Integers, Layout, Record, Tables


class ReferenceCounts:
    """The number of holders of each page, and a list of the free pages."""

    def __init__(self, held: Integers) -> None:
        self.holders: Integers = np.bincount(held)
        self._total = len(held)
        # The latest step's sequences and tables, which the next step can usually start from.
        self.latest: tuple[list[Hashable], Tables] | None = None
        self._free: list[int] = np.flatnonzero(self.holders == 0)[::-1].tolist()  # the next is last

    @property
    def used(self) -> int:
        return len(self.holders) - len(self._free)

    @property
    def any_shared(self) -> bool:
        return self._total > self.used

    def take(self, count: int, capacity: int) -> Integers:
        """Takes free pages. Used ones come first, so that untouched memory stays untouched."""
        if count > len(self._free):
            old = len(self.holders)
            new = min(max(self.used + count, 2 * old), capacity)
            self.holders = np.pad(self.holders, (0, new - old))
            self._free[:0] = range(new - 1, old - 1, -1)
        left = len(self._free) - count
        pages = np.array(self._free[left:][::-1], np.int64)
        del self._free[left:]
        self.holders[pages] = 1
        self._total += count
        return pages

    def share(self, pages: Integers) -> None:
        """Adds a holder to each of `pages`, which must be distinct."""
        self.holders[pages] += 1
        self._total += len(pages)

    def release(self, pages: Integers) -> None:
        if len(pages):
            np.subtract.at(self.holders, pages, 1)
            self._total -= len(pages)
            self._free += sorted(set(pages[self.holders[pages] == 0].tolist()), reverse=True)


class Lease:
    """An open step's locks and pages. They expire with it, so a failed step needs no cleanup.

    Attributes:
        owner: a weak reference to something that lives as long as the step's `with` block.
        names: the sequences, which nothing else may change meanwhile.
        before, tables: the sequences' page tables, without and with the step's tokens.
        taken: the pages that the step has newly taken.
        replaced: the shared pages that were copied.
    """

    before: Tables
    tables: Tables

    def __init__(self, owner: Callable[[], object], names: Collection[Hashable]) -> None:
        self.owner, self.names = owner, names
        self.taken = self.replaced = NO_PAGES
        self.ended = False

    def is_open(self) -> bool:
        return not self.ended and self.owner() is not None


class Snapshot(NamedTuple):
    """The live tokens of a cache and nothing else, for a copy or a pickle."""

    layout: Layout
    pool: tuple[Any, ...]  # the arguments of `Pool`, less the device
    records: dict[Hashable, Record]
    contents: list[Any]  # from `Pool.read`


class PageManager:
    """The sequences of a cache, and their pages."""

    def __init__(self, layout: Layout, pool: Pool) -> None:
        self.layout, self.pool = layout, pool
        self._records: dict[Hashable, Record] = {}
        # Records that are committed but may not be in `_records` yet. Updating a dict is not
        # atomic, since a name's `__hash__` or `__eq__` may be Python code.
        self._journal: Mapping[Hashable, Record] = {}
        self._leases: list[Lease] = []
        self._counts: ReferenceCounts | None = None

    @property
    def names(self) -> KeysView[Hashable]:
        return self._records.keys()

    @property
    def used(self) -> int:
        """The number of pages in use."""
        return (self._valid_counts() or self._count()).used

    def record(self, name: Hashable) -> Record:
        if name not in self._records:
            raise ValueError(f"the cache has no sequence {name!r}")
        return self._journal.get(name) or self._records[name]

    def idle_tables(self, names: Collection[Hashable]) -> Tables:
        """The tables of these sequences. Raises if one of them is part of an open step."""
        latest = self._recover().latest
        for lease in self._leases:
            for name in filter(lease.names.__contains__, names):
                raise RuntimeError(f"sequence {name!r} is part of a step that has not ended")
        if latest is not None and latest[0] == list(names):
            return latest[1]
        try:
            return Tables.of(self.layout, map(self._records.__getitem__, names))
        except KeyError as error:
            raise ValueError(f"the cache has no sequence {error.args[0]!r}") from None

    def add(self, name: Hashable) -> None:
        self._records[name] = EMPTY

    def put(self, name: Hashable, tables: Tables, gained: Integers, lost: Integers) -> None:
        """Give one sequence these tables."""
        (record,) = tables.records()
        with self._counting() as counts:
            self._records[name] = record
            counts.share(gained)
            counts.release(lost)

    def create(
        self, name: Hashable, length: int, floor: int, fill: Callable[[Tables], None]
    ) -> None:
        """Start a sequence on new pages, once `fill` has written its tokens to them."""
        tables = Tables.build(self.layout, np.array([length]), np.array([floor]), NO_PAGES)
        needed = int(tables.widths.sum())
        self._make_room(needed)
        with self._counting() as counts:
            tables = tables._replace(pages=counts.take(needed, self.pool.capacity))
            fill(tables)
            (self._records[name],) = tables.records()

    def free(self, name: Hashable) -> None:
        pages = self.idle_tables([name]).pages
        with self._counting() as counts:
            del self._records[name]
            counts.release(pages)

    def fits(self, names: Collection[Hashable], counts: Integers) -> bool:
        _, needed, _ = self._demand(self.idle_tables(names), counts)
        return self.used + needed <= self.pool.max_pages

    def begin(self, lease: Lease, counts: Integers) -> None:
        """Lock the lease's sequences, and give it pages for `counts` more tokens."""
        lease.before = before = self.idle_tables(lease.names)
        lease.tables, needed, copied = self._demand(before, counts)
        if needed:
            self._make_room(needed)
        self._leases.append(lease)
        if needed:
            with self._counting() as references:
                lease.taken = references.take(needed, self.pool.capacity)
            lease.tables = lease.tables.with_pages(before, copied, lease.taken)
        if len(copied):
            lease.replaced = before.pages[copied]
            self.pool.copy(lease.replaced, lease.taken[: len(copied)])

    def commit(self, lease: Lease, lengths: Integers | None = None) -> None:
        """Keep a step's tokens, or only those up to `lengths`, and release unneeded pages."""
        tables, lost = lease.tables, lease.replaced
        if self.layout.windowed or lengths is not None:
            lengths = tables.lengths if lengths is None else lengths
            tables, behind = tables.trim(lengths, self.layout.raise_floors(tables.floors, lengths))
            lost = np.concatenate([lost, behind]) if len(behind) else lost
        tables = tables.serialise()
        records = dict(zip(lease.names, tables.records(), strict=True))
        with self._counting() as counts:
            self._journal = records  # this assignment commits the step
            self._leases.remove(lease)
            self._apply_journal()
            counts.release(lost)
            counts.latest = list(records), tables

    def snapshot(self) -> Snapshot:
        records, pool = {**self._records, **self._journal}, self.pool
        tables = Tables.of(self.layout, records.values())
        pages, renumbered = np.unique(tables.pages, return_inverse=True)
        filled = np.zeros(len(pages), np.int64)
        np.maximum.at(filled, renumbered, tables.filled())
        compact = Tables.build(self.layout, tables.lengths, tables.floors, renumbered)
        records = dict(zip(records, compact.records(), strict=True))
        settings = pool.shape, pool.dtype, pool.max_bytes
        return Snapshot(self.layout, settings, records, pool.read(pages, filled))

    @classmethod
    def restore(cls, snapshot: Snapshot) -> Self:
        layout, (shape, dtype, max_bytes), records, contents = snapshot
        manager = cls(layout, Pool(shape, dtype, contents[0].device, max_bytes))
        manager.pool.fill(contents)
        manager._records = records
        return manager

    def _demand(self, before: Tables, counts: Integers) -> tuple[Tables, int, Integers]:
        """Returns the longer tables, how many new pages they need, and the entries to copy."""
        references, after = self._recover(), before.longer(counts)
        copied = before.must_copy(counts, references.holders) if references.any_shared else NO_PAGES
        return after, sum(after.widths.ravel().tolist()) - len(before.pages) + len(copied), copied

    def _make_room(self, needed: int) -> None:
        pool, used = self.pool, self.used
        if used + needed > pool.max_pages:
            raise CacheFullError(
                f"{needed * pool.page_bytes} more bytes are needed, with {used * pool.page_bytes} "
                f"in use and max_bytes={pool.max_bytes}; free a sequence or take fewer tokens"
            )
        pool.grow(used + needed, 2 * pool.capacity)  # doubling copies a page once, on average

    @contextlib.contextmanager
    def _counting(self) -> Iterator[ReferenceCounts]:
        """Yields the counts for an update, and puts them back only if the block completes."""
        counts, self._counts = self._recover(), None
        counts.latest = None
        yield counts
        # If a finaliser freed a sequence meanwhile, it made counts of its own. Both are then stale.
        self._counts = counts if self._counts is None else None

    def _recover(self) -> ReferenceCounts:
        """Returns valid counts, after finishing a committed step and dropping expired leases."""
        counts = self._valid_counts()
        if counts is None:
            self._counts = None
            self._apply_journal()
            self._leases = list(filter(Lease.is_open, self._leases))
            self._counts = counts = self._count()
        return counts

    def _valid_counts(self) -> ReferenceCounts | None:
        return self._counts if all(map(Lease.is_open, self._leases)) else None

    def _count(self) -> ReferenceCounts:
        tables = Tables.of(self.layout, {**self._records, **self._journal}.values())
        taken = [lease.taken for lease in self._leases if lease.is_open()]
        return ReferenceCounts(np.concatenate([tables.pages, *taken]))

    def _apply_journal(self) -> None:
        self._records.update(self._journal)
        self._journal = {}
