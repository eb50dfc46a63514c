"""The parts of a rule that are computed once for a row, a key or a diagonal, and not for a pair.

In `q_idx // w == kv_idx // w`, only the comparison is left for each pair. A table that is indexed
by any function of `kv_idx - q_idx` is looked up once for each diagonal of a panel and a chunk.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence

from tilewise.cpu.kernels.dense_reads import DenseRead, is_dense, is_ramp
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.rule import Known, Renderer, type_of
from tilewise.cpu.kernels.rule_arrays import Ramp
from tilewise.cpu.kernels.rule_inputs import (
    INPUTS,
    KEY_INPUTS,
    ROW_INPUTS,
    before,
    key_inputs,
    row_inputs,
)
from tilewise.cpu.simd.control import loop, subroutine
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import I32, I64, Type, Value, minimum, round_up, where
from tilewise.rules import analysis, graph
from tilewise.rules.graph import Q_IDX, ROW, H, Node

MAX_DIAGONALS = 4  # nodes; each needs room for a chunk of diagonals for every head of a panel
OVERHANG = 32  # keys past a chunk's end that a vector or a register tile may read
_COSTLY = {"read", "div", "floordiv", "mod", *graph.FUNCTIONS}


def is_per_row(node: Node) -> bool:
    """Cheap arithmetic on a call's numbers is left in place, where it stays scalar."""
    if not node.inputs <= {"b", "softcap", "h", "q_idx", "row"}:
        return False
    return not node.inputs <= {"b", "softcap"} or any(x.op in _COSTLY for x in graph.walk(node))


def is_per_key(node: Node) -> bool:
    """The key's position plus a number is left in place, so that it can be a `Ramp`."""
    alone = analysis.level(node) == "key" and "h" not in node.inputs
    return alone and not is_ramp(node)


def is_per_diagonal(node: Node) -> bool:
    """Cheap arithmetic on the distance is left in place, where it needs no transposition."""
    if analysis.level(node) != "diagonal":
        return False
    return any(x.op in _COSTLY and analysis.level(x) == "diagonal" for x in graph.walk(node))


def frontier(roots: Iterable[Node], stops: Callable[[Node], bool]) -> list[Node]:
    """The first nodes at which a walk down from the roots `stops`."""
    found, seen, stack = [], set(), list(roots)[::-1]
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if stops(node):
                found.append(node)
            else:
                stack.extend(reversed(node.args))
    return found


class Buffer:
    """Scratch memory for values of one node. A boolean is kept as an int32 of all ones or zeros."""

    def __init__(self, panel: Panel, node: Node, count: int) -> None:
        self._is_bool = node.type == "bool"
        element: Type = I32 if self._is_bool else type_of(panel.structure, node)
        self.pointer = panel.task.worker.allocate(element, count)

    def load(self, index: Index, lanes: int = 0) -> Value:
        x = (self.pointer + index).load(lanes)
        return x < 0 if self._is_bool else x

    def store(self, index: Index, x: Value) -> None:
        self.pointer[index] = self.encode(x)

    def encode(self, x: Value) -> Value:
        return -x.to(I32) if self._is_bool else x


class Diagonals:
    """A place for each diagonal of a panel and a chunk, and for each head if need be."""

    def __init__(self, panel: Panel, chunk_size: int, by_head: bool) -> None:
        self._panel, rows = panel, panel.structure.panel
        width = chunk_size + OVERHANG
        # At worst each row has a head of its own.
        self.capacity = rows * (width + 3) if by_head else rows + width
        self._group = panel.task.worker.constants.group if by_head else 1
        self._first, self._last = panel.query.of(0), panel.query.of(panel.rows.stop - 1)
        self._stride = self._last - self._first + width
        self._by_head = by_head

    def place(self, row: Index, slot: Index) -> Value:
        """Of a row's pair with the key in this slot of the chunk. Later keys follow it."""
        panel = self._panel
        place = self._last - panel.query.of(row) + slot
        if not self._by_head:
            return place
        head = panel.head.of(row) - panel.head.of(0)
        return place + where(head < 0, head + self._group, head) * self._stride

    def vectors(self, origin: Value, keys: Range) -> Iterator[tuple[Value, Known, Value]]:
        """(place, the inputs of pairs that lie there, active lanes) for all within the band."""
        panel, sequence, lanes = self._panel, self._panel.task.sequence, self._panel.structure.lanes
        # The last query meets every diagonal, if its keys may lie past the chunk.
        band = Range(sequence.lower + self._last, sequence.upper + self._last)
        reach = Range(keys.start, keys.stop + self._last - self._first).clip(band)
        for row in loop(0, minimum(self._group, panel.rows.stop)):
            start = self.place(row, -origin) - (self._last - panel.query.of(row))
            inputs = {H: panel.head.of(row), ROW: self._last, Q_IDX: self._last + sequence.q_offset}
            for key in loop(*reach, lanes):
                known = {**inputs, **key_inputs(panel, key, lanes)}
                yield start + key, known, before(key, reach.stop, lanes)


class Hoisted:
    """The hoisted values that `roots` need. Without a `chunk_size`, only those of the rows."""

    def __init__(
        self, panel: Panel, roots: Sequence[Node], chunk_size: int = 0, bounded: Sequence[Node] = ()
    ) -> None:
        """The roots in `bounded` are evaluated on intervals, for which diagonals are of no use."""
        self.panel, self.chunk_size, worker = panel, chunk_size, panel.task.worker
        in_order = not panel.structure.selects  # listed keys have no diagonals or dense reads
        diagonals = (
            frontier(roots, is_per_diagonal)[:MAX_DIAGONALS] if chunk_size and in_order else []
        )
        nodes = frontier(
            roots, lambda x: self.is_row_or_key(x) or x in diagonals or (in_order and is_dense(x))
        )
        dense = [x for x in nodes if not self.is_row_or_key(x) and x not in diagonals]
        nodes = [x for x in nodes if x not in dense]
        nodes += frontier(bounded, self.is_row_or_key)
        nodes = [x for x in dict.fromkeys(nodes) if x.op != "input"]
        self.rows = {x: Buffer(panel, x, panel.structure.panel) for x in nodes if is_per_row(x)}
        self.keys = {x: Buffer(panel, x, chunk_size + OVERHANG) for x in nodes if is_per_key(x)}
        self.diagonals: dict[Node, Buffer] = {}
        if diagonals := [x for x in nodes if x in diagonals]:
            self._places = Diagonals(panel, chunk_size, any("h" in x.inputs for x in diagonals))
            self.diagonals = {x: Buffer(panel, x, self._places.capacity) for x in diagonals}

        # Whether an operation has failed, perhaps for a pair that does not count.
        self.suspect, self._suspect_rows = worker.allocate(I64, 1), worker.allocate(I64, 1)
        self._suspect_rows[0] = 0
        self._origin = worker.allocate(I64, 1)
        self.dense = {x: DenseRead(panel, x, self._suspect_rows) for x in dense}
        if self.rows:
            self._compute_rows()

    @staticmethod
    def key_leaves(roots: Sequence[Node]) -> list[Node]:
        return list(filter(is_per_key, frontier(roots, lambda x: is_per_row(x) or is_per_key(x))))

    def holds(self, node: Node) -> bool:
        return node in ROW_INPUTS or any(
            node in x for x in (self.rows, self.keys, self.diagonals, self.dense)
        )

    def is_row_or_key(self, node: Node) -> bool:
        return is_per_row(node) or (self.chunk_size > 0 and is_per_key(node))

    def enter(self, origin: Value, keys: Range) -> None:
        """Compute the values of the chunk at `origin`, of which the rows may see `keys`."""
        self.suspect[0], self._origin[0] = self._suspect_rows[0], origin
        if self.keys:
            self._compute_keys(origin)
        if self.diagonals:
            self._compute_diagonals(origin, keys)

    def of_row(self, node: Node, row: Index, lanes: int = 0) -> Value:
        """With `lanes`, the vector of the strip at that row."""
        if node in self.rows:
            return self.rows[node].load(row, lanes)
        if not lanes:
            return row_inputs(self.panel, row)[node]
        x = (self.panel.head if node is H else self.panel.query)[row]
        return x.to(I64) + self.panel.task.sequence.q_offset if node is Q_IDX else x

    def along_keys(
        self, roots: Sequence[Node], lanes: int, given: Sequence[Node] = ()
    ) -> "AlongKeys":
        return AlongKeys(self, roots, lanes, given)

    def slot(self, key: Value) -> Value:
        return key - self._origin[0]

    def diagonal_place(self, row: Index, key: Value) -> Value:
        return self._places.place(row, self.slot(key))

    def _compute_rows(self) -> None:
        panel = self.panel
        with subroutine():
            renderer = Renderer(panel.task, list(self.rows), ROW_INPUTS, self._suspect_rows)
            for row in loop(0, round_up(panel.rows.stop, panel.structure.lanes)):
                values = renderer.evaluate(row_inputs(panel, row))
                for buffer, x in zip(self.rows.values(), values, strict=True):
                    buffer.store(row, x)

    def _compute_keys(self, origin: Value) -> None:
        panel, lanes = self.panel, self.panel.structure.lanes
        with subroutine():
            renderer = Renderer(panel.task, list(self.keys), KEY_INPUTS, self.suspect)
            stop = minimum(origin + self.chunk_size, panel.task.sequence.k_len)
            for key in loop(origin, stop, lanes):
                known, active = key_inputs(panel, key, lanes), before(key, stop, lanes)
                values = renderer.evaluate(known, lanes, active)
                for buffer, x in zip(self.keys.values(), values, strict=True):
                    buffer.store(key - origin, x)

    def _compute_diagonals(self, origin: Value, keys: Range) -> None:
        task, lanes = self.panel.task, self.panel.structure.lanes
        with subroutine():
            renderer = Renderer(task, list(self.diagonals), INPUTS, self.suspect)
            for place, known, active in self._places.vectors(origin, keys):
                values = renderer.evaluate(known, lanes, active)
                for buffer, x in zip(self.diagonals.values(), values, strict=True):
                    buffer.store(place, x)


class AlongKeys:
    """Evaluates roots for one row and a vector of keys. Make it outside the loops over both."""

    def __init__(
        self, hoisted: Hoisted, roots: Sequence[Node], lanes: int, given: Sequence[Node] = ()
    ) -> None:
        self._hoisted, self._lanes = hoisted, lanes
        self._leaves = frontier(roots, hoisted.holds)
        dense = [x for x in self._leaves if x in hoisted.dense]
        self._loaders = {x: hoisted.dense[x].loader(1, lanes, hoisted.suspect) for x in dense}
        outer = *self._leaves, *KEY_INPUTS, *given
        self._renderer = Renderer(hoisted.panel.task, roots, outer, hoisted.suspect)

    def of_row(self, row: Value) -> dict[Node, Value | Ramp]:
        hoisted = self._hoisted
        return {x: hoisted.of_row(x, row) for x in self._leaves if is_per_row(x)}

    def of_keys(self, key: Value) -> dict[Node, Value | Ramp]:
        hoisted, lanes = self._hoisted, self._lanes
        stored = [x for x in self._leaves if x in hoisted.keys]
        known = {x: hoisted.keys[x].load(hoisted.slot(key), lanes) for x in stored}
        return {**known, **key_inputs(hoisted.panel, key, lanes)}

    def evaluate(
        self, row: Value, key: Value, known: Known, active: Value | None = None
    ) -> list[Value]:
        """`known` joins `of_row`, `of_keys` and the values of the nodes that are given."""
        hoisted, lanes = self._hoisted, self._lanes
        stored = [x for x in self._leaves if x in hoisted.diagonals]
        more = {
            x: hoisted.diagonals[x].load(hoisted.diagonal_place(row, key), lanes) for x in stored
        }
        more |= {x: load(row, key, active)[0] for x, load in self._loaders.items()}
        return self._renderer.evaluate({**known, **more}, lanes, active)
