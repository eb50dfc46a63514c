"""A call as it travels from a public function to a back end."""

import operator
import sys
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np

from tilewise.problem.visibility import UNBOUNDED

Array = Any  # NumPy, torch or JAX
Kind = Literal["dense", "packed", "cached"]
_LARGEST = sys.float_info.max


class Options(NamedTuple):
    """The scalars of a call. `check_options` makes one from what a user wrote."""

    kind: Kind
    layout: str
    left: int  # a query at p sees the keys at p - left ... p + right
    right: int
    scale: float | None
    softcap: float | None
    dropout: float
    check_finite: bool
    backend: str | None


class Inputs(NamedTuple):
    """The arrays that a kernel reads, all of one framework and device. None is absent."""

    q: Array
    k: Array
    v: Array
    mask: Array = None
    bias: Array = None
    sinks: Array = None
    alibi_slopes: Array = None
    seed: Array = None  # one int64, present exactly when there is dropout
    k_new: Array = None
    v_new: Array = None
    k_scale: Array = None
    v_scale: Array = None


class Indices(NamedTuple):
    """Where the sequences lie. Each is None, an int, or an integer array of any framework."""

    q_offset: Any = None
    k_offset: Any = None
    q_start: Any = None
    q_stop: Any = None
    k_start: Any = None
    k_stop: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    cache_lens: Any = None
    block_table: Any = None


class Call(NamedTuple):
    options: Options
    inputs: Inputs
    indices: Indices


class Outputs(NamedTuple):
    """What a forward pass writes, each contiguous. All but `out` are in the accumulator type."""

    out: Array
    lse: Array = None
    # Kept for a backward pass. The sink is part of `row_max` and `row_sum`.
    row_max: Array = None
    row_sum: Array = None
    unrounded: Array = None  # `out` before its rounding; None where that would be `out` itself


class Gradients(NamedTuple):
    """A gradient for each input of the same name; None where none is wanted."""

    q: Array = None
    k: Array = None
    v: Array = None
    bias: Array = None
    sinks: Array = None
    alibi_slopes: Array = None


def check_options(
    kind: Kind,
    layout: Any,
    causal: Any,
    window: Any,
    scale: Any,
    softcap: Any,
    dropout: Any,
    check_finite: Any,
    backend: Any,
) -> Options:
    if type(layout) is not str or layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout must be 'bhsd' or 'bshd', got {layout!r}")
    if backend is not None and (type(backend) is not str or backend not in ("cpu", "triton")):
        raise ValueError(f"backend must be None, 'cpu' or 'triton', got {backend!r}")
    causal = flag("causal", causal)
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window(window, causal)
    if scale is not None:
        scale = _finite("scale", scale)
    if softcap is not None:
        softcap = _finite("softcap", softcap)
        if softcap != 0 and not 1e-30 <= softcap <= 1e30:  # it and its inverse must fit float32
            raise ValueError(f"softcap must be from 1e-30 to 1e30, or 0 or None, got {softcap}")
    dropout = _finite("dropout", dropout)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must lie in [0, 1), got {dropout}")
    right = 0 if causal else right
    check_finite = flag("check_finite", check_finite)
    return Options(
        kind, layout, left, right, scale, softcap or None, dropout, check_finite, backend
    )


def flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    symbolic = type(value).__name__ in ("bool", "SymBool")  # a compiler's comparison of lengths
    if not symbolic and (getattr(value, "ndim", 0) != 0 or value not in (0, 1)):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def integer(name: str, value: Any, expected: str = "an int") -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be {expected}, got {value!r}")


def within(name: str, value: Any, least: int, most: int | None = None) -> int:
    number = integer(name, value)
    if number < least or (most is not None and number > most):
        expected = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {expected}, got {number}")
    return number


def _finite(name: str, value: Any) -> float:
    if type(value) is not float:
        value = _python_number(value)
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not -_LARGEST <= (value if isinstance(value, int) else float(value)) <= _LARGEST:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def _python_number(value: Any) -> Any:
    """`torch.compile` shows NumPy's numbers as arrays with no axes."""
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _window(window: Any, causal: bool) -> tuple[int, int]:
    if not isinstance(window, (tuple, list)):
        size = integer("window", window, "an int or a pair (left, right)")
        if size < 1:
            raise ValueError(f"window must be at least 1, got {size}")
        if not causal:
            raise ValueError(
                f"window={size} needs causal=True; for a window on both sides of the query, "
                f"write window=({size - 1}, {size - 1})"
            )
        return min(size - 1, UNBOUNDED), 0
    if len(window) != 2:
        raise ValueError(f"window must be an int or a pair (left, right), got {window!r}")
    left, right = (
        UNBOUNDED if side is None else integer("window", side, "a pair of ints or None")
        for side in window
    )
    if left < 0 or right < 0:
        raise ValueError(f"window's sides must be 0 or more, or None for no bound, got {window!r}")
    return min(left, UNBOUNDED), min(right, UNBOUNDED)
