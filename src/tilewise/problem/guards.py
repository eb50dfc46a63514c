"""The shape checks, run once for a structure and replayed for each later call.

`check_shapes` takes far longer than a small kernel. So it runs once, on placeholders for the sizes
that record each comparison. Any later call for which those comparisons have the same outcomes
would pass too, and repeating them takes only a microsecond.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from tilewise.problem.record import FEW, Record

Operator = Callable[[int, int], Any]


def _arithmetic(function: Operator) -> Callable[["Size", "Size | int"], "Size"]:
    return lambda size, other: size.tracer.derive(function, size, other)


def _comparison(function: Operator) -> Callable[["Size", Any], bool]:
    return lambda size, other: size.tracer.compare(function, size, other)


class Size:
    """Stands in for the number at one position of the record."""

    def __init__(self, tracer: "GuardTracer", position: int, least: int = 0) -> None:
        self.tracer, self.position, self.least = tracer, position, least

    def __repr__(self) -> str:
        return repr(self.tracer.record[self.position])

    __sub__, __mod__ = _arithmetic(operator.sub), _arithmetic(operator.mod)
    __rmod__ = _arithmetic(lambda size, other: other % size)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __gt__ = _comparison(operator.lt), _comparison(operator.gt)


class GuardTracer:
    """Follows the sizes of one record. Constants and derived sizes are appended to that record."""

    def __init__(self, record: Record) -> None:
        self.record, self._length = record, len(record)
        self._constants = {0: 0, 1: 1}  # the position of each
        self._derived: list[tuple[Operator, int, int, int]] = []
        self._outcomes: dict[tuple[Operator, int, int], bool] = {}

    def size(self, position: int) -> Size | int:
        """The size of an axis. A very small one is the same in every call of a structure."""
        value: int = self.record[position]
        return value if value < FEW else Size(self, position, FEW)

    def position(self, size: Size | int) -> int:
        if isinstance(size, Size):
            return size.position
        if size not in self._constants:
            self._constants[size] = len(self.record)
            self.record.append(size)
        return self._constants[size]

    def getter(self, sizes: Iterable[Size | int]) -> Callable[[Record], tuple[int, ...]]:
        """A function that takes these sizes from a record."""
        return _getter([self.position(size) for size in sizes])

    def derive(self, function: Operator, a: Size, b: Size | int) -> Size:
        left, right, result = a.position, self.position(b), len(self.record)
        self.record.append(function(self.record[left], self.record[right]))
        self._derived.append((function, left, right, result))
        return Size(self, result)

    def compare(self, function: Operator, a: Size, b: Size | int) -> bool:
        if not isinstance(b, Size) and b < a.least:
            return bool(function(a.least, b))
        left, right = a.position, self.position(b)
        outcome = bool(function(self.record[left], self.record[right]))
        if left != right:
            self._outcomes[function, left, right] = outcome
        return outcome

    def guards(self) -> Callable[[Record], bool]:
        """A function that adds the derived sizes to another record, and repeats the checks."""
        appended, derived = self.record[self._length :], tuple(self._derived)
        functions = [function for function, _, _ in self._outcomes]
        lefts = _getter([left for _, left, _ in self._outcomes])
        rights = _getter([right for _, _, right in self._outcomes])
        outcomes = list(self._outcomes.values())

        def hold(record: Record) -> bool:
            record += appended
            for function, left, right, result in derived:
                record[result] = function(record[left], record[right])
            return [*map(operator.call, functions, lefts(record), rights(record))] == outcomes

        return hold


def _getter(positions: list[int]) -> Callable[[Record], tuple[int, ...]]:
    """`itemgetter` gives a tuple only for two positions or more."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda record: tuple([record[position] for position in positions])
