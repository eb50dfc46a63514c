"""Dual numbers, which carry a tangent through a formula that is written once.

A tangent of None is zero and traces no code. So in a call without tangents, a formula on dual
numbers compiles to just what it would be on plain ones. The tangent of the array `x` is `t_x`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.simd import elementary, values
from tilewise.cpu.simd.values import Value

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Dual(Generic[T]):
    """Anything beside its tangent: a vector, a tile, or packed rows. Vectors have arithmetic."""

    primal: T
    tangent: T | None = None

    @staticmethod
    def of(structure: Structure, name: str, make: Callable[[str], U]) -> "Dual[U]":
        """What `make` gives for the name of an array, and for its tangent's if the call has one."""
        return Dual(make(name), make(f"t_{name}") if structure.has(f"t_{name}") else None)

    def __iter__(self) -> Iterator[T]:
        yield self.primal
        if self.tangent is not None:
            yield self.tangent

    def map(self, function: Callable[[T], U]) -> "Dual[U]":
        """Apply a linear function."""
        return Dual(function(self.primal), None if self.tangent is None else function(self.tangent))

    def __add__(self: "Dual[Value]", other: "Dual[Value]") -> "Dual[Value]":
        return Dual(self.primal + other.primal, total([self.tangent, other.tangent]))

    def __sub__(self: "Dual[Value]", other: "Dual[Value]") -> "Dual[Value]":
        return Dual(self.primal - other.primal, total([self.tangent, (-other).tangent]))

    def __neg__(self: "Dual[Value]") -> "Dual[Value]":
        return self.map(lambda x: -x)

    def __mul__(self: "Dual[Value]", other: "Dual[Value] | Value") -> "Dual[Value]":
        other = other if isinstance(other, Dual) else Dual(other)
        terms = product_rule(self, other)
        return Dual(self.primal * other.primal, total([a * b for a, b in terms]))


def product_rule(a: Dual[T], b: Dual[U]) -> list[tuple[T, U]]:
    """The pairs of factors whose products sum to the tangent of `a` times `b`."""
    terms = [] if a.tangent is None else [(a.tangent, b.primal)]
    return terms if b.tangent is None else [*terms, (a.primal, b.tangent)]


def result(structure: Structure, x: Dual[Value]) -> Value:
    """The part of `x` that a kernel writes: in a call with tangents, it writes only those."""
    if not structure.has_tangents:
        return x.primal
    return values.constant(x.primal.type, 0.0) if x.tangent is None else x.tangent


def result_terms(structure: Structure, a: Dual[T], b: Dual[U]) -> list[tuple[T, U]]:
    """The pairs of factors whose products sum to the `result` of `a` times `b`."""
    return product_rule(a, b) if structure.has_tangents else [(a.primal, b.primal)]


def total(terms: Sequence[Value | None]) -> Value | None:
    found = [x for x in terms if x is not None]
    return sum(found[1:], found[0]) if found else None


def exp(x: Dual[Value], degree: int | None = None) -> Dual[Value]:
    power = elementary.exp(x.primal, degree)
    return Dual(power, None if x.tangent is None else power * x.tangent)


def where(condition: Value, yes: Dual[Value], no: Dual[Value] | None = None) -> Dual[Value]:
    """Without `no`, the other lanes are 0."""

    def choose(a: Value | None, b: Value | None) -> Value:
        return values.where(condition, 0.0 if a is None else a, 0.0 if b is None else b)

    other, tangent = (None, None) if no is None else (no.primal, no.tangent)
    still = yes.tangent is None and tangent is None
    return Dual(choose(yes.primal, other), None if still else choose(yes.tangent, tangent))
