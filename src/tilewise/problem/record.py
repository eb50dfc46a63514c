"""The call record: each array's address, sizes and strides, as one flat array of int64.

Writing the record is all that a call does for each of its arrays. Calls of the same structure have
the same number at each position, so a plan only has to remember positions.

An index that is an int takes one word. An array takes its address, the first address that it spans
and the one after its last, then its sizes, then its strides in bytes.
"""

import array
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from tilewise.problem.call import Array, Arrays
from tilewise.problem.shapes import Spec

Record: TypeAlias = "array.array[int]"

ZERO, ONE = 0, 1  # a record starts with these, so each is also its own position
EMPTY = array.array("q", [ZERO, ONE])
HEADER = 3  # the words of an array before its sizes
# A size below this is part of a call's structure, because it changes the meaning: 0 is empty, 1
# broadcasts, and 2 offsets make a single sequence.
FEW = 3


class Memory(Protocol):
    """Access to a framework's arrays."""

    # `write(record, arrays, ...)` appends dicts of arrays to a record, and returns their structure.
    # They may also hold NumPy arrays and ints. If one holds anything else, it returns None.
    @property
    def write(self) -> Callable[..., bytes | None]: ...

    def spec(self, x: Array) -> Spec: ...

    def address(self, x: Array) -> int: ...

    def numpy(self, x: Array) -> np.ndarray[Any, Any]:
        """A view of the same memory."""


class Entry(NamedTuple):
    """One array's positions in the record, and its facts that are the same in every call."""

    address: int  # its position; for an index that is an int, the position of its value
    sizes: slice
    strides: slice
    dtype: str | None  # None for an int
    itemsize: int
    unit_stride: bool  # whether the last axis is contiguous

    @property
    def extent(self) -> tuple[int, int]:
        """The positions of the first address that it spans, and of the one after its last."""
        return self.address + 1, self.address + 2


def locate(record: Record, memory: Memory, arrays: Arrays) -> dict[str, Entry]:
    """The entries of `arrays`, which were the last to be written to `record`."""
    entries, stop = {}, len(record)
    for name, x in reversed(arrays.items()):
        if type(x) is int:
            entries[name] = Entry(stop - 1, slice(0, 0), slice(0, 0), None, 0, False)
        else:
            sizes, strides = slice(stop - 2 * x.ndim, stop - x.ndim), slice(stop - x.ndim, stop)
            unit_stride = x.ndim > 0 and record[stop - 1] == x.itemsize
            dtype = memory.spec(x).dtype
            entries[name] = Entry(
                sizes.start - HEADER, sizes, strides, dtype, x.itemsize, unit_stride
            )
        stop = entries[name].address
    return dict(reversed(entries.items()))


def positions(part: slice) -> range:
    return range(part.start, part.stop)
