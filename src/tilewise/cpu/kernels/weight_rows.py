"""The rows of the weight matrix and of its gradient, which have a column for each key.

A tile has its rows along the lanes, so it is transposed on its way to or from these rows. Under
`key_indices` its keys are scattered, so there each number is moved by itself.
"""

import math
from collections.abc import Callable, Iterator

from tilewise.cpu.kernels.dropout import Dropout
from tilewise.cpu.kernels.key_list import key_at
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.outputs import write_outputs
from tilewise.cpu.kernels.panel import Panel, PerRow, Range
from tilewise.cpu.kernels.partials import Partial
from tilewise.cpu.kernels.prefetch import MAX_LINES, PrefetchQueue
from tilewise.cpu.kernels.products import allocate_tile
from tilewise.cpu.kernels.rows import Row, runs
from tilewise.cpu.kernels.rule_inputs import before
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.elementary import EXP_DEGREE, exp
from tilewise.cpu.simd.lanes import reduce, sum_each, transpose
from tilewise.cpu.simd.memory import CACHE_LINE, Pointer
from tilewise.cpu.simd.values import Value, ceil_div, constant, maximum, minimum, round_up, where
from tilewise.problem import softmax, visibility

SUM_KEYS = 1024  # are added up by themselves, so that a long row's sum rounds little


class WeightRows:
    """Each row holds scores, then their exponentials, and at last the weights."""

    def __init__(self, panel: Panel) -> None:
        self._panel, self._dropout, structure = panel, Dropout(panel, 0), panel.structure
        # A half type cannot hold a score, so there the scores wait in the unrounded output.
        self.wide = "out" if panel.task["out"].element == structure.real else "unrounded"
        self._hidden = constant(structure.vector, -math.inf)
        self._row_max = PerRow(panel.task, structure.real)
        for strip in panel.strips(panel.rows):
            self._row_max[strip] = self._hidden
        if structure.hides_pairs or structure.selects:  # the kernel may skip keys within the band
            own = Range(panel.task.item.key_start, panel.task.item.key_stop)
            for row in loop(*panel.rows):
                _fill(panel.row(self.wide, row), _band(panel, row).clip(own), self._hidden)

    def store_tile(self, scores: Matrix, tile: Tile) -> None:
        """Put a tile's scores in their rows, and keep each row's maximum."""
        panel, lanes, count = self._panel, self._panel.structure.lanes, tile.keys.count
        if panel.structure.selects:
            for row in loop(*tile.block):
                self._scatter(row, scores[0, row - tile.block.start], tile.keys)
            return
        with subroutine():
            for strip in panel.strips(tile.block):
                column, row_max = (
                    scores[0, strip - tile.block.start],
                    Variable(self._row_max[strip]),
                )
                rows = [panel.row(self.wide, strip + i, tile.keys.start) for i in range(lanes)]
                # A masked store is slow on AMD, so the last square overlaps the one before it.
                with when(count >= lanes):
                    for rank in loop(0, count, lanes):
                        _store_square(rows, column, minimum(rank, count - lanes), None, row_max)
                with when(count < lanes):
                    for rank in loop(count, lanes):
                        column.at(rank).store(self._hidden)
                    _store_square(rows, column, 0 * count, count, row_max)
                self._row_max[strip] = row_max.value

    def store_row(self, row: Value, scores: Pointer, lane_max: Value, keys: Range) -> None:
        """The same for one row's scores, which lie along the lanes."""
        if self._panel.structure.selects:
            self._scatter(row, Matrix(scores, 1), keys)
            return
        lanes, stored = self._panel.structure.lanes, self._panel.row(self.wide, row, keys.start)
        for rank, count in runs(keys.count, lanes):
            stored.store(rank, (scores + rank).load(lanes), count)
        largest = reduce(maximum(lane_max, self._row_max.of(row)), maximum)
        self._row_max.pointer[row] = largest[0]

    def collect(self, strip: Value, result: Partial) -> None:
        result.row_max.store(self._row_max[strip])
        result.row_sum.store(constant(self._panel.structure.vector, 0.0))

    def softmax(self, strip: Value, result: Partial) -> None:
        """Turn a strip's scores into weights. Where keys are split, this task does so for all."""
        panel = self._panel
        for lane in loop(0, panel.rows_of(strip)):
            result.row_sum[lane] = self._exponentiate(strip + lane, result.row_max[lane])
        write_outputs(panel, strip, result)
        for lane in loop(0, panel.rows_of(strip)):
            self._normalise(strip + lane, panel.factors[lane])

    def _scatter(self, row: Value, column: Matrix, keys: Range) -> None:
        """Store the scores of one row for these keys of its list."""
        panel, row_max = self._panel, Variable(self._row_max.of(row))
        stored = Pointer.at(panel.row(self.wide, row).address, panel.structure.real)
        for rank in loop(0, keys.count):
            stored[key_at(panel.task, keys.start + rank)] = score = column.at(rank).load()
            row_max.value = maximum(score, row_max.value)
        self._row_max.pointer[row] = row_max.value

    def _exponentiate(self, row: Value, row_max: Value) -> Value:
        """Returns the row's sum."""
        panel, structure, lanes = self._panel, self._panel.structure, self._panel.structure.lanes
        stored, row_max, band = panel.row(self.wide, row), row_max.spread(lanes), _band(panel, row)
        _, base, _ = softmax.advance(row_max, row_max, maximum, where, exp)
        whole = _widened(panel, band)
        for edge in (Range(whole.start, band.start), Range(band.stop, whole.stop)):
            for key in loop(*edge):
                Pointer.at(stored.address, structure.real)[key] = -math.inf

        def exponentiate(key: Value, count: Value | None) -> Value:
            scores = stored.load(key, count)
            if count is not None:
                scores = where(before(key, key + count, lanes), scores, -math.inf)
            stored.store(key, weights := exp(scores - base, EXP_DEGREE[structure.dtype]), count)
            return weights

        return _sum(panel, whole, exponentiate)

    def _normalise(self, row: Value, factor: Value) -> None:
        """Also applies dropout, and writes zeros outside the band."""
        panel, structure, drop = self._panel, self._panel.structure, self._dropout.of_row(row)
        stored = {name: panel.row(name, row) for name in (self.wide, "out")}
        band = _widened(panel, _band(panel, row))
        for key, count in _vectors(band, structure.lanes):
            weights = stored[self.wide].load(key, count)
            # A hidden key's weight is 0 even where a NaN has spoiled the row's sum.
            weights = drop(key, where(weights == 0.0, 0.0, weights * factor))
            for target in stored.values():
                target.store(key, weights, count)
        for keys in (Range.upto(band.start), Range(band.stop, panel.task.sequence.k_len)):
            for target in stored.values():
                _fill(target, keys, constant(structure.vector, 0.0))


class TilePrefetcher:
    """Fetches a tile's part of some rows during the product that comes before their use."""

    def __init__(self, panel: Panel, name: str, largest: int) -> None:
        self._panel, self._name = panel, name
        lines = ceil_div(largest * panel.task[name].element.bits // 8, CACHE_LINE)
        self._lines = min(lines, MAX_LINES) + 1
        self._queue = PrefetchQueue(panel.task, panel.structure.block * self._lines)

    def plan(self, tile: Tile) -> PrefetchQueue:
        panel, structure, queue = self._panel, self._panel.structure, self._queue
        with subroutine():
            queue.clear()
            for row in () if structure.selects else loop(*tile.block):
                queue.add(panel.row(self._name, row, tile.keys.start).address, 0, 1, self._lines)
            vectors = panel.strip_count(tile.block) * tile.keys.count
            queue.spread(structure.trips(vectors, structure.head_size))
        return queue


def load_weight_gradients(panel: Panel, tile: Tile, largest: int) -> Matrix:
    """A tile of dP, which the caller gives as "d_out" in place of the product V dO^T."""
    result, lanes = allocate_tile(panel, largest), panel.structure.lanes
    if panel.structure.selects:
        for row in loop(*tile.block):
            for rank in loop(0, tile.keys.count):
                given = panel.row("d_out", row).load(key_at(panel.task, tile.keys.start + rank), 1)
                result.at(rank, row - tile.block.start).store(given[0])
        return result
    with subroutine():
        for strip in panel.strips(tile.block):
            column = result[0, strip - tile.block.start]
            rows = [panel.row("d_out", strip + i, tile.keys.start) for i in range(lanes)]
            for rank, count in runs(tile.keys.count, lanes):
                for i, x in enumerate(transpose([row.load(rank, count) for row in rows])):
                    column.at(rank + i).store(x)
    return result


def dot_weights(panel: Panel, strip: Value) -> Value:
    """delta = dP . P for a strip's rows. A hidden pair's dP, which may be infinite, is left out."""
    results = panel.task.worker.allocate(panel.structure.real, panel.structure.lanes)
    results.store(constant(panel.structure.vector, 0.0))

    def dot(row: Value) -> Value:
        stored, given = panel.row("unrounded", row), panel.row("d_out", row)

        def terms(key: Value, count: Value | None) -> Value:
            weights = stored.load(key, count)
            return where(weights == 0.0, 0.0, weights * given.load(key, count))

        return _sum(panel, _band(panel, row), terms)

    for lane in loop(0, panel.rows_of(strip)):
        results[lane] = dot(strip + lane)
    return results.load(panel.structure.lanes)


def _store_square(
    rows: list[Row], column: Matrix, rank: Value, count: Value | None, row_max: Variable
) -> None:
    """The scores of as many keys as there are lanes, from this rank in the tile on."""
    square = [column.at(rank + i).load(len(rows)) for i in range(len(rows))]
    for scores in square:
        row_max.value = maximum(scores, row_max.value)  # which skips a NaN
    # A lane past the panel's end stands for its last row, whose own scores must be stored last.
    for row, scores in reversed([*zip(rows, transpose(square), strict=True)]):
        row.store(rank, scores, count)


def _band(panel: Panel, row: Value) -> Range:
    """The keys that a row may see, also those of other tasks where the keys are split."""
    sequence, item = panel.task.sequence, panel.task.item
    limits = sequence.lower, sequence.upper, sequence.k_start, sequence.k_stop
    first, last = visibility.span(panel.query.of(row), *limits, minimum, maximum)
    some = (item.key_start < item.key_stop) & (first < last)
    return Range(where(some, first, 0), where(some, last, 0))


def _widened(panel: Panel, keys: Range) -> Range:
    """To whole vectors, but not past the end of the row."""
    lanes, k_len = panel.structure.lanes, panel.task.sequence.k_len
    return Range(keys.start & -lanes, minimum(round_up(keys.stop, lanes), k_len))


def _sum(panel: Panel, keys: Range, terms: Callable[[Value, Value | None], Value]) -> Value:
    """The sum of `terms(key, count)` over the vectors of these keys, and over their lanes."""
    zeros = constant(panel.structure.vector, 0.0)
    total = Variable(zeros)
    for start in loop(*keys, SUM_KEYS):
        part, piece = Variable(zeros), Range(start, minimum(start + SUM_KEYS, keys.stop))
        for key, count in _vectors(piece, panel.structure.lanes):
            part.value += terms(key, count)
        total.value += part.value
    return sum_each([total.value])[0]


def _fill(row: Row, keys: Range, x: Value) -> None:
    with when(keys.some):
        for key, count in _vectors(keys, x.type.lanes):
            row.store(key, x, count)


def _vectors(keys: Range, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """(first key, count) for each vector; a whole vector's count is None."""
    for start, count in runs(keys.count, lanes):
        yield keys.start + start, count
