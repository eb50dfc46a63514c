"""Interval bounds of a rule over a tile, as graphs that a back end renders like any other.

The graphs' inputs are `b`, `h` and the tile's first and last positions. A look-up is bounded by
the least and greatest entry of each aligned run of 2^n along one axis: see `Table`. A `read` in
these graphs may fail, which is harmless and must not be reported.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewise.rules import graph
from tilewise.rules.graph import Node, all_of, any_of, apply, where
from tilewise.rules.tables import Table, level_start

Q_FIRST, Q_LAST, KV_FIRST, KV_LAST = (
    graph.input_(f"{name}_{end}") for name in ("q", "kv") for end in ("first", "last")
)
Ranges = Mapping[Node, tuple[Node, Node]]
TILE: Ranges = {graph.Q_IDX: (Q_FIRST, Q_LAST), graph.KV_IDX: (KV_FIRST, KV_LAST)}

_TRUE, _FALSE = graph.constant(True), graph.constant(False)
_LEAST, _GREATEST = -(2**63), 2**63 - 1
_HUGE = 2**62  # the sum of two smaller magnitudes cannot wrap
_SLACK = 2.0**-18  # covers a fused multiply-add, and the error of an approximate function


class Interval(NamedTuple):
    """Contains all of a node's values, unless `unknown` says that one may overflow or be NaN.

    For a `bool`, `low` says that it is always true, and `high` that it may be.
    """

    low: Node
    high: Node
    unknown: Node = _FALSE

    @property
    def ends(self) -> tuple[Node, ...]:
        return tuple(dict.fromkeys((self.low, self.high)))

    @property
    def single(self) -> Node:
        same = _TRUE if self.low is self.high else apply("eq", self.low, self.high)
        return all_of(same, ~self.unknown)


class TileTest(NamedTuple):
    """A tile is hidden if `some` is false, visible if `every` is true, and otherwise undecided."""

    some: Node
    every: Node


def tile_test(mask: Node, ranges: Ranges = TILE, tables: bool = True) -> TileTest:
    """A tile in which `mask` may fail is undecided, so that its exact evaluation reports that.

    Without `tables`, a look-up is bounded only where the whole tile reads one element.
    """
    found = intervals([mask], ranges, tables)
    doubt = _may_fail([mask], found)
    return TileTest(any_of(found[mask].high, doubt), all_of(found[mask].low, ~doubt))


def intervals(
    roots: Sequence[Node], ranges: Ranges = TILE, tables: bool = True
) -> dict[Node, Interval]:
    """Each node's interval, where the nodes in `ranges` lie between their two ends.

    `score`, `row` and `column` may be anything, unless `ranges` holds them.
    """
    known = {node: Interval(*ends) for node, ends in ranges.items()}
    for node in graph.SCORE, graph.COTANGENT, graph.ROW, graph.COLUMN:
        known.setdefault(node, _anything(node.type))

    def step(node: Node, *args: Interval) -> Interval:
        if all(x.low is arg and x.high is arg for x, arg in zip(args, node.args, strict=True)):
            return Interval(node, node, _is_nan(node))
        if node.op == "read":
            return _read(node, args, tables)
        return _bound(node, *args)

    return graph.fold(roots, step, known)


def _may_fail(roots: Sequence[Node], found: Mapping[Node, Interval]) -> Node:
    doubts = []
    for node in filter(graph.can_fail, graph.walk(*roots)):
        if node.op == "read":
            doubts += [_outside(found[x], node.key, axis) for axis, x in enumerate(node.args)]
        else:
            doubts.append(_holds_zero(found[node.args[1]]))
    return any_of(*doubts)


def _bound(node: Node, *args: Interval) -> Interval:
    op, x, y = node.op, args[0], args[-1]
    if op == "where":
        return _choice(*args)
    if op in ("lt", "le", "eq", "ne"):
        return _comparison(op, x, y)
    if node.type == "bool":
        return _logic(op, x, y)
    if op == "to_int":
        return Interval(apply(op, x.low), apply(op, x.high), x.unknown)
    if op == "to_float":
        return Interval(*(apply(op, end) for end in _sure(x)[:2]))
    if op in ("min", "max"):
        x, y = _sure(x), _sure(y)
        return Interval(apply(op, x.low, y.low), apply(op, x.high, y.high), _either(x, y))
    if op == "mul" and node.args[0] is node.args[1]:  # a square is never negative
        x = _magnitude(x)
        return _checked(op, Interval(x.low * x.low, x.high * x.high), x, x)
    if op in ("add", "sub", "neg", "mul", "div"):
        return _checked(op, _arithmetic(op, x, y), x, y)
    if op == "abs":
        return _magnitude(x)
    return _of_integers(op, x, y) if node.type == "int" else _function(op, x)


def _choice(condition: Interval, yes: Interval, no: Interval) -> Interval:
    def pick(first: Node, second: Node, both: Node) -> Node:
        return where(condition.low, first, where(condition.high, both, second))

    return Interval(
        pick(yes.low, no.low, _least(yes.low, no.low)),
        pick(yes.high, no.high, _greatest(yes.high, no.high)),
        any_of(all_of(condition.high, yes.unknown), all_of(~condition.low, no.unknown)),
    )


def _comparison(op: str, x: Interval, y: Interval) -> Interval:
    if op == "ne":
        equal = _comparison("eq", x, y)
        return Interval(~equal.high, ~equal.low)
    if op == "eq":
        always = (x.high <= y.low) & (y.high <= x.low)
        sometimes = (x.low <= y.high) & (y.low <= x.high)
    else:
        always, sometimes = apply(op, x.high, y.low), apply(op, x.low, y.high)
    return Interval(all_of(always, ~_either(x, y)), any_of(sometimes, _either(x, y)))


def _logic(op: str, x: Interval, y: Interval) -> Interval:
    if op == "not":
        return Interval(~x.high, ~x.low)
    if op == "xor":
        return Interval(
            (x.low & ~y.high) | (y.low & ~x.high), (x.high & ~y.low) | (y.high & ~x.low)
        )
    join = all_of if op == "and" else any_of
    return Interval(join(x.low, y.low), join(x.high, y.high))


def _arithmetic(op: str, x: Interval, y: Interval) -> Interval:
    if op == "add":
        return Interval(x.low + y.low, x.high + y.high)
    if op == "sub":
        return Interval(x.low - y.high, x.high - y.low)
    return Interval(-x.high, -x.low) if op == "neg" else _corners(op, x, y)


def _checked(op: str, result: Interval, x: Interval, y: Interval) -> Interval:
    """`result`, marked unknown where its operands are, or where `op` may overflow."""
    if result.low.type == "float":
        result = _loosened(result) if op in ("mul", "div") else result
        doubt = any_of(_not_finite(result), _holds_zero(y) if op == "div" else None)
    elif op == "mul":
        doubt = _reach(x) * _reach(y) >= float(_HUGE)
    else:
        doubt = any_of(_huge(x), _huge(y))
    return Interval(result.low, result.high, any_of(_either(x, y), doubt))


def _magnitude(x: Interval) -> Interval:
    wraps = _huge(x) if x.low.type == "int" else None
    low = _greatest(x.low, -x.high, graph.constant(0, x.low.type))
    return Interval(low, _greatest(x.high, -x.low), any_of(x.unknown, wraps))


def _of_integers(op: str, x: Interval, y: Interval) -> Interval:
    if op == "floordiv":
        return _corners(op, x, y)._replace(unknown=any_of(x.unknown, _huge(x), _holds_zero(y)))
    if op == "mod":  # within one period it grows with x
        period = all_of(y.single, ~x.unknown, apply("eq", x.low // y.low, x.high // y.low))
        low = where(period, x.low % y.low, apply("min", y.low, -1) + 1)
        return Interval(low, where(period, x.high % y.low, apply("max", y.high, 1) - 1), y.unknown)
    if op == "shr":
        return _corners(op, _sure(x), y)._replace(unknown=any_of(y.unknown, y.low < 0))
    if op == "shl":
        doubt = any_of(y.unknown, y.low < 0, y.high > 62)
        factor = Interval(apply(op, 1, y.low), apply(op, 1, y.high), doubt)
        return _checked("mul", _corners("mul", x, factor), x, factor)
    x, y = _sure(x), _sure(y)
    if op == "and":  # it can only clear the bits of an operand that is not negative
        high = _least(*(where(z.low >= 0, z.high, _GREATEST) for z in (x, y)))
        doubt = (x.low < 0) & (y.low < 0)
    else:
        high, doubt = x.high + y.high, any_of(x.low < 0, y.low < 0, _huge(x), _huge(y))
    single, exact = all_of(x.single, y.single), apply(op, x.low, y.low)
    return Interval(where(single, exact, 0), where(single, exact, high), doubt & ~single)


def _function(op: str, x: Interval) -> Interval:
    if op in ("floor", "detach"):
        return Interval(apply(op, x.low), apply(op, x.high), x.unknown)
    if op in ("sin", "cos"):
        reach = graph.constant(1 + _SLACK)
        return Interval(-reach, reach, any_of(x.unknown, _not_finite(x)))
    result = _loosened(Interval(apply(op, x.low), apply(op, x.high)))  # the others only grow
    low = result.low - _SLACK
    low = apply("max", low, 0.0) if op in ("sqrt", "exp", "exp2") else low
    return Interval(low, result.high + _SLACK, any_of(x.unknown, _not_finite(result)))


def _read(node: Node, indices: Sequence[Interval], tables: bool) -> Interval:
    if node.key in graph.BROADCAST:
        return _anything(node.type)
    moving = [axis for axis, x in enumerate(indices) if x.low is not x.high]
    first = [x.low for x in indices]
    if tables and len(moving) == 1:
        (axis,) = moving
        low, high = _from_tables(node, first, axis, indices[axis])
        doubt = any_of(_is_nan(low), _outside(indices[axis], node.key, axis))
        indices = [x for other, x in enumerate(indices) if other != axis]
    else:
        low = high = graph.read(node.key, node.type, *first)
        doubt = _is_nan(low)
    # A failed read gives 0 from the tables too, since their other axes are the array's.
    doubt = any_of(doubt, *(~x.single for x in indices))
    if node.type == "bool":
        return Interval(all_of(low, ~doubt), any_of(high, doubt))
    return Interval(low, high, doubt)


def _from_tables(node: Node, indices: list[Node], axis: int, x: Interval) -> tuple[Node, Node]:
    """The least and the greatest entry of the one or two shortest runs that cover `x`."""
    length = graph.size(node.key, axis)
    first = where(x.high < 0, x.low + length, apply("max", x.low, 0))
    last = where(x.high < 0, x.high + length, where(x.low < 0, length - 1, x.high))
    level = _bit_length(last - first)
    places = [level_start(length, level) + (end >> level) for end in (first, last)]

    def entries(greatest: bool) -> list[Node]:
        name = Table(node.key, axis, greatest).name
        before, after = indices[:axis], indices[axis + 1 :]
        return [graph.read(name, node.type, *before, place, *after) for place in places]

    return _least(*entries(greatest=False)), _greatest(*entries(greatest=True))


def _bit_length(x: Node) -> Node:
    length = graph.constant(0)
    for bits in 32, 16, 8, 4, 2, 1:
        length = where(x >> (length + bits) > 0, length + bits, length)
    return length + graph.cast(x > 0, "int")


def _corners(op: str, x: Interval, y: Interval) -> Interval:
    values = [apply(op, *pair) for pair in itertools.product(x.ends, y.ends)]
    return Interval(_least(*values), _greatest(*values))


def _anything(type: graph.Type) -> Interval:
    if type == "bool":
        return Interval(_FALSE, _TRUE)
    return Interval(graph.constant(0, type), graph.constant(1, type), _TRUE)


def _sure(x: Interval) -> Interval:
    """The interval of an integer, widened to all of int64 where it is unknown."""
    if x.low.type != "int":
        return x
    return Interval(where(x.unknown, _LEAST, x.low), where(x.unknown, _GREATEST, x.high))


def _loosened(x: Interval) -> Interval:
    return Interval(x.low - abs(x.low) * _SLACK, x.high + abs(x.high) * _SLACK)


def _least(*values: Node) -> Node:
    return functools.reduce(functools.partial(apply, _order(values, "and", "min")), values)


def _greatest(*values: Node) -> Node:
    return functools.reduce(functools.partial(apply, _order(values, "or", "max")), values)


def _order(values: Sequence[Node], of_bools: str, of_numbers: str) -> str:
    return of_bools if values[0].type == "bool" else of_numbers


def _either(x: Interval, y: Interval) -> Node:
    return any_of(x.unknown, y.unknown)


def _reach(x: Interval) -> Node:
    return _greatest(*(abs(graph.cast(end, "float")) for end in x.ends))


def _huge(x: Interval) -> Node:
    if x.low.op == x.high.op == "input":  # positions lie within 2^60
        return _FALSE
    return (x.low <= -_HUGE) | (x.high >= _HUGE)


def _not_finite(x: Interval) -> Node:
    return ~((x.low > -math.inf) & (x.high < math.inf))


def _is_nan(node: Node) -> Node:
    return apply("ne", node, node) if node.type == "float" else _FALSE


def _holds_zero(x: Interval) -> Node:
    return any_of(x.unknown, (x.low <= 0) & (x.high >= 0))


def _outside(index: Interval, array: str, axis: int) -> Node:
    length = graph.size(array, axis)
    return any_of(index.unknown, index.low < -length, index.high >= length)
