"""The keys that a task meets under `key_indices`.

All of its rows have the same list. The task sorts that list and writes out its keys within the
band, each once. The kernels then run over those as if they were the keys 0, 1, 2 and so on. Only a
step that needs a key's row or position asks `key_at` for it.
"""

from typing import NamedTuple

from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.integers import is_below
from tilewise.cpu.simd.lanes import bit_length, lane_numbers
from tilewise.cpu.simd.memory import CACHE_LINE, Pointer
from tilewise.cpu.simd.values import (
    BOOL,
    I32,
    I64,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    round_up,
    where,
)
from tilewise.problem import selection

PADDING = 16  # keys after the last, so that any vector can be loaded or stored there
DIGIT_BITS = 4, 11  # of the radix sort; the counts of more would leave L1


class _Room(NamedTuple):
    """A thread's memory for its list."""

    length: Pointer
    keys: Pointer
    spare: Pointer  # as long as `keys`


def room_bytes(capacity: Value) -> Value:
    """Of each thread, for lists that have at most so many entries and so many keys."""
    size: Value = CACHE_LINE + 2 * round_up(4 * (capacity + PADDING), CACHE_LINE)
    return size


def list_keys(task: Task) -> Value:
    """Write out the task's keys, and return their number."""
    room, item, block = _room(task), task.item, task.worker.constants.key_block
    with subroutine():
        first = item.key_start // block
        span = where(item.key_start < item.key_stop, ceil_div(item.key_stop, block) - first, 0)
        count, ordered = _read_entries(task, room.spare, first, span)
        with when(~ordered):
            _sort(task, room.spare, room.keys, count, bit_length(span - 1))
        length, previous, lanes = Variable(0), Variable(-1), task.structure.lanes
        for i in loop(0, count):
            entry = room.spare[i].to(I64) + first
            start = maximum(entry * block, item.key_start)
            keys = minimum((entry + 1) * block, item.key_stop) - start
            keys = where(selection.counts(entry, previous.value), keys, 0)
            for n in loop(0, keys, lanes):
                room.keys[length.value + n] = lane_numbers(I32, lanes) + (start + n).to(I32)
            length.value, previous.value = length.value + keys, entry
        with when(length.value > 0):
            room.keys[length.value] = room.keys[length.value - 1].spread(PADDING)
        room.length[0] = length.value
    return room.length[0]


def key_at(task: Task, key: Value, lanes: int = 0) -> Value:
    """The row of k that the kernels count as this key. With `lanes`, those of so many from it on.

    Past the end of a list, its last key repeats.
    """
    if not task.structure.selects:
        return lane_numbers(I64, lanes) + key if lanes else key
    room = _room(task)
    return (room.keys + minimum(key, room.length[0])).load(lanes).to(I64)


def _room(task: Task) -> _Room:
    start, size = task.worker.list_room, task.worker.constants.list_bytes
    keys = start + CACHE_LINE
    return _Room(start.view(I64), keys.view(I32), (keys + (size - CACHE_LINE >> 1)).view(I32))


def _read_entries(task: Task, to: Pointer, first: Value, span: Value) -> tuple[Value, Value]:
    """Copy the `span` entries from `first` on, less `first`. Returns (count, whether in order)."""
    constants, row = task.worker.constants, task.item.row_start
    head = task.kv_head * constants.group + row % constants.group
    lists, query = task["key_indices"], row // constants.group
    head = where(constants.list_heads == constants.group, task.kv_head, head)
    count, latest, ordered = Variable(0), Variable(0), Variable(True, BOOL)
    for i in loop(0, where(span > 0, constants.list_entries, 0)):
        entry = lists.pointer(head, query, i).load().to(I64) - first
        inside = is_below(entry, span)
        to[count.value] = entry.to(I32)
        ordered.value &= ~inside | (entry >= latest.value)
        count.value, latest.value = count.value + inside.to(I64), where(inside, entry, latest.value)
    return count.value, ordered.value


def _sort(task: Task, numbers: Pointer, spare: Pointer, count: Value, bits: Value) -> None:
    """A radix sort of numbers below 2^bits. Its passes come in pairs, to end where they began."""
    widest = minimum(maximum(bit_length(count), DIGIT_BITS[0]), DIGIT_BITS[1])
    passes = round_up(ceil_div(bits, widest), 2)
    width = ceil_div(bits, passes)
    places, digits = task.worker.allocate(I32, 1 << DIGIT_BITS[1]), constant(I64, 1) << width
    for step in loop(0, passes):
        source, target = (
            Pointer.at(where(step & 1 == 0, a.address, b.address), I32)
            for a, b in ((numbers, spare), (spare, numbers))
        )

        def digit(i: Value, source: Pointer = source, shift: Value = step * width) -> Value:
            bits: Value = source[i].to(I64) >> shift & digits - 1
            return bits

        for d in loop(0, digits, 1 << DIGIT_BITS[0]):
            places[d] = constant(I32.times(1 << DIGIT_BITS[0]), 0)
        for i in loop(0, count):
            places[digit(i)] += 1
        total = Variable(0, I32)
        for d in loop(0, digits):
            places[d], total.value = total.value, total.value + places[d]
        for i in loop(0, count):
            place, number = places + digit(i), source[i]
            at = place[0]
            target[at.to(I64)], place[0] = number, at + 1
