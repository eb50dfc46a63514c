"""The kernel for a few rows, which reads each key and value once, in place.

The rows would not fill a vector, so the products run along the head and the softmax along the keys.
"""

import math
from collections.abc import Iterator

from tilewise.cpu.kernels import masks
from tilewise.cpu.kernels.matmul import Matrix, add_outer_product, multiply_add, word
from tilewise.cpu.kernels.pack import pack_along, row_words
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.results import Partial, deliver
from tilewise.cpu.kernels.rows import KeyRows, Row, blank, columns
from tilewise.cpu.kernels.scores import Rules
from tilewise.cpu.kernels.task import Task, Worker
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.elementary import EXP_DEGREE, exp
from tilewise.cpu.simd.lanes import bitmask, lane_numbers, reduce, section, sum_each
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import I32, U8, Value, constant, maximum, minimum, round_up, where
from tilewise.problem import softmax, visibility

TILE = 64  # keys; their values are fetched into L1 or L2 while their scores are computed
CHUNK = 1024  # keys that are located at a time
GROUP = 4  # rows that share each load and conversion of a key or value


def decode(worker: Worker) -> None:
    for task in worker.tasks():
        state = _Decode(task)
        for chunk in state.chunks():
            for start in loop(*chunk, TILE):
                tile = Range(start, minimum(start + TILE, chunk.stop))
                slot = start - chunk.start
                with when(state.load_bias(tile)):
                    state.multiply_keys(slot, tile.count)
                    state.weigh(slot, tile)
                    state.add_values(slot, tile.count)
        deliver(state.panel, state.fill)


class _Decode:
    def __init__(self, task: Task) -> None:
        self.panel = panel = Panel(task)
        self.structure = structure = task.structure
        lanes, real = structure.lanes, structure.real
        self.keys, self.values = (KeyRows(task, name, CHUNK + 2 * TILE) for name in "kv")
        # Only a bfloat16 cache is multiplied in pairs; a quantised one widens straight to float.
        self.products = structure if task["k"].dtype == "bfloat16" else structure.unpaired()
        rows = round_up(structure.decode_rows, GROUP)
        self.queries = Matrix.padded(task, word(self.products), rows, structure.head_size)
        self.scores, self.bias = (Matrix.allocate(task, real, rows, TILE) for _ in range(2))
        self.out = Matrix.allocate(task, real, rows, round_up(structure.value_size, lanes))
        # A vector for each row. Each lane of `row_sum` sums its own keys.
        self.row_max, self.row_sum, self.rescale = (
            Matrix.allocate(task, real, rows, lanes) for _ in range(3)
        )
        self.slopes = task.worker.allocate(real, lanes)
        if structure.has("alibi_slopes"):
            self.slopes[0] = panel.gather("alibi_slopes", 0)

        def query(row: Value) -> Row:
            return panel.row("q", minimum(row, task.rows - 1))

        padded = Range.upto(round_up(task.rows, GROUP))
        pack_along(self.products, self.queries, query, padded, structure.head_size)
        for row in loop(*padded):
            self.row_max.at(row).store(constant(structure.vector, -math.inf))
            self.row_sum.at(row).store(constant(structure.vector, 0.0))
            for column in loop(0, structure.value_size, lanes):
                self.out.at(row, column).store(constant(structure.vector, 0.0))

    def chunks(self) -> Iterator[Range]:
        keys = self.panel.keys
        for start in loop(*keys, CHUNK):
            with subroutine():
                stop = minimum(start + CHUNK + TILE, keys.stop)  # a tile more, to prefetch
                for rows in (self.keys, self.values):
                    rows.locate(start, stop, start)
                    for slot in loop(stop - start, minimum(stop - start, CHUNK) + 2 * TILE):
                        rows.hide(slot)
            yield Range(start, minimum(start + CHUNK, keys.stop))

    def load_bias(self, tile: Range) -> Value | bool:
        """Returns whether any row may see any key of the tile."""
        structure = self.structure
        if not structure.hides_pairs:
            return True
        seen = Variable(tile.start != tile.start)
        for row in loop(*self.panel.rows):
            masks.load_bias(self.panel, row, tile, self.bias.at(row))
            for rank in loop(0, tile.count, structure.lanes):
                bias = self.bias.at(row, rank).load(structure.lanes)
                seen.value |= bitmask(bias != -math.inf) != 0
        return seen.value

    def multiply_keys(self, slot: Value, count: Value) -> None:
        products, lanes = self.products, self.structure.lanes
        with subroutine():
            for first, height in self._groups():
                width = min(self.structure.target.registers // 2 // height, lanes, 8)
                for rank in loop(0, count, width):
                    keys = [
                        Row(self.keys.array, self.keys.addresses[slot + rank + n])
                        for n in range(width)
                    ]
                    with when(first == 0):
                        for n in range(width):
                            self._prefetch(self.values, slot + rank + n)
                    zero = constant(products.vector, 0.0)
                    sums = [[Variable(zero) for _ in keys] for _ in range(height)]
                    for column, size in columns(
                        self.keys.size, lanes * products.per_word, unroll=1
                    ):
                        words = [row_words(products, key, column, size) for key in keys]
                        for m, totals in enumerate(sums):
                            query = self.queries.at(first + m, column // products.per_word).load(
                                lanes
                            )
                            for total, key in zip(totals, words, strict=True):
                                total.value = multiply_add(query, key, total.value)
                    together = min(lanes // width, height)
                    for m in range(0, height, together):
                        dots = sum_each(
                            [x.value for totals in sums[m : m + together] for x in totals]
                        )
                        for i in range(together):
                            self.scores.at(first + m + i, rank).store(
                                section(dots, i * width, width)
                            )

    def weigh(self, slot: Value, tile: Range) -> None:
        """Turn the products into weights, in place, with any scale of the values folded in."""
        panel, structure, lanes = self.panel, self.structure, self.structure.lanes
        with subroutine():
            for row in loop(*panel.rows):
                tile_max = reduce(self._apply_rules(row, slot, tile), maximum)
                row_max, base, rescale = softmax.advance(
                    self.row_max.at(row).load(lanes), tile_max, maximum, where, exp
                )
                total = Variable(self.row_sum.at(row).load(lanes) * rescale)
                for rank in loop(0, tile.count, lanes):
                    score = self.scores.at(row, rank)
                    weight = exp(score.load(lanes) - base, EXP_DEGREE[structure.dtype])
                    total.value += weight
                    if self.values.scales is not None:
                        scales = (self.values.scales + slot + rank).load(lanes)
                        weight = where(weight == 0.0, 0.0, weight * scales)
                    score.store(weight)
                for state, x in (
                    (self.row_max, row_max),
                    (self.row_sum, total.value),
                    (self.rescale, rescale),
                ):
                    state.at(row).store(x)
            if structure.hides_pairs:
                self._hide_unseen(slot, tile)

    def add_values(self, slot: Value, count: Value) -> None:
        lanes, size = self.structure.lanes, self.values.size
        with subroutine():
            for first, height in self._groups():
                span = min(self.structure.target.registers // 2 // height, 8) * lanes
                for start, width in columns(size, span, unroll=1):
                    offsets = range(0, width, lanes)
                    corners = [
                        [self.out.at(first + m, start) + n for n in offsets] for m in range(height)
                    ]
                    sums = [
                        [
                            Variable(old.load(lanes) * self.rescale.at(first + m).load(lanes))
                            for old in olds
                        ]
                        for m, olds in enumerate(corners)
                    ]
                    for rank in loop(0, count):
                        self._prefetch(self.keys, slot + TILE + rank, start, width)
                        value = Row(self.values.array, self.values.addresses[slot + rank])
                        vectors = [value.load(start + n, min(width - n, lanes)) for n in offsets]
                        add_outer_product(sums, self.scores[first, rank], vectors)
                    for olds, totals in zip(corners, sums, strict=True):
                        for old, total in zip(olds, totals, strict=True):
                            old.store(total.value)

    def fill(self, strip: Value, partial: Partial) -> None:
        structure, lanes = self.structure, self.structure.lanes
        partial.row_max[0] = partial.row_sum[0] = constant(structure.vector, 0.0)
        for row in loop(*self.panel.rows):
            partial.row_max[row] = self.row_max.at(row).load()
            partial.row_sum[row] = sum_each([self.row_sum.at(row).load(lanes)])[0]
            for column in loop(0, structure.value_size, lanes):
                partial.sums.at(row, column).store(self.out.at(row, column).load(lanes))

    def _groups(self) -> Iterator[tuple[Value, int]]:
        """(first row, rows) of each group. A last single row is a group of its own."""
        rows = self.panel.rows.stop
        for first in loop(0, rows - 1, GROUP):
            yield first, GROUP
        with when(rows % GROUP == 1):
            yield rows - 1, 1

    def _apply_rules(self, row: Value, slot: Value, tile: Range) -> Value:
        """Returns each lane's largest score."""
        panel, structure, lanes = self.panel, self.structure, self.structure.lanes
        slope = self.slopes[row] if structure.has("alibi_slopes") else None
        rules = Rules(panel.task, panel.query.pointer[row], slope)
        first, last = panel.first.pointer[row], minimum(panel.last.of(row), tile.stop).to(I32)
        scale, top = (
            panel.task.worker.real("scale"),
            Variable(constant(structure.vector, -math.inf)),
        )
        for rank in loop(0, tile.count, lanes):
            j = lane_numbers(I32, lanes) + (tile.start + rank).to(I32)
            product = self.scores.at(row, rank).load(lanes) * scale
            if self.keys.scales is not None:
                product *= (self.keys.scales + slot + rank).load(lanes)
            bias = self.bias.at(row, rank).load(lanes) if structure.hides_pairs else None
            score = where(
                visibility.visible(j, first, last), rules.apply(product, j, bias).value, -math.inf
            )
            self.scores.at(row, rank).store(score)
            top.value = maximum(top.value, score)
        return top.value

    def _hide_unseen(self, slot: Value, tile: Range) -> None:
        """Blank each value that no row sees, since 0 * NaN is NaN."""
        panel, lanes = self.panel, self.structure.lanes
        for rank in loop(0, tile.count, lanes):
            j = lane_numbers(I32, lanes) + (tile.start + rank).to(I32)
            seen = Variable(j >= tile.stop.to(I32))
            for row in loop(*panel.rows):
                inside = visibility.visible(j, panel.first.pointer[row], panel.last.pointer[row])
                seen.value |= inside & (self.bias.at(row, rank).load(lanes) != -math.inf)
            addresses = self.values.addresses + slot + rank
            addresses.store(where(seen.value, addresses.load(lanes), blank()))

    def _prefetch(self, rows: KeyRows, slot: Value, start: Index = 0, width: int = 0) -> None:
        """Fetch a row, or the share of it that `width` columns from `start` are of a value."""
        element = rows.array.element.bits // 8
        row_bytes = rows.size * element
        pointer = Pointer.at(rows.addresses[slot], U8)
        if width:
            pointer += start * row_bytes // self.values.size
            row_bytes = width * row_bytes // self.values.size
        for offset in range(0, min(row_bytes, 16 * CACHE_LINE), CACHE_LINE):
            (pointer + offset).prefetch(2)
