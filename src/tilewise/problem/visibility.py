"""Which keys a query sees. `causal`, `window` and the offsets give a diagonal band of pairs."""

from typing import Any

# Offsets lie within +-MAX_OFFSET, so a side of UNBOUNDED hides nothing and no sum leaves int64.
MAX_OFFSET = 2**59
UNBOUNDED = 2**61


def band(
    shift: Any, left: Any, right: Any, q_len: Any, k_len: Any, minimum: Any, maximum: Any
) -> tuple[Any, Any]:
    """(lower, upper) such that query i sees key j when i + lower <= j < i + upper.

    `shift` is q_offset - k_offset. The bounds are clamped to the lengths, so they fit int32.
    Seen from the keys, the same band is (1 - upper, 1 - lower).
    """
    lower = minimum(maximum(shift - left, -q_len), k_len)
    upper = minimum(maximum(shift + right + 1, -q_len), k_len)
    return lower, upper


def span(
    i: Any, lower: Any, upper: Any, start: Any, stop: Any, minimum: Any, maximum: Any
) -> tuple[Any, Any]:
    """The keys [first, last) of query i, among the keys [start, stop) that are not padding.

    Both ends grow with i. So a run of queries needs the keys from its first query's `first` to
    its last query's `last`, and needs no masking between the other two ends.
    """
    return maximum(i + lower, start), minimum(i + upper, stop)


def live_ranges(
    lower: Any, upper: Any, queries: Any, keys: Any, minimum: Any, maximum: Any, where: Any
) -> tuple[Any, Any, Any, Any]:
    """The queries that see some key through a band, and the keys that some query sees.

    `queries` and `keys` are the (start, stop) of the rows that are not padding, within the lengths.
    Returns (q_start, q_stop, k_start, k_stop), all 0 if no query sees any key.
    """
    q_start = maximum(keys[0] + 1 - upper, queries[0])
    q_stop = minimum(keys[1] - lower, queries[1])
    k_start = maximum(q_start + lower, keys[0])
    k_stop = minimum(q_stop - 1 + upper, keys[1])
    some = (keys[0] < keys[1]) & (lower < upper) & (q_start < q_stop)
    q_start, q_stop = where(some, q_start, 0), where(some, q_stop, 0)
    return q_start, q_stop, where(some, k_start, 0), where(some, k_stop, 0)


def visible(j: Any, first: Any, last: Any) -> Any:
    return (j >= first) & (j < last)
