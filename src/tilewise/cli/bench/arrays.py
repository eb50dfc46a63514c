"""The types that the benchmark's modules share."""

from collections.abc import Callable
from typing import Any

Array = Any  # of NumPy, torch or JAX
Put = Callable[[Array], Array]  # turns a NumPy array into a contender's own kind
Get = Callable[[Array], Array]  # turns a contender's array into NumPy float64
Attend = Callable[..., Array]  # (q, k, v, *, bias, sinks) -> out; the last two only if in use
Step = Callable[[], Any]  # one timed call; returns out, or in training (out, gradients by operand)
