"""The operators of `rules.graph` that Triton does not have with the same meaning."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from tilewise.gpu.kernels.arguments import Strided
from tilewise.gpu.kernels.formulas import INF


@triton.jit
def read(array: Strided, indices: tl.tuple) -> tl.tensor:
    """An element in its own dtype. An index outside the array reads nothing, and gives 0."""
    at, inside = tl.cast(0, tl.int64), tl.cast(True, tl.int1)
    for axis in tl.static_range(len(indices)):
        index, size = indices[axis], array.sizes[axis]
        inside &= (index >= -size) & (index < size)
        at += tl.where(index < 0, index + size, index) * array.strides[axis]
    return tl.load(array.address + at, inside, 0)


@triton.jit
def floordiv(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    divisor = _divisor(y)
    return tl.where(y == divisor, x // divisor - _rounded_up(x, divisor).to(tl.int64), x * y)


@triton.jit
def mod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    divisor = _divisor(y)
    return x % divisor + tl.where(_rounded_up(x, divisor), divisor, 0)


@triton.jit
def _divisor(y: tl.tensor) -> tl.tensor:
    """1 stands in for 0, and for -1, by which the least integer cannot be divided."""
    return tl.where((y == 0) | (y == -1), 1, y)


@triton.jit
def _rounded_up(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Triton's quotient is rounded towards zero, and Python's downwards."""
    return (x % y != 0) & ((x ^ y) < 0)


@triton.jit
def shl(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return tl.where((count >= 0) & (count < 64), x << (count & 63), 0)


@triton.jit
def shr(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    return x >> tl.where((count >= 0) & (count < 64), count, 63)


@triton.jit
def to_int(x: tl.tensor) -> tl.tensor:
    whole = tl.where(tl.abs(x) < 2.0**63, x, 0.0).to(tl.int64)
    return tl.where(x >= 2.0**63, 2**63 - 1, tl.where(x <= -(2.0**63), -(2**63), whole))


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The last factor makes up for the rounding of `1 + x`."""
    total = 1.0 + x
    return tl.where((total == 1.0) | (x == INF), x, tl.log(total) * (x / (total - 1.0)))
