"""The memory of a `KVCache`: pages that count their holders."""

import contextlib
import math
import sys
from typing import Any, NamedTuple

import numpy as np

from tilewise.arrays import framework_of
from tilewise.arrays.framework import Eager
from tilewise.problem.call import Array
from tilewise.problem.dtypes import FLOATS, QUANTISED
from tilewise.problem.sequences import Integers
from tilewise.problem.shapes import Spec


class CacheFullError(MemoryError):
    """A `KVCache` would need more than its `max_bytes`. Nothing has changed."""


class PageShape(NamedTuple):
    layers: int
    kv_heads: int
    tokens: int
    head_size: int
    value_size: int


class Slab(NamedTuple):
    """One layer's part of every page, as `cached_attention` takes it."""

    k: Array
    v: Array
    k_scale: Array = None
    v_scale: Array = None


class Pool:
    def __init__(self, shape: PageShape, dtype: Any, device: Any, max_bytes: int | None) -> None:
        self._like = _empty_array(dtype, device)
        framework = framework_of(self._like)
        assert isinstance(framework, Eager)
        self.framework, self.device = framework, framework.device(self._like)
        stored = framework.spec(self._like).dtype
        if stored not in (*FLOATS, *QUANTISED) or not framework.owns(self._like):
            raise TypeError(f"dtype must be one of {', '.join((*FLOATS, *QUANTISED))}, got {dtype}")

        rows, sizes = (shape.kv_heads, shape.tokens), (shape.head_size, shape.value_size)
        self._parts = [Spec((*rows, size), stored) for size in sizes]
        row_bytes = sum(sizes) * self._like.itemsize
        if stored in QUANTISED:
            self._parts += [Spec(rows, "float32")] * 2
            row_bytes += 2 * 4
        self.page_size = shape.tokens
        self.page_bytes: int = shape.layers * math.prod(rows) * row_bytes
        self._max_bytes = max_bytes
        self._max_pages = sys.maxsize if max_bytes is None else max_bytes // self.page_bytes

        self.slabs = [self._new_slab(0) for _ in range(shape.layers)]
        self.holders: Integers = np.zeros(0, np.int64)
        self._free: list[int] = []  # taken from the end

    @property
    def capacity(self) -> int:
        return len(self.holders)

    @property
    def used(self) -> int:
        return self.capacity - len(self._free)

    def has_room(self, count: int) -> bool:
        return self.used + count <= self._max_pages

    def make_room(self, count: int) -> None:
        """See that `count` pages are free. Doubling keeps the copies to one a page, on average."""
        if not self.has_room(count):
            raise CacheFullError(
                f"{count * self.page_bytes} more bytes are needed, with "
                f"{self.used * self.page_bytes} in use and max_bytes={self._max_bytes}; "
                "free a sequence or take fewer tokens"
            )
        if count > len(self._free):
            self.grow(min(max(self.used + count, 2 * self.capacity), self._max_pages))

    def grow(self, capacity: int) -> None:
        """A slab at a time, to keep the peak low. One left larger by a failure does no harm."""
        old = self.capacity
        if capacity <= old:
            return
        for i, slab in enumerate(self.slabs):
            larger = self._new_slab(capacity)
            for source, target in zip(self._bytes(slab), self._bytes(larger), strict=True):
                target[:old] = source[:old]
            self.slabs[i] = larger
        self.holders = np.pad(self.holders, (0, capacity - old))
        self._free[:0] = range(capacity - 1, old - 1, -1)

    def take(self, rows: int, columns: int) -> Integers:
        """A table of free pages, for which `make_room` has been called."""
        pages = np.array([self._free.pop() for _ in range(rows * columns)], np.int64)
        self.holders[pages] = 1
        return pages.reshape(rows, columns)

    def share(self, pages: Integers) -> None:
        self.holders[pages] += 1

    def release(self, pages: Integers) -> None:
        if pages.size:
            self.holders[pages] -= 1
            self._free += pages[self.holders[pages] == 0][::-1].tolist()

    def copy(self, sources: Integers, targets: Integers) -> None:
        sources, targets = self.index(sources), self.index(targets)
        for slab in self.slabs:
            for x in self._bytes(slab):
                x[targets] = x[sources]

    def array(self, x: Integers) -> Array:
        """`x` in the pool's framework, on its device."""
        return self.framework.adopt(x, self._like)

    def index(self, x: Integers) -> Array:
        """`x` where the back end reads it, so that it moves once and not once a layer."""
        return x if self.device == "cpu" else self.array(x)

    def _new_slab(self, pages: int) -> Slab:
        xp = self.framework.namespace
        # A tensor made in inference mode could never be written outside it.
        with contextlib.nullcontext() if xp is np else xp.inference_mode(False):
            specs = (Spec((pages, *part), dtype) for part, dtype in self._parts)
            return Slab(*[self.framework.allocator(spec, self._like)() for spec in specs])

    def _bytes(self, slab: Slab) -> list[Array]:
        """Views that can be copied and indexed whatever the dtype."""
        return [x.view(self.framework.namespace.uint8) for x in slab if x is not None]


def _empty_array(dtype: Any, device: Any) -> Array:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(dtype, torch.dtype):
        return torch.empty(0, dtype=dtype, device=device)
    if device is not None and str(device) != "cpu":
        raise ValueError(f"device={device!r} needs a torch dtype, got {dtype!r}")
    import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and float8)

    try:
        if dtype is not None:  # which NumPy would take for float64
            return np.empty(0, dtype)
    except TypeError:
        pass
    raise TypeError(f"dtype must be a NumPy or torch dtype, got {dtype!r}")
