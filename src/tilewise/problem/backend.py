"""What a back end offers, and what it may ask of a framework."""

from collections.abc import Hashable, Iterable
from typing import Any, Protocol

import numpy as np

from tilewise.problem.call import Array, Call, Gradients, Outputs
from tilewise.problem.shapes import Spec


class Memory(Protocol):
    """Access to a framework's arrays in the host's memory."""

    def spec(self, x: Array) -> Spec: ...

    def signature(self, arrays: Iterable[Array]) -> tuple[Hashable, ...]:
        """Equal for arrays that differ only in their addresses and contents."""

    def address(self, x: Array) -> int: ...

    def byte_strides(self, x: Array) -> tuple[int, ...]: ...

    def numpy(self, x: Array) -> np.ndarray[Any, Any]:
        """A view of the same memory."""


class Plan(Protocol):
    """A back end's preparations for a `Problem`, built as `Plan(problem, call, memory)`.

    A plan serves, from any thread, all calls with the same options, shapes, strides, dtypes, device
    and host indices; it keeps none of their arrays. In `call.indices`, all that lies on the host is
    an int or an int64 NumPy array, and a plan checks it with `check_sequences`. Only `block_table`
    may change between calls, so `check_pages` runs on each.
    """

    def forward(self, call: Call, outputs: Outputs) -> None:
        """Append `k_new` and `v_new` if given, then fill each of `outputs` that is not None."""

    def backward(
        self, call: Call, saved: Outputs, d_out: Array, d_lse: Array, gradients: Gradients
    ) -> None:
        """Fill each of `gradients` that is not None.

        They are contiguous and of `Problem.gradient_shape`. Those of q, k and v have the dtype of q
        or its accumulator's, and the rest the accumulator's. `saved` has `row_max`, `row_sum` and
        `unrounded`. `d_out` has any strides; `d_lse` is contiguous, or None for zeros.
        """
