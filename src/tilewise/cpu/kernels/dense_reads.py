"""Reads such as `bias[h, q_idx, kv_idx]`, whose elements for a row are neighbours in memory."""

from collections.abc import Callable

from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.rule import Renderer, note_failure
from tilewise.cpu.kernels.rule_arrays import Ramp, RuleArray, Run
from tilewise.cpu.kernels.rule_inputs import INPUTS, KEY_INPUTS, key_inputs, row_inputs
from tilewise.cpu.simd.control import Variable, loop, subroutine, when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I64, Value, constant, maximum, minimum, round_up
from tilewise.rules import graph
from tilewise.rules.graph import Node

# From the first row, the first key and the lanes whose failures count, to a vector for each row.
Loader = Callable[[Value, Value, Value | None], list[Value]]


def is_dense(node: Node) -> bool:
    if node.op != "read" or "score" in node.inputs:
        return False
    by_key = list(filter(_varies_with_key, node.args))
    return len(by_key) == 1 and is_ramp(by_key[0])


def is_ramp(node: Node) -> bool:
    """Whether this is the key's position, plus or minus numbers that are the same for each key."""
    if node.op not in ("add", "sub"):
        return node in KEY_INPUTS
    x, y = node.args[::-1] if node.op == "add" and _varies_with_key(node.args[1]) else node.args
    return not _varies_with_key(y) and is_ramp(x)


def _varies_with_key(node: Node) -> bool:
    return not node.inputs.isdisjoint(("kv_idx", "column"))


class DenseRead:
    """Finds each row's elements once for a task, so that a vector of them costs a plain load."""

    def __init__(self, panel: Panel, read: Node, suspect: Pointer) -> None:
        self._panel, self._read, task = panel, read, panel.task
        self._element = task[read.key].element
        self._addresses = task.worker.allocate(I64, panel.structure.panel)  # of each row's key 0
        self._keys = task.worker.allocate(I64, 2)  # those that every row can load from there
        with subroutine():
            array, renderer = self._array(), Renderer(task, read.args, INPUTS, suspect)
            start, stop = Variable(0), Variable(2**62)
            first_key = key_inputs(panel, constant(I64, 0), lanes=1)
            for row in loop(0, round_up(panel.rows.stop, panel.structure.lanes)):
                indices = renderer.indices({**row_inputs(panel, row), **first_key})
                run = array.run(indices, next(x for x in indices if isinstance(x, Ramp)))
                self._addresses[row] = run.address
                start.value = maximum(start.value, run.start)
                stop.value = minimum(stop.value, run.stop)
            self._keys[0], self._keys[1] = start.value, stop.value

    def address(self, row: Value, key: Value) -> Value:
        return self._addresses[row] + key * (self._element.bits // 8)

    def loader(self, rows: int, lanes: int, suspect: Pointer) -> Loader:
        """At the ends of the array, and if it is strided, the vectors are first gathered."""
        task, array = self._panel.task, self._array()
        loadable = Run(constant(I64, 0), self._keys[0], self._keys[1])
        gathered = task.worker.allocate(self._element, rows * lanes)
        places = task.worker.allocate(I64, rows)

        def load(row: Value, key: Value, active: Value | None) -> list[Value]:
            table, column = Variable((self._addresses + row).address), Variable(key)
            with when(~loadable.holds(key, lanes), rare=True):
                for i in loop(0, rows):
                    gathered[i * lanes] = self._gather(row + i, key, lanes, suspect, active)
                    places[i] = (gathered + i * lanes).address
                table.value, column.value = places.address, 0
            starts = (Pointer.at(table.value, I64)[i] for i in range(rows))
            stored = [(Pointer.at(x, self._element) + column.value).load(lanes) for x in starts]
            return list(map(array.widen, stored))

        return load

    def _gather(
        self, row: Value, key: Value, lanes: int, suspect: Pointer, active: Value | None
    ) -> Value:
        panel, read = self._panel, self._read
        known = {**row_inputs(panel, row), **key_inputs(panel, key, lanes)}
        stored, inside = self._array().gather(
            Renderer(panel.task, read.args, INPUTS).indices(known)
        )
        if graph.can_fail(read):
            note_failure(suspect, active, ~inside)
        return stored

    def _array(self) -> RuleArray:
        return RuleArray(self._panel.task, self._read.key, range(len(self._read.args)))
