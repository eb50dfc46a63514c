"""Backward tasks that add to the same gradient pass each chunk of keys in a fixed order.

That keeps the sums' bits the same from run to run, with no copy of a gradient for each thread. A
task waits only for tasks that were handed out before it, so they are running or done. Under
`key_indices` no two tasks have the same chunks, so a task waits until the one before it has passed
the last key of its own chunk.

The tasks take turns at a few copies of a captured array's gradient, which the host adds up. Unless
each chunk has elements of its own there, a task has its copy to itself from start to finish.
"""

from typing import cast

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.key_list import key_at
from tilewise.cpu.kernels.sweep import Chunk
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import BOOL, Value, constant, maximum, minimum, where
from tilewise.rules import graph
from tilewise.rules.rules import Rules

FINISHED = 2**62


class Turn:
    """A task's turn at a chunk."""

    def __init__(self, task: Task, chunk: Chunk) -> None:
        self._task, self._passed = task, chunk.origin + 1
        # Whether no panel adds to this chunk of dk and dv before this one; and none after it.
        self.first = task.item.previous_start >= chunk.origin + task.structure.backward_chunk
        self.last = task.item.next_stop <= chunk.origin
        self._follows = ~self.first
        if task.structure.selects:  # the host has cleared the gradients
            self._passed = key_at(task, chunk.keys.stop - 1) + 1
            self._follows = task.item.previous_start != records.NO_KEY
            self.first = self.last = constant(BOOL, False)

    def await_arrays(self) -> None:
        """Wait to add to the gradients of the bias and of the captured arrays."""
        _await_arrays(self._task, self._passed)

    def await_keys(self) -> None:
        _await_previous(self._task, self._follows, self._passed)

    def end(self) -> None:
        _announce(self._task, self._passed)


def next_turn(task: Task, place: Value, candidate: Value) -> Value:
    """The first chunk from `place` on at which a task takes a turn, if it has work at `candidate`.

    It starts or ends the sums of some chunks. A turn just before its work, and one at its last
    chunk, tell the next task that all earlier ones have passed the chunks in between.
    """
    if task.structure.selects:
        return candidate
    item, size = task.item, task.structure.backward_chunk
    needed = minimum(minimum(candidate - size, item.key_stop - 1), item.next_stop + (size - 1))
    return where(item.previous_start >= place + size, place, maximum(needed & -size, place))


def finish(task: Task) -> None:
    _await_arrays(task, FINISHED)  # for the chunks that this task has no keys in
    if task.structure.selects:
        _await_previous(task, task.item.previous_start != records.NO_KEY, FINISHED)
    _announce(task, FINISHED)


def await_copies(task: Task) -> None:
    """Before a task adds to a captured array's gradient outside any chunk."""
    _await_arrays(task, 0)


def copy_offset(task: Task, name: str) -> Value:
    """How far into its operand the copy of this array's gradient lies that the task adds to."""
    if name == "bias":
        return cast(Value, _bias_order(task).copy)
    copies, stride = task[f"d_{name}"].axis(0)
    return task.number % copies * stride


def adds_by_chunk(rules: Rules, name: str) -> bool:
    """Whether only one chunk of keys reads each element, if every sequence's keys start at 0."""
    reads = [x for x in graph.walk(rules.score) if x.op == "read" and x.key == name]
    return len(reads) == 1 and graph.KV_IDX in reads[0].args


def _bias_order(task: Task) -> records.BiasOrder:
    return records.read(records.BiasOrder, task.worker.launch.bias_order, task.identity())


def _await_arrays(task: Task, passed: Index) -> None:
    structure, worker = task.structure, task.worker
    if structure.has("d_bias"):
        after = _bias_order(task).after
        with when(after >= 0):  # one bias for all keys has no element that belongs to a chunk
            _await(task, after, passed if task["d_bias"].contiguous else FINISHED)
    for name, _, _ in structure.rules.arrays if structure.rules else ():
        if structure.has(f"d_{name}"):
            assert structure.rules is not None
            before = task.number - task[f"d_{name}"].axis(0)[0]
            shares = worker.keys_start_at_zero & adds_by_chunk(structure.rules, name)
            with when(before >= 0):
                _await(task, Task(worker, before).identity(), where(shares, passed, FINISHED))


def _await_previous(task: Task, exists: Value, passed: Index) -> None:
    with when(exists):
        _await(task, task.identity(task.item.previous), passed)


def _await(task: Task, other: Value, passed: Index) -> None:
    task.progress(other).passed.await_at_least(passed, task.worker.constants.yield_function)


def _announce(task: Task, passed: Index) -> None:
    task.progress(task.identity()).passed.publish(passed)
