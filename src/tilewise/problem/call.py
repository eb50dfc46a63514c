"""A call as it travels from a public function to a back end."""

import operator
import sys
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from tilewise.problem.visibility import UNBOUNDED

if TYPE_CHECKING:
    from tilewise.rules.rules import Rules

Array = Any  # NumPy, torch or JAX
Arrays = dict[str, Array]
# The last two kinds are dense calls that have no v. Their "out" is the weights, or those summed
# over the queries.
Kind = Literal["dense", "packed", "cached", "weights", "mass"]
BACKENDS = ("cpu", "triton", "composite")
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
    check_slots: bool = True  # whether an append refuses to send two tokens to one slot
    return_max: bool = False
    rules: "Rules | None" = None  # `mask_mod` and `score_mod`, traced
    numbers: tuple[int | float, ...] = ()  # the Python numbers that they captured
    # Set where it would be unclear which positions a rule sees if q and k differed in length.
    equal_lengths: bool = False
    key_block: int = 1  # the keys that an entry of "key_indices" stands for
    # Every sequence and head then has the dropout pattern of the first sequence's first head.
    broadcast_dropout: bool = False


class Call(NamedTuple):
    """Only the arrays that are present are listed, so a call may bring any number of them.

    The inputs go by the names of their arguments, with "k" and "v" for caches too. "seed" is one
    int64, present exactly when there is dropout. "captured0" and so on are what the rules read.
    """

    options: Options
    inputs: Arrays  # what a kernel reads, all of one framework and device
    indices: Arrays  # where the sequences lie: ints, lists, or integer arrays of any framework


DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "alibi_slopes")
# These indices have one entry for each sequence, or one for all.
PER_SEQUENCE = ("q_offset", "k_offset", "q_start", "q_stop", "k_start", "k_stop", "cache_lens")
INDICES = (*PER_SEQUENCE, "cu_seqlens_q", "cu_seqlens_k", "block_table")
# A backward pass reads "row_max" and "row_sum", which include the sink, and "unrounded", which is
# "out" in the accumulator type. "max" is the largest score without the sink.
OUTPUTS = ("out", "lse", "row_max", "row_sum", "unrounded", "max")


def is_captured(name: str) -> bool:
    """Whether this is an array that a rule captured, or one made from it, such as its gradient."""
    return "captured" in name


def is_differentiable(name: str) -> bool:
    """Whether this input has a gradient if it holds floats."""
    return name in DIFFERENTIABLE or is_captured(name)


def present(**arrays: Array) -> Arrays:
    """The arguments that are not None."""
    return {name: x for name, x in arrays.items() if x is not None}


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
    return_max: Any,
    check_slots: Any = True,
) -> Options:
    if type(layout) is not str or layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout must be 'bhsd' or 'bshd', got {layout!r}")
    if backend is not None and (type(backend) is not str or backend not in BACKENDS):
        raise ValueError(f"backend must be None, 'cpu', 'triton' or 'composite', got {backend!r}")
    # Each test for the usual value saves a call, and together those are a tenth of a small one.
    if causal is not False and causal is not True:
        causal = flag("causal", causal)
    left, right = (UNBOUNDED, UNBOUNDED) if window is None else _window(window, causal)
    if scale is not None:
        scale = _finite("scale", scale)
    if softcap is not None:
        softcap = _finite("softcap", softcap) or None
        if softcap and not 1e-30 <= softcap <= 1e30:  # it and its inverse must fit float32
            raise ValueError(f"softcap must be from 1e-30 to 1e30, or 0 or None, got {softcap}")
    if type(dropout) is not float or dropout != 0:
        dropout = _finite("dropout", dropout)
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), got {dropout}")
    if check_finite is not False or return_max is not False:
        check_finite = flag("check_finite", check_finite)
        return_max = flag("return_max", return_max)
    if check_slots is not True and check_slots is not False:
        check_slots = flag("check_slots", check_slots)
    right, checks = 0 if causal else right, (check_finite, backend, check_slots)
    return Options(kind, layout, left, right, scale, softcap, dropout, *checks, return_max)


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
        size = _window_size(window, "an int or a pair (left, right)")
        if size < 1:
            raise ValueError(f"window must be at least 1, got {size}")
        if not causal:
            raise ValueError(
                f"window={size} needs causal=True; for a window on both sides of the query, "
                f"write window=({size - 1}, {size - 1})"
            )
        return _bounded(size - 1), 0
    if len(window) != 2:
        raise ValueError(f"window must be an int or a pair (left, right), got {window!r}")
    left, right = (
        UNBOUNDED if side is None else _window_size(side, "a pair of ints or None")
        for side in window
    )
    if left < 0 or right < 0:
        raise ValueError(f"window's sides must be 0 or more, or None for no bound, got {window!r}")
    return _bounded(left), _bounded(right)


def _window_size(value: Any, expected: str) -> int:
    """A compiler's symbol for a length stays one, so that the graph serves every length."""
    is_int = type(value).__name__ in ("int", "SymInt")
    return value if is_int else integer("window", value, expected)


def _bounded(side: int) -> int:
    return side if type(side).__name__ == "SymInt" else min(side, UNBOUNDED)
