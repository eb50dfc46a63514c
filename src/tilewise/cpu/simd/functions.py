"""The functions of `math` for every argument, with IEEE 754's results at the special ones.

Those in `elementary` are faster, but serve only the softmax's range. LLVM's own would call the C
library. Each function here gives a scalar the same bits as a lane of a vector.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from tilewise.cpu.simd.control import Variable, when
from tilewise.cpu.simd.lanes import any_lane
from tilewise.cpu.simd.memory import gather
from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import (
    F64,
    I64,
    U64,
    Type,
    Value,
    compute,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
    where,
)

_MANTISSA = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}
# Constants as sums of parts. All parts but the last are short, so their multiples are exact.
_LN2 = {32: (0.693359375, -2.1219444005469057e-4), 64: (0.6931471803691238, 1.9082149292705877e-10)}
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_SMALL_ANGLE = 2.0**20  # below it, `_HALF_PI` is precise enough
_TURN_BITS = 1152  # of 1 / (2 pi): the largest exponent, and 128 more
_ERF_SERIES_END, _ERF_END = 0.875, 6.0  # beyond the second, erf rounds to 1


def least(x: Value, y: Value) -> Value:
    """NaN if either is."""
    return where(x != x, x, minimum(x, y)) if x.type.kind == "float" else minimum(x, y)


def greatest(x: Value, y: Value) -> Value:
    """NaN if either is."""
    return where(x != x, x, maximum(x, y)) if x.type.kind == "float" else maximum(x, y)


def floor(x: Value) -> Value:
    whole = 2.0 ** _MANTISSA[x.type.bits]  # from here on, every float is an integer
    nearest = _copysign(abs(x) + whole - whole, x)
    return where(abs(x) < whole, where(nearest > x, nearest - 1.0, nearest), x)


def sqrt(x: Value) -> Value:
    return intrinsic(f"sqrt.{x.type.suffix}", x.type, x)


def exp(x: Value) -> Value:
    x = _clamp(x, 1.5 * _BIAS[x.type.bits] * math.log(2))
    whole, n = _round(x * math.log2(math.e))
    high, low = _LN2[x.type.bits]
    return _scaled_exp(fma(whole, -low, fma(whole, -high, x)), n)


def exp2(x: Value) -> Value:
    x = _clamp(x, 1.5 * _BIAS[x.type.bits])
    whole, n = _round(x)
    return _scaled_exp((x - whole) * math.log(2), n)


def log(x: Value) -> Value:
    """float32 is rounded from float64, since users cut logarithms into buckets at exact values."""
    return _log(x.to(F64), x.type.bits).to(x.type)


def log2(x: Value) -> Value:
    exponent, rest = _log_parts(x.to(F64), x.type.bits)
    return _outside_log(x, fma(rest, math.log2(math.e), exponent).to(x.type))


def log1p(x: Value) -> Value:
    wide = x.to(F64)
    total = wide + 1.0
    lost = where((total > 0.0) & (total < math.inf), (wide - (total - 1.0)) / total, 0.0)
    return where(x == 0.0, x, (_log(total, x.type.bits) + lost).to(x.type))


def sin(x: Value) -> Value:
    return where(x == 0.0, x, _sine(x, quarter_turns=0))


def cos(x: Value) -> Value:
    return _sine(x, quarter_turns=1)


def erf(x: Value) -> Value:
    terms = 10 if x.type.bits == 32 else 18
    series = [(-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(terms)]
    near = x * _polynomial(x * x, [2 / math.sqrt(math.pi) * c for c in series])
    size = minimum(_ERF_END, abs(x))
    start, stop = 1 / (_ERF_END + 2), 1 / (_ERF_SERIES_END + 2)
    t = fma(1.0 / (size + 2.0), 2 / (stop - start), -(stop + start) / (stop - start))
    far = 1.0 - exp(-(size * size)) * _polynomial(t, _erfc_fit(start, stop, terms))
    return where(size < _ERF_SERIES_END, near, _copysign(far, x))


@functools.cache
def _erfc_fit(start: float, stop: float, terms: int) -> list[float]:
    """erfc(x) exp(x^2) as a polynomial in 1 / (x + 2), with `start` at -1 and `stop` at 1."""
    t = np.cos(np.linspace(0, np.pi, 16 * terms))
    xs = 2 / (start + stop + t * (stop - start)) - 2
    fit = np.polynomial.chebyshev.chebfit(t, [math.erfc(x) * math.exp(x * x) for x in xs], terms)
    return [float(c) for c in np.polynomial.chebyshev.cheb2poly(fit)]


def _scaled_exp(x: Value, n: Value) -> Value:
    """exp(x) * 2^n for |x| < 0.35. Two factors reach the subnormals and infinity."""
    bits = x.type.bits
    result = _polynomial(x, [1 / math.factorial(k) for k in range(8 if bits == 32 else 14)])
    for part in (n >> 1, n - (n >> 1)):
        result *= ((part + _BIAS[bits]) << _MANTISSA[bits]).view(x.type)
    return result


def _log(x: Value, bits: int) -> Value:
    exponent, rest = _log_parts(x, bits)
    high, low = _LN2[64]
    return _outside_log(x, fma(exponent, high, fma(exponent, low, rest)))


def _log_parts(x: Value, bits: int) -> tuple[Value, Value]:
    """(n, log(x / 2^n)) for a positive float64, precise enough for a float of so many bits."""
    tiny = x < 2.0**-1000
    raw = where(tiny, x * 2.0**100, x).view(I64)
    offset = constant(F64, 1.0).view(I64) - constant(F64, math.sqrt(0.5)).view(I64)
    field = ((raw + offset).to(U64) >> 52).to(I64)
    f = (raw - ((field - 1023) << 52)).view(F64) - 1.0
    z = f / (f + 2.0)  # log(1 + f) = 2 atanh(z), and 2 z = f - z f
    series = _polynomial(z * z, [2 / (2 * n + 3) for n in range(6 if bits == 32 else 11)])
    exponent = field.to(Type("int", 32)).to(F64) - where(tiny, constant(x.type, 1123.0), 1023.0)
    return exponent, fma(z, fma(z * z, series, -f), f)


def _outside_log(x: Value, result: Value) -> Value:
    special = where(x == 0.0, -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def _sine(x: Value, quarter_turns: int) -> Value:
    wide = x.to(F64)
    whole, n = _round(wide * (2 / math.pi))
    rest = functools.reduce(lambda rest, part: fma(whole, -part, rest), _HALF_PI, wide)
    quadrant, angle = Variable(n), Variable(rest)
    large = (abs(wide) >= _SMALL_ANGLE) & (abs(wide) < math.inf)
    with when(any_lane(large), rare=True):
        turns = _fraction_of_turn(wide)
        nearest = (turns + 2**61) >> 62
        quadrant.value = where(large, nearest, n)
        angle.value = where(large, (turns - (nearest << 62)).to(F64) * (math.pi / 2**63), rest)
    n, rest = quadrant.value + quarter_turns, angle.value
    terms = range(6 if x.type.bits == 32 else 10)
    sine, cosine = (
        _polynomial(rest * rest, [(-1) ** k / math.factorial(2 * k + odd) for k in terms])
        for odd in (1, 0)
    )
    result = where(n & 1 == 0, sine * rest, cosine)
    return where(n & 2 == 0, result, -result).to(x.type)


def _fraction_of_turn(x: Value) -> Value:
    """x / (2 pi) modulo 1, in units of 2^-64, for a large x.

    x is an integer times a power of 256, which picks the bytes of 1 / (2 pi) that matter.
    """
    raw = x.view(I64)
    exponent = maximum(((raw >> 52) & 0x7FF) - 1075, -64)
    integer = (((raw & 2**52 - 1) | 2**52) << (exponent & 7)).to(U64)
    place = _turn_table() + (_TURN_BITS // 8 - 16) - (exponent >> 3)
    low, high = (gather(place + offset, U64) for offset in (0, 8))
    u128 = Type("uint", 128)
    turns = (integer * high + ((integer.to(u128) * low.to(u128)) >> 64).to(U64)).to(I64)
    return where(raw < 0, -turns, turns)


def _turn_table() -> Value:
    """The address of the bytes of 2^_TURN_BITS / (2 pi), lowest first."""
    one = 1 << _TURN_BITS + 64

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1)) // (2 * k + 1) for k in range(270))

    two_pi = 32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239)  # Machin's formula
    data = ((one << _TURN_BITS) // two_pi).to_bytes(_TURN_BITS // 8 + 16, "little")
    text = "".join(f"\\{byte:02X}" for byte in data)
    program().declare(f'@turn = internal constant [{len(data)} x i8] c"{text}"')
    return compute(I64, "ptrtoint ptr @turn to i64")


def _round(x: Value) -> tuple[Value, Value]:
    """The nearest integer to a small x, as a float and as an integer of the same width."""
    rounder = constant(x.type, 1.5 * 2 ** _MANTISSA[x.type.bits])
    integer = Type("int", x.type.bits)
    return x + rounder - rounder, (x + rounder).view(integer) - rounder.view(integer)


def _clamp(x: Value, limit: float) -> Value:
    return minimum(limit, maximum(-limit, x))


def _copysign(size: Value, sign: Value) -> Value:
    return intrinsic(f"copysign.{size.type.suffix}", size.type, size, sign)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The lowest power comes first."""
    *rest, highest = coefficients
    return functools.reduce(lambda y, c: fma(y, x, c), reversed(rest), constant(x.type, highest))
