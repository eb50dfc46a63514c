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
MIN_PANEL = 128  # rows; below this, packing the keys costs more than the balance gains

# A sequence with too few rows to occupy many threads has its keys split, at fixed positions.
SPLIT_ROWS = 256
SPLIT_KEYS = 1024
LONG_KEYS = 2**17  # with more rows, keys are split only to keep an item short for Ctrl-C
KEYS_PER_ROW = 16  # in a part at least, which keeps the partial results far smaller than the keys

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

    def decodes(self) -> Integers:
        """Which sequences suit the decode kernel. Each one's own shape decides."""
        rows = self._sequences.q_len * self._problem.group
        return (rows <= self._structure.decode_rows).astype(np.int64)

    def forward(self, chosen: Integers, threads: int) -> Schedule:
        """The items of the `chosen` sequences (each 0 or 1), the largest first."""
        tasks = 1 if threads == 1 else threads * TASKS_PER_THREAD
        item = self._panels(chosen, self._panel_rows(tasks))
        rows = self._rows[item.sequence]
        length = np.where(rows <= SPLIT_ROWS, SPLIT_KEYS, LONG_KEYS)
        length = np.maximum(round_up(rows * KEYS_PER_ROW, SPLIT_KEYS), length)
        split = self._keys[item.sequence] > length
        if not split.any():
            return self._ordered(item, np.argsort(-self._costs(item), kind="stable"))

        length = np.where(split, length, MAX_LENGTH)
        first = item.key_start // length
        parts = np.maximum(ceil_div(item.key_stop, length) - first, 1)
        strips = (
            (parts > 1) * parts * ceil_div(item.row_stop - item.row_start, self._structure.lanes)
        )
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
        order = np.argsort(-self._costs(item), kind="stable")
        return self._ordered(item, order, int(strips.sum()))

    def backward(self, threads: int) -> Schedule:
        """The items, with each sequence's panels from last to first.

        The panels decide the order of the sums in dk and dv, so up to 8 threads they are the same.
        """
        everyone = np.ones(len(self._sequences), np.int64)
        item = self._panels(everyone, self._panel_rows(4 * max(threads, 8), work=3))
        # By the work that is still to wait for each item, so the longest chains start first.
        order = np.lexsort((item.row_start, item.key_start < item.key_stop, item.sequence))
        item = Item(*(column[order] for column in item[:5]))
        costs, working = self._costs(item) + 1, item.key_start < item.key_stop
        before = costs.cumsum() - costs
        chain = before + costs - before[np.searchsorted(item.sequence, item.sequence)]
        order = np.argsort(-chain, kind="stable")

        follows = np.zeros(len(order), bool)  # the item after it in this table runs before it
        follows[:-1] = (item.sequence[:-1] == item.sequence[1:]) & working[:-1]
        item = item._replace(
            previous=np.roll(np.argsort(order), -1),
            previous_start=np.where(follows, np.roll(item.key_start, -1), 2 * MAX_LENGTH),
            next_stop=np.roll(np.where(follows, item.key_stop, 0), 1),
        )
        return self._ordered(item, order, work=3)

    def _panel_rows(self, tasks: int, work: int = 1) -> int:
        """As many rows as leave so many tasks, and allow a prompt Ctrl-C."""
        structure, options = self._structure, self._problem.options
        rows = max(int(self._rows.sum()) * self._problem.kv_heads // tasks, MIN_PANEL)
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
        options, structure = self._problem.options, self._structure
        strips = ceil_div(item.row_stop - item.row_start, structure.lanes)
        keys = item.key_stop - item.key_start
        seen = np.minimum(keys, options.left + options.right + structure.block)
        costs: Integers = (strips * (seen + 16) + keys // 2) * self._width  # with the packing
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
