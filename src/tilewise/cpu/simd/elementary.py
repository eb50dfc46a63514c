"""exp, tanh and log as polynomials."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import (
    F32,
    U32,
    Type,
    Value,
    constant,
    fma,
    intrinsic,
    maximum,
    vector,
    where,
)

# The degree of exp's polynomial whose error is well below the rounding of each dtype.
EXP_DEGREE = {"float64": 11, "float32": 5, "float16": 4, "bfloat16": 3}

_MANTISSA = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}


def exp(x: Value, degree: int | None = None) -> Value:
    """For x <= 0, -inf or NaN. exp(0) is exactly 1.

    A result near the subnormals, on which x86 is many times slower, is an exact 0 instead.
    """
    degree = degree or EXP_DEGREE[f"float{x.type.bits}"]
    if program().target.has("avx512f") and x.type == F32.times(16):
        # A table of 32 powers fits two registers, and moves work off the FMA pipes.
        power, fraction = _split(x, table_bits=5)
        slope = _exp2_slope(1 if degree <= 3 else 2, reach=2**-6)
    else:
        power, fraction = _split(x)
        slope = _exp2_slope(degree)
    result = _horner(fraction, [*slope, 1.0]) * power
    return where(x < (16 - _BIAS[x.type.bits]) * math.log(2), 0.0, result)


def tanh(x: Value) -> Value:
    """Through exp(y) - 1, taken with no cancellation, so it is accurate near 0 too."""
    power, fraction = _split(maximum(-40.0, -2.0 * abs(x)))
    slope = _horner(fraction, _exp2_slope(EXP_DEGREE[f"float{x.type.bits}"] + 1))
    less_one = fma(slope * fraction, power, power - 1.0)
    return intrinsic(f"copysign.{x.type.suffix}", x.type, less_one / (less_one + 2.0), x)


def log(x: Value) -> Value:
    """For a positive normal x, or NaN."""
    integer, mantissa = Type("int", x.type.bits), _MANTISSA[x.type.bits]
    bits = x.view(integer)
    exponent = (bits - constant(x.type, math.sqrt(0.5)).view(integer)) >> mantissa
    near_one = (bits - (exponent << mantissa)).view(x.type)
    z = (near_one - 1.0) / (near_one + 1.0)  # log(near_one) = 2 atanh(z), and |z| < 0.18
    series = _horner(z * z, [2 / (2 * n + 1) for n in reversed(range(mantissa // 5 + 1))])
    return where(x != x, x, fma(exponent.to(x.type), math.log(2), z * series))


def _split(x: Value, table_bits: int = 0) -> tuple[Value, Value]:
    """(2^n, f) such that exp(x) = 2^n * 2^f, with n the nearest multiple of 2^-table_bits."""
    shift = _MANTISSA[x.type.bits] - table_bits
    # Adding this rounds, and leaves in the lowest bits n's exponent field and then its fraction.
    rounder = 1.5 * 2**shift + _BIAS[x.type.bits]
    rounded = fma(x, math.log2(math.e), rounder)
    bits = rounded.view(Type("uint", x.type.bits))
    power = bits << shift
    if table_bits:
        # The shift has made the mantissa 1 + step, and the table corrects that to 2^step.
        steps = np.arange(32) / 32
        table = np.rint((2**steps - 1 - steps) * 2**23).astype(int).tolist()
        low, high = vector(U32, table[:16]), vector(U32, table[16:])
        power += intrinsic("x86.avx512.vpermi2var.d.512", bits.type, low, bits, high)
    return power.view(x.type), fma(x, math.log2(math.e), rounder - rounded)


@functools.cache
def _exp2_slope(degree: int, reach: float = 0.5) -> list[float]:
    """The q for which 1 + f * q(f) is nearest to 2^f for |f| <= reach; highest power first."""
    f = reach * np.cos(np.linspace(0, np.pi, 64))
    # Fit only what the Taylor series leaves: a fit of the whole would lose float64's last digits.
    series = np.array([math.log(2) ** n / math.factorial(n) for n in range(2 * degree + 8, 0, -1)])
    rest = np.polyval(series[:-degree], f) * f**degree
    fit = series[-degree:] + np.polyfit(f, rest, degree - 1, w=np.abs(f) / 2**f)
    return [float(coefficient) for coefficient in fit]


def _horner(x: Value, coefficients: Sequence[float]) -> Value:
    total = constant(x.type, coefficients[0])
    for coefficient in coefficients[1:]:
        total = fma(total, x, coefficient)
    return total
