"""The decode kernel's two products, straight from the cache's memory.

Each prefetches, evenly and in order, what will be read next.
"""

import functools
from collections.abc import Callable, Iterator

from tilewise.cpu.kernels.matmul import Matrix, word
from tilewise.cpu.kernels.pack import pack_along
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.readers import tile_reader, tile_size
from tilewise.cpu.kernels.rows import KeyRows, Row, blank, columns
from tilewise.cpu.kernels.stream_prefetch import AHEAD, RowPrefetcher, StreamPrefetcher
from tilewise.cpu.kernels.units.vector import add_outer_product, multiply_add
from tilewise.cpu.simd.casts import narrow
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.lanes import section, sum_each
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.simd.values import U32, Value, ceil_div, constant, fma, minimum, round_up

CHUNK = 1024  # keys that are located at a time
GROUP = 4  # rows that share each load and conversion of a key or value
UNROLL = 4  # steps in a trip of an inner loop, which share the prefetcher's arithmetic
BATCH = 16  # keys whose dot products are summed across lanes together

Dot = Callable[[Value], list[list[Value]]]  # `Stream._dot` for a group, by the rank of a key


class Stream:
    def __init__(self, panel: Panel) -> None:
        self._panel, task = panel, panel.task
        structure = self._structure = panel.structure
        self.tile = tile_size(task)
        self._avx2 = structure.target.name == "avx2"
        # With AVX-512, a single row reads the cache faster by four keys at a time than by eight.
        self._keys_at_once = 4 if structure.target.vector_bytes == CACHE_LINE else structure.lanes
        self.height: int = round_up(structure.decode_rows, GROUP)
        names = "kv" if structure.has("v") else "k"  # without v, the keys stand in for the values
        self._rows = [KeyRows(task, name, CHUNK + 2 * AHEAD * self.tile) for name in names]
        self._readers = [tile_reader(x, self.tile, across=x.name == "v") for x in self._rows]
        self.keys, self.values = self._rows[0], self._rows[-1]
        self._keys, self._values = self._readers[0], self._readers[-1]
        self._prefetcher = StreamPrefetcher(self._rows, self.tile, ceil_div(task.rows, GROUP))
        self.scores = Matrix.allocate(task, structure.real, self.height, self.tile)
        self.out = Matrix.padded(task, structure.real, self.height, structure.value_size)
        self._weights = self.scores.view(word(self._values.structure))
        products = self._keys.structure
        self._queries = Matrix.padded(task, word(products), self.height, structure.head_size)

        def query(row: Value) -> Row:
            return panel.row("q", minimum(row, task.rows - 1))

        rows = Range.upto(round_up(task.rows, GROUP))
        pack_along(products, self._queries, query, rows, structure.head_size)
        for row in loop(*rows):
            for column in loop(0, structure.value_size, structure.lanes):
                self.out.at(row, column).store(constant(structure.vector, 0.0))

    def tiles(self, wanted: Callable[[Range], Value | bool]) -> Iterator[tuple[Value, Range]]:
        """(the slot of its first key, its keys) for each tile of the chunks that are `wanted`."""
        keys = self._panel.keys
        for origin in loop(*keys, CHUNK):
            stop = minimum(origin + CHUNK, keys.stop)
            with when(wanted(Range(origin, stop))):
                with subroutine():
                    located = minimum(keys.stop - origin, CHUNK + AHEAD * self.tile)
                    for rows in self._rows:
                        rows.locate(origin, origin + located, origin)
                        self._pad(rows, located)
                for start in loop(origin, stop, self.tile):
                    for reader in self._readers:
                        reader.make_contiguous(start - origin, stop - origin)
                    yield start - origin, Range(start, minimum(start + self.tile, stop))

    def multiply_keys(self, slot: Value, count: Value) -> None:
        """scores = Q K^T."""
        self._keys.enter(slot, count)
        with subroutine():
            narrow_loads = self._keys.span * self.keys.array.element.bits < 8 * CACHE_LINE
            prefetcher = self._prefetcher.during_keys(slot, twice=narrow_loads)
            for first, height in self._groups():
                width = min(self._width(height), self._keys_at_once)
                dot = functools.partial(self._dot, prefetcher, first, height, width)
                batched = height > 1 and self._unrolls(height)
                score = self._score_in_batches if batched else self._score
                score(self.scores[first, 0], dot, height, width, count)

    def set_weights(self, row: Value, rank: Value, weights: Value) -> None:
        """Put a vector of weights in the place of their scores."""
        per_word = self._values.structure.per_word
        if per_word == 2:
            weights = narrow(weights, "bfloat16").view(U32)
        self._weights.at(row, rank // per_word).store(weights)

    def add_values(self, slot: Value, count: Value, rescale: Matrix) -> None:
        """out = out * rescale + scores V."""
        lanes, size = self._structure.lanes, self.values.size
        per_word = self._values.structure.per_word
        self._values.enter(slot, count)
        with subroutine():
            prefetcher = self._prefetcher.during_values(slot)
            for first, height in self._groups():
                # The weights are 0 from `count` to the end of their vector.
                keys = UNROLL if self._unrolls(height) else per_word
                for start, width in columns(size, self._width(height) * lanes, unroll=1):
                    out, offsets = self.out[first, start], range(0, width, lanes)
                    zero = constant(self._structure.vector, 0.0)
                    sums = [[Variable(zero) for _ in offsets] for _ in range(height)]
                    for rank in loop(0, count, keys):
                        weights = self._weights[first, rank // per_word]
                        for i in prefetcher.steps(keys // per_word, keys * width / size):
                            vectors = self._values.row(rank + i * per_word)(start, width)
                            add_outer_product(sums, weights[0, i], vectors)
                    for m, totals in enumerate(sums):
                        factor = rescale.at(first + m).load(lanes)
                        for n, total in zip(offsets, totals, strict=True):
                            out.at(m, n).store(fma(out.at(m, n).load(lanes), factor, total.value))

    def _unrolls(self, height: int) -> bool:
        """Whether a group waits for arithmetic, which unrolling and batching save on AVX2.

        Otherwise it waits for memory, which plain loops request more evenly.
        """
        short = height > 1 and self.keys.size <= 64
        return self._avx2 and (short or self.keys.array.element.bits < 32)

    def _width(self, height: int) -> int:
        """The vectors of sums for each row of a group."""
        return min(self._structure.target.registers // 2 // height, 8)

    def _groups(self) -> Iterator[tuple[Value, int]]:
        """(first row, rows) of each group. A short last group has its own code, or is padded."""
        rows, heights = self._panel.rows.stop, (1, 2) if self._avx2 else (1,)
        for first in loop(0, rows - len(heights), GROUP):
            yield first, GROUP
        for height in heights:
            with when(rows % GROUP == height):
                yield rows - height, height

    def _score(self, scores: Matrix, dot: Dot, height: int, width: int, count: Value) -> None:
        together = min(self._structure.lanes // width, height)  # rows that share a vector
        for step in loop(0, ceil_div(count, width)):  # by ranks, the bound would be on the stack
            rank = step * width
            sums = dot(rank)
            for m in range(0, height, together):
                dots = sum_each([total for totals in sums[m : m + together] for total in totals])
                for i in range(together):
                    scores.at(m + i, rank).store(section(dots, i * width, width))

    def _score_in_batches(
        self, scores: Matrix, dot: Dot, height: int, width: int, count: Value
    ) -> None:
        """Puts off the sums across lanes, since a few at a time would stall the multiply-adds."""
        lanes = self._structure.lanes
        sums = Matrix.allocate(self._panel.task, self._structure.real, height * BATCH, lanes)
        for start in loop(0, count, BATCH):
            for i in loop(0, BATCH, width):
                for m, totals in enumerate(dot(start + i)):
                    for n, total in enumerate(totals):
                        sums[i, 0].at(m * BATCH + n).store(total)
            for i in loop(0, BATCH, lanes):
                for m in range(height):
                    vectors = [sums[i, 0].at(m * BATCH + n).load(lanes) for n in range(lanes)]
                    scores.at(m, start + i).store(sum_each(vectors))

    def _dot(
        self, prefetcher: RowPrefetcher, first: Value, height: int, width: int, rank: Value
    ) -> list[list[Value]]:
        """For each of `height` rows and `width` keys, a vector whose lanes sum to their product."""
        products, lanes, size = self._keys.structure, self._structure.lanes, self.keys.size
        keys = [self._keys.row(rank + n) for n in range(width)]
        sums = [[Variable(constant(products.vector, 0.0)) for _ in keys] for _ in range(height)]
        span = self._keys.span
        for start, length in columns(
            size, span * UNROLL if self._unrolls(height) else span, unroll=UNROLL
        ):
            for step in prefetcher.steps(ceil_div(length, span), width * length / size):
                column, count = start + step * span, min(length - step * span, span)
                for i, words in enumerate(zip(*(key(column, count) for key in keys), strict=True)):
                    queries = self._queries[first, column // products.per_word + i * lanes]
                    for m, totals in enumerate(sums):
                        query = queries.at(m).load(lanes)
                        for total, key in zip(totals, words, strict=True):
                            total.value = multiply_add(query, key, total.value)
        return [[total.value for total in totals] for totals in sums]

    def _pad(self, rows: KeyRows, located: Value) -> None:
        """Fill up the last tile with zeros. The next head's rows follow, only to be prefetched."""
        lanes, end = self._structure.lanes, round_up(located, self.tile)
        for slot in loop(located, end, lanes):
            rows.addresses[slot] = blank().spread(lanes)
        for slot in loop(0, AHEAD * self.tile, lanes):
            addresses = (rows.addresses + slot).load(lanes)
            rows.addresses[end + slot] = addresses + rows.array.strides.head
