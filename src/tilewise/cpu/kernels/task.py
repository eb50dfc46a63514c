"""A kernel's outermost loop, and a task's view of the call."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import cast

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.records import entry, read
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.simd.casts import STORAGE, widen
from tilewise.cpu.simd.control import Variable, repeat_while, return_if, when
from tilewise.cpu.simd.float_mode import float_mode, set_float_mode
from tilewise.cpu.simd.matrix import configured_tiles
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer, gather
from tilewise.cpu.simd.values import F64, I64, U8, Type, Value, maximum, minimum, round_up, where
from tilewise.problem.call import INDICES

Kernel = Callable[["Worker"], None]
SHORT_RUN = 16  # tasks, whose outputs then fill a huge page that no other thread waits for


def trace_thread(kernel: Kernel, structure: Structure, argument: Pointer) -> int:
    """Trace what each thread of a launch runs. Returns the bytes of scratch that a thread needs."""
    worker = Worker(structure, argument)
    own_mode = float_mode()
    set_float_mode(worker.constants.float_mode)  # or the bits would depend on who runs a task
    with configured_tiles() if structure.matrix == "amx" else nullcontext():
        kernel(worker)
    set_float_mode(own_mode)
    return worker.scratch_bytes


class Worker:
    """One thread in one launch."""

    def __init__(self, structure: Structure, argument: Pointer) -> None:
        self.structure = structure
        self.launch = read(records.Launch, argument + records.COUNTERS)
        self.tables = Pointer.at(self.launch.constants, I64)
        self.constants = read(records.Constants, self.tables)
        self.scratch_bytes = 0
        self._counter = argument + records.NEXT_TASK
        thread = (argument + records.NEXT_THREAD).increment()
        return_if(thread >= self.launch.threads)  # torch starts all its threads, needed or not
        start = self.constants.scratch_end - (thread + 1) * self.constants.scratch_bytes
        self._scratch = Pointer.at(start, U8)
        self._spent, self._finished = Variable(0), Variable(0)

    def allocate(self, element: Type, count: int) -> Pointer:
        """Scratch memory of this thread's own, laid out while tracing."""
        pointer = (self._scratch + self.scratch_bytes).view(element)
        self.scratch_bytes += round_up(count * element.bits // 8, CACHE_LINE)
        return pointer

    @property
    def list_room(self) -> Pointer:
        """The part of the scratch whose size only a call decides; see `key_list`."""
        fixed: Value = self.constants.scratch_bytes - self.constants.list_bytes
        return self._scratch + fixed

    def real(self, name: str) -> Value:
        """One of the constants that are floats."""
        value: Value = getattr(self.constants, name)
        return value.view(F64).to(self.structure.real)

    def number(self, place: int) -> Value:
        """One of the numbers that the rules captured, as int64 or in the accumulator type."""
        assert self.structure.rules is not None
        value: Value = (self.tables + self.constants.numbers + place).load_constant()
        is_float = self.structure.rules.numbers[place] == "float"
        return value.view(F64).to(self.structure.real) if is_float else value

    @property
    def keys_start_at_zero(self) -> Value:
        """Whether `k_offset` is the plain number 0, and so the same for every sequence."""
        offset = read(
            records.Operand, self.tables + self.constants.operands, INDICES.index("k_offset")
        )
        return cast(Value, (offset.address == 0) & (offset.integer == 0))

    def report_fault(self, place: Index) -> None:
        """Have the call raise, because the node at this place of `Rules.fallible` has failed."""
        report = Pointer.at(self.constants.report, I64)
        (report + records.Report._fields.index("fault")).publish(place + 1)

    def tasks(self) -> Iterator["Task"]:
        """Pull tasks until none is left."""
        self._next, self._end = Variable(0), Variable(0)
        self._claim()
        with repeat_while(lambda: self._next.value < self.launch.stop):
            task = Task(self, self._next.value)
            yield task
            self._finished.value += 1
            with when(self._next.value == task.number):
                self._claim()

    def claim_early(self, task: "Task") -> Value:
        """The number of this thread's next task, so that its inputs can be prefetched.

        It is -1 near the end, where holding a second task would leave other threads idle.
        """
        with when(self._plenty(task.number, 1) | (self.launch.threads == 1)):
            self._claim()
        return where(self._next.value == task.number, -1, self._next.value)

    def spend(self, vectors: Value) -> None:
        """Count scores that the schedule could not foresee. After a slice, a thread pauses."""
        structure = self.structure
        cost = structure.columns + records.SOFTMAX_COST
        self._spent.value += vectors * (
            cost * (records.BACKWARD_WORK if structure.has("d_out") else 1)
        )

    def _claim(self) -> None:
        self._next.value += 1
        if self.structure.searches:
            tired = (self._spent.value >= records.SLICE_COST) & (self.launch.sliced != 0)
            with when(tired & (self._next.value >= self._end.value)):
                (self._counter + records.PAUSED).publish(1)
                self._next.value, self._end.value = self.launch.stop, self.launch.stop + 1
        with when(self._next.value >= self._end.value):
            run = self._run()
            count = Variable(run)
            with when(self.launch.small == 0):
                count.value = where(self._plenty(self._counter.peek(), run), run, 1)
            self._next.value = self._counter.increment(count.value)
            self._end.value = self._next.value + count.value

    def _run(self) -> Value:
        """How many tasks to take at once. Those that prove short share keys and fresh pages."""
        run: Value = self.launch.run
        if not self.structure.searches or self.structure.has("d_out"):
            return run
        short = self._finished.value * (records.SLICE_COST // 4) // (self._spent.value + 1)
        return where(self._spent.value > 0, maximum(run, minimum(short, SHORT_RUN)), run)

    def _plenty(self, first: Value, each: Index) -> Value:
        stop: Value = self.launch.stop
        threads: Value = self.launch.threads
        return first + threads * (2 * each) < stop


class Task:
    """One item for one KV head. Tasks are numbered in the order in which they are handed out."""

    def __init__(self, worker: Worker, number: Value) -> None:
        self.worker, self.structure, self.number = worker, worker.structure, number
        launch, constants = worker.launch, worker.constants
        rank, self.kv_head = number // launch.heads, number % launch.heads
        self.item_index = (Pointer.at(launch.order, I64) + rank).load_constant()
        self.item = read(records.Item, launch.items, self.item_index)
        sequence = self.item.sequence
        self.sequence = read(records.Sequence, constants.sequences, sequence)
        self.starts = Pointer.at(constants.starts, I64) + sequence * constants.operand_count
        self.rows: Value = self.item.row_stop - self.item.row_start

    def __getitem__(self, name: str) -> "Operand":
        return Operand(self, [array.name for array in self.structure.arrays].index(name))

    def identity(self, item_index: Value | None = None) -> Value:
        """Names this task, or the one that has the same head and another item."""
        index = self.item_index if item_index is None else item_index
        return cast(Value, index * self.worker.launch.heads + self.kv_head)

    def progress(self, identity: Value) -> records.Progress:
        """Pointers to the words of a task."""
        place = entry(records.Progress, self.worker.launch.progress, identity)
        return records.Progress(place, place + 1)

    def page(self, column: Value) -> Value:
        """An entry of the sequence's row of the page table."""
        return Pointer.at(self.sequence.pages, I64)[column]


class Operand:
    """An array's share of a task's sequence."""

    def __init__(self, task: Task, index: int) -> None:
        self.name, self.dtype, self.contiguous = task.structure.arrays[index]
        self.element = STORAGE[self.dtype]
        self.structure = task.structure
        self._task, self._index, worker = task, len(INDICES) + index, task.worker
        self.strides = read(records.Operand, worker.tables + worker.constants.operands, self._index)

    @property
    def given(self) -> Value:
        """False for an output that this call does not want."""
        return cast(Value, self.strides.address != 0)

    def axis(self, axis: int) -> tuple[Value, Value]:
        """(size, stride in bytes) of an axis of a captured array, whose start is `address()`."""
        place = self._task.worker.tables + self.strides.axes + 2 * axis
        return place.load_constant(), (place + 1).load_constant()

    def address(self, head: Index = 0, row: Index = 0, column: Index = 0) -> Value:
        """The indices may be vectors."""
        start, strides = (self._task.starts + self._index).load_constant(), self.strides
        return cast(
            Value, start + head * strides.head + row * strides.row + column * strides.column
        )

    def pointer(self, head: Index = 0, row: Index = 0, column: Index = 0) -> Pointer:
        return Pointer.at(self.address(head, row, column), self.element)

    def gather(self, head: Value, row: Index = 0) -> Value:
        """A number for each lane of `head`."""
        return widen(gather(self.address(head, row), self.element), self.dtype, self.structure.real)
