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
from tilewise.cpu.simd.lanes import every_lane, lane_numbers
from tilewise.cpu.simd.memory import Pointer, gather
from tilewise.cpu.simd.values import BOOL, I32, I64, Type, Value, constant, maximum, where
from tilewise.rules import graph


class Ramp(NamedTuple):
    """A vector of consecutive integers, by which an array is read without a gather."""

    first: Value  # an int64
    lanes: int

    def vector(self, element: Type = I64) -> Value:
        return lane_numbers(element, self.lanes) + self.first.to(element)


Indices = Sequence[Value | Ramp]  # a scalar is an int64, and the vectors are all int32 or all int64


class _Axis(NamedTuple):
    size: Value | None  # None where every index is known to be inside
    stride: Value


class RuleArray:
    """Make it outside the loop that uses it, since it loads the array's sizes and strides."""

    def __init__(self, task: Task, name: str, axes: range, offset: Value | int = 0) -> None:
        """The array has these `axes` of the operand `name`, and lies `offset` bytes into it."""
        self._operand = operand = task[name]
        self._start, self._bytes = operand.address() + offset, operand.element.bits // 8
        if name.removeprefix("d_") in graph.BROADCAST:  # the start is the sequence's own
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
        # An axis without a size is a head's, of which a task has few, or a scalar's.
        return span >= 2**31

    def load(self, indices: Indices, on_outside: Callable[[Value], None]) -> Value:
        """An element outside the array is 0, and `on_outside` is told which those are."""
        element = self._operand.element

        def one_by_one() -> Value:
            address, inside = self.locate(indices)
            on_outside(~inside)
            return gather(where(inside, address, blank()), element)

        if (run := self._locate_run(indices)) is None:
            return self._widen(one_by_one())
        address, whole, lanes = run
        stored = Variable(constant(element.times(lanes), 0))
        with when(whole):
            stored.value = Pointer.at(address, element).load(lanes)
        with when(~whole, rare=True):
            stored.value = one_by_one()
        return self._widen(stored.value)

    def add(self, indices: Indices, x: Value, active: Value, spare: Pointer) -> None:
        """Add the `active` lanes of `x`, in their order. The others go to the word `spare`."""
        element, run = self._operand.element, self._locate_run(indices)
        x, whole = x.to(element), None if run is None else run[1] & every_lane(active)
        if run is not None and whole is not None:
            with when(whole):
                place = Pointer.at(run[0], element)
                place.store(place.load(x.type.lanes) + x)
        with when(True if whole is None else ~whole, rare=True):
            address, inside = self.locate(indices)
            address = where(inside & active, address, spare.address)
            lanes = [(address[i], x[i]) for i in range(x.type.lanes)] or [(address, x)]
            for lane_address, term in lanes:
                Pointer.at(lane_address, element)[0] += term

    def locate(self, indices: Indices) -> tuple[Value, Value]:
        """(address, whether it is inside)."""
        address, offsets, inside = self._start, [], constant(BOOL, True)
        for index, (size, stride) in zip(indices, self._axes, strict=True):
            index = index.vector() if isinstance(index, Ramp) else index
            if size is not None:
                index += where(index < 0, size.to(index.type), 0)
                inside &= is_below(index, size)
            if index.type.bits == 64:
                address += index * stride
            elif size is None:
                address += index.to(I64) * stride
            else:
                offsets.append(index * stride.to(I32))
        if offsets:
            address += functools.reduce(operator.add, offsets).to(I64)
        return address, inside

    def _locate_run(self, indices: Indices) -> tuple[Value, Value, int] | None:
        """For one `Ramp` among scalars: (address, whether one vector there holds it all, lanes)."""
        moving = [i for i, x in enumerate(indices) if isinstance(x, Ramp) or x.type.lanes]
        if len(moving) != 1 or not isinstance(ramp := indices[moving[0]], Ramp):
            return None
        size, stride = self.size(moving[0]), self._axes[moving[0]].stride
        address, inside = self.locate([constant(I64, 0) if x is ramp else x for x in indices])
        starts = where(inside & (stride == self._bytes), maximum(size - (ramp.lanes - 1), 0), 0)
        return address + ramp.first * self._bytes, is_below(ramp.first, starts), ramp.lanes

    def _widen(self, stored: Value) -> Value:
        dtype = self._operand.dtype
        if dtype == "bool":
            return stored != 0
        if "int" in dtype:
            return stored.to(integer_type(dtype))
        return widen(stored, dtype, self._operand.structure.real)


def integer_type(dtype: str) -> Type:
    """The type that an element of an array of integers is read as."""
    return I32 if np.can_cast(dtype, "int32") else I64
