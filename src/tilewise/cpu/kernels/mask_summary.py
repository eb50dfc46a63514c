"""A summary of a mask, by which tiles are skipped or found to need no masking."""

from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rows import Row, runs
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.kernels.tile_search import GRANULE
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.lanes import bit_length, bitmask, lane_numbers, lowest_bit
from tilewise.cpu.simd.values import (
    I64,
    U8,
    Value,
    constant,
    maximum,
    minimum,
    where,
)

# The summary has a byte for each key and band of queries. Its rows have room for a last vector.
# A byte whose pairs all lie outside the causal band or the window is not written. It may then hold
# anything, which can cost an exact look at the mask, but changes no result.
BAND = 16
SOME_VISIBLE, SOME_HIDDEN = 1, 2


def summarise(worker: Worker) -> None:
    """The kernel that reads a mask once for all heads. An item's rows are queries here."""
    width = worker.structure.target.vector_bytes
    for task in worker.tasks():
        item, mask = task.item, task["mask"]
        for band in loop(item.row_start, item.row_stop, BAND):
            summary = task["summary"].pointer(task.kv_head, band // BAND)
            start = maximum(band + worker.constants.lower, 0) & -width
            stop = minimum(band + BAND + worker.constants.upper, item.key_stop)
            for offset, count in runs(maximum(stop - start, 0), width):
                key = start + offset
                least, most = (Variable(constant(U8.times(width), x)) for x in (255, 0))
                for query in loop(band, minimum(band + BAND, item.row_stop)):
                    x = Row(mask, mask.address(task.kv_head, query)).stored(key, count, width)
                    least.value, most.value = minimum(least.value, x), maximum(most.value, x)
                visible, hidden = (most.value != 0).to(U8), (least.value == 0).to(U8)
                summary[key] = visible * SOME_VISIBLE + hidden * SOME_HIDDEN


def scan(panel: Panel, rows: Range, keys: Range) -> tuple[Range, Value]:
    """Returns `keys` without the ends that the mask hides from all `rows`, and a set of bits.

    A bit is set for each granule in which the mask hides a pair. Bit 0 is the first key's granule.
    """
    task, width = panel.task, panel.structure.target.vector_bytes
    summary, group = task["summary"], task.worker.constants.group
    result = task.worker.allocate(I64, 3)
    with subroutine():
        first_band = panel.query.of(rows.start) // BAND
        bands = panel.query.of(rows.stop - 1) // BAND - first_band + 1
        bands = where(summary.strides.row == 0, 1, bands)
        heads = where(summary.strides.head == 0, 1, group)
        start, stop, hides = Variable(keys.stop), Variable(minimum(*keys)), Variable(0)
        first = keys.start & -GRANULE
        for key in loop(first, keys.stop, width):
            flags = Variable(constant(U8.times(width), 0))
            for head in loop(0, heads):
                for band in loop(first_band, first_band + bands):
                    place = summary.pointer(task.kv_head * group + head, band, key)
                    flags.value |= place.load(width)
            low, high = (minimum(maximum(end - key, 0), width).to(U8) for end in keys)
            inside = (lane_numbers(U8, width) >= low) & (lane_numbers(U8, width) < high)
            visible = bitmask(inside & (flags.value & SOME_VISIBLE != 0))
            hidden = bitmask(inside & (flags.value & SOME_HIDDEN != 0))
            for lane in range(0, width, GRANULE):
                some = (hidden >> lane) & (2**GRANULE - 1) != 0
                hides.value |= some.to(I64) << (key + lane - first) // GRANULE
            with when(visible != 0):
                start.value = minimum(start.value, key + lowest_bit(visible))
                stop.value = key + bit_length(visible)
        result[0], result[1], result[2] = start.value, stop.value, hides.value
    return Range(result[0], result[1]), result[2]
