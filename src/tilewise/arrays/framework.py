"""What tilewise needs of an array library."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, Literal

import numpy as np

from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.shapes import Shape, Spec
from tilewise.rules.rules import captured_name
from tilewise.rules.trace import Rule, trace

# The outputs to compute besides "out": none, the lse, what a backward pass reads, or all of those.
Keep = Literal["out", "lse", "saved", "all"]


class Framework(ABC):
    """The side that faces users."""

    name: str
    namespace: ModuleType  # for `where`, `exp`, `log` and `maximum`

    @abstractmethod
    def owns(self, x: Any) -> bool:
        """Whether `x` is an array that can be used as it is."""

    def owns_all(self, arrays: Collection[Any]) -> bool:
        return all(map(self.owns, arrays))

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

    @abstractmethod
    def detach(self, x: Array) -> Array:
        """`x` as a constant, through which no gradient flows."""

    def with_rules(self, call: Call, mask_mod: Rule, score_mod: Rule, aligned: bool) -> Call:
        """`call` with a user's functions, traced, and with the arrays that they read.

        `aligned` says whether the user has said where the queries stand among the keys.
        """
        rules, numbers, arrays = trace(mask_mod, score_mod, call.inputs["q"])
        if rules is None:
            return call
        options = call.options._replace(rules=rules, numbers=numbers, equal_lengths=not aligned)
        captured = {captured_name(place): x for place, x in enumerate(arrays)}
        return Call(options, call.inputs | captured, call.indices)

    @abstractmethod
    def attend(self, call: Call, keep: Keep) -> Arrays:
        """The outputs by name, as part of any graph that is being recorded."""


class Eager(Framework):
    """A framework whose arrays have memory that a back end can work on (see `Memory`)."""

    tensor_type: type | None = None  # its arrays' type, unless they are NumPy's

    @functools.cached_property
    def write(self) -> Callable[..., bytes | None]:
        from tilewise.arrays.reader import reader  # here, since this import loads LLVM

        return reader(self.tensor_type)

    @abstractmethod
    def address(self, x: Array) -> int: ...

    @abstractmethod
    def numpy(self, x: Array) -> np.ndarray[Any, Any]: ...

    @abstractmethod
    def device(self, x: Array) -> str: ...

    @abstractmethod
    def allocator(self, dtype: str, like: Array) -> Callable[[Shape], Array]:
        """Makes contiguous, unfilled arrays on the device of `like`, as quickly as can be."""

    @abstractmethod
    def copy(self, x: Array) -> Array: ...

    @abstractmethod
    def claim(self, inputs: Arrays, names: tuple[str, ...]) -> None:
        """Announce that an append writes to these inputs, or raise if one may not be written."""
