"""Which pages a sequence holds, and how that changes.

The layers that have the same window form a group, and drop their pages together. A page holds as
many layers as divide every group, so all pages are alike and one pool serves the whole model. A
sequence then has a table for each group, with a row for each page-load of the group's layers.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewise.cache.pool import Pool
from tilewise.problem.sequences import Integers


class Group(NamedTuple):
    window: int | None
    rows: int


class Place(NamedTuple):
    """Where a layer finds its pages."""

    group: int
    row: int
    slab: int


class Held(NamedTuple):
    """A sequence. It is replaced and never changed, so a step that fails has little to undo."""

    length: int
    floor: int  # from any shorter length but 0, a window would reach tokens that were given up
    tables: tuple[Integers, ...]  # (rows, pages) for each group: the sequence's last pages


class Demand(NamedTuple):
    """What some more tokens need in each row of a sequence's tables."""

    added: int
    copies: list[bool]  # for each group, whether its last page is shared and must be copied first


class Extension(NamedTuple):
    """A sequence as it will be if its step succeeds."""

    held: Held
    taken: list[Integers]  # to give back if it fails
    replaced: list[tuple[Integers, Integers]]  # shared pages, and the pages for their copies


def arrange(windows: Sequence[int | None]) -> tuple[list[Group], list[Place], int]:
    """(the groups, each layer's place, the layers in a page)."""
    distinct = list(dict.fromkeys(windows))
    depth = math.gcd(*map(windows.count, distinct))
    groups = [Group(window, windows.count(window) // depth) for window in distinct]
    places = [
        Place(distinct.index(window), *divmod(windows[:layer].count(window), depth))
        for layer, window in enumerate(windows)
    ]
    return groups, places, depth


class Tables:
    """The operations on a `Held`, which keep the pool's counts in step."""

    def __init__(self, pool: Pool, groups: Sequence[Group], rollback: int) -> None:
        self.pool, self.groups, self._rollback = pool, groups, rollback
        self.empty = Held(0, 0, tuple(np.zeros((group.rows, 0), np.int64) for group in groups))

    def prefix(self, held: Held, length: int) -> Held:
        """A new holder of the first `length` tokens."""
        if length == 0:
            return self.empty
        cut = self._pages(held.length) - self._pages(length)
        tables = tuple(table[:, : table.shape[1] - cut] for table in held.tables)
        for table in tables:
            self.pool.share(table)
        return Held(length, held.floor, tables)

    def release(self, held: Held) -> None:
        for table in held.tables:
            self.pool.release(table)

    def demand(self, held: Held, count: int) -> Demand:
        added = self._pages(held.length + count) - self._pages(held.length)
        partial = count > 0 and held.length % self.pool.page_size > 0
        holders = self.pool.holders
        return Demand(added, [partial and holders.item(t[0, -1]) > 1 for t in held.tables])

    def cost(self, demands: Sequence[Demand]) -> int:
        """In pages of the pool."""
        return sum(
            group.rows * (added + copied)
            for added, copies in demands
            for group, copied in zip(self.groups, copies, strict=True)
        )

    def extend(self, held: Held, count: int, demand: Demand) -> Extension:
        added, copies = demand
        tables, taken, replaced = list(held.tables), [], []
        for i, (table, copied) in enumerate(zip(held.tables, copies, strict=True)):
            if added or copied:
                fresh = self.pool.take(len(table), added + copied)
                tables[i] = np.concatenate([table[:, :-1] if copied else table, fresh], axis=1)
                taken.append(fresh)
                if copied:
                    replaced.append((table[:, -1], fresh[:, 0]))
        return Extension(Held(held.length + count, held.floor, tuple(tables)), taken, replaced)

    def settle(self, extension: Extension) -> Held:
        """Let go of the pages that were copied, and of those that the windows have left behind."""
        for source, _ in extension.replaced:
            self.pool.release(source)
        length, floor, tables = extension.held
        kept, shortest = list(tables), length - self._rollback
        for i, (window, _) in enumerate(self.groups):
            if window is not None and shortest >= window:
                floor = max(floor, shortest)
                first = (shortest - window + 1) // self.pool.page_size
                behind = first - self.released(extension.held, i)
                if behind > 0:
                    self.pool.release(tables[i][:, :behind])
                    kept[i] = tables[i][:, behind:]
        return Held(length, floor, tuple(kept))

    def released(self, held: Held, group: int) -> int:
        """The pages before a table's first."""
        return self._pages(held.length) - int(held.tables[group].shape[1])

    def _pages(self, tokens: int) -> int:
        return -(-tokens // self.pool.page_size)
