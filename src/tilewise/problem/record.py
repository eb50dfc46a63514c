"""The call record: each array's address, sizes and strides, as one flat list of ints.

Writing the record is all that a call does for each of its arrays. Calls of the same structure have
the same number at each position, so a plan only has to remember positions.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple, Protocol

import numpy as np

from tilewise.problem.call import Array, Arrays
from tilewise.problem.shapes import Shape, Spec

Record = list[Any]

# A record starts with these constants, each at the position that equals its value.
ZERO, ONE = CONSTANTS = (0, 1)
# Sizes below this are structural: 0 is empty, 1 broadcasts, and 2 offsets make one sequence.
FEW = 3


class Memory(Protocol):
    """Access to a framework's arrays. Each method also takes a NumPy array."""

    def header(self, x: Array) -> tuple[Hashable, int, Shape, Shape]:
        """(all that is structural about `x`, its address, its shape, its strides)."""

    def stride_unit(self, x: Array) -> int:
        """The bytes in one step of the strides that `header` gives."""

    def spec(self, x: Array) -> Spec: ...

    def numpy(self, x: Array) -> np.ndarray[Any, Any]:
        """A view of the same memory."""


class Entry(NamedTuple):
    """Where one array stands in the records of a structure, and what they all say of it."""

    address: int  # its position; for an index that is an int, the position of its value
    sizes: slice
    strides: slice
    dtype: str | None  # None for an int
    itemsize: int
    stride_unit: int
    unit_stride: bool  # whether the last axis is contiguous


def write(record: Record, memory: Memory, arrays: Arrays) -> list[Hashable]:
    """Append `arrays` to `record`, and return their structure."""
    structure: list[Hashable] = [*arrays]
    sizes: list[int] = []
    header = memory.header
    for x in arrays.values():
        if type(x) is int:
            structure.append(None)
            record.append(x)
        else:
            kind, address, shape, strides = header(x)
            structure.append(kind)
            record.append(address)
            record += shape
            record += strides
            sizes += shape
    structure += [n if n < FEW else FEW for n in sizes]
    return structure


def locate(record: Record, memory: Memory, arrays: Arrays) -> dict[str, Entry]:
    """The entries of `arrays`, which were the last to be written to `record`."""
    position = len(record) - sum(1 + 2 * getattr(x, "ndim", 0) for x in arrays.values())
    entries = {}
    for name, x in arrays.items():
        rank = getattr(x, "ndim", 0)
        sizes = slice(position + 1, position + 1 + rank)
        strides = slice(sizes.stop, sizes.stop + rank)
        if type(x) is int:
            entries[name] = Entry(position, sizes, strides, None, 0, 0, False)
        else:
            dtype, unit = memory.spec(x).dtype, memory.stride_unit(x)
            unit_stride = record[strides][-1:] == [x.itemsize // unit]
            entries[name] = Entry(position, sizes, strides, dtype, x.itemsize, unit, unit_stride)
        position = strides.stop
    return entries


def positions(part: slice) -> range:
    return range(part.start, part.stop)
