"""The only code that knows an array's strides, dtype, pages and quantisation."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewise.cpu.kernels.key_list import key_at
from tilewise.cpu.kernels.task import Operand, Task
from tilewise.cpu.simd.casts import FLOAT8_UNIT, narrow, widen
from tilewise.cpu.simd.control import Variable, loop, repeat_while, when
from tilewise.cpu.simd.lanes import lane_numbers, transpose
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer, gather, scatter, zeros
from tilewise.cpu.simd.values import F64, I32, I64, U8, Type, Value, constant, minimum, where
from tilewise.problem.dtypes import QUANTISED
from tilewise.problem.shapes import MAX_HEAD_SIZE

PAGE_BYTES = 4096
STREAMED_BLOCK = 16  # listed keys in a row, from which the hardware's own prefetching follows them
MAX_UNROLL = 8  # vectors of a row; a longer one loops, which keeps compiles short


def columns(size: int, lanes: int, unroll: int = MAX_UNROLL) -> Iterator[tuple[Index, int]]:
    """(column, count) for each vector of a row."""
    whole = size // lanes * lanes
    for column in range(0, whole, lanes) if whole <= unroll * lanes else loop(0, whole, lanes):
        yield column, lanes
    if whole < size:
        yield whole, size - whole


def runs(length: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
    """(start, count) for each vector of a traced length; a whole vector's count is None."""
    whole = length // lanes * lanes
    for start in loop(0, whole, lanes):
        yield start, None
    with when(whole < length):
        yield whole, length - whole


@dataclass(frozen=True)
class Row:
    """A run along an array's last axis."""

    array: Operand
    address: Value
    scale: Value | None = None

    def stored(self, column: Index, count: Index | None = None, lanes: int = 0) -> Value:
        """A vector as it lies in memory. Lanes past `count` are 0."""
        array, lanes = self.array, lanes or self.array.structure.lanes
        if array.contiguous:
            return (Pointer.at(self.address, array.element) + column).load(lanes, count)
        stride = where(self.address == blank(), 0, array.strides.column)
        addresses = self.address + (lane_numbers(I64, lanes) + column) * stride
        return gather(addresses, array.element, count)

    def load(self, column: Index, count: Index | None = None, lanes: int = 0) -> Value:
        """A vector of values."""
        return self.dequantise(self.stored(column, count, lanes))

    def dequantise(self, stored: Value) -> Value:
        x = widen(stored, self.array.dtype, self.array.structure.real)
        return x if self.scale is None else x * self.scale

    def squares(self, column: Index, count: int) -> Callable[[Value], list[Value]]:
        """Reads `count` columns of the rows that lie beside this one, as in a transposed array.

        Gives a stored vector for each of `lanes` rows, by the first one's distance from this row.
        """
        element, stride = self.array.element, self.array.strides.column
        lanes, wide = self.array.structure.lanes, Type("uint", self.array.structure.real.bits)
        bits = Type("uint", element.bits)
        starts = [self.address + (column + n) * stride for n in range(min(count, lanes))]
        # Prefetch the next columns, unless they would push these out of their sets in the cache.
        ahead = where(stride % PAGE_BYTES == 0, 2 * CACHE_LINE, lanes * stride)

        def square(row: Value) -> list[Value]:
            vectors = [constant(wide.times(lanes), 0)] * lanes
            for n, start in enumerate(starts):
                place = Pointer.at(start, bits) + row
                (place.view(U8) + ahead).prefetch(1)
                vectors[n] = place.load(lanes).to(wide)
            return [x.to(bits).view(element) for x in transpose(vectors)]

        return square

    def bfloat16(self, column: Index, count: int, lanes: int = 0) -> Value:
        if self.array.dtype == "bfloat16":
            return self.stored(column, count, lanes)
        return narrow(self.load(column, count, lanes), "bfloat16")

    def store(self, column: Index, x: Value, count: Index | None) -> None:
        self.store_raw(column, narrow(x, self.array.dtype), count)

    def store_raw(self, column: Index, x: Value, count: Index | None) -> None:
        array = self.array
        if array.contiguous:
            (Pointer.at(self.address, array.element) + column).store(x, count)
        else:
            offsets = (lane_numbers(I64, x.type.lanes) + column) * array.strides.column
            scatter(self.address + offsets, x, count)


def blank() -> Value:
    """The address of a row of zeros, which stands in for one that must not be read."""
    return zeros(8 * MAX_HEAD_SIZE).address


class KeyRows:
    """Where a run of keys, or of values, lies: an address for each, and a scale if quantised."""

    def __init__(self, task: Task, name: str, capacity: int) -> None:
        structure = task.structure
        self.task, self.name, self.array = task, name, task[name]
        self.size = structure.size_of(name)
        capacity += structure.lanes
        self.addresses = task.worker.allocate(I64, capacity)
        quantised = self.array.dtype in QUANTISED
        self.scales = task.worker.allocate(structure.real, capacity) if quantised else None

    def __getitem__(self, slot: Index) -> Row:
        scale = None if self.scales is None else self.scales[slot]
        return Row(self.array, self.addresses[slot], scale)

    def hide(self, slot: Index) -> None:
        self.addresses[slot] = blank()
        if self.scales is not None:
            self.scales[slot] = 0.0

    def await_scattered(self, slot: Index, count: Index) -> None:
        """Load each line of rows that were listed singly, in a loop short enough to overlap them.

        A core drops many of their prefetches, and a product would then wait for each in turn.
        """
        if self.task.structure.selects and self.array.contiguous:
            scattered = self.task.worker.constants.key_block < STREAMED_BLOCK
            for i in loop(0, where(scattered, count, 0)):
                start = Pointer.at(self.addresses[slot + i], U8)
                for offset in range(0, self.size * self.array.element.bits // 8, CACHE_LINE):
                    (start + offset).load(volatile=True)

    def locate(self, start: Value, stop: Value, origin: Value) -> None:
        """Find the keys [start, stop). Key j gets the slot `j - origin`; later slots get junk."""
        task, lanes = self.task, self.task.structure.lanes
        if task.structure.selects:
            self._locate_listed(start, stop, origin)
            return
        steps = lane_numbers(I64, lanes) * self.array.strides.row
        if task.structure.paged and task.structure.has(scales := f"{self.name}_scale"):
            for _, count, page, row in page_runs(task, start, stop):  # so that their misses overlap
                for end in row, row + count - 1:  # a page's scales may straddle two lines
                    Pointer.at(row_address(task, scales, page, end), U8).prefetch(1)
        for first, count, page, row in page_runs(task, start, stop):
            for i in loop(0, count, lanes):
                slot = first - origin + i
                self.addresses[slot] = steps + row_address(task, self.name, page, row + i)
                if self.scales is not None:
                    self.scales[slot] = self._load_scales(page, row + i, minimum(count - i, lanes))

    def _locate_listed(self, start: Value, stop: Value, origin: Value) -> None:
        task, lanes = self.task, self.task.structure.lanes
        for key in loop(start, stop, lanes):
            page, row = page_and_row(task, key_at(task, key, lanes))
            self.addresses[key - origin] = row_address(task, self.name, page, row)
            if self.scales is not None:
                self.scales[key - origin] = self._load_scales(page, row, lanes)

    def _load_scales(self, page: Index, row: Value, count: Index) -> Value:
        """Of the rows from `row` on, or of a vector of rows."""
        task, name = self.task, f"{self.name}_scale"
        unit = constant(task.structure.vector, 1.0 if self.array.dtype == "int8" else FLOAT8_UNIT)
        if not task.structure.has(name):
            return unit
        array, address = task[name], row_address(task, name, page, row)
        if row.type.lanes:
            return widen(gather(address, array.element), array.dtype, task.structure.real) * unit
        last = address + (count - 1) * array.strides.row
        Pointer.at(last + array.strides.head, U8).prefetch(2)  # for the next task
        return Row(array, address).load(0, count) * unit


def page_runs(task: Task, start: Value, stop: Value) -> Iterator[tuple[Value, Value, Index, Value]]:
    """The keys [start, stop) as runs within a page: (first key, count, page, row in the page)."""
    if not task.structure.paged:
        yield start, stop - start, 0, start
        return
    size = task.worker.constants.page_size
    key, entry = Variable(start), Variable(start // size)
    with repeat_while(lambda: key.value < stop):
        first, page_start = key.value, entry.value * size
        page = task.page(entry.value)
        key.value, entry.value = minimum(page_start + size, stop), entry.value + 1
        yield first, key.value - first, page, first - page_start


def page_and_row(task: Task, keys: Value) -> tuple[Index, Value]:
    """For a vector of keys, each one's page and its row in that page."""
    if not task.structure.paged:
        return 0, keys
    size, keys = task.worker.constants.page_size.to(I32), keys.to(I32)
    columns = ((keys.to(F64) + 0.5) * (1.0 / size.to(F64))).to(I32)  # keys // size
    pages = gather(task.sequence.pages + 8 * columns.to(I64), I64)
    return pages, (keys - columns * size).to(I64)


def row_address(task: Task, name: str, page: Index, row: Value) -> Value:
    array = task[name]
    address: Value = array.address(task.kv_head, row) + page * array.strides.page
    return address
