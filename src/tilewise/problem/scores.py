"""What happens to a scaled dot product on its way to the softmax, in this order."""

from typing import Any


def cap(score: Any, softcap: Any, tanh: Any) -> Any:
    return softcap * tanh(score * (1.0 / softcap))


def cap_slope(capped: Any, softcap: Any) -> Any:
    """The derivative of `cap`, from its result."""
    ratio = capped * (1.0 / softcap)
    return 1.0 - ratio * ratio


def alibi(score: Any, slope: Any, distance: Any, absolute: Any) -> Any:
    """`distance` is p - t."""
    return score - slope * absolute(distance)


def add_bias(score: Any, bias: Any, where: Any) -> Any:
    """A bias of -inf hides its key, even when the score is NaN."""
    return where(bias == float("-inf"), float("-inf"), score + bias)
