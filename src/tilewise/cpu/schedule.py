"""A problem as work items: panels of rows against ranges of keys."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewise.cpu.kernels.records import Item
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.simd.values import ceil_div, round_up
from tilewise.problem import visibility
from tilewise.problem.sequences import Integers, Sequences, enumerate_runs
from tilewise.problem.shapes import MAX_LENGTH, Problem

# Costs are in FMA instructions, of which a core runs 4 to 8 in a nanosecond.
SLICE_COST = 250_000_000  # a thread's work between two returns to Python, for Ctrl-C
TASKS_PER_THREAD = 16  # then the wait for the last task is 3% of the call
MIN_PANEL = 128  # rows; below this, packing the keys costs more than the balance gains ...
FEW = 8  # ... unless more threads than this would have fewer than 4 tasks each

# A sequence with far more keys than rows has its keys split, at fixed positions, into parts of:
SPLIT_KEYS = 1024  # a multiple of this, and so of any chunk;
KEYS_PER_ROW = 16  # at least this, which keeps the partial results far smaller than the keys;
MAX_PARTS = 256  # and enough to give no more parts than this,
LONG_KEYS = 2**15  # unless they would be longer than this, which would hold up a Ctrl-C

APPEND_TOKENS = 256  # of an item


@dataclass(frozen=True)
class Schedule:
    items: Integers  # a table of `Item`, in the order in which they are handed out
    costs: Integers  # of each item, for one head
    partials: int = 0  # the strips of partial results, for one head

    @property
    def columns(self) -> Item:
        return Item(*self.items.T)


class Scheduler:
    def __init__(self, problem: Problem, sequences: Sequences, structure: Structure) -> None:
        self._problem, self._sequences, self._structure = problem, sequences, structure
        self._rows = (sequences.q_stop - sequences.q_start) * problem.group
        self._keys = sequences.k_stop - sequences.k_start
        length = np.minimum(self._keys // MAX_PARTS + 1, LONG_KEYS)
        length = round_up(np.maximum(self._rows * KEYS_PER_ROW, length), SPLIT_KEYS)
        self._part_length = np.where(self._keys > length, length, MAX_LENGTH)

    def decodes(self) -> Integers:
        """Which sequences suit the decode kernel. Each one's own shape decides."""
        rows, structure = self._sequences.q_len * self._problem.group, self._structure
        long = self._keys >= KEYS_PER_ROW * rows
        return (rows <= np.where(long, structure.decode_rows, structure.few_rows)).astype(np.int64)

    def forward(self, chosen: Integers, threads: int) -> Schedule:
        """The items of the `chosen` sequences (each 0 or 1), the largest first."""
        tasks = 1 if threads == 1 else threads * TASKS_PER_THREAD
        item, partials = self._split(self._panels(chosen, self._panel_rows(tasks, threads)))
        return self._ordered(item, np.argsort(-self._costs(item), kind="stable"), partials)

    def backward(self, threads: int) -> Schedule:
        """The items, with each sequence's panels from last to first.

        Panels decide the order of the sums in dk and dv, so they are alike up to `FEW` threads.
        """
        everyone = np.ones(len(self._sequences), np.int64)
        panels = self._panels(everyone, self._panel_rows(4 * max(threads, FEW), threads, work=3))
        item, partials = self._split(panels)
        # A chain is the items that add to the same keys. Each item with no keys is one by itself.
        count, working = len(item.sequence), item.key_start < item.key_stop
        part = item.key_start // self._part_length[item.sequence]
        chain = np.where(working, item.sequence * MAX_LENGTH + part, -1 - np.arange(count))
        order = np.lexsort((item.row_start, chain))
        item, chain = Item(*table(item, count)[order].T), chain[order]
        # Hand items out by the work that waits for each, so that the longest chains start first.
        costs = self._costs(item) + 1
        waiting = costs.cumsum() - (costs.cumsum() - costs)[np.searchsorted(chain, chain)]
        order = np.argsort(-waiting, kind="stable")

        follows = np.append(chain[:-1] == chain[1:], False)[:count]  # the next row runs before it
        item = item._replace(
            ticket=item.ticket + count,  # the first ones show each task's progress
            previous=np.roll(np.argsort(order), -1),
            previous_start=np.where(follows, np.roll(item.key_start, -1), 2 * MAX_LENGTH),
            next_stop=np.roll(np.where(follows, item.key_stop, 0), 1),
        )
        return self._ordered(item, order, partials, work=3)

    def _split(self, item: Item) -> tuple[Item, int]:
        """Panels cut into parts of their keys, and the strips of their partial results."""
        length = self._part_length[item.sequence]
        if (length == MAX_LENGTH).all():
            return item, 0
        first = item.key_start // length
        parts = np.maximum(ceil_div(item.key_stop, length) - first, 1)
        strips = ceil_div(item.row_stop - item.row_start, self._structure.lanes)
        strips *= parts * (parts > 1)
        panel, part = enumerate_runs(parts)
        start = (first[panel] + part) * length[panel]
        item = Item(*(column[panel] for column in item[:5]))
        item = item._replace(
            key_start=np.maximum(item.key_start, start),
            key_stop=np.minimum(item.key_stop, start + length[panel]),
            parts=parts[panel],
            part=part,
            partial=(strips.cumsum() - strips)[panel],
            ticket=panel,
        )
        return item, int(strips.sum())

    def _panel_rows(self, tasks: int, threads: int, work: int = 1) -> int:
        """As many rows as leave so many tasks, and allow a prompt Ctrl-C."""
        structure, options = self._structure, self._problem.options
        total = int(self._rows.sum()) * self._problem.kv_heads
        starved = threads > FEW and total < 4 * threads * MIN_PANEL
        rows = max(total // tasks, MIN_PANEL // 2 if starved else MIN_PANEL)
        keys = min(int(self._keys.max(initial=1)), options.left + options.right + 1)
        prompt = SLICE_COST * structure.lanes // (work * self._width * keys or 1)
        rows = min(rows, structure.panel, prompt)
        return max(rows // structure.block, 1) * structure.block

    def _panels(self, chosen: Integers, rows: int) -> Item:
        """Rows that see no key get panels too, with no keys, for their results to be written."""
        sequences, group = self._sequences, self._problem.group
        edges = np.stack([0 * chosen, sequences.q_start, sequences.q_stop, sequences.q_len], 1)
        edges = edges * (group * chosen)[:, None]
        starts, stops = edges[:, :3].ravel(), edges[:, 1:].ravel()
        run, rank = enumerate_runs(ceil_div(stops - starts, rows))
        sequence, working = run // 3, run % 3 == 1
        start = starts[run] + rank * rows
        stop = np.minimum(start + rows, stops[run])
        band = sequences.lower[sequence], sequences.upper[sequence]
        keys = sequences.k_start[sequence], sequences.k_stop[sequence]
        queries = np.stack([start, stop - 1]) // max(group, 1)
        first, last = visibility.span(queries, *band, *keys, np.minimum, np.maximum)
        return Item(sequence, start, stop, first[0] * working, last[1] * working)

    @property
    def _width(self) -> int:
        """The cost of a vector of scores: the two products, and the rest."""
        return self._problem.head_size + self._problem.value_size + 24

    def _costs(self, item: Item) -> Integers:
        """The pairs, and what each row and each key costs to load."""
        options, structure = self._problem.options, self._structure
        rows = item.row_stop - item.row_start
        rows = round_up(rows, np.where(rows <= structure.decode_rows, 4, structure.lanes))
        keys = item.key_stop - item.key_start
        seen = np.minimum(keys, options.left + options.right + structure.block)
        costs: Integers = (rows * (seen + 16) // structure.lanes + keys // 2) * self._width
        return costs

    def _ordered(self, item: Item, order: Integers, partials: int = 0, work: int = 1) -> Schedule:
        return Schedule(table(item, len(order))[order], self._costs(item)[order] * work, partials)


def append_schedule(sequences: Sequences, row_cost: int) -> Schedule:
    sequence, rank = enumerate_runs(ceil_div(sequences.appended, APPEND_TOKENS))
    start, count = rank * APPEND_TOKENS, sequences.appended[sequence]
    stop, stored = np.minimum(start + APPEND_TOKENS, count), sequences.k_len[sequence] - count
    item = Item(sequence, start, stop, stored + start, stored + stop)
    return Schedule(table(item, len(sequence)), (stop - start) * row_cost)


def table(record: tuple[Any, ...], length: int) -> Integers:
    """A record of columns, or of numbers for whole columns, as a table of records."""
    result = np.empty((length, len(record)), np.int64)
    for i, column in enumerate(record):
        result[:, i] = column
    return result


def slices(costs: Integers, heads: int, threads: int) -> list[int]:
    """Where to stop for Python: task numbers, the last of which is the number of tasks."""
    tasks = len(costs) * heads
    total = int(costs.sum()) * heads
    if total <= SLICE_COST * threads:
        return [tasks]
    count = ceil_div(total, SLICE_COST * threads)
    spent = np.concatenate([[0], costs.cumsum() * heads])
    stops = np.interp(np.arange(1, count) * total / count, spent, np.arange(len(spent)) * heads)
    return sorted({*np.minimum(round_up(stops.astype(np.int64), threads), tasks).tolist(), tasks})
