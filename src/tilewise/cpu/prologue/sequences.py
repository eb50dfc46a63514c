"""From a call's indices to its table of sequences, with every index checked.

`problem.sequences` does the same in NumPy, and writes the error when one is refused here.
"""

from typing import NamedTuple

from tilewise.cpu.kernels.records import Sequence, entry, words, write
from tilewise.cpu.prologue.workspace import Workspace
from tilewise.cpu.simd.control import Variable, loop, repeat_while, when
from tilewise.cpu.simd.lanes import bit_length
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import (
    I64,
    U64,
    Type,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
    where,
)
from tilewise.problem import visibility
from tilewise.problem.call import INDICES, PER_SEQUENCE

LARGEST = 2**63 - 1
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # as a fraction of 2^64; its multiples spread evenly


class Totals(NamedTuple):
    sequences: Value
    queries: Value  # that see some key
    most_keys: Value  # that the queries of one sequence see


def resolve_sequences(workspace: Workspace) -> Totals:
    settings, constants, report = workspace.settings, workspace.constants, workspace.report
    count = Variable(1)
    for axis in loop(0, settings.batch_axes):
        count.value *= workspace.tables[settings.batch + axis]
    table = workspace.reserve(count.value * words(Sequence))
    constants.sequences, report.sequences = table.address, workspace.offset(table)
    constants.starts = workspace.reserve(count.value * constants.operand_count).address
    values = workspace.reserve(len(INDICES))

    queries, most_keys, appended = Variable(0), Variable(1), Variable(0)
    q_rows, seen_keys = Variable(0), Variable(0)
    for n in loop(0, count.value):
        _locate(workspace, n)
        sequence = _resolve(workspace, n, values)
        write(sequence, entry(Sequence, table, n))
        with when(settings.packed_queries != 0):
            for i in loop(len(INDICES), constants.operand_count):
                operand = workspace.operand(i)
                first = operand.by_query * sequence.q_first + operand.by_key * sequence.k_first
                workspace.starts(n)[i] += first * operand.row
        with when(constants.page_size != 0):
            _copy_pages(workspace, n, sequence)
        keys = sequence.k_stop - sequence.k_start
        queries.value += sequence.q_stop - sequence.q_start
        most_keys.value = maximum(most_keys.value, keys)
        appended.value += sequence.appended
        q_rows.value += sequence.q_len
        seen_keys.value += keys

    sizes = workspace.sizes
    report.spare_rows = where(settings.packed_queries != 0, sizes.q_len - q_rows.value, 0)
    k_rows = where(settings.packed_keys != 0, 1, count.value) * sizes.k_len
    sweeps = (sizes.q_heads != 0) & (settings.selects == 0)
    report.unseen_keys = k_rows - where(sweeps, seen_keys.value, 0)
    # With no sequence, the loop has not seen the only offset.
    with when((count.value == 0) & (settings.packed_queries != 0)):
        for i in loop(INDICES.index("cu_seqlens_q"), INDICES.index("cu_seqlens_k") + 1):
            operand = workspace.operand(i)
            workspace.refuse_if(_load_integer(operand.address, operand.integer) != 0)
    with when((constants.page_size != 0) & (settings.check_slots != 0) & (appended.value > 1)):
        _check_slots(workspace, count.value, appended.value)
    return Totals(count.value, queries.value, most_keys.value)


def _locate(workspace: Workspace, n: Value) -> None:
    """Find sequence `n` along the batch axes of every operand."""
    settings, count = workspace.settings, workspace.constants.operand_count
    starts, rest = workspace.starts(n), Variable(n)
    for i in loop(0, count):
        starts[i] = workspace.operand(i).address
    for step in loop(0, settings.batch_axes):
        axis = settings.batch_axes - 1 - step
        size = workspace.tables[settings.batch + axis]
        strides = workspace.tables + settings.batch_strides + axis * count
        position, rest.value = rest.value % size, rest.value // size
        for i in loop(0, count):
            starts[i] += position * strides[i]


def _resolve(workspace: Workspace, n: Value, values: Pointer) -> Sequence:
    """`values` is room for the sequence's entry of each index."""
    settings, sizes, starts = workspace.settings, workspace.sizes, workspace.starts(n)
    for i in loop(0, INDICES.index("block_table")):
        values[i] = _load_integer(starts[i], workspace.operand(i).integer)
    index = {name: values[INDICES.index(name)] for name in PER_SEQUENCE}

    def rows(name: str, packed: Value, total: Value) -> tuple[Value, Value]:
        """(first row, length). Sequences that are not packed have the offsets 0 and `total`."""
        i = INDICES.index(name)
        operand, first, stop = workspace.operand(i), values[i], Variable(total)
        with when(packed != 0):
            stop.value = _load_integer(starts[i] + operand.column, operand.integer)
        starts_wrong = (first < 0) | (n == 0) & (first != 0)
        workspace.refuse_if(starts_wrong | (stop.value < first) | (stop.value > total))
        return first, stop.value - first

    q_first, q_len = rows("cu_seqlens_q", settings.packed_queries, sizes.q_len)
    k_first, capacity = rows("cu_seqlens_k", settings.packed_keys, sizes.k_len)
    appended = where(settings.packed_queries != 0, minimum(q_len, sizes.new_len), sizes.new_len)
    stored = where(settings.cached != 0, index["cache_lens"], capacity)
    bad = (stored < 0) | (stored > capacity - appended)
    k_len = stored + appended

    k_offset = index["k_offset"]
    q_offset = where(settings.has_q_offset != 0, index["q_offset"], k_len - q_len)
    bad |= (settings.has_q_offset == 0) & (k_offset != 0)
    bad |= (settings.equal_lengths != 0) & (q_len != k_len)
    bad |= maximum(q_offset, k_offset) > visibility.MAX_OFFSET
    bad |= minimum(q_offset, k_offset) < -visibility.MAX_OFFSET
    workspace.refuse_if(bad)

    shift = q_offset - k_offset
    band = visibility.band(shift, settings.left, settings.right, q_len, k_len, minimum, maximum)
    queries, keys = (
        [minimum(maximum(index[f"{x}_{end}"], 0), length) for end in ("start", "stop")]
        for x, length in (("q", q_len), ("k", k_len))
    )
    live = visibility.live_ranges(*band, queries, keys, minimum, maximum, where)
    return Sequence(q_first, k_first, q_len, k_len, appended, q_offset, k_offset, *band, *live)


def _copy_pages(workspace: Workspace, n: Value, sequence: Sequence) -> None:
    """Check the entries of the page table that are in use. The others may hold anything.

    The kernels get a copy of them, so they are safe from a thread that changes the user's table.
    """
    size, i = workspace.constants.page_size, INDICES.index("block_table")
    table, row = workspace.operand(i), workspace.starts(n)[i]

    def columns(start: Value, stop: Value) -> tuple[Value, Value]:
        return start // size, where(start < stop, ceil_div(stop, size), 0)

    read = columns(sequence.k_start, sequence.k_stop)
    written = columns(sequence.k_len - sequence.appended, sequence.k_len)
    first = where(read[1] == 0, written[0], minimum(read[0], written[0]))
    stop = maximum(maximum(read[1], written[1]), first)
    pages = workspace.extend(stop - first) + -first
    workspace.sequence(n).pages = pages.address  # type: ignore[misc]
    for column in loop(first, stop):
        pages[column] = page = _load_integer(row + column * table.column, table.integer)
        used = visibility.visible(column, *read) | visibility.visible(column, *written)
        workspace.refuse_if(used & ~visibility.visible(page, 0, workspace.sizes.pages))


def _check_slots(workspace: Workspace, sequences: Value, tokens: Value) -> None:
    """No two new tokens may go to one slot. The slots go into a hash set that stays half empty."""
    size, bits = workspace.constants.page_size, bit_length(tokens.to(U64)) + 1
    capacity = constant(I64, 1) << bits
    taken = workspace.reserve(capacity, fill=-1)
    for n in loop(0, sequences):
        sequence = workspace.sequence(n)
        for key in loop(sequence.k_len - sequence.appended, sequence.k_len):
            slot = Pointer.at(sequence.pages, I64)[key // size] * size + key % size
            place = Variable(((slot * GOLDEN_RATIO).to(U64) >> (64 - bits).to(U64)).to(I64))
            with repeat_while(lambda: taken[place.value] >= 0):  # noqa: B023 (it is called at once)
                workspace.refuse_if(taken[place.value] == slot)
                place.value = (place.value + 1) & (capacity - 1)
            taken[place.value] = slot


def _load_integer(address: Value, integer: Value) -> Value:
    """An entry of an index; see `Operand.integer`. A uint64 beyond int64 counts as the largest."""
    value = Variable(address)
    with when(integer != 0):
        size = maximum(integer, -integer)
        for bits in 8, 16, 32, 64:
            with when(size == bits // 8):
                value.value = Pointer.at(address, Type("int", bits)).load().to(I64)
        with when((integer < 0) & (value.value < 0)):
            value.value = where(size == 8, LARGEST, value.value + (constant(I64, 1) << 8 * size))
    return value.value
