"""The kernels' dropout pattern, in a framework's own integers."""

import operator
from collections.abc import Callable
from typing import Any

from tilewise.problem import dropout
from tilewise.problem.call import Array
from tilewise.rules.evaluate import Operations

WORD = 2**32


def keep_mask(operations: Operations, rate: float, seed: Array, *places: Array) -> Array:
    """`places` are the sequence, the head, p and t. JAX gives the seed as its two halves."""
    if seed.ndim:
        words = [operations.cast(x, "uint32") for x in (*seed, *places)]
    else:
        words = [_Word(x) for x in (seed, seed // WORD, *places)]
    low, high, sequence, head, p, t = words
    key = dropout.row_key(low, high, sequence, head, p, dropout.mix)
    return dropout.keeps(*key, dropout.column_key(t, dropout.mix), dropout.threshold(rate))


def _wrapping(function: Callable[[Any, Any], Any]) -> Callable[["_Word", Any], "_Word"]:
    return lambda x, y: _Word(function(x.value, y.value if isinstance(y, _Word) else y))


class _Word:
    """A uint32 held in int64, since torch has no uint32 arithmetic. Factors are below 2^31."""

    def __init__(self, value: Array) -> None:
        self.value = value % WORD

    __add__, __mul__, __xor__ = map(_wrapping, (operator.add, operator.mul, operator.xor))
    __rshift__ = _wrapping(lambda x, bits: x // 2**bits)  # ONNX shifts only unsigned integers

    def __ge__(self, other: int) -> Array:
        return self.value >= other
