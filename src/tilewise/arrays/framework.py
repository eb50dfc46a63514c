"""What tilewise needs of an array library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

from tilewise.problem.call import Array, Call, Indices, Options
from tilewise.problem.shapes import Spec


class Framework(ABC):
    """The side that faces users."""

    name: str
    namespace: ModuleType  # for `where`, `exp`, `log` and `maximum`

    @abstractmethod
    def owns(self, x: Any) -> bool:
        """Whether `x` is an array that can be used as it is."""

    @abstractmethod
    def adopt(self, x: np.ndarray[Any, Any], like: Array) -> Array:
        """A NumPy array as one of this framework's, on the device of `like`."""

    def adopt_traced(self, x: Any, dtype: str | None, like: Array) -> Array:
        """`adopt` for any host value, under a compiler that cannot follow NumPy; otherwise None."""
        return None

    @abstractmethod
    def spec(self, x: Array) -> Spec: ...

    @abstractmethod
    def cast(self, x: Array, dtype: str) -> Array: ...

    @abstractmethod
    def seed(self, seed: Any, like: Array) -> Array:
        """A user's dropout seed as an array of one int64; drawn at random for None."""

    def attend_quickly(self, options: Options, qkv: tuple[Array, ...], indices: Indices) -> Array:
        """`out` for a call with no other input, by `shortcut`; None if it is not that simple."""
        return None

    @abstractmethod
    def attend(self, call: Call, with_lse: bool) -> tuple[Array, Array]:
        """(out, lse), as part of any graph being recorded. `lse` may be None if not asked for."""


class Eager(Framework):
    """A framework whose arrays have memory that a back end can work on (see `Memory`)."""

    @abstractmethod
    def signature(self, arrays: Iterable[Array]) -> tuple[Hashable, ...]:
        """Each array's shape, strides, dtype and device, as quickly as they can be had."""

    def contents(self, x: Array) -> Hashable:
        """Equal for arrays on the host that hold the same."""
        values = self.numpy(x)
        return values.shape, values.dtype, values.tobytes()

    @abstractmethod
    def device(self, x: Array) -> str: ...

    @abstractmethod
    def allocator(self, spec: Spec, like: Array) -> Callable[[], Array]:
        """Makes contiguous, unfilled arrays on the device of `like`, as quickly as can be."""

    @abstractmethod
    def address(self, x: Array) -> int: ...

    @abstractmethod
    def byte_strides(self, x: Array) -> tuple[int, ...]: ...

    @abstractmethod
    def numpy(self, x: Array) -> np.ndarray[Any, Any]: ...

    @abstractmethod
    def claim(self, name: str, x: Array) -> None:
        """Announce a write to `x`, or raise if it may not be written."""
