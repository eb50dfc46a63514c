"""Which pairs of a panel and a chunk the band, the mask array and `mask_mod` leave visible.

Each block gets the runs of keys that it sees. Where it sees only some of their pairs, each key gets
a word with a bit for each row. Intervals and the mask's summary decide most granules of keys, and
only the others are evaluated pair by pair.
"""

import operator
from collections.abc import Callable, Iterator

from tilewise.cpu.kernels import mask_summary
from tilewise.cpu.kernels.hoisting import OVERHANG, Hoisted
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Range
from tilewise.cpu.kernels.rule_inputs import before
from tilewise.cpu.kernels.tile_search import GRANULE, TileSearch
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.integers import shift_left
from tilewise.cpu.simd.lanes import (
    bit_count,
    bit_length,
    bitmask,
    lane_numbers,
    lowest_bit,
    set_bits,
)
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import (
    I32,
    I64,
    U8,
    U32,
    U64,
    Type,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    where,
)


class BlockMask:
    def __init__(self, hoisted: Hoisted) -> None:
        self.panel, self.chunk_size, self._hoisted = hoisted.panel, hoisted.chunk_size, hoisted
        task, structure = self.panel.task, self.panel.structure
        self._graph = structure.composed.mask
        self._search = TileSearch(hoisted) if structure.searches else None
        self.seen: Pointer | None = None
        if self._graph is None:
            return
        blocks, granules = structure.panel // structure.block, self.chunk_size // GRANULE
        self._word = Type("uint", max(structure.block, 8))
        # For each block: a bit for each granule that it sees, whether it has `_rows`, ...
        self._granules, self._partial = (task.worker.allocate(I64, blocks) for _ in range(2))
        # ... for each granule a bit for each key that it sees, and for each key one for each row.
        self._keys = Matrix.allocate(task, I64, blocks, granules)
        self._rows = Matrix.allocate(task, self._word, blocks, self.chunk_size + OVERHANG)
        self.seen = task.worker.allocate(I64, granules)  # like `_keys`, for the whole panel

    def next_chunk(self, origin: Value) -> Value:
        """The first chunk from `origin` on that may have a visible pair."""
        return origin if self._search is None else self._search.next_chunk(origin)

    def enter(self, origin: Value, keys: Range) -> Range:
        """Prepare the chunk at `origin`. Returns `keys` less the ends that no row sees."""
        self._hoisted.enter(origin, keys)
        if self._graph is None:
            return keys
        if self._search is not None:
            self._search.enter(origin)
        ends = self.panel.task.worker.allocate(I64, 2)
        with subroutine():
            keys, mixed = self._trim_for_panel(keys)
            for block in self.panel.blocks():
                self._classify(block, origin, self.panel.seen_by_any(block).clip(keys), mixed)
            ends[0], ends[1] = self._join_blocks(origin)
        return Range(ends[0], ends[1])

    def score_vectors(self, keys: Range) -> Value:
        """About how many vectors of scores the chunk has whose `keys` `enter` has returned."""
        panel, structure = self.panel, self.panel.structure
        if self._graph is None:
            middle = panel.rows.stop // 2
            seen = panel.seen_by_any(Range(middle, middle + 1)).clip(keys).count
            return panel.strip_count(panel.rows) * maximum(seen, 0)
        granules = Variable(0)
        for index in loop(0, where(keys.some, ceil_div(panel.rows.stop, structure.block), 0)):
            granules.value += bit_count(self._granules[index])
        return granules.value * (GRANULE * structure.block_strips)

    def runs(
        self, block: Range, origin: Value, keys: Range
    ) -> Iterator[tuple[Range, Value | bool]]:
        """(a run of the chunk's `keys` that the block sees, whether `visible` has to be asked)."""
        if self._graph is None:
            keys = self.panel.seen_by_any(block).clip(keys)
            with when(keys.some):
                yield keys, False
            return
        index = block.start // self.panel.structure.block
        left = Variable(self._granules[index])
        with repeat_while(lambda: left.value != 0):
            carried = left.value + (left.value & -left.value)  # which clears the lowest run of bits
            run = Range(lowest_bit(left.value), lowest_bit(carried))
            left.value &= carried
            yield _extent(self._keys.at(index), origin, run), self._partial[index] != 0

    def visible(
        self, block: Range, strip: Value, slot: Value, masked: Value | bool = True
    ) -> Callable[[Value], Value]:
        """Gives the strip's lanes that see a key, by its distance from the chunk's `slot`."""
        structure, lane = self.panel.structure, strip - block.start
        words = self._rows.at(block.start // structure.block, slot)
        words = (words.view(U8) + lane // 8).view(self._word)  # so that the strip's bits come first
        bits = constant(U32, 1) << lane_numbers(U32, structure.lanes) + (lane % 8).to(U32)
        if isinstance(masked, Value):  # with no bit to test, every lane is visible
            bits = where(masked, bits, 0)
        return lambda rank: (words + rank).view(U32).load() & bits == bits

    def _trim_for_panel(self, keys: Range) -> tuple[Range, Value | bool]:
        """(the keys for the blocks to look at, whether each has to trim them for itself).

        In most chunks a mask shows all rows the same run of keys, or none, and one look will do.
        """
        if not self.panel.structure.has("mask"):
            return keys, False
        shown = self._trim(self.panel.rows, keys, every := Variable(-1))
        mixed = every.value != -1
        return Range(*(where(mixed, *ends) for ends in zip(keys, shown, strict=True))), mixed

    def _classify(self, block: Range, origin: Value, keys: Range, mixed: Value | bool) -> None:
        """Fill in a block's tables."""
        panel, index = self.panel, block.start // self.panel.structure.block
        some, every, wanted = Variable(0), Variable(-1), Variable(0)
        self._keys.at(index).store(constant(I64.times(self.chunk_size // GRANULE), 0))
        if panel.structure.has("mask"):
            keys = self._trim(block, keys, every, mixed)
        with when(keys.some):
            first, stop = keys.start - origin, keys.stop - origin
            granules = Range(first // GRANULE, ceil_div(stop, GRANULE))
            some.value = wanted.value = (1 << granules.stop) - (1 << granules.start)
            if self._search is not None:
                tests = self._search.test_granules(block, origin, granules)
                some.value &= tests[0].to(I64)
                every.value &= tests[1].to(I64)
        partial = wanted.value & ~every.value != 0
        with when(partial):
            some.value = self._evaluate(block, origin, keys, some.value, every.value)
        with when(~partial):
            for granule in set_bits(some.value):
                key = origin + granule * GRANULE
                below = ((1 << minimum(maximum(end - key, 0), GRANULE)) for end in keys[::-1])
                self._keys.at(index, granule).store(operator.sub(*below))
        self._granules[index], self._partial[index] = some.value, partial.to(I64)

    def _trim(
        self, block: Range, keys: Range, every: Variable, needed: Value | bool = True
    ) -> Range:
        """`keys` less the ends that the mask hides.

        If it also hides a pair between those ends, that granule's bit in `every` is cleared.
        """
        start, stop = Variable(keys.start), Variable(keys.stop)
        with when(keys.some & needed):
            shown, hides = mask_summary.scan(self.panel, block, keys)
            start.value, stop.value = shown
            # Padding hides only the ends, and then needs no bit for each pair.
            with when((hides != 0) & shown.some):
                # But a tile starts at a whole word, which may take in a hidden key.
                ragged = shown.start % self.panel.structure.per_word != 0
                hides = mask_summary.scan(self.panel, block, shown)[1] | ragged.to(I64)
                every.value = ~(hides << shown.start % self.chunk_size // GRANULE)
        return Range(start.value, stop.value)

    def _join_blocks(self, origin: Value) -> Range:
        """Fill in `seen`. Returns the keys from the first to the last that any row sees."""
        assert self.seen is not None
        panel, granules = self.panel, self.chunk_size // GRANULE
        seen = Variable(constant(I64.times(granules), 0))
        for index in loop(0, ceil_div(panel.rows.stop, panel.structure.block)):
            seen.value |= self._keys.at(index).load(granules)
        self.seen.store(seen.value)
        some = bitmask(seen.value != 0)
        start, stop = Variable(origin), Variable(origin)
        with when(some != 0):
            span = Range(lowest_bit(some), bit_length(some))
            start.value, stop.value = _extent(self.seen, origin, span)
        return Range(start.value, stop.value)

    def _evaluate(
        self, block: Range, origin: Value, keys: Range, some: Value, every: Value
    ) -> Value:
        """Write the words of `some` granules. Returns those in which any row sees any key."""
        assert self._graph is not None
        rule = self._hoisted.along_keys([self._graph], GRANULE)
        index, seen = block.start // self.panel.structure.block, Variable(0)
        for granule in set_bits(some):
            key = origin + granule * GRANULE
            rows = Variable(self._band(block, key, keys))
            with when(every >> granule & 1 == 0):
                of_keys, active = rule.of_keys(key), rows.value != 0
                shown = Variable(constant(rows.type, 0))
                for i in loop(0, block.count):
                    row = block.stop - 1 - i
                    (visible,) = rule.evaluate(row, key, rule.of_row(row) | of_keys, active)
                    shown.value = shown.value + shown.value + visible.to(self._word)
                rows.value &= shown.value
            self._rows.at(index, granule * GRANULE).store(rows.value)
            self._keys.at(index, granule).store(flags := bitmask(rows.value != 0))
            seen.value |= (flags != 0).to(I64) << granule
        return seen.value

    def _band(self, block: Range, key: Value, keys: Range) -> Value:
        """For a granule of keys, the words of the rows whose band holds each. They are a range."""
        panel, sequence = self.panel, self.panel.task.sequence
        query = panel.query.of(block.start)
        group, count = panel.task.worker.constants.group, block.count
        wide = U64 if self._word.bits > 32 else U32  # narrower lanes have no shift of their own

        def bits_below(rows: Value) -> Value:
            return (shift_left(constant(wide, 1), rows.to(wide)) - 1).to(self._word)

        def rows_before(first_query: Value) -> Value:
            skipped = panel.task.item.row_start + block.start - query * group  # of the first query
            near = minimum(maximum(first_query - query, -GRANULE), count).to(I32)
            rows = maximum(lane_numbers(I32, GRANULE) + near, 0) * group.to(I32) - skipped.to(I32)
            return bits_below(minimum(maximum(rows, 0), count.to(I32)))

        words = Variable(bits_below(count).spread(GRANULE))
        common = panel.seen_by_all(block).clip(keys)
        with when((key < common.start) | (key + GRANULE > common.stop)):
            band = rows_before(key - sequence.lower + 1) & ~rows_before(key - sequence.upper + 1)
            inside = before(key, keys.stop, GRANULE) & ~before(key, keys.start, GRANULE)
            words.value = where(inside, band, 0)
        return words.value


def _extent(keys: Pointer, origin: Value, granules: Range) -> Range:
    """From the first to the last key of these granules whose bit is set in `keys`."""
    first, last = granules.start, granules.stop - 1
    start = origin + first * GRANULE + lowest_bit(keys[first])
    return Range(start, origin + last * GRANULE + bit_length(keys[last]))
