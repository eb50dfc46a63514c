"""What an append stores in an int8 or float8 cache. `limit` is from `dtypes.QUANTISED`."""

from typing import Any


def token_scale(largest: Any, limit: Any) -> Any:
    """The scale of a token and head whose largest magnitude is `largest`."""
    return largest / limit


def quantise(x: Any, scale: Any, limit: Any, where: Any) -> Any:
    """The value to round to nearest. A scale of 0 belongs to a token of zeros."""
    x = x / where(scale == 0.0, 1.0, scale)
    return where(x > limit, limit, where(x < -limit, -limit, x))
