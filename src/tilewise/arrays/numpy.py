"""NumPy arrays."""

import ctypes
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from tilewise.arrays import passes, shortcut
from tilewise.arrays.accept import seed_bits
from tilewise.arrays.framework import Eager
from tilewise.problem.call import Array, Call, Indices, Options
from tilewise.problem.shapes import Spec

# In NumPy's C ABI the data pointer follows the object's header. Reading it there takes a seventh
# of the time of `x.ctypes.data`, which for four arrays would be a third of a small call.
_DATA_POINTER = object.__basicsize__
_pointer_at = ctypes.c_size_t.from_address


class NumPy(Eager):
    name = "NumPy"
    namespace = np

    def owns(self, x: Any) -> bool:
        return type(x) is np.ndarray and x.dtype.isnative

    def adopt(self, x: np.ndarray[Any, Any], like: Array) -> Array:
        return x

    def spec(self, x: Array) -> Spec:
        return Spec(x.shape, x.dtype.name)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    def seed(self, seed: Any, like: Array) -> Array:
        return np.array(
            np.random.randint(2**63, dtype=np.int64) if seed is None else seed_bits(seed)
        )

    def attend(self, call: Call, with_lse: bool) -> tuple[Array, Array]:
        return passes.forward(self, call, "lse" if with_lse else "out")[:2]

    def attend_quickly(self, options: Options, qkv: tuple[Array, ...], indices: Indices) -> Array:
        return shortcut.attend(self, options, qkv, indices) if all(map(self.owns, qkv)) else None

    def signature(self, arrays: Iterable[Array]) -> tuple[Hashable, ...]:
        return tuple([x if x is None else (x.shape, x.strides, x.dtype) for x in arrays])

    def device(self, x: Array) -> str:
        return "cpu"

    def allocator(self, spec: Spec, like: Array) -> Callable[[], Array]:
        return functools.partial(np.empty, spec.shape, np.dtype(spec.dtype))

    def address(self, x: Array) -> int:
        return _pointer_at(id(x) + _DATA_POINTER).value

    def byte_strides(self, x: Array) -> tuple[int, ...]:
        return tuple(x.strides)

    def numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(x)

    def claim(self, name: str, x: Array) -> None:
        if not x.flags.writeable:
            raise ValueError(f"{name} is read-only, so it cannot be appended to")


NUMPY = NumPy()
