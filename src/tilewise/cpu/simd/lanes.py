"""Operations across the lanes of a vector."""

from collections.abc import Callable, Iterator, Sequence

from tilewise.cpu.simd.control import Variable, repeat_while
from tilewise.cpu.simd.values import (
    I64,
    U64,
    Type,
    Value,
    compute,
    constant,
    intrinsic,
    shuffle,
    vector,
)


def lane_numbers(element: Type, lanes: int) -> Value:
    return vector(element, range(lanes))


def resize(x: Value, lanes: int) -> Value:
    """Drop the last lanes, or add lanes of 0."""
    if lanes == x.type.lanes:
        return x
    return shuffle(x, constant(x.type, 0), [min(lane, x.type.lanes) for lane in range(lanes)])


def section(x: Value, start: int, lanes: int) -> Value:
    return shuffle(x, x, range(start, start + lanes))


def join(a: Value, b: Value) -> Value:
    return shuffle(a, b, range(2 * a.type.lanes))


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square matrix, given its rows."""
    rows, lanes = list(rows), len(rows)
    for step in _powers_below(lanes):
        for i in range(lanes):
            if not i & step:
                rows[i], rows[i + step] = _unzip(rows[i], rows[i + step], step)
    return rows


def sum_each(vectors: Sequence[Value]) -> Value:
    """Lane i of the result is the sum of `vectors[i]`. Their number is a power of 2, up to lanes.

    This is a transposition in which each step adds its two results, which halves the next one.
    """
    rows = list(vectors)
    for step in _powers_below(rows[0].type.lanes):
        pairs = zip(rows[::2], rows[1::2] or rows, strict=True)
        rows = [even + odd for even, odd in (_unzip(a, b, step) for a, b in pairs)]
    return section(rows[0], 0, len(vectors))


def reduce(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    for block in _powers_below(x.type.lanes):
        x = combine(x, shuffle(x, x, [lane ^ block for lane in range(x.type.lanes)]))
    return x


def bitmask(flags: Value) -> Value:
    """Up to 64 booleans as the bits of an integer."""
    bits = Type("uint", flags.type.lanes)
    return compute(bits, f"bitcast {flags} to {bits}").to(U64)


def any_lane(flags: Value) -> Value:
    return bitmask(flags) != 0 if flags.type.lanes else flags


def every_lane(flags: Value) -> Value:
    return ~any_lane(~flags)


def with_lane(x: Value, lane: Value | int, scalar: Value) -> Value:
    return compute(x.type, f"insertelement {x}, {scalar}, {constant(I64, lane)}")


def lowest_bit(mask: Value) -> Value:
    return intrinsic("cttz.i64", I64, mask, "i1 false")


def bit_count(mask: Value) -> Value:
    return intrinsic("ctpop.i64", I64, mask)


def set_bits(mask: Value) -> Iterator[Value]:
    """A loop over the places of the bits that are set, from the lowest."""
    left = Variable(mask)
    with repeat_while(lambda: left.value != 0):
        place = lowest_bit(left.value)
        left.value &= left.value - 1
        yield place


def bit_length(mask: Value) -> Value:
    return 64 - intrinsic("ctlz.i64", I64, mask, "i1 false")


def _unzip(a: Value, b: Value, step: int) -> tuple[Value, Value]:
    """The even and the odd parts of two vectors, in the shape that is one instruction anywhere.

    The first steps move lanes within each 128 bits, and the later ones move those as wholes.
    """
    lanes, narrow = a.type.lanes, 128 // a.type.bits
    part, span = (1, min(narrow, lanes)) if step < narrow else (narrow, lanes)
    even = [
        source + start + offset + lane
        for start in range(0, lanes, span)
        for source in (0, lanes)
        for offset in range(0, span, 2 * part)
        for lane in range(part)
    ]
    return shuffle(a, b, even), shuffle(a, b, [lane + part for lane in even])


def _powers_below(n: int) -> list[int]:
    return [1 << i for i in range(n.bit_length() - 1)]
