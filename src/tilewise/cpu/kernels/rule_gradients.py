"""The gradients of the arrays that rules read: the bias, ALiBi's slopes and captured arrays.

A read's gradient is first summed over whatever its indices do not vary with: a row's keys, a key's
rows or a diagonal. Every sum has a fixed order, and `ordering` gives a task its place to add to.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from tilewise.cpu.kernels import dual, ordering
from tilewise.cpu.kernels.dense_reads import is_dense
from tilewise.cpu.kernels.dual import Dual
from tilewise.cpu.kernels.hoisting import OVERHANG, Diagonals, is_per_key, is_per_row
from tilewise.cpu.kernels.matmul import SLACK, Matrix
from tilewise.cpu.kernels.pack import transpose_matrix
from tilewise.cpu.kernels.panel import Panel, PerRow
from tilewise.cpu.kernels.rule import Known, Renderer
from tilewise.cpu.kernels.rule_arrays import Indices, RuleArray
from tilewise.cpu.kernels.rule_inputs import INPUTS, before, key_inputs, row_inputs
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.simd.control import Variable, loop, subroutine
from tilewise.cpu.simd.lanes import sum_each
from tilewise.cpu.simd.values import BOOL, Value, constant, round_up
from tilewise.rules import analysis, derivative, graph
from tilewise.rules.builtin import SLOPE
from tilewise.rules.graph import SCORE, Node

Add = Callable[[Value, Value, Sequence[Value]], None]  # a key's rank, its gradient, the `indices`
# From a key's rank, dS, the live lanes and the `extras`, to the gradient of the scaled product.
ThroughRules = Callable[[Value, Dual[Value], Value, Sequence[Dual[Value]]], Dual[Value]]


class RuleGradients:
    def __init__(self, panel: Panel, chunk_size: int, tile_size: int) -> None:
        structure, score = panel.structure, panel.structure.composed.score
        reads = [x for x in derivative.leaves(score)[1:] if structure.has(f"d_{x.key}")]
        slopes = derivative.gradients(score, wrt=[SCORE, *reads])
        reads = [x for x in reads if slopes[x] is not derivative.ZERO]
        self._structure, self._slopes = structure, [slopes[x] for x in (SCORE, *reads)]
        self._sums = [_kind(x, structure.selects)(panel, x, chunk_size, tile_size) for x in reads]
        # What to compute beside each score.
        self.extras = [*self._slopes, *(index for x in self._sums for index in x.indices)]
        self.wanted = bool(reads)
        self.d_slope = next(
            (x.sums for x in self._sums if isinstance(x, _ByRow) and x.read is SLOPE), None
        )

    @contextmanager
    def of_strip(self, strip: Value, tile: Tile) -> Iterator[ThroughRules]:
        """Around the loop over a tile's keys, which calls what this yields for each of them."""
        adders = [x.begin(strip, tile) for x in self._sums]

        def differentiate(
            rank: Value, d_score: Dual[Value], live: Value, extras: Sequence[Dual[Value]]
        ) -> Dual[Value]:
            """Returns the product's gradient. `d_score` is 0 in the lanes that are not `live`."""
            values = dict(zip(self.extras, extras, strict=True))
            d_product, *terms = (
                d_score if slope is derivative.ONE else dual.where(live, d_score * values[slope])
                for slope in self._slopes
            )
            for sums, add, term in zip(self._sums, adders, terms, strict=True):
                indices = [values[index].primal for index in sums.indices]
                add(rank, dual.result(self._structure, term), indices)
            return d_product

        yield differentiate
        for sums in self._sums:
            sums.end(strip, tile)

    def clear(self, chunk: Chunk) -> None:
        for sums in self._sums:
            sums.clear(chunk)

    def commit(self, chunk: Chunk) -> None:
        for sums in self._sums:
            sums.commit(chunk)

    def finish(self) -> None:
        for sums in self._sums:
            sums.finish()


def _kind(read: Node, listed: bool) -> "type[_Sums]":
    if is_per_row(read):
        return _ByRow
    if is_per_key(read):
        return _ByKey
    if listed:
        return _Scattered
    if analysis.level(read) == "diagonal":
        return _ByDiagonal
    return _Dense if is_dense(read) else _Scattered


class _Sums:
    """The gradient of one read. A kind of read overrides the steps that it needs."""

    indices: Sequence[Node] = ()  # the nodes that `Add` needs for each pair

    def __init__(self, panel: Panel, read: Node, chunk_size: int, tile_size: int) -> None:
        self.read, self._panel, self._chunk_size = read, panel, chunk_size
        self._task, self._structure = panel.task, panel.structure
        self._lanes = panel.structure.lanes
        self._tile_keys = round_up(tile_size + SLACK, self._lanes)
        self._zeros = constant(panel.structure.vector, 0.0)
        if read is not SLOPE:
            self._copy = ordering.copy_offset(panel.task, read.key)
        self._allocate()

    def begin(self, strip: Value, tile: Tile) -> Add:
        raise NotImplementedError

    def end(self, strip: Value, tile: Tile) -> None:
        """After a strip of a tile."""

    def clear(self, chunk: Chunk) -> None:
        """Before a chunk."""

    def commit(self, chunk: Chunk) -> None:
        """After a chunk."""

    def finish(self) -> None:
        """After the last chunk."""

    def _allocate(self) -> None:
        """Before the first chunk."""

    def _adder(self) -> Callable[[Indices, Value, Value], None]:
        """Gives a function of the indices, the terms to add there, and the active lanes."""
        name, first = f"d_{self.read.key}", int(self.read.key not in graph.BROADCAST)
        array = RuleArray(self._task, name, range(first, first + len(self.read.args)), self._copy)
        return array.add

    def _adder_by_inputs(self) -> Callable[[Known, Value, Value], None]:
        """Likewise, but from the values of the rule's inputs."""
        add, indices = self._adder(), Renderer(self._task, self.read.args, INPUTS)
        return lambda known, x, active: add(indices.indices(known), x, active)


class _ByRow(_Sums):
    """For `slopes[h]`, `x[q_idx]` or a learned scalar."""

    def _allocate(self) -> None:
        self.sums = PerRow(self._task, self._structure.real)
        for strip in self._panel.strips(self._panel.rows):
            self.sums[strip] = self._zeros

    def begin(self, strip: Value, tile: Tile) -> Add:
        total = self._total = Variable(self._zeros)

        def add(rank: Value, term: Value, indices: Sequence[Value]) -> None:
            total.value += term

        return add

    def end(self, strip: Value, tile: Tile) -> None:
        self.sums[strip] += self._total.value

    def finish(self) -> None:
        if self.read is not SLOPE:  # its sums are written with dq, a number for each row
            ordering.await_copies(self._task)
            with subroutine():
                add = self._adder_by_inputs()
                for row in loop(*self._panel.rows):
                    add(row_inputs(self._panel, row), self.sums.of(row), constant(BOOL, True))


class _ByKey(_Sums):
    """For `x[kv_idx]`. Each key has a vector of sums, whose lanes are added after the chunk."""

    def _allocate(self) -> None:
        self._sums = Matrix.allocate(
            self._task, self._structure.real, self._chunk_size + OVERHANG, self._lanes
        )

    def clear(self, chunk: Chunk) -> None:
        for slot in loop(*chunk.slots):
            self._sums.at(slot).store(self._zeros)

    def begin(self, strip: Value, tile: Tile) -> Add:
        def add(rank: Value, term: Value, indices: Sequence[Value]) -> None:
            place = self._sums.at(tile.slot + rank)
            place.store(place.load(self._lanes) + term)

        return add

    def commit(self, chunk: Chunk) -> None:
        with subroutine():
            add = self._adder_by_inputs()
            for key in loop(*chunk.keys):
                total = sum_each([self._sums.at(key - chunk.origin).load(self._lanes)])[0]
                add(key_inputs(self._panel, key), total, constant(BOOL, True))


class _Transposed(_Sums):
    """Collects a strip's terms, and hands them on with the keys along the lanes."""

    def _allocate(self) -> None:
        task, real = self._task, self._structure.real
        self._by_key = Matrix.allocate(task, real, self._tile_keys, self._lanes)
        self._by_row = Matrix.padded(task, real, self._lanes, self._tile_keys)

    def begin(self, strip: Value, tile: Tile) -> Add:
        return lambda rank, term, indices: self._by_key.at(rank).store(term)

    def _rows(self, strip: Value, tile: Tile) -> Iterator[tuple[Value, Matrix]]:
        """(row, its terms), with zeros from the tile's end to that of the vector."""
        for rank in loop(tile.keys.count, round_up(tile.keys.count, self._lanes)):
            self._by_key.at(rank).store(self._zeros)
        transpose_matrix(self._structure, self._by_row, self._by_key, tile.keys.count, self._lanes)
        for lane in loop(0, self._panel.rows_of(strip)):
            yield strip + lane, self._by_row[lane, 0]


class _Dense(_Transposed):
    """For `bias[h, q_idx, kv_idx]`: each row adds whole vectors in place."""

    def end(self, strip: Value, tile: Tile) -> None:
        lanes = self._lanes
        with subroutine():
            add = self._adder_by_inputs()
            # Adding zeros is harmless, but another task may be adding to the next chunk.
            stop = tile.keys.start - tile.slot + self._chunk_size
            for row, terms in self._rows(strip, tile):
                of_row = row_inputs(self._panel, row)
                for key in loop(*tile.keys, lanes):
                    known = {**of_row, **key_inputs(self._panel, key, lanes)}
                    add(
                        known,
                        terms.at(0, key - tile.keys.start).load(lanes),
                        before(key, stop, lanes),
                    )


class _ByDiagonal(_Transposed):
    """For `table[h, f(kv_idx - q_idx)]`: `f` is then needed once for a diagonal."""

    def _allocate(self) -> None:
        super()._allocate()
        self._places = Diagonals(self._panel, self._chunk_size, "h" in self.read.inputs)
        self._sums = self._task.worker.allocate(self._structure.real, self._places.capacity)

    def clear(self, chunk: Chunk) -> None:
        for place, _, _ in self._places.vectors(chunk.origin, chunk.keys):
            self._sums[place] = self._zeros

    def end(self, strip: Value, tile: Tile) -> None:
        with subroutine():
            for row, terms in self._rows(strip, tile):
                sums = self._sums + self._places.place(row, tile.slot)
                for rank in loop(0, tile.keys.count, self._lanes):
                    sums[rank] = (sums + rank).load(self._lanes) + terms.at(0, rank).load(
                        self._lanes
                    )

    def commit(self, chunk: Chunk) -> None:
        with subroutine():
            add = self._adder_by_inputs()
            for place, known, active in self._places.vectors(chunk.origin, chunk.keys):
                add(known, (self._sums + place).load(self._lanes), active)


class _Scattered(_Sums):
    """For any other read: each pair adds its own term."""

    def _allocate(self) -> None:
        self.indices = self.read.args

    def begin(self, strip: Value, tile: Tile) -> Add:
        add = self._adder()
        return lambda rank, term, indices: add(indices, term, term != 0.0)
