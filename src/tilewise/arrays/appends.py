"""What must hold of the memory that an append writes to."""

import functools
import operator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewise.arrays.framework import Eager
from tilewise.problem.call import Call
from tilewise.problem.record import Entry, Record
from tilewise.problem.shapes import Shape, argument
from tilewise.problem.signature import Signature


class _View(NamedTuple):
    address: int
    shape: Shape
    strides: Shape  # in bytes
    itemsize: int


def admit_append(framework: Eager, signature: Signature, call: Call, record: Record) -> Call | None:
    """Check and claim the arrays that an append writes to.

    If the new tokens lie in a cache, where the append could change them, this returns the call to
    make instead, with copies of them.
    """
    entries, written = signature.entries, signature.first.written
    for name in written:
        entry = entries[name]
        if 0 in record[entry.strides]:
            _check_not_broadcast(name, _view(entry, record))
        framework.claim(name, call.inputs[name])

    k, v, k_new, v_new = [_extent(entries[name], record) for name in ("k", "v", "k_new", "v_new")]
    if _meet(k, v):
        _check_apart("k", "v", entries, record)
    if len(written) == 4 and _meet(*[_extent(entries[name], record) for name in written[2:]]):
        _check_apart("k_scale", "v_scale", entries, record)
    if not (_meet(k_new, k) or _meet(k_new, v) or _meet(v_new, k) or _meet(v_new, v)):
        return None
    copies = {name: framework.copy(call.inputs[name]) for name in ("k_new", "v_new")}
    if _view(entries["k_new"], record) == _view(entries["v_new"], record):
        copies["v_new"] = copies["k_new"]
    return call._replace(inputs=call.inputs | copies)


def _check_not_broadcast(name: str, x: _View) -> None:
    """An append must not write several tokens to one place."""
    steps = zip(x.shape, x.strides, strict=True)
    if 0 not in x.shape and any(size > 1 and step == 0 for size, step in steps):
        shown = argument(name, "cached")
        raise ValueError(f"{shown} is a broadcast view, so it cannot be appended to")


def _check_apart(first: str, second: str, entries: dict[str, Entry], record: Record) -> None:
    """Keys and values may share memory only where they write the same numbers to it."""
    k, v, k_new, v_new = (_view(entries[x], record) for x in (first, second, "k_new", "v_new"))
    distance, new_distance = v.address - k.address, v_new.address - k_new.address
    mirrored = (k.strides, k_new.strides) == (v.strides, v_new.strides)
    mirrored &= distance * k_new.itemsize == new_distance * k.itemsize
    if mirrored and (first == "k" or k_new == v_new):
        return
    if _share_memory(k._replace(address=0), v._replace(address=distance)):
        raise ValueError(
            f"{argument(first, 'cached')} and {argument(second, 'cached')} share memory, so v_new "
            "would overwrite what k_new stores; give each its own array, or pass one array as both "
            "k_new and v_new"
        )


@functools.lru_cache(maxsize=16)
def _share_memory(a: _View, b: _View) -> bool:
    """Whether two arrays that lie among each other have a byte in common. Nothing is read."""
    origin, views = np.empty(1, np.uint8), []
    for address, shape, strides, itemsize in a, b:
        views.append(as_strided(origin, (2, *shape, itemsize), (address, *strides, 1))[1])
    return bool(np.shares_memory(*views))


def _view(entry: Entry, record: Record) -> _View:
    strides = tuple([stride * entry.stride_unit for stride in record[entry.strides]])
    return _View(record[entry.address], tuple(record[entry.sizes]), strides, entry.itemsize)


def _extent(entry: Entry, record: Record) -> tuple[int, int]:
    """The addresses that an array spans, as (first, past the last)."""
    start, shape, strides = record[entry.address], record[entry.sizes], record[entry.strides]
    if 0 in shape:
        return 0, 0
    if min(strides) < 0:
        backwards = [(n - 1) * min(stride, 0) for n, stride in zip(shape, strides, strict=True)]
        start, strides = start + sum(backwards) * entry.stride_unit, [*map(abs, strides)]
    reach = sum(map(operator.mul, shape, strides)) - sum(strides)
    return start, start + reach * entry.stride_unit + entry.itemsize


def _meet(a: tuple[int, int], b: tuple[int, int]) -> bool:
    return a[0] < b[1] and b[0] < a[1]
