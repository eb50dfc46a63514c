"""The nodes of a rule, and the meaning of each operator, which every back end must meet.

A node has one of three types: `bool`, `int` (int64, which wraps) or `float` (the accumulator
type). Nodes are interned, so equal expressions are one object, and hash by identity.

Leaves:

- `input`: the key is one of `INPUTS`.
- `constant`: the key is the value.
- `number`: the key is a place in the call's numbers, which are known only at run time.
- `size`: the key is an array's name and an axis.

`read` takes one index for each axis of the array that its key names, and widens the element to
the node's type. A negative index counts from the end. With an index outside the array it reads
nothing, gives 0, and *fails*. The arrays of `BROADCAST` are indexed as if they had been broadcast,
and never fail. The same holds for their tangents, whose names start with `t_`.

The other operators are in `OPERATORS`, and follow IEEE 754 for every argument. Further:

- `floordiv` and `mod` round down, as in Python. With a divisor of 0 they give 0, and *fail*.
- `shl` and `shr` (arithmetic) treat a count outside 0 to 63 as shifting every bit out.
- `min` and `max` give NaN if either operand is NaN.
- `to_int` rounds towards zero and saturates, and gives 0 for NaN.
- `where` evaluates both branches, so it guards no failure.
- `detach` returns its operand, and has no derivative.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, Union

Type = Literal["bool", "int", "float"]
Operand = Union["Node", bool, int, float]
T = TypeVar("T")

# `row` and `column` count within q and k. They and `softcap` serve the built-in rules.
INPUTS: dict[str, Type] = {
    "score": "float",
    **dict.fromkeys(("b", "h", "q_idx", "kv_idx", "row", "column"), "int"),
    "softcap": "float",
    "cotangent": "float",  # the gradient of the final score; see `derivative`
    # The ends of a tile, both included; see `bounds`.
    **dict.fromkeys(("q_first", "q_last", "kv_first", "kv_last"), "int"),
}
BROADCAST = ("mask", "bias", "alibi_slopes")
FUNCTIONS = ("floor", "sqrt", "exp", "exp2", "log", "log2", "log1p", "tanh", "sin", "cos", "erf")

_NUMERIC, _BITS, _ANY = ("int", "float"), ("bool", "int"), ("bool", "int", "float")

# For each operator: the number of operands, the types that they may share, and the result's type
# where it is not theirs. The first operand of `where` is a `bool`, whatever the others are.
OPERATORS: dict[str, tuple[int, tuple[str, ...], Type | None]] = {
    **dict.fromkeys(("add", "sub", "mul", "min", "max"), (2, _NUMERIC, None)),
    **dict.fromkeys(("neg", "abs"), (1, _NUMERIC, None)),
    "div": (2, ("float",), None),
    **dict.fromkeys(("floordiv", "mod", "shl", "shr"), (2, ("int",), None)),
    **dict.fromkeys(("and", "or", "xor"), (2, _BITS, None)),
    "not": (1, ("bool",), None),
    **dict.fromkeys(("lt", "le", "eq", "ne"), (2, _NUMERIC, "bool")),
    "where": (3, _ANY, None),
    "to_int": (1, ("bool", "float"), "int"),
    "to_float": (1, ("int",), "float"),
    **dict.fromkeys((*FUNCTIONS, "detach"), (1, ("float",), None)),
}


def _operator(op: str, swap: bool = False) -> Callable[["Node", Operand], "Node"]:
    return lambda self, other: apply(op, other, self) if swap else apply(op, self, other)


class Node:
    """One value of a rule. Make it with this module's functions, or with Python's operators.

    `==` compares the nodes themselves; `apply("eq", x, y)` compares their values.
    """

    __slots__ = ("__weakref__", "args", "inputs", "key", "op", "type")

    op: str
    type: Type
    args: tuple["Node", ...]
    key: Any
    inputs: frozenset[str]  # those of `INPUTS` that the value depends on

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __floordiv__, __mod__ = _operator("floordiv"), _operator("mod")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", swap=True)
    __le__, __ge__ = _operator("le"), _operator("le", swap=True)

    def __neg__(self) -> "Node":
        return apply("neg", self)

    def __abs__(self) -> "Node":
        return apply("abs", self)

    def __invert__(self) -> "Node":
        if self.type == "int":
            return self ^ -1
        return constant(not self.key) if self.op == "constant" else apply("not", self)

    def __bool__(self) -> bool:
        raise TypeError("a node has no truth value; test it with `is None`, or use `where`")

    def __repr__(self) -> str:
        return self._show(depth=6)

    def _show(self, depth: int) -> str:
        if self.op in ("input", "constant"):
            return str(self.key)
        args = ", ".join(arg._show(depth - 1) for arg in self.args) if depth else "..."
        return f"{self.key}[{args}]" if self.op == "read" else f"{self.op}({args or self.key})"


_nodes: "weakref.WeakValueDictionary[Any, Node]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def _intern(op: str, type: Type, args: tuple[Node, ...] = (), key: Any = None) -> Node:
    node = Node()
    node.op, node.type, node.args, node.key = op, type, args, key
    node.inputs = frozenset([key] if op == "input" else ()).union(*(arg.inputs for arg in args))
    with _lock:  # The key's text tells -0.0 from 0.0, and equates NaNs.
        return _nodes.setdefault((op, type, tuple(map(id, args)), repr(key)), node)


def input_(name: str) -> Node:
    return _intern("input", INPUTS[name], key=name)


SCORE, B, H, Q_IDX, KV_IDX = map(input_, ("score", "b", "h", "q_idx", "kv_idx"))
ROW, COLUMN, SOFTCAP, COTANGENT = map(input_, ("row", "column", "softcap", "cotangent"))


def type_of(value: Operand) -> Type:
    if isinstance(value, Node):
        return value.type
    return "bool" if isinstance(value, bool) else "int" if isinstance(value, int) else "float"


def constant(value: bool | int | float, type: Type | None = None) -> Node:
    type = type or type_of(value)
    if type == "int":
        return _intern("constant", type, key=(int(value) + 2**63) % 2**64 - 2**63)
    return _intern("constant", type, key=bool(value) if type == "bool" else float(value))


def number(place: int, type: Type) -> Node:
    """The call's `numbers[place]`, an `int` or a `float`."""
    return _intern("number", type, key=place)


def size(array: str, axis: int) -> Node:
    return _intern("size", "int", key=(array, axis))


def read(array: str, type: Type, *indices: Node) -> Node:
    if any(index.type != "int" for index in indices):
        raise TypeError(f"an index must be an integer, got {[index.type for index in indices]}")
    return _intern("read", type, indices, array)


def apply(op: str, *operands: Operand) -> Node:
    """An operator's node. A Python number takes the type of the nodes beside it."""
    count, allowed, result = OPERATORS[op]
    if len(operands) != count:
        raise TypeError(f"{op} takes {count} operands, got {len(operands)}")
    condition, values = (operands[:1], operands[1:]) if op == "where" else ((), operands)
    shared = type_of(next((x for x in values if isinstance(x, Node)), values[0]))
    types = ["bool"] * len(condition) + [shared] * len(values)
    args = tuple(
        x if isinstance(x, Node) else constant(x, shared if i >= len(condition) else "bool")
        for i, x in enumerate(operands)
    )
    if shared not in allowed or [arg.type for arg in args] != types:
        raise TypeError(f"{op} cannot take {' and '.join(arg.type for arg in args)}")
    return _intern(op, result or shared, args)


def where(condition: Operand, yes: Operand, no: Operand) -> Node:
    node = apply("where", condition, yes, no)
    test, first, second = node.args
    if test.op == "constant" or first is second:
        return first if test.key else second
    return node


def all_of(*conditions: Node | None) -> Node:
    """The conjunction of those that are given."""
    return _join("and", conditions, neutral=constant(True))


def any_of(*conditions: Node | None) -> Node:
    return _join("or", conditions, neutral=constant(False))


def _join(op: str, conditions: Iterable[Node | None], neutral: Node) -> Node:
    terms = [x for x in dict.fromkeys(conditions) if x is not None and x is not neutral]
    if any(term.op == "constant" for term in terms):
        return constant(not neutral.key)
    return functools.reduce(functools.partial(apply, op), terms) if terms else neutral


def cast(node: Node, type: Type) -> Node:
    if node.type == type:
        return node
    if node.op == "constant" and node.type != "float":
        return constant(node.key, type)
    if type == "bool":
        return apply("ne", node, 0)
    if type == "float" and node.type == "bool":
        return where(node, 1.0, 0.0)
    return apply(f"to_{type}", node)


def with_args(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other operands."""
    if node.op == "read":
        return read(node.key, node.type, *args)
    return apply(node.op, *args) if args else node


def walk(*roots: Node | None, known: Iterable[Node] = ()) -> list[Node]:
    """The roots and all that they need, each once and after its operands, in a fixed order.

    The nodes in `known` are left out, along with whatever only they need.
    """
    order: list[Node] = []
    seen = set(known)
    stack = [(root, False) for root in reversed(roots) if root is not None]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


def fold(
    roots: Sequence[Node], step: Callable[..., T], known: Mapping[Node, T] | None = None
) -> dict[Node, T]:
    """Every node's `step(node, *results of its operands)`, starting from the results in `known`.

    This is how a back end renders a graph.
    """
    results = dict(known or {})
    for node in walk(*roots, known=results):
        results[node] = step(node, *(results[arg] for arg in node.args))
    return results


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    return fold([root], lambda node, *args: with_args(node, args), replacements)[root]


def is_broadcast(name: str) -> bool:
    """Whether this is an array of `BROADCAST`, or the gradient or the tangent of one."""
    return name.removeprefix("d_").removeprefix("t_") in BROADCAST


def can_fail(node: Node) -> bool:
    """Whether this operation itself, whatever its operands do, fails for some values."""
    if node.op == "read":
        return bool(node.args) and not is_broadcast(node.key)
    if node.op in ("floordiv", "mod"):
        return node.args[1].op != "constant" or node.args[1].key == 0
    return False
