"""A kernel's outermost loop, and a task's view of the call."""

from collections.abc import Iterator
from typing import Any, TypeVar, cast

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.simd.casts import STORAGE, widen
from tilewise.cpu.simd.control import Variable, repeat_while, when
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer, gather
from tilewise.cpu.simd.values import F64, I64, U8, Type, Value, round_up, where

Record = TypeVar("Record", bound=tuple[Any, ...])


class _Fields:
    """Loads a field each time that it is named, so that none has to live in a register."""

    def __init__(self, names: tuple[str, ...], pointer: Pointer) -> None:
        self._names, self._pointer = names, pointer

    def __getattr__(self, name: str) -> Value:
        return (self._pointer + self._names.index(name)).load_constant()


def read(record: type[Record], table: Pointer, index: Index = 0) -> Record:
    """Entry `index` of a table of records."""
    names = record._fields  # type: ignore[attr-defined]
    return cast(Record, _Fields(names, table + index * len(names)))


class Worker:
    """One thread in one call."""

    def __init__(self, structure: Structure, argument: Pointer) -> None:
        self.structure = structure
        self.frame = read(records.Frame, argument + records.COUNTERS)
        self.addresses = argument + (records.COUNTERS + len(records.Frame._fields))
        self.plan = Pointer.at(self.frame.constants, I64)
        self.constants = read(records.Constants, self.plan)
        self.scratch_bytes = 0
        start = self.frame.scratch + (argument + 1).increment() * self.frame.scratch_bytes
        self._scratch = Pointer.at(start, U8)
        self._counter = argument

    def allocate(self, element: Type, count: int) -> Pointer:
        """Scratch memory of this thread's own, laid out while tracing."""
        pointer = (self._scratch + self.scratch_bytes).view(element)
        self.scratch_bytes += round_up(count * element.bits // 8, CACHE_LINE)
        return pointer

    def real(self, name: str) -> Value:
        """One of the constants that are floats."""
        value: Value = getattr(self.constants, name)
        return value.view(F64).to(self.structure.real)

    def tasks(self) -> Iterator["Task"]:
        """Pull tasks until none is left."""
        self._next, self._end = Variable(0), Variable(0)
        self._claim()
        with repeat_while(lambda: self._next.value < self.frame.stop):
            task = Task(self, self._next.value)
            yield task
            with when(self._next.value == task.number):
                self._claim()

    def claim_early(self, task: "Task") -> Value:
        """The number of this thread's next task, so that its inputs can be prefetched.

        It is -1 near the end, where holding a second task would leave other threads idle.
        """
        with when(self._plenty(task.number, 1) | (self.constants.threads == 1)):
            self._claim()
        return where(self._next.value == task.number, -1, self._next.value)

    def _claim(self) -> None:
        self._next.value += 1
        with when(self._next.value >= self._end.value):
            run = self.constants.run
            count = Variable(run)
            with when(self.constants.brief == 0):
                count.value = where(self._plenty(self._counter.peek(), run), run, 1)
            self._next.value = self._counter.increment(count.value)
            self._end.value = self._next.value + count.value

    def _plenty(self, first: Value, each: Index) -> Value:
        stop: Value = self.frame.stop
        threads: Value = self.constants.threads
        return first + threads * (2 * each) < stop


class Task:
    """One item for one KV head."""

    def __init__(self, worker: Worker, number: Value) -> None:
        self.worker, self.structure, self.number = worker, worker.structure, number
        constants = worker.constants
        index, self.kv_head = number // constants.kv_heads, number % constants.kv_heads
        self.item = read(records.Item, Pointer.at(constants.items, I64), index)
        sequence = self.item.sequence
        self.sequence = read(records.Sequence, Pointer.at(constants.sequences, I64), sequence)
        self.offsets = Pointer.at(constants.offsets, I64) + sequence * len(self.structure.arrays)
        self.rows: Value = self.item.row_stop - self.item.row_start

    def __getitem__(self, name: str) -> "Operand":
        return Operand(self, [array.name for array in self.structure.arrays].index(name))

    def ticket(self, item: Value) -> Pointer:
        """The word of `item` for this KV head."""
        tickets = Pointer.at(self.worker.frame.tickets, I64)
        index: Value = item * self.worker.constants.kv_heads + self.kv_head
        return tickets + index


class Operand:
    """An array's share of a task's sequence."""

    def __init__(self, task: Task, index: int) -> None:
        self.name, self.dtype, self.contiguous = task.structure.arrays[index]
        self.element = STORAGE[self.dtype]
        self.structure = task.structure
        table = task.worker.plan + len(records.Constants._fields)
        self.strides = read(records.Strides, table, index)
        self._task, self._index = task, index

    @property
    def given(self) -> Value:
        """False for an output that this call does not want."""
        return (self._task.worker.addresses + self._index).load_constant() != 0

    def address(self, head: Index = 0, row: Index = 0, column: Index = 0) -> Value:
        """The indices may be vectors."""
        task, index = self._task, self._index
        address = (task.worker.addresses + index).load_constant()
        address += (task.offsets + index).load_constant()
        strides = self.strides
        return cast(
            Value, address + head * strides.head + row * strides.row + column * strides.column
        )

    def pointer(self, head: Index = 0, row: Index = 0, column: Index = 0) -> Pointer:
        return Pointer.at(self.address(head, row, column), self.element)

    def gather(self, head: Value, row: Index = 0) -> Value:
        """A number for each lane of `head`."""
        return widen(gather(self.address(head, row), self.element), self.dtype, self.structure.real)
