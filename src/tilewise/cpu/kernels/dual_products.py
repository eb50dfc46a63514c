"""The products on dual numbers. By the product rule, a tangent takes up to two more of each."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tilewise.cpu.kernels.dual import Dual, product_rule, result_terms, total
from tilewise.cpu.kernels.factors import Factors
from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.pack import PackedKeys
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.prefetch import PrefetchQueue
from tilewise.cpu.kernels.products import DotProducts, WeightedSums, allocate_tile
from tilewise.cpu.kernels.sweep import Chunk, Tile
from tilewise.cpu.simd.values import Value


class DualKeys:
    """`PackedKeys` of an array and of its tangent."""

    def __init__(
        self, panel: Panel, name: str, size: int, along: bool = False, across: bool = False
    ) -> None:
        make = partial(PackedKeys, panel, size=size, along=along, across=across)
        self.packed = Dual.of(panel.structure, name, make)

    def pack(self, chunk: Chunk) -> None:
        for keys in self.packed:
            keys.pack(chunk)


class DualTile(NamedTuple):
    primal: Matrix
    terms: Sequence[Matrix] = ()  # whose sum is the tangent

    def load(self, rank: Value, lane: Value, lanes: int) -> Dual[Value]:
        primal, *terms = (x.at(rank, lane).load(lanes) for x in (self.primal, *self.terms))
        return Dual(primal, total(terms))


class DualDotProducts:
    """`DotProducts`: S = K Q^T, and its tangent tS = K tQ^T + tK Q^T."""

    def __init__(self, panel: Panel, name: str, largest: int, scale: Value | None = None) -> None:
        make = partial(DotProducts, panel, largest=largest, scale=scale)
        self._rows = Dual.of(panel.structure, name, make)

    def multiply(self, keys: DualKeys, tile: Tile, prefetch: PrefetchQueue) -> DualTile:
        operands = [(self._rows.primal, keys.packed.primal), *product_rule(self._rows, keys.packed)]
        primal, *terms = (rows.multiply(packed, tile, prefetch) for rows, packed in operands)
        return DualTile(primal, terms)


class DualFactors:
    """`Factors` and, if `has_tangent`, their tangents. They take the place of a `DualTile`."""

    def __init__(
        self, panel: Panel, place: DualTile, largest: int, has_tangent: bool, **forms: bool
    ) -> None:
        tangent = None
        if has_tangent:
            tangent = place.terms[0] if place.terms else allocate_tile(panel, largest)
        self.tiles = Dual(place.primal, tangent).map(lambda x: Factors(panel, x, largest, **forms))

    def store(self, rank: Value, lane: Value, vectors: Sequence[Dual[Value]]) -> None:
        for factors, *parts in zip(self.tiles, *vectors, strict=True):
            factors.store(rank, lane, parts)


class DualWeightedSums:
    """`WeightedSums` that start at zero. In a call with tangents they hold only the tangent."""

    def __init__(self, panel: Panel, name: str) -> None:
        self._structure, self._sums = panel.structure, WeightedSums(panel, name)
        for strip in panel.strips(panel.rows):
            self._sums.clear(strip)

    def accumulate(
        self, weights: DualFactors, keys: DualKeys, tile: Tile, queue: PrefetchQueue | None = None
    ) -> None:
        for factors, packed in result_terms(self._structure, weights.tiles, keys.packed):
            self._sums.accumulate(factors.along_keys, packed, tile, prefetch=queue)

    def copy(self, strip: Value, to: Matrix) -> None:
        self._sums.copy(strip, to)
