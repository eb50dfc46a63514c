"""A counter-based random bit for (seed, sequence, head, query position, key position).

Every argument is a uint32. A row's 64-bit key and a column's 32-bit key are hashed once each, which
leaves two multiplications for a pair. The multipliers are those of Chris Wellons' hash prospector.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def mix(x: Any) -> Any:
    """A bijection in which each input bit flips each output bit half of the time."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


def row_key(
    seed_low: Any, seed_high: Any, sequence: Any, head: Any, p: Any, mix: Any
) -> tuple[Any, Any]:
    first = mix(mix(mix(mix(seed_low + 0x3C6EF372) + seed_high) + sequence) + head)
    second = mix(mix(mix(mix(seed_high + 0x510E527F) + seed_low) + head) + sequence)
    return mix(first + p), mix(second ^ p)


def column_key(t: Any, mix: Any) -> Any:
    return mix(t + 0x1F83D9AB)


def keeps(first: Any, second: Any, column: Any, threshold: Any) -> Any:
    """Whether the pair survives. `first` and `second` are the row's key."""
    x = (first ^ column) * 0x21F0AAAD
    x = (x ^ (x >> 15) ^ second) * 0x735A2D97
    return (x >> 1) >= threshold


def threshold(rate: float) -> int:
    """The rate as a share of 2^31."""
    return min(round(rate * 2**31), 2**31 - 1)


def keep_mask(
    rate: float, seed: int, sequence: ArrayLike, head: ArrayLike, p: ArrayLike, t: ArrayLike
) -> NDArray[np.bool_]:
    """The pattern that the kernels use, for integer arrays that broadcast together."""
    low, high, sequence, head, p, t = (
        np.asarray(x, np.int64).astype(np.uint32)
        for x in (seed % 2**32, (seed >> 32) % 2**32, sequence, head, p, t)
    )
    with np.errstate(over="ignore"):
        first, second = row_key(low, high, sequence, head, p, mix)
        return np.asarray(keeps(first, second, column_key(t, mix), threshold(rate)))
