"""A rule's graph as vector code.

A rule's integers are int64, which vectors handle badly. So vectors compute in int32, and check that
the values which enter that arithmetic are small enough for none of it to overflow. The rare vector
that fails the check is computed again, a lane at a time, in int64.
"""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tilewise.cpu.kernels.rule_arrays import Ramp, RuleArray, integer_type
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd import elementary, functions, integers
from tilewise.cpu.simd.control import Variable, loop, when
from tilewise.cpu.simd.lanes import any_lane, with_lane
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import BOOL, F32, I32, I64, Type, Value, constant, where
from tilewise.rules import graph
from tilewise.rules.graph import Node

Known = Mapping[Node, Value | Ramp]
# Values keep at least this many bits: a long chain of sums is checked along the way instead.
_FEWEST_BITS = 24

OPERATIONS: dict[str, Callable[..., Value]] = {
    **{op: getattr(functions, op, None) or getattr(elementary, op) for op in graph.FUNCTIONS},
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "xor")},
    **{op: getattr(operator, op) for op in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": lambda x: abs(x) if x.type.kind == "float" else where(x < 0, -x, x),
    "min": functions.least,
    "max": functions.greatest,
    "floordiv": lambda x, y: integers.divide(x, y)[0],
    "mod": lambda x, y: integers.divide(x, y)[1],
    "shl": integers.shift_left,
    "shr": integers.shift_right,
    "where": where,
    "detach": lambda x: x,
}


def type_of(structure: Structure, node: Node) -> Type:
    """The element of a node's value, as `Renderer.evaluate` returns it."""
    if node.type != "int":
        return BOOL if node.type == "bool" else structure.real
    if node.op == "read":
        return integer_type(next(x.dtype for x in structure.arrays if x.name == node.key))
    return I64


def note_failure(suspect: Pointer | None, active: Value | None, failed: Value) -> None:
    if suspect is not None:
        with when(any_lane(failed if active is None else failed & active), rare=True):
            suspect[0] = 1


class Renderer:
    """Make it outside the loop that uses it, since it loads the rule's numbers and shapes."""

    def __init__(
        self,
        task: Task,
        roots: Sequence[Node],
        given: Collection[Node],
        suspect: Pointer | None = None,
    ) -> None:
        """Each evaluation is `given` some nodes' values. An operation that fails sets `suspect`."""
        self.structure, self.suspect, self._roots = task.structure, suspect, roots
        self.nodes = graph.walk(*roots, known=given)
        rules = task.structure.rules
        captured = {x.name: x.ndim for x in rules.arrays} if rules else {}
        axes = {x.key: len(x.args) for x in self.nodes if x.op == "read"}
        axes |= {x.key[0]: captured[x.key[0]] for x in self.nodes if x.op == "size"}
        self.arrays = {name: RuleArray(task, name, range(ndim)) for name, ndim in axes.items()}
        self._leaves = {x: self._leaf(task, x) for x in self.nodes if x.op != "read" and not x.args}

    def evaluate(
        self, known: Known, lanes: int = 0, active: Value | None = None, narrow: bool = True
    ) -> list[Value]:
        """Each root's value. Failures count only in the `active` lanes."""
        fast = _Evaluation(self, {**self._leaves, **known}, active, narrow)
        values = [x.spread(lanes) for x in fast.results(self._roots)]
        if not fast.doubts:
            return values
        results = [Variable(x) for x in values]
        with when(fast.overflow(), rare=True):
            for lane in loop(0, lanes):
                scalars = {node: _lane(x, lane) for node, x in known.items()}
                exact = self.evaluate(scalars, active=None if active is None else active[lane])
                for result, x in zip(results, exact, strict=True):
                    result.value = with_lane(result.value, lane, x)
        return [result.value for result in results]

    def indices(self, known: Known) -> list[Value | Ramp]:
        """The roots as indices of an array: in int64, and a scalar or a `Ramp` if they are one."""
        return _Evaluation(self, {**self._leaves, **known}, None, narrow=False).indices(self._roots)

    def _leaf(self, task: Task, node: Node) -> Value:
        if node.op == "constant":
            type = type_of(self.structure, node)
            with np.errstate(over="ignore"):
                return constant(type, float(np.float32(node.key)) if type == F32 else node.key)
        if node.op == "size":
            return self.arrays[node.key[0]].size(node.key[1])
        if node.op == "number":
            return task.worker.number(node.key)
        assert node in (graph.B, graph.SOFTCAP), f"no value for {node}"
        return task.item.sequence if node is graph.B else task.worker.real("softcap")


class _Evaluation:
    """One pass over a graph. A value stays a scalar, or a `Ramp`, for as long as it can."""

    def __init__(
        self, renderer: Renderer, known: Known, active: Value | None, narrow: bool
    ) -> None:
        self._renderer, self._active, self._narrow = renderer, active, narrow
        self._values = dict(known)
        self._bits = _safe_bits(renderer.nodes)
        self._narrowed: dict[Node, Value] = {}
        self.doubts: list[Value] = []  # where one of these holds, int32 may have overflowed
        for node in renderer.nodes:
            if node not in self._values:
                self._values[node] = self._step(node)

    def results(self, roots: Sequence[Node]) -> list[Value]:
        return [self._plain(x).to(type_of(self._renderer.structure, x)) for x in roots]

    def indices(self, roots: Sequence[Node]) -> list[Value | Ramp]:
        return [x if isinstance(x := self._values[root], Ramp) else x.to(I64) for root in roots]

    def overflow(self) -> Value:
        by_lanes = defaultdict(list)
        for doubt in self.doubts:
            by_lanes[doubt.type.lanes].append(doubt)
        joined = (any_lane(functools.reduce(operator.or_, x)) for x in by_lanes.values())
        return functools.reduce(operator.or_, joined)

    def _step(self, node: Node) -> Value | Ramp:
        values = [self._values[arg] for arg in node.args]
        lanes = [x.lanes if isinstance(x, Ramp) else x.type.lanes for x in values]
        if node.op == "read":
            return self._read(node)
        if isinstance(values[0], Ramp) and node.op in ("add", "sub") and not lanes[1]:
            first = OPERATIONS[node.op](values[0].first, self._wide(node.args[1]))
            return Ramp(first, lanes[0])
        if isinstance(values[-1], Ramp) and node.op == "add" and not lanes[0]:
            return Ramp(values[-1].first + self._wide(node.args[0]), lanes[1])

        narrow = self._narrow and any(lanes)
        args = [self._int32(x) if narrow and x.type == "int" else self._wide(x) for x in node.args]
        if graph.can_fail(node):
            self._fail(args[1] == 0)
        result = self._apply(node, args, I32 if narrow else I64)
        if narrow and node.type == "int":
            self._check_growth(node, args, result)
            self._narrowed[node] = result
        return result

    def _apply(self, node: Node, args: list[Value], integer: Type) -> Value:
        if node.op == "to_int" and node.args[0].type == "float":
            return integers.truncate(args[0], integer)
        if node.op in ("to_int", "to_float"):
            return args[0].to(integer if node.op == "to_int" else self._renderer.structure.real)
        return OPERATIONS[node.op](*args)

    def _check_growth(self, node: Node, args: list[Value], result: Value) -> None:
        """Check the results that can be far larger than their operands."""
        limit = 2.0 ** (self._bits[node] - 1)
        if node.op == "mul":
            self.doubts.append(abs(args[0].to(F32) * args[1].to(F32)) >= limit)
        elif node.op == "to_int" and node.args[0].type == "float":
            self.doubts.append(abs(args[0]) >= limit)
        elif node.op == "shl":
            self.doubts.append(integers.shift_right(result, args[1]) != args[0])
        if node.op == "shl" or self._bits[node] <= _FEWEST_BITS:
            self._check(result, self._bits[node])

    def _read(self, node: Node) -> Value:
        array, values = self._renderer.arrays[node.key], [self._values[x] for x in node.args]
        vectors = [isinstance(x, Value) and x.type.lanes > 0 for x in values]
        # The extent of a mask or a bias is not known here, so its offsets may pass int32.
        narrow = self._narrow and any(vectors) and not graph.is_broadcast(node.key)
        if narrow:
            self.doubts.append(array.outgrows_int32())
        indices: list[Value | Ramp] = []
        for arg, x, is_vector in zip(node.args, values, vectors, strict=True):
            if narrow and (is_vector or isinstance(x, Ramp)):
                indices.append(self._int32(arg))
            else:
                indices.append(x if isinstance(x, Ramp) else self._wide(arg))
        return array.load(indices, self._fail if graph.can_fail(node) else lambda outside: None)

    def _fail(self, failed: Value) -> None:
        note_failure(self._renderer.suspect, self._active, failed)

    def _plain(self, node: Node) -> Value:
        x = self._values[node]
        return x.vector() if isinstance(x, Ramp) else x

    def _wide(self, node: Node) -> Value:
        return self._plain(node).to(I64) if node.type == "int" else self._plain(node)

    def _int32(self, node: Node) -> Value:
        """An integer that enters the vector arithmetic from outside is checked, once."""
        if node not in self._narrowed:
            x, bits = self._values[node], self._bits[node]
            if isinstance(x, Ramp):
                self.doubts.append(~integers.is_below(x.first + 2**bits, 2 ** (bits + 1) - x.lanes))
            elif node.op != "constant" or abs(node.key) >= 2**bits:
                self._check(x, bits)
            self._narrowed[node] = x.vector(I32) if isinstance(x, Ramp) else x.to(I32)
        return self._narrowed[node]

    def _check(self, x: Value, bits: int) -> None:
        if bits + 1 < x.type.bits:
            self.doubts.append(~integers.is_below(x + 2**bits, 2 ** (bits + 1)))


def _safe_bits(nodes: Sequence[Node]) -> dict[Node, int]:
    """An n for each integer. If those that are checked lie in [-2^n, 2^n), none leaves int32."""
    bits: dict[Node, int] = defaultdict(lambda: 31)
    for node in reversed(nodes):
        checked = node.op in ("read", "mul", "shl", "to_int") or bits[node] <= _FEWEST_BITS
        if node.type == "int":
            grows = node.op in ("add", "sub", "neg", "abs", "floordiv")
            for arg in node.args:
                bits[arg] = min(bits[arg], (31 if checked else bits[node]) - grows)
    return bits


def _lane(x: Value | Ramp, lane: Value) -> Value:
    if isinstance(x, Ramp):
        return x.first + lane
    return x[lane] if x.type.lanes else x
