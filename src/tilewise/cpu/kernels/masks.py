"""Masks and biases: a summary that lets tiles be skipped, and the values for the other tiles."""

import math

from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import KeyRows, Row, columns, runs
from tilewise.cpu.kernels.task import Operand, Worker
from tilewise.cpu.simd.control import Variable, loop, repeat_while, subroutine, when
from tilewise.cpu.simd.lanes import bit_length, bitmask, lane_numbers, lowest_bit, transpose
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import (
    BOOL,
    I64,
    U8,
    Value,
    constant,
    fma,
    maximum,
    minimum,
    where,
)
from tilewise.problem import visibility

# The summary has a byte for each key and band of queries. Its rows have room for a last vector.
BAND = 16
SOME_VISIBLE, SOME_HIDDEN = 1, 2


def summarise(worker: Worker) -> None:
    """The kernel that reads a mask once for all heads. An item's rows are queries here."""
    width = worker.structure.target.vector_bytes
    for task in worker.tasks():
        item, mask = task.item, task["mask"]
        for band in loop(item.row_start, item.row_stop, BAND):
            summary = task["summary"].pointer(task.kv_head, band // BAND)
            for key, count in runs(item.key_stop, width):
                least, most = (Variable(constant(U8.times(width), x)) for x in (255, 0))
                for query in loop(band, minimum(band + BAND, item.row_stop)):
                    x = Row(mask, mask.address(task.kv_head, query)).stored(key, count, width)
                    least.value, most.value = minimum(least.value, x), maximum(most.value, x)
                visible, hidden = (most.value != 0).to(U8), (least.value == 0).to(U8)
                summary[key] = visible * SOME_VISIBLE + hidden * SOME_HIDDEN


def scan(panel: Panel, rows: Range, keys: Range) -> tuple[Range, Value]:
    """(`keys` less the ends that the mask hides from all `rows`, whether it hides any pair)."""
    task, width = panel.task, panel.structure.target.vector_bytes
    summary, group = task["summary"], task.worker.constants.group
    result = task.worker.allocate(I64, 3)
    with subroutine():
        first_band = panel.query.of(rows.start) // BAND
        bands = panel.query.of(rows.stop - 1) // BAND - first_band + 1
        bands = where(summary.strides.row == 0, 1, bands)
        heads = where(summary.strides.head == 0, 1, group)
        start, stop, hides = Variable(keys.stop), Variable(minimum(*keys)), Variable(0)
        for key in loop(*keys, width):
            flags = Variable(constant(U8.times(width), 0))
            for head in loop(0, heads):
                for band in loop(first_band, first_band + bands):
                    flags.value |= summary.pointer(task.kv_head * group + head, band, key).load(
                        width
                    )
            inside = lane_numbers(U8, width) < minimum(keys.stop - key, width).to(U8)
            visible = bitmask(inside & (flags.value & SOME_VISIBLE != 0))
            hides.value |= bitmask(inside & (flags.value & SOME_HIDDEN != 0)).to(I64)
            with when(visible != 0):
                start.value = minimum(start.value, key + lowest_bit(visible))
                stop.value = key + bit_length(visible)
        result[0], result[1], result[2] = start.value, stop.value, hides.value
    return Range(result[0], result[1]), result[2] != 0


def load_bias(panel: Panel, row: Index, keys: Range, to: Pointer) -> None:
    """A row's bias and mask as one bias, with -inf for a hidden key."""
    sources, lanes = _sources(panel, row, keys.start), panel.structure.lanes
    for key, count in runs(keys.count, lanes):
        to[key] = _bias(sources, key, count, lanes)


def load_turned_bias(panel: Panel, strip: Value, keys: Range, to: Matrix) -> None:
    """The same for a strip, as a vector for each key."""
    lanes = panel.structure.lanes
    starts = {}
    for name, array in _arrays(panel).items():
        starts[name] = array, panel.task.worker.allocate(I64, lanes)
        starts[name][1][0] = array.address(
            panel.head[strip].to(I64), panel.query[strip].to(I64), keys.start
        )
    with subroutine():
        for key, count in runs(keys.count, lanes):
            rows = [
                _bias(
                    [Row(array, start[lane]) for array, start in starts.values()], key, count, lanes
                )
                for lane in range(lanes)
            ]
            for i, x in enumerate(transpose(rows)):
                to[key, 0].at(i).store(x)


def hide_unseen(panel: Panel, keys: KeyRows, chunk: Range, origin: Value) -> None:
    """Blank each of `keys` that is not finite and that no row sees, since 0 * NaN is NaN."""
    structure = panel.structure
    with subroutine():
        for j in loop(*chunk):
            row, probe = keys[j - origin], Variable(constant(structure.vector, 0.0))
            for column, count in columns(keys.size, structure.lanes, unroll=1):
                probe.value = fma(row.load(column, count), 0.0, probe.value)
            with when(bitmask(probe.value != probe.value) != 0), when(~_is_seen(panel, j)):
                keys.hide(j - origin)


def _is_seen(panel: Panel, j: Value) -> Value:
    row, seen = Variable(0), Variable(False, BOOL)
    with repeat_while(lambda: (row.value < panel.rows.stop) & ~seen.value):
        i = row.value
        bias = _bias(_sources(panel, i, j), 0, None, 1)[0]
        inside: Value = visibility.visible(j, panel.first.of(i), panel.last.of(i))
        seen.value = inside & (bias != -math.inf)
        row.value = i + 1
    return seen.value


def _arrays(panel: Panel) -> dict[str, Operand]:
    return {name: panel.task[name] for name in ("bias", "mask") if panel.structure.has(name)}


def _sources(panel: Panel, row: Index, key: Value) -> list[Row]:
    return [panel.row(name, row, key) for name in _arrays(panel)]


def _bias(sources: list[Row], key: Index, count: Value | None, lanes: int) -> Value:
    bias = constant(sources[0].array.structure.real.times(lanes), 0.0)
    for row in sources:
        if row.array.dtype == "bool":
            bias = where(row.stored(key, count, lanes) != 0, bias, -math.inf)
        else:
            bias = row.load(key, count, lanes)
    return bias
