"""Operations across the lanes of a vector."""

from collections.abc import Callable, Sequence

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
    """A square of vectors, turned by swapping ever larger off-diagonal blocks."""
    rows, lanes = list(rows), len(rows)
    for block in _powers_below(lanes):
        for i in range(lanes):
            if not i & block:
                rows[i], rows[i + block] = _swap_blocks(rows[i], rows[i + block], block)
    return rows


def sum_each(vectors: Sequence[Value]) -> Value:
    """Lane i of the result is the sum of `vectors[i]`. Their number is a power of 2, up to lanes.

    This is a transposition in which each step adds its two results, which halves the next one.
    """
    rows = list(vectors)
    for block in _powers_below(len(vectors)):
        halves = (_swap_blocks(a, b, block) for a, b in zip(rows[::2], rows[1::2], strict=True))
        rows = [low + high for low, high in halves]
    total = rows[0]
    while (half := total.type.lanes // 2) >= len(vectors):
        total = section(total, 0, half) + section(total, half, half)
    return total


def reduce(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """All lanes combined, in every lane."""
    for block in _powers_below(x.type.lanes):
        x = combine(x, shuffle(x, x, [lane ^ block for lane in range(x.type.lanes)]))
    return x


def bitmask(flags: Value) -> Value:
    """Up to 64 booleans as the bits of an integer."""
    bits = Type("uint", flags.type.lanes)
    return compute(bits, f"bitcast {flags} to {bits}").to(U64)


def lowest_bit(mask: Value) -> Value:
    return intrinsic("cttz.i64", I64, mask, "i1 false")


def bit_length(mask: Value) -> Value:
    return 64 - intrinsic("ctlz.i64", I64, mask, "i1 false")


def _swap_blocks(a: Value, b: Value, block: int) -> tuple[Value, Value]:
    lanes = a.type.lanes
    low = [lanes + lane - block if lane & block else lane for lane in range(lanes)]
    return shuffle(a, b, low), shuffle(a, b, [lane + block for lane in low])


def _powers_below(n: int) -> list[int]:
    return [1 << i for i in range(n.bit_length() - 1)]
