"""The memory of a `KVCache`, which consists of numbered pages of one size."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.cache.tables import Integers
from tilewise.problem.call import Array, Arrays
from tilewise.problem.dtypes import FLOATS, QUANTISED

_COPY_BYTES = 2**22  # the most temporary memory that copying pages takes


class CacheFullError(MemoryError):
    """A `KVCache` would need more than its `max_bytes`. Nothing has changed."""


class PageShape(NamedTuple):
    layers: int
    kv_heads: int
    tokens: int
    head_size: int
    value_size: int
    latent: bool  # whether the values are the keys' first columns


class Part(NamedTuple):
    """One of a slab's arrays: the keys, the values, or their scales."""

    name: str
    shape: tuple[int, ...]  # of one token: the KV heads, and then the size unless it is a scale
    dtype: Any


class Pool:
    """The arrays that hold the pages. `xp` is their framework, NumPy or torch.

    A page spans several layers. Each of those layers has a *slab*, which is its arrays of keys,
    values and scales. The first axis of every array is the page number.
    """

    def __init__(self, shape: PageShape, dtype: Any, device: Any, max_bytes: int | None) -> None:
        self.xp, like = _empty_array(dtype, device)
        self.shape, self.dtype, self.device = shape, like.dtype, like.device
        self.array_type, self.max_bytes = type(like), max_bytes
        self._on_host = str(self.device) == "cpu"
        stored = dtype_name(like.dtype)
        if stored not in (*FLOATS, *QUANTISED):
            raise TypeError(f"dtype must be one of {', '.join((*FLOATS, *QUANTISED))}, got {dtype}")

        sizes = {"k": shape.head_size} | ({} if shape.latent else {"v": shape.value_size})
        self.parts = [
            Part(name, (shape.kv_heads, size), self.dtype) for name, size in sizes.items()
        ]
        if stored in QUANTISED:
            wide = np.dtype(np.float32) if self.xp is np else self.xp.float32
            self.parts += [Part(f"{name}_scale", (shape.kv_heads,), wide) for name in sizes]
        self._slabs = [
            {
                name: self._allocate((0, heads, shape.tokens, *size), dtype)
                for name, (heads, *size), dtype in self.parts
            }
            for _ in range(shape.layers)
        ]
        self.capacity = 0  # in pages
        self._uneven = False  # whether growth stopped half way, so that some arrays are longer
        self.page_bytes = sum(map(_page_bytes, self._arrays()))
        self.max_pages = min(sys.maxsize, sys.maxsize if max_bytes is None else max_bytes)
        self.max_pages //= self.page_bytes

    @property
    def bytes_allocated(self) -> int:
        return sum(x.nbytes for x in self._arrays())

    def slab(self, index: int) -> Arrays:
        """A slab's arrays, under the names that a `Call` gives its cache."""
        arrays = self._slabs[index]
        if self._uneven:
            arrays = {name: x[: self.capacity] for name, x in arrays.items()}
        if self.shape.latent:
            scale = {"v_scale": arrays["k_scale"]} if "k_scale" in arrays else {}
            return {**arrays, "v": arrays["k"][..., : self.shape.value_size], **scale}
        return arrays

    def grow(self, least: int, wanted: int) -> None:
        """Grow to at least `least` pages, and to `wanted` if there is enough memory."""
        if least <= self.capacity:
            return
        # Growing needs old and new arrays at once, which would pass the cap. So a capped pool takes
        # all its address space at the start; a CPU backs that with memory only as it is written.
        if self.max_bytes is not None and not self.capacity and self._try_resize(self.max_pages):
            return
        spare = min(wanted, self.max_pages) - least
        while spare > 0:
            if self._try_resize(least + spare):
                return
            spare //= 2
        self._resize(least)

    def copy(self, sources: Integers, targets: Integers) -> None:
        """Copy whole pages."""
        batch = max(_COPY_BYTES // max(map(_page_bytes, self._arrays())), 1)
        for i in range(0, len(sources), batch):
            source, target = self.index(sources[i : i + batch]), self.index(targets[i : i + batch])
            for x in map(self.bits, self._arrays()):
                x[target] = x[source]

    def gather(self, slab: int, pages: Integers, rows: Integers) -> list[Array]:
        """Read single tokens, as a `(tokens, *part.shape)` array of bits for each of `parts`."""
        pages, rows = self.index(pages), self.index(rows)
        return [self.bits(x)[pages, :, rows] for x in self._slabs[slab].values()]

    def scatter(self, slab: int, pages: Integers, rows: Integers, tokens: Sequence[Array]) -> None:
        """Write what `gather` returns."""
        pages, rows = self.index(pages), self.index(rows)
        for x, values in zip(self._slabs[slab].values(), tokens, strict=True):
            self.bits(x)[pages, :, rows] = values

    def clear(self, pages: Integers) -> None:
        pages = self.index(pages)
        for x in self._arrays():
            self.bits(x)[pages] = 0

    def read(self, pages: Integers, filled: Integers) -> list[Array]:
        """A copy of these pages from each array, with zeros after their `filled` tokens."""
        stale, index = (
            self.index(np.arange(self.shape.tokens) >= filled[:, None]),
            self.index(pages),
        )
        copies = [self.bits(x)[index] for x in self._arrays()]
        for x in copies:
            x.swapaxes(1, 2)[stale] = 0
        return copies

    def fill(self, contents: Sequence[Array]) -> None:
        """Store what `read` returned in the first pages."""
        count = len(contents[0])
        self.grow(count, count)
        for x, pages in zip(self._arrays(), contents, strict=True):
            self.bits(x)[:count] = pages

    def array(self, x: np.ndarray[Any, Any]) -> Array:
        """`x` in the pool's framework, on its device."""
        return self.xp.asarray(x, device=self.device)

    def index(self, x: np.ndarray[Any, Any]) -> Array:
        """Moves indices to the pool's device, so that each layer's call does not have to."""
        return x if self._on_host else self.array(x)

    def bits(self, x: Array) -> Array:
        """`x` as integers, which torch can index whatever the dtype."""
        return x.view(getattr(self.xp, f"int{8 * x.itemsize}"))

    def _arrays(self) -> Iterator[Array]:
        return (x for slab in self._slabs for x in slab.values())

    def _try_resize(self, capacity: int) -> bool:
        """First tests whether all the extra memory is available, so as not to stop half way."""
        extra = capacity * self.page_bytes - self.bytes_allocated
        outgoing = self.capacity * max(map(_page_bytes, self._arrays()))
        try:
            self._allocate((max(extra, 0) + outgoing,), self.xp.int8)
            self._resize(capacity)
        except (MemoryError, RuntimeError):  # torch raises the second
            return False
        return True

    def _resize(self, capacity: int) -> None:
        """Replaces one array at a time, to keep the peak low. It is safe to interrupt."""
        self._uneven = True
        for slab in self._slabs:
            for name, old in slab.items():
                if len(old) < capacity:
                    new = self._allocate((capacity, *old.shape[1:]), old.dtype)
                    self.bits(new)[: self.capacity] = self.bits(old)[: self.capacity]
                    slab[name] = new
        self.capacity = capacity
        self._uneven = any(len(x) != capacity for x in self._arrays())

    def _allocate(self, shape: tuple[int, ...], dtype: Any) -> Array:
        # A tensor made in inference mode could never be written outside it.
        with contextlib.nullcontext() if self.xp is np else self.xp.inference_mode(False):
            return self.xp.empty(shape, dtype=dtype, device=self.device)


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def _page_bytes(x: Array) -> int:
    return int(math.prod(x.shape[1:]) * x.itemsize)


def _empty_array(dtype: Any, device: Any) -> tuple[Any, Array]:
    """The framework that `dtype` belongs to, and an array that has it."""
    torch = sys.modules.get("torch")
    if isinstance(dtype, getattr(torch, "dtype", ())):  # another thread may be importing torch
        assert torch is not None
        return torch, torch.empty(0, dtype=dtype, device=device)
    if device is not None and str(device) != "cpu":
        raise ValueError(f"device={device!r} needs a torch dtype, got {dtype!r}")
    import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and float8)

    if dtype is not None:  # which NumPy would take for float64
        with contextlib.suppress(TypeError):
            return np, np.empty(0, dtype)
    raise TypeError(f"dtype must be a NumPy or torch dtype, got {dtype!r}")
