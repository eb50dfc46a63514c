"""Backward tasks that add to the same gradient pass each chunk of keys in a fixed order.

That keeps the sums' bits the same from run to run, with no copy of a gradient for each thread. A
task waits only for tasks that were handed out before it, so they are running or done. Its ticket
holds a key that it has passed.
"""

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.sweep import Chunk
from tilewise.cpu.kernels.task import Task, read
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import I64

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
            ticket = task.ticket(task.item.previous)
            ticket.await_at_least(self._passed, task.worker.constants.give_way)

    def end(self) -> None:
        _ticket(self._task, self._task.number).publish(self._passed)


def finish(task: Task) -> None:
    _await_bias(task, FINISHED)  # for the chunks that this task has no keys in
    _ticket(task, task.number).publish(FINISHED)


def bias_turn(task: Task) -> records.BiasTurn:
    return read(records.BiasTurn, task["bias_turns"].pointer(), task.number)


def _await_bias(task: Task, passed: Index) -> None:
    if task.structure.has("d_bias"):
        after = bias_turn(task).after
        with when(after >= 0):
            _ticket(task, after).await_at_least(passed, task.worker.constants.give_way)


def _ticket(task: Task, number: Index) -> Pointer:
    return Pointer.at(task.worker.frame.tickets, I64) + number
