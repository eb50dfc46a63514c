"""Signed integer operations with Python's meaning, for any operands. None of them can trap."""

from tilewise.cpu.simd.values import F64, Type, Value, compute, unify, where


def divide(x: Value, y: Value) -> tuple[Value, Value]:
    """Python's `divmod`, but (0, 0) for a divisor of 0."""
    x, y = unify(x, y)
    divisor = where((y == 0) | (y == -1), 1, y)  # the least integer over -1 would overflow
    if x.type.lanes and x.type.bits == 32:  # no CPU divides integer vectors, and float64 is exact
        quotient = (x.to(F64) / divisor.to(F64)).to(x.type)
    else:
        quotient = compute(x.type, f"sdiv {x}, {divisor.name}")
    remainder = x - quotient * divisor
    rounded_up = (remainder != 0) & ((remainder ^ divisor) < 0)
    quotient = where(divisor == y, quotient - rounded_up.to(x.type), x * y)
    return quotient, remainder + where(rounded_up, divisor, 0)


def shift_left(x: Value, count: Value) -> Value:
    """A count that is negative or too large shifts every bit out."""
    return where(is_below(count, x.type.bits), x << count, 0)


def shift_right(x: Value, count: Value) -> Value:
    """A count that is negative or too large shifts every bit out."""
    return x >> where(is_below(count, x.type.bits), count, x.type.bits - 1)


def is_below(x: Value, limit: Value | int) -> Value:
    """0 <= x < limit, in one comparison."""
    unsigned = Type("uint", x.type.bits)
    return x.to(unsigned) < (limit.to(unsigned) if isinstance(limit, Value) else limit)


def truncate(x: Value, to: Type) -> Value:
    """A float as an integer. It rounds towards zero, saturates, and gives 0 for NaN."""
    limit = 2 ** (to.bits - 1)
    whole = where(abs(x) < float(limit), x, 0.0).to(to)
    return where(x >= float(limit), limit - 1, where(x <= -float(limit), -limit, whole))
