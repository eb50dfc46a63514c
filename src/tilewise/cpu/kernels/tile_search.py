"""Which keys `mask_mod` may show to some rows, found without visiting every pair.

The rule is evaluated on intervals: each hoisted value is replaced by its least and its greatest
over the rows, or over the keys. The answer is that no pair is visible, that all are, or neither.

A sequence's tasks share a pyramid of the keys' intervals, with an entry for each aligned run of
2^n chunks. Whichever task first meets a chunk fills in its entry, so no pass has to come first.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tilewise.cpu.kernels.hoisting import Hoisted, frontier, is_per_row
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Range
from tilewise.cpu.kernels.rule import Renderer
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.functions import greatest, least
from tilewise.cpu.simd.lanes import bit_length, bitmask, lane_numbers, lowest_bit
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import BOOL, F64, I64, U64, Value, ceil_div, minimum, where
from tilewise.rules import analysis, bounds, graph
from tilewise.rules.graph import KV_IDX, Q_IDX, Node
from tilewise.rules.rules import Rules

GRANULE = 16  # keys that are skipped, or evaluated exactly, together


def bounded_roots(rules: Rules | None) -> list[Node]:
    """The mask, and whether it fails: a pair at which it may is never skipped, but reported."""
    if rules is None or rules.mask is None:
        return []
    fallible = filter(graph.can_fail, graph.walk(rules.mask))
    return [rules.mask, graph.any_of(*map(analysis.fails, fallible))]


def pyramid_words(rules: Rules | None) -> int:
    """Of one entry: whether it is filled in, and two ends for each per-key value."""
    leaves = Hoisted.key_leaves(bounded_roots(rules))
    return 1 + 2 * len(leaves) if leaves else 0


class TileSearch:
    def __init__(self, hoisted: Hoisted) -> None:
        self._hoisted, self._panel, self._size = hoisted, hoisted.panel, hoisted.chunk_size
        task, structure = self._panel.task, self._panel.structure
        roots = bounded_roots(structure.rules)
        self._row_leaves = list(filter(is_per_row, frontier(roots, hoisted.is_row_or_key)))
        self._key_leaves = Hoisted.key_leaves(roots) if self._size else []
        self._ends = _placeholders(self._row_leaves + self._key_leaves)
        self._some, self._every = _tests(roots, self._ends)
        self._words = pyramid_words(structure.rules)

        # Each table has two rows for a leaf, and a column for each block or granule.
        blocks, self._granules = structure.panel // structure.block, self._size // GRANULE
        self._of_blocks = Matrix.allocate(task, I64, 2 * len(self._row_leaves), blocks + 1)
        self._of_panel = self._of_blocks[0, blocks]
        self._of_granules = Matrix.allocate(task, I64, 2 * len(self._key_leaves), self._granules)
        with subroutine():
            for block in self._panel.blocks():
                to = self._of_blocks[0, block.start // structure.block]
                _measure(self._row_leaves, hoisted.of_row, block, to)
            count = ceil_div(self._panel.rows.stop, structure.block)
            _join(self._row_leaves, lambda i: self._of_blocks[0, i], count, self._of_panel)

    def may_see(self, keys: Range) -> Value:
        """For the decode kernel, which hoists nothing for its keys and so has no pyramid."""
        known = self._known(self._of_panel, keys.start, keys.stop - 1)
        return self._renderer([self._some]).evaluate(known)[0]

    def next_chunk(self, origin: Value) -> Value:
        """The first chunk from `origin` on that may have a visible pair; else one past them all."""
        panel, size, result = self._panel, self._size, self._panel.task.worker.allocate(I64, 1)
        with subroutine():
            renderer = self._renderer([self._some])
            chunks = ceil_div(panel.task.sequence.k_len, size)
            index, level = Variable(origin // size), Variable(0)
            with repeat_while(lambda: (index.value * size < panel.keys.stop) & (level.value >= 0)):
                first, height = index.value, level.value
                hidden = Variable(False, BOOL)
                with when(self._complete(first, height)):
                    keys = Range(first * size, (first + (1 << height)) * size).clip(panel.keys)
                    of_keys = self._intervals(self._key_leaves, self._entry(first, height)[1, 0])
                    known = self._known(self._of_panel, keys.start, keys.stop - 1) | of_keys
                    hidden.value = ~renderer.evaluate(known)[0]
                # After a hidden run try one that is twice as long, and else one half as long.
                after = first + (1 << height)
                longest = minimum(lowest_bit(after), bit_length((chunks - after) | 1) - 1)
                index.value = where(hidden.value, after, first)
                level.value = where(hidden.value, minimum(height + 1, longest), height - 1)
            result[0] = index.value * size
        return result[0]

    def enter(self, origin: Value) -> None:
        """Take the intervals of a chunk whose values `Hoisted` has computed."""
        if not self._key_leaves:
            return
        hoisted, leaves = self._hoisted, self._key_leaves
        with subroutine():
            slots = minimum(self._panel.task.sequence.k_len - origin, self._size)
            for slot in loop(0, slots, GRANULE):
                granule = Range(slot, minimum(slot + GRANULE, slots))
                to = self._of_granules[0, slot // GRANULE]
                _measure(leaves, lambda x, i: hoisted.keys[x].load(i), granule, to)
            entry = self._entry(origin // self._size, 0)
            with when(entry.pointer.peek() == 0):
                count = ceil_div(slots, GRANULE)
                _join(leaves, lambda i: self._of_granules[0, i], count, entry[1, 0])
                entry.pointer.publish(1)

    def test_granules(self, block: Range, origin: Value, wanted: Range) -> tuple[Value, Value]:
        """A bit for each `wanted` granule: (some pair may be visible, every pair is)."""
        structure = self._panel.structure
        lanes = min(structure.target.vector_bytes // 8, self._granules)
        renderer = self._renderer([self._some, self._every])
        of_rows = self._of_blocks[0, block.start // structure.block]
        some, every = Variable(0, U64), Variable(0, U64)
        for granule in loop(wanted.start & -lanes, wanted.stop, lanes):
            first = lane_numbers(I64, lanes) * GRANULE + (origin + granule * GRANULE)
            known = self._known(of_rows, first, first + (GRANULE - 1))
            known |= self._intervals(self._key_leaves, self._of_granules[0, granule], lanes)
            found = renderer.evaluate(known, lanes, narrow=False)
            for bits, flags in zip((some, every), found, strict=True):
                bits.value |= bitmask(flags) << granule.to(U64)
        return some.value, every.value

    def _renderer(self, roots: Sequence[Node]) -> Renderer:
        ends = [end for pair in self._ends.values() for end in pair]
        return Renderer(self._panel.task, roots, ends)

    def _known(self, of_rows: Matrix, first: Value, last: Value) -> dict[Node, Value]:
        offset = self._panel.task.sequence.k_offset
        keys = {bounds.KV_FIRST: first + offset, bounds.KV_LAST: last + offset}
        return keys | self._intervals(self._row_leaves, of_rows)

    def _intervals(self, leaves: list[Node], table: Matrix, lanes: int = 0) -> dict[Node, Value]:
        known = {}
        for i, end in enumerate(end for leaf in leaves for end in self._ends[leaf]):
            x = _place(table, i, end).load(lanes)
            known[end] = x != 0 if end.type == "bool" else x
            if end.type == "float":
                known[end] = x.to(self._panel.structure.real)
        return known

    def _entry(self, first: Value, level: Index) -> Matrix:
        """The pyramid's entry for 2^level chunks, which lies midway between its two halves."""
        start = Pointer.at(self._panel.task.sequence.pyramid, I64)
        return Matrix(start + (2 * first + (1 << level) - 1) * self._words, 1)

    def _complete(self, first: Value, level: Value) -> Value | bool:
        """Whether an entry is filled in, after doing that if both of its halves are.

        Two tasks may fill an entry at once, but then they write the same numbers.
        """
        if not self._key_leaves:
            return True
        entry = self._entry(first, level)

        def half(i: Index) -> Matrix:
            return self._entry(first + i * (1 << level - 1), level - 1)

        with when((entry.pointer.peek() == 0) & (level > 0)):  # noqa: SIM117
            with when((half(0).pointer.peek() & half(1).pointer.peek()) != 0):
                _join(self._key_leaves, lambda i: half(i)[1, 0], 2, entry[1, 0])
                entry.pointer.publish(1)
        return entry.pointer.peek() != 0


def _placeholders(leaves: Sequence[Node]) -> dict[Node, tuple[Node, Node]]:
    """A node for each end of each leaf's interval: numbers at places that no call has."""
    ends = {
        leaf: (graph.number(-1 - 2 * i, leaf.type), graph.number(-2 - 2 * i, leaf.type))
        for i, leaf in enumerate(leaves)
    }
    return ends | {x: bounds.TILE[x] for x in (Q_IDX, KV_IDX)}


def _tests(roots: Sequence[Node], ends: dict[Node, tuple[Node, Node]]) -> tuple[Node, Node]:
    ranges: dict[Node, Any] = dict(ends)
    for leaf, (low, high) in ends.items():
        if leaf.type == "float":  # a NaN among the values has made both ends NaN
            ranges[leaf] = bounds.Interval(low, high, graph.apply("ne", low, low))
    mask, fails = map(bounds.intervals(roots, ranges, tables=False).get, roots)
    assert mask and fails
    return graph.any_of(mask.high, fails.high), graph.all_of(mask.low, ~fails.high)


def _place(table: Matrix, row: int, node: Node) -> Pointer:
    return table.at(row).view(F64 if node.type == "float" else I64)


def _measure(
    leaves: Sequence[Node], value: Callable[[Node, Value], Value], over: Range, to: Matrix
) -> None:
    """Write each leaf's least and greatest value into the column `to`."""

    def ends(n: int, leaf: Node, i: Value) -> tuple[Value, Value]:
        x = value(leaf, i).to(F64 if leaf.type == "float" else I64)
        return x, x

    _extremes(leaves, ends, over, to)


def _join(
    leaves: Sequence[Node], column: Callable[[Value], Matrix], count: Index, to: Matrix
) -> None:
    """Write the intervals that hold those of so many columns."""

    def ends(n: int, leaf: Node, i: Value) -> tuple[Value, Value]:
        return _place(column(i), 2 * n, leaf).load(), _place(column(i), 2 * n + 1, leaf).load()

    _extremes(leaves, ends, Range.upto(count), to)


def _extremes(
    leaves: Sequence[Node],
    ends: Callable[[int, Node, Value], tuple[Value, Value]],
    over: Range,
    to: Matrix,
) -> None:
    for n, leaf in enumerate(leaves):
        low, high = map(Variable, ends(n, leaf, over.start))
        for i in loop(over.start + 1, over.stop):
            x, y = ends(n, leaf, i)
            low.value, high.value = least(low.value, x), greatest(high.value, y)
        _place(to, 2 * n, leaf).store(low.value)
        _place(to, 2 * n + 1, leaf).store(high.value)
