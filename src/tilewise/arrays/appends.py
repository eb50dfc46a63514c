"""What must hold of the memory that an append writes to."""

import functools
import operator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewise.arrays.framework import Eager
from tilewise.problem.call import Arrays
from tilewise.problem.record import Record
from tilewise.problem.shapes import Shape, argument
from tilewise.problem.signature import Signature

NEW = ("k_new", "v_new")


class _View(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes
    itemsize: int


class AppendChecks:
    """The checks of each append of one structure. `record` is that of the first."""

    def __init__(self, framework: Eager, signature: Signature, record: Record) -> None:
        self._framework, self._entries = framework, signature.entries
        self._written = written = signature.first.written
        for name in written:  # an append must not write several tokens to one place
            _, shape, strides, _ = self._view(name, record)
            if 0 not in shape and any(n > 1 and not x for n, x in zip(shape, strides, strict=True)):
                shown = argument(name, "cached")
                raise ValueError(f"{shown} is a broadcast view, so it cannot be appended to")
        self._new = [name for name in NEW if name in self._entries]
        self._pairs = [(new, cache) for new in self._new for cache in "kv"]
        self._latent = "v_new" not in self._new
        if not self._latent:
            self._pairs += [("k", "v"), *[("k_scale", "v_scale")] * (len(written) == 4)]
        # Two arrays lie apart if one ends before the other starts.
        extents = [[self._entries[name].extent for name in pair] for pair in self._pairs]
        self._ends = operator.itemgetter(*[x[1] for a, b in extents for x in (a, b)])
        self._starts = operator.itemgetter(*[x[0] for a, b in extents for x in (b, a)])

    def admit(self, inputs: Arrays, record: Record) -> Arrays | None:
        """Check and claim the arrays that an append writes to.

        If the new tokens lie in a cache, where the append could change them, this returns the
        inputs to use instead, with copies of those tokens.
        """
        if self._latent:
            self._check_latent(record)
        self._framework.claim(inputs, self._written)
        before = [*map(operator.le, self._ends(record), self._starts(record))]
        if all(map(operator.or_, before[::2], before[1::2])):
            return None
        near = [pair for i, pair in enumerate(self._pairs) if not any(before[2 * i : 2 * i + 2])]
        for first, second in near:
            if first not in NEW:
                self._check_distinct(first, second, record)
        if not any(first in NEW for first, _ in near):
            return None
        copies = {name: self._framework.copy(inputs[name]) for name in self._new}
        if not self._latent and self._view("k_new", record) == self._view("v_new", record):
            copies["v_new"] = copies["k_new"]
        return inputs | copies

    def _check_distinct(self, first: str, second: str, record: Record) -> None:
        """Keys and values may share memory only where they write the same numbers to it."""
        k, v, k_new, v_new = (self._view(name, record) for name in (first, second, *NEW))
        distance, new_distance = v.address - k.address, v_new.address - k_new.address
        mirrored = (k.strides, k_new.strides) == (v.strides, v_new.strides)
        mirrored &= distance * k_new.itemsize == new_distance * k.itemsize
        if mirrored and (first == "k" or k_new == v_new):
            return
        if _share_memory(k._replace(address=0), v._replace(address=distance)):
            raise ValueError(
                f"{argument(first, 'cached')} and {argument(second, 'cached')} share memory, so "
                "v_new would overwrite what k_new stores; give each its own array, or pass one "
                "array as both k_new and v_new"
            )

    def _check_latent(self, record: Record) -> None:
        """Without `v_new`, writing the keys and their scales must also write the values."""
        if not self._is_part("v", "k", record):
            raise ValueError(
                "k_new and v_new must be given together, unless v_cache is a view of k_cache's "
                "first columns, k_cache[..., :Dv]"
            )
        lone = ("k_scale" in self._entries) != ("v_scale" in self._entries)
        if lone or (len(self._written) > 2 and not self._is_part("v_scale", "k_scale", record)):
            raise ValueError("without v_new, k_scale and v_scale must be one and the same array")

    def _is_part(self, name: str, whole: str, record: Record) -> bool:
        """Whether one array is the other, or its first columns."""
        a, b = self._view(name, record), self._view(whole, record)
        if len(a.shape) != len(b.shape) or a.shape[:-1] != b.shape[:-1] or a.shape > b.shape:
            return False
        steps = zip(a.shape, a.strides, b.strides, strict=True)
        same_start = (
            a.address == b.address and self._entries[name].dtype == self._entries[whole].dtype
        )
        return 0 in a.shape or (same_start and all(x == y or size == 1 for size, x, y in steps))

    def _view(self, name: str, record: Record) -> _View:
        entry = self._entries[name]
        shape, strides = tuple(record[entry.sizes]), tuple(record[entry.strides])
        return _View(record[entry.address], shape, strides, entry.itemsize)


@functools.lru_cache(maxsize=16)
def _share_memory(a: _View, b: _View) -> bool:
    """Whether two arrays that lie among each other have a byte in common. Nothing is read."""
    origin, views = np.empty(1, np.uint8), []
    for address, shape, strides, itemsize in a, b:
        views.append(as_strided(origin, (2, *shape, itemsize), (address, *strides, 1))[1])
    return bool(np.shares_memory(*views))
