"""The online softmax.

A partial result over some keys is `row_max`, `row_sum = sum(exp(s - row_max))` and the values
summed with those weights. A key tile, a sink (maximum `sink`, sum 1, no value), a share of split
keys and an argument of `merge` are all partial results, and all join by `advance`.
"""

from typing import Any


def advance(
    row_max: Any, other_max: Any, maximum: Any, where: Any, exp: Any
) -> tuple[Any, Any, Any]:
    """Raise the maximum to cover scores up to `other_max`. Returns (row_max, base, rescale).

    Multiply the sums so far by `rescale`, and give a new score the weight `exp(score - base)`.
    Until a row has seen a key, its `row_max` stays -inf but its `base` is 0, because -inf - -inf
    would be NaN.
    """
    new_max = maximum(row_max, other_max)
    base = where(new_max == float("-inf"), 0.0, new_max)
    return new_max, base, exp(row_max - base)


def normalise(row_max: Any, row_sum: Any, where: Any, log: Any) -> tuple[Any, Any]:
    """(the factor that turns weights into probabilities, lse); (0, -inf) for an empty row."""
    empty = row_sum == 0.0
    safe_sum = where(empty, 1.0, row_sum)
    return where(empty, 0.0, 1.0 / safe_sum), row_max + log(safe_sum)
