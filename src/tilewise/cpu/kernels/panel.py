"""A task's rows: which query and head each is, and which keys it sees."""

from collections.abc import Iterator
from typing import NamedTuple

from tilewise.cpu.kernels.key_list import list_keys
from tilewise.cpu.kernels.rows import Row
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import loop
from tilewise.cpu.simd.lanes import lane_numbers
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import (
    F64,
    I32,
    I64,
    Type,
    Value,
    ceil_div,
    constant,
    maximum,
    minimum,
)
from tilewise.problem import visibility


class Range(NamedTuple):
    start: Value
    stop: Value

    @staticmethod
    def upto(stop: Index) -> "Range":
        return Range(constant(I64, 0), constant(I64, stop))

    @property
    def count(self) -> Value:  # type: ignore[override]
        return self.stop - self.start

    @property
    def some(self) -> Value:
        return self.start < self.stop

    def clip(self, other: "Range") -> "Range":
        return Range(maximum(self.start, other.start), minimum(self.stop, other.stop))


class PerRow:
    """A number for each row of a panel. Indexing takes the vector of the strip at that row."""

    def __init__(self, task: Task, element: Type) -> None:
        self.pointer = task.worker.allocate(element, task.structure.panel)
        self._lanes = task.structure.lanes

    def __getitem__(self, strip: Index) -> Value:
        return (self.pointer + strip).load(self._lanes)

    def __setitem__(self, strip: Index, x: Value) -> None:
        self.pointer[strip] = x.spread(self._lanes)

    def of(self, row: Index) -> Value:
        """One row's number; an index comes as int64."""
        x = self.pointer[row]
        return x.to(I64) if x.type == I32 else x


class Panel:
    """Rows count from the panel's first. Lanes past its end repeat the last, so all can be read."""

    def __init__(self, task: Task) -> None:
        self.task, self.structure = task, task.structure
        self.rows = Range.upto(task.rows)
        self.keys = Range(task.item.key_start, task.item.key_stop)
        if self.structure.selects:
            self.keys = Range.upto(list_keys(task))
        self.query, self.head, self.first, self.last = (PerRow(task, I32) for _ in range(4))
        # Room for two numbers for each row of a strip, while its results are joined and written.
        self.factors = task.worker.allocate(self.structure.real, 2 * self.structure.lanes)

        group, start, sequence = task.worker.constants.group, task.item.row_start, task.sequence
        first_query, skipped, inverse = start // group, start % group, 1.0 / group.to(F64)
        band = sequence.lower.to(I32), sequence.upper.to(I32)
        keys = self.keys.start.to(I32), self.keys.stop.to(I32)
        for strip in self.strips(self.rows):
            lanes = lane_numbers(I32, self.structure.lanes) + strip.to(I32)
            row = minimum(lanes, (task.rows - 1).to(I32)) + skipped.to(I32)
            step = ((row.to(F64) + 0.5) * inverse).to(I32)  # row // group, with no division
            self.query[strip] = query = step + first_query.to(I32)
            self.head[strip] = row + (task.kv_head.to(I32) - step) * group.to(I32)
            span = visibility.span(query, *band, *keys, minimum, maximum)
            self.first[strip], self.last[strip] = keys if self.structure.selects else span

    def blocks(self) -> Iterator[Range]:
        for start in loop(0, self.rows.stop, self.structure.block):
            yield Range(start, minimum(start + self.structure.block, self.rows.stop))

    def strips(self, rows: Range) -> Iterator[Value]:
        """The first row of each strip."""
        return loop(rows.start, rows.stop, self.structure.lanes)

    def strip_count(self, rows: Range) -> Value:
        count: Value = ceil_div(rows.count, self.structure.lanes)
        return count

    def rows_of(self, strip: Value) -> Value:
        """How many of a strip's lanes are rows."""
        return minimum(self.rows.stop - strip, self.structure.lanes)

    def seen_by_any(self, rows: Range) -> Range:
        return Range(self.first.of(rows.start), self.last.of(rows.stop - 1))

    def seen_by_all(self, rows: Range) -> Range:
        return Range(self.first.of(rows.stop - 1), self.last.of(rows.start))

    def row(self, name: str, row: Index, column: Index = 0) -> Row:
        """A row of an array that has a head axis and a query axis."""
        array = self.task[name]
        return Row(array, array.address(self.head.of(row), self.query.of(row), column))

    def gather(self, name: str, strip: Index) -> Value:
        """A strip of an array that has one number for each head, or for each row."""
        return self.task[name].gather(self.head[strip].to(I64), self.query[strip].to(I64))

    def scatter(self, name: str, strip: Value, x: Value) -> None:
        """Write a strip of an array that has one number for each row."""
        numbers = self.task.worker.allocate(x.type.times(0), self.structure.lanes)
        numbers.store(x)
        for lane in loop(0, self.rows_of(strip)):
            Pointer.at(self.row(name, strip + lane).address, numbers.element).store(numbers[lane])
