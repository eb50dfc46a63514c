"""The arrays that rules read. No access leaves an array, whatever its indices are."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewise.cpu.kernels.rows import blank
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.casts import widen
from tilewise.cpu.simd.control import Variable, when
from tilewise.cpu.simd.integers import is_below
from tilewise.cpu.simd.lanes import any_lane, every_lane, lane_numbers
from tilewise.cpu.simd.memory import Index, Pointer, gather, gather_from
from tilewise.cpu.simd.values import BOOL, I32, I64, Type, Value, constant, maximum, where
from tilewise.rules import graph


class Ramp(NamedTuple):
    """A vector of consecutive integers, by which an array is read without a gather."""

    first: Value  # an int64
    lanes: int

    def vector(self, element: Type = I64) -> Value:
        return lane_numbers(element, self.lanes) + self.first.to(element)


Indices = Sequence[Value | Ramp]  # a scalar is an int64, and the vectors are all int32 or all int64


class Run(NamedTuple):
    """Elements that follow each other in memory."""

    address: Value  # of step 0, which may lie outside the array
    start: Value  # the steps from `start` to `stop` lie inside
    stop: Value

    def holds(self, step: Index, lanes: int) -> Value:
        return (self.start <= step) & (self.stop - lanes >= step)


class _Axis(NamedTuple):
    size: Value | None  # None where every index is known to be inside
    stride: Value


class RuleArray:
    """Make it outside the loop that uses it, since it loads the array's sizes and strides."""

    def __init__(self, task: Task, name: str, axes: range, offset: Value | int = 0) -> None:
        """The array has these `axes` of the operand `name`, and lies `offset` bytes into it."""
        self._operand = operand = task[name]
        self._worker = task.worker
        self._start, self._bytes = operand.address() + offset, operand.element.bits // 8
        if graph.is_broadcast(name):  # it starts at a sequence
            strides = constant(I64, 0), operand.strides.head, operand.strides.row
            self._axes = [_Axis(None, stride) for stride in strides]
            self._axes.append(_Axis(task.sequence.k_len, operand.strides.column))
        else:
            self._axes = [_Axis(*operand.axis(axis)) for axis in axes]
        self._axes = self._axes[: len(axes)]
        if operand.contiguous and axes and self._axes[-1].size is not None:
            self._axes[-1] = self._axes[-1]._replace(stride=constant(I64, self._bytes))

    def size(self, axis: int) -> Value:
        size = self._axes[axis].size
        assert size is not None
        return size

    def outgrows_int32(self) -> Value:
        """Whether vectors of int32 cannot serve as its indices."""
        span = constant(I64, 0)
        for size, stride in self._axes:
            if size is not None:
                span += size * maximum(maximum(stride, -stride), 1)
        return span >= 2**31

    def load(self, indices: Indices, on_outside: Callable[[Value], None]) -> Value:
        """An element outside the array is 0, and `on_outside` is told which those are."""

        def gathered() -> Value:
            stored, inside = self.gather(indices)
            on_outside(~inside)
            return stored

        if any(isinstance(x, Value) and x.type.bits == 32 for x in indices):
            return self.widen(self._gather_narrow(indices, on_outside))
        if (ramp := _only_ramp(indices)) is None:
            return self.widen(gathered())
        run, element = self.run(indices, ramp), self._operand.element
        address = Variable(run.address)
        with when(~run.holds(0, ramp.lanes), rare=True):
            place = self._worker.allocate(element, ramp.lanes)
            place.store(gathered())
            address.value = place.address
        return self.widen(Pointer.at(address.value, element).load(ramp.lanes))

    def run(self, indices: Indices, ramp: Ramp) -> Run:
        """The elements that `ramp`, the only vector among the indices, steps through."""
        axis = next(axis for axis, x in enumerate(indices) if x is ramp)
        address, _, inside = self._locate([constant(I64, 0) if x is ramp else x for x in indices])
        usable = inside & (self._axes[axis].stride == self._bytes)
        usable &= is_below(ramp.first + 2**61, 2**62)  # so that no step wraps
        start = where(usable, -ramp.first, 0)
        stop = where(usable, start + self.size(axis), 0)
        return Run(address + ramp.first * self._bytes, start, stop)

    def add(self, indices: Indices, x: Value, active: Value) -> None:
        """Add the `active` lanes of `x`, in their order."""
        element, whole = self._operand.element, constant(BOOL, False)
        x, spare = x.to(element), self._worker.allocate(element, 1)  # which takes the other lanes
        if (ramp := _only_ramp(indices)) is not None:
            run = self.run(indices, ramp)
            with when(whole := run.holds(0, ramp.lanes) & every_lane(active)):
                place = Pointer.at(run.address, element)
                place.store(place.load(ramp.lanes) + x)
        with when(ramp is None or ~whole, rare=True):
            wide = [i if isinstance(i, Ramp) else i.to(I64) for i in indices]
            address, _, inside = self._locate(wide)
            address = where(inside & active, address, spare.address)
            lanes = [(address[i], x[i]) for i in range(x.type.lanes)] or [(address, x)]
            for lane_address, term in lanes:
                Pointer.at(lane_address, element)[0] += term

    def gather(self, indices: Indices) -> tuple[Value, Value]:
        """(the elements as they are stored, or 0 outside the array; which are inside)."""
        address, _, inside = self._locate(indices)
        return gather(where(inside, address, blank()), self._operand.element), inside

    def widen(self, stored: Value) -> Value:
        dtype = self._operand.dtype
        if dtype == "bool":
            return stored != 0
        if "int" in dtype:
            return stored.to(integer_type(dtype))
        return widen(stored, dtype, self._operand.structure.real)

    def _gather_narrow(self, indices: Indices, on_outside: Callable[[Value], None]) -> Value:
        """Neighbouring queries often read neighbouring elements, which then take one load."""
        element, (address, terms, inside) = self._operand.element, self._locate(indices)
        inside &= ~self.outgrows_int32()
        start, places = Variable(address), Variable(functools.reduce(operator.add, terms))
        with when(~every_lane(inside), rare=True):
            on_outside(~inside)
            start.value = where(any_lane(inside), address, blank())
            places.value = where(inside, places.value, 0)
        offsets, lanes = places.value, inside.type.lanes
        in_order = every_lane(offsets == lane_numbers(I32, lanes) * self._bytes + offsets[0])
        first = where(in_order, start.value + offsets[0].to(I64), blank())
        stored = Variable(Pointer.at(first, element).load(lanes))
        with when(~in_order):
            stored.value = gather_from(start.value, offsets, element)
        return where(inside, stored.value, 0)

    def _locate(self, indices: Indices) -> tuple[Value, list[Value], Value]:
        """(an address, the offsets from it that indices in int32 make, whether it is inside)."""
        address, offsets, inside = self._start, [], constant(BOOL, True)
        for index, (size, stride) in zip(indices, self._axes, strict=True):
            index = index.vector() if isinstance(index, Ramp) else index
            if size is not None:
                index += where(index < 0, size.to(index.type), 0)
                inside &= is_below(index, size)
            if index.type.bits == 64:
                address += index * stride
            else:
                offsets.append(index * stride.to(I32))
        return address, offsets, inside


def _only_ramp(indices: Indices) -> Ramp | None:
    vectors = [x for x in indices if isinstance(x, Ramp) or x.type.lanes]
    return vectors[0] if len(vectors) == 1 and isinstance(vectors[0], Ramp) else None


def integer_type(dtype: str) -> Type:
    """The type that an element of an array of integers is read as."""
    return I32 if np.can_cast(dtype, "int32") else I64
