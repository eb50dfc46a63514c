"""Backward tasks that add to the same gradient pass each chunk of keys in a fixed order.

That keeps the sums' bits the same from run to run, with no copy of a gradient for each thread. A
task waits only for tasks that were handed out before it, so they are running or done.
"""

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.sweep import Chunk
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import Value

FINISHED = 2**62


class Turn:
    """A task's turn at a chunk."""

    def __init__(self, task: Task, chunk: Chunk) -> None:
        self._task, self._passed = task, chunk.origin + 1
        # Whether no panel adds to this chunk of dk and dv before this one; and none after it.
        self.first = task.item.previous_start >= chunk.origin + task.structure.backward_chunk
        self.last = task.item.next_stop <= chunk.origin

    def await_bias(self) -> None:
        _await_bias(self._task, self._passed)

    def await_keys(self) -> None:
        task = self._task
        with when(~self.first):
            _await(task, task.identity(task.item.previous), self._passed)

    def end(self) -> None:
        _announce(self._task, self._passed)


def finish(task: Task) -> None:
    _await_bias(task, FINISHED)  # for the chunks that this task has no keys in
    _announce(task, FINISHED)


def bias_order(task: Task) -> records.BiasOrder:
    return records.read(records.BiasOrder, task.worker.launch.bias_order, task.identity())


def _await_bias(task: Task, passed: Index) -> None:
    if task.structure.has("d_bias"):
        after = bias_order(task).after
        with when(after >= 0):
            _await(task, after, passed)


def _await(task: Task, other: Value, passed: Index) -> None:
    task.progress(other).passed.await_at_least(passed, task.worker.constants.yield_function)


def _announce(task: Task, passed: Index) -> None:
    task.progress(task.identity()).passed.publish(passed)
