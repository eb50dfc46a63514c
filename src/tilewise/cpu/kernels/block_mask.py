"""Which pairs of a panel and a chunk the band, the mask array and `mask_mod` leave visible.

Each block gets the runs of keys that it sees. Where it sees only some of their pairs, each key gets
a word with a bit for each row. Intervals and the mask's summary decide most granules of keys, and
only the others are evaluated pair by pair.
"""

from collections.abc import Callable, Iterator

from tilewise.cpu.kernels import mask_summary
from tilewise.cpu.kernels.hoisting import OVERHANG, Hoisted, before
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Range
from tilewise.cpu.kernels.tile_search import GRANULE, TileSearch, bounded_roots
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.integers import shift_left
from tilewise.cpu.simd.lanes import bit_length, bitmask, lane_numbers, lowest_bit
from tilewise.cpu.simd.values import (
    BOOL,
    I32,
    I64,
    U32,
    U64,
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
        self._search = TileSearch(hoisted) if bounded_roots(structure.rules) else None
        if self._graph is None:
            return
        blocks, self._word = (
            structure.panel // structure.block,
            U32 if structure.block <= 32 else U64,
        )
        # For each block: a bit for each granule that it sees, whether it has `_rows`, ...
        self._granules, self._partial = (task.worker.allocate(I64, blocks) for _ in range(2))
        # ... for each granule a bit for each key that it sees, and for each key one for each row.
        self._keys = Matrix.allocate(task, I64, blocks, self.chunk_size // GRANULE)
        self._rows = Matrix.allocate(task, self._word, blocks, self.chunk_size + OVERHANG)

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
        seen = self.panel.task.worker.allocate(I64, 2)
        seen[0], seen[1] = keys.stop, keys.start
        with subroutine():
            for block in self.panel.blocks():
                found = self._classify(block, origin, self.panel.seen_by_any(block).clip(keys))
                seen[0] = where(found.some, minimum(seen[0], found.start), seen[0])
                seen[1] = where(found.some, maximum(seen[1], found.stop), seen[1])
        return Range(seen[0], seen[1])

    def runs(
        self, block: Range, origin: Value, keys: Range
    ) -> Iterator[tuple[Range, Value | bool]]:
        """(a run of the chunk's `keys` that the block sees, whether `visible` has to be asked)."""
        keys = self.panel.seen_by_any(block).clip(keys)
        if self._graph is None:
            with when(keys.some):
                yield keys, False
            return
        index = block.start // self.panel.structure.block
        left = Variable(self._granules[index])
        with repeat_while(lambda: left.value != 0):
            carried = left.value + (left.value & -left.value)  # which clears the lowest run of bits
            run = Range(lowest_bit(left.value), lowest_bit(carried))
            left.value &= carried
            yield self._extent(index, origin, run, keys), self._partial[index] != 0

    def visible(
        self, block: Range, strip: Value, slot: Value, masked: Value | bool = True
    ) -> Callable[[Value], Value]:
        """Gives the strip's lanes that see a key, by its distance from the chunk's `slot`."""
        structure, lane, parts = self.panel.structure, strip - block.start, self._word.bits // 32
        words = self._rows.at(block.start // structure.block, slot).view(U32) + lane // 32
        bits = constant(U32, 1) << lane_numbers(U32, structure.lanes) + (lane % 32).to(U32)
        if isinstance(masked, Value):  # every lane passes a test for no bit
            bits = where(masked, bits, 0)
        return lambda rank: words[rank * parts] & bits == bits

    def _classify(self, block: Range, origin: Value, keys: Range) -> Range:
        """Fill in a block's tables. Returns the keys from the first to the last that it sees."""
        panel, index = self.panel, block.start // self.panel.structure.block
        some, partial = Variable(0), Variable(False, BOOL)
        start, stop, every = Variable(keys.start), Variable(keys.stop), Variable(-1)
        with when(keys.some):
            if panel.structure.has("mask"):
                (start.value, stop.value), hides = mask_summary.scan(panel, block, keys)
                every.value = where(hides, 0, -1)
            with when(start.value < stop.value):
                span = Range(
                    (start.value - origin) // GRANULE, ceil_div(stop.value - origin, GRANULE)
                )
                some.value = wanted = (1 << span.stop) - (1 << span.start)
                if self._search is not None:
                    tests = self._search.test_granules(block, origin, span)
                    some.value &= tests[0].to(I64)
                    every.value &= tests[1].to(I64)
                partial.value = wanted & ~every.value != 0
        with when(partial.value):
            some.value = self._evaluate(block, origin, keys, some.value, every.value)
        self._granules[index], self._partial[index] = some.value, partial.value.to(I64)
        stop.value = start.value
        with when(some.value != 0):
            span = Range(lowest_bit(some.value), bit_length(some.value))
            start.value, stop.value = self._extent(index, origin, span, keys)
        return Range(start.value, stop.value)

    def _evaluate(
        self, block: Range, origin: Value, keys: Range, some: Value, every: Value
    ) -> Value:
        """Write the words of `some` granules. Returns those in which any row sees any key."""
        assert self._graph is not None
        rule, index = (
            self._hoisted.along_keys([self._graph], GRANULE),
            block.start // self.panel.structure.block,
        )
        left, seen = Variable(some), Variable(0)
        with repeat_while(lambda: left.value != 0):
            granule = lowest_bit(left.value)
            left.value &= left.value - 1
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
        task, query = self.panel.task, self.panel.query.of(block.start)
        group = task.worker.constants.group
        skipped = task.item.row_start + block.start - query * group  # of the first query's rows

        def rows_before(first_query: Value) -> Value:
            near = minimum(maximum(first_query - query, -GRANULE), block.count).to(I32)
            queries = maximum(lane_numbers(I32, GRANULE) + near, 0)
            rows = minimum(
                maximum(queries * group.to(I32) - skipped.to(I32), 0), block.count.to(I32)
            )
            return shift_left(constant(self._word, 1), rows.to(self._word)) - 1

        band = rows_before(key - task.sequence.lower + 1) & ~rows_before(
            key - task.sequence.upper + 1
        )
        inside = before(key, keys.stop, GRANULE) & ~before(key, keys.start, GRANULE)
        return where(inside, band, 0)

    def _extent(self, index: Value, origin: Value, granules: Range, keys: Range) -> Range:
        """From the first key that a block sees in these granules to the last."""
        first, last = granules.start, granules.stop - 1
        start = origin + first * GRANULE + lowest_bit(self._keys.at(index, first).load())
        stop = origin + last * GRANULE + bit_length(self._keys.at(index, last).load())
        partial = self._partial[index] != 0
        return Range(where(partial, start, keys.start), where(partial, stop, keys.stop))
