"""The decode kernel's two products, straight from the cache's memory.

Each prefetches, evenly and in order, what the other will read next.
"""

from collections.abc import Iterator

from tilewise.cpu.kernels.matmul import Matrix, add_outer_product, multiply_add, word
from tilewise.cpu.kernels.pack import pack_along, row_words
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import KeyRows, Row, blank, columns
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Operand
from tilewise.cpu.simd.casts import interleave, narrow
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.lanes import section, sum_each
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import U8, U32, Value, ceil_div, constant, fma, minimum, round_up

TILE_BYTES = 8 * 1024  # of keys, or of values: one being read and one arriving share L1
CHUNK = 1024  # keys that are located at a time
GROUP = 4  # rows that share each load and conversion of a key or value
PAGE_BYTES = 4096


class Stream:
    def __init__(self, panel: Panel) -> None:
        self._panel, task = panel, panel.task
        structure = self._structure = panel.structure
        widest = max(structure.size_of(name) * task[name].element.bits // 8 for name in "kv")
        self.tile = min(max(1 << (TILE_BYTES // widest).bit_length() - 1, 16), 128)
        self.height: int = round_up(structure.decode_rows, GROUP)
        self.keys, self.values = (KeyRows(task, name, CHUNK + 4 * self.tile) for name in "kv")
        self.scores = Matrix.allocate(task, structure.real, self.height, self.tile)
        self.out = Matrix.padded(task, structure.real, self.height, structure.value_size)
        # Only a bfloat16 cache is multiplied in pairs; a quantised one widens straight to float.
        self._products, self._of_values = (
            structure if task[name].dtype == "bfloat16" else structure.unpaired() for name in "kv"
        )
        self._weights = self.scores.view(word(self._of_values))
        self._queries = Matrix.padded(task, word(self._products), self.height, structure.head_size)

        def query(row: Value) -> Row:
            return panel.row("q", minimum(row, task.rows - 1))

        rows = Range.upto(round_up(task.rows, GROUP))
        pack_along(self._products, self._queries, query, rows, structure.head_size)
        for row in loop(*rows):
            for column in loop(0, structure.value_size, structure.lanes):
                self.out.at(row, column).store(constant(structure.vector, 0.0))

    def tiles(self) -> Iterator[tuple[Value, Range]]:
        """(the slot of its first key, its keys) for each tile."""
        keys = self._panel.keys
        for origin in loop(*keys, CHUNK):
            with subroutine():
                located = minimum(keys.stop - origin, CHUNK + 2 * self.tile)  # more, to prefetch
                for rows in (self.keys, self.values):
                    rows.locate(origin, origin + located, origin)
                    self._pad(rows, located)
            stop = minimum(origin + CHUNK, keys.stop)
            for start in loop(origin, stop, self.tile):
                yield start - origin, Range(start, minimum(start + self.tile, stop))

    def multiply_keys(self, slot: Value, count: Value) -> None:
        """scores = Q K^T."""
        with subroutine():
            self._touch_pages(slot + 2 * self.tile)
            for first, height in self._groups():
                width = min(self._sums // height, self._structure.lanes, 8)
                for rank in loop(0, count, width):
                    self._dot(first, height, slot, rank, width)

    def set_weights(self, row: Value, rank: Value, weights: Value) -> None:
        """Put a vector of weights in the place of their scores."""
        if self._of_values.per_word == 2:
            weights = narrow(weights, "bfloat16").view(U32)
        self._weights.at(row, rank // self._of_values.per_word).store(weights)

    def add_values(self, slot: Value, count: Value, rescale: Matrix) -> None:
        """out = out * rescale + scores V."""
        lanes, size, per_word = self._structure.lanes, self.values.size, self._of_values.per_word
        with subroutine():
            for first, height in self._groups():
                span = min(self._sums // height, 8) * lanes
                passes = ceil_div(size, span)
                for start, width in columns(size, span, unroll=1):
                    out, offsets = self.out[first, start], range(0, width, lanes)
                    zero = constant(self._structure.vector, 0.0)
                    sums = [[Variable(zero) for _ in offsets] for _ in range(height)]
                    for rank in loop(0, count, per_word):
                        for i in range(per_word):
                            step = start // span * self.tile + rank + i
                            ahead = slot + self.tile + step // passes
                            _prefetch(self.keys, ahead, step % passes, passes)
                        vectors = self._load_values(slot + rank, start, width)
                        add_outer_product(sums, self._weights[first, rank // per_word], vectors)
                    for m, totals in enumerate(sums):
                        factor = rescale.at(first + m).load(lanes)
                        for n, total in zip(offsets, totals, strict=True):
                            out.at(m, n).store(fma(out.at(m, n).load(lanes), factor, total.value))

    @property
    def _sums(self) -> int:
        return self._structure.target.registers // 2

    def _groups(self) -> Iterator[tuple[Value, int]]:
        """(first row, rows) of each group. A last single row is a group of its own."""
        rows = self._panel.rows.stop
        for first in loop(0, rows - 1, GROUP):
            yield first, GROUP
        with when(rows % GROUP == 1):
            yield rows - 1, 1

    def _load_values(self, slot: Value, column: Index, count: int) -> list[Value]:
        """`count` columns as vectors of words, each of which runs across the values from `slot`."""
        structure, lanes = self._of_values, self._structure.lanes
        values = self.values
        rows = [Row(values.array, values.addresses[slot + i]) for i in range(structure.per_word)]
        if structure.per_word == 1:
            return _load(structure, rows[0], column, count)
        return [
            interleave(*(row.bfloat16(column + i, min(count - i, lanes)) for row in rows))
            for i in range(0, count, lanes)
        ]

    def _dot(self, first: Value, height: int, slot: Value, rank: Value, width: int) -> None:
        """The scores of `height` rows and `width` keys, each summed in a vector of its own."""
        products, lanes = self._products, self._structure.lanes
        keys = [Row(self.keys.array, self.keys.addresses[slot + rank + n]) for n in range(width)]
        sums = [[Variable(constant(products.vector, 0.0)) for _ in keys] for _ in range(height)]
        span = lanes * products.per_word * _at_once(self.keys.array)
        steps = ceil_div(self.keys.size, span)
        for column, count in columns(self.keys.size, span, unroll=4):
            for n in range(width):
                share = column // span * width + n
                _prefetch(self.values, slot + rank + share // steps, share % steps, steps)
            for i, words in enumerate(
                zip(*(_load(products, key, column, count) for key in keys), strict=True)
            ):
                queries = self._queries[first, column // products.per_word + i * lanes]
                for m, totals in enumerate(sums):
                    query = queries.at(m).load(lanes)
                    for total, key in zip(totals, words, strict=True):
                        total.value = multiply_add(query, key, total.value)
        together = min(lanes // width, height)
        for m in range(0, height, together):
            dots = sum_each([total.value for totals in sums[m : m + together] for total in totals])
            for i in range(together):
                self.scores.at(first + m + i, rank).store(section(dots, i * width, width))

    def _pad(self, rows: KeyRows, located: Value) -> None:
        """Blank the rest of the last tile. Past it, which is only prefetched, put the next head."""
        lanes, end = self._structure.lanes, round_up(located, self.tile)
        for slot in loop(located, end, lanes):
            rows.addresses[slot] = blank().spread(lanes)
        for slot in loop(0, 2 * self.tile, lanes):
            rows.addresses[end + slot] = (rows.addresses + slot).load(
                lanes
            ) + rows.array.strides.head

    def _touch_pages(self, slot: Value) -> None:
        """Fetch a line of each page further ahead, which has its address translated in time."""
        for rows in (self.keys, self.values):
            each = max(PAGE_BYTES * 8 // (rows.size * rows.array.element.bits), 1)
            for i in loop(0, self.tile, min(each, 16)):
                Pointer.at(rows.addresses[slot + i], U8).prefetch(2)


def _at_once(array: Operand) -> int:
    """The vectors to convert together. float8 takes several steps, on lanes of half the width."""
    return 2 if array.dtype == "float8_e4m3fn" else 1


def _load(structure: Structure, row: Row, column: Index, count: int) -> list[Value]:
    """`count` columns of a row as vectors of words."""
    lanes = structure.lanes
    if structure.per_word == 2:
        return [row_words(structure, row, column, count)]
    vectors, span = [], lanes * _at_once(row.array)
    for start in range(0, count, span):
        size = min(count - start, span)
        x = row.load(column + start, size, span)
        vectors += [section(x, lane, lanes) for lane in range(0, size, lanes)]
    return vectors


def _prefetch(rows: KeyRows, slot: Value, share: Index, shares: int) -> None:
    """Fetch one of so many equal shares of a row."""
    lines = ceil_div(rows.size * rows.array.element.bits // 8, CACHE_LINE)
    each = ceil_div(lines, shares)
    first = share * lines // shares
    if isinstance(share, int):
        each = (share + 1) * lines // shares - first
    start = Pointer.at(rows.addresses[slot], U8) + first * CACHE_LINE
    for line in range(each):
        (start + line * CACHE_LINE).prefetch(1)
