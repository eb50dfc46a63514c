"""What each node depends on, so that a back end computes it as seldom as it can."""

import weakref
from typing import Literal, NamedTuple

from tilewise.rules import graph
from tilewise.rules.graph import Node

Level = Literal["call", "head", "query", "key", "diagonal", "pair"]


class _Step(NamedTuple):
    """How much an integer grows from one query to the next, and from one key to the next."""

    query: int
    key: int


class _Facts(NamedTuple):
    level: Level
    step: _Step | None


_STILL = _Step(0, 0)
_INPUTS = {
    **dict.fromkeys((graph.B, graph.H), _Facts("head", _STILL)),
    **dict.fromkeys((graph.Q_IDX, graph.ROW), _Facts("query", _Step(1, 0))),
    **dict.fromkeys((graph.KV_IDX, graph.COLUMN), _Facts("key", _Step(0, 1))),
    **dict.fromkeys((graph.SCORE, graph.COTANGENT), _Facts("pair", None)),
}
_known = weakref.WeakKeyDictionary(_INPUTS)


def level(node: Node) -> Level:
    """What the value varies with.

    Every level but "call" may also vary with `b` and `h`; `node.inputs` tells. A "diagonal" value
    depends only on `q_idx - kv_idx`, so any pair with that difference gives it.
    """
    return _facts(node).level


def fails(node: Node) -> Node:
    """A node that is true where this operation fails; see `graph.can_fail`."""
    if node.op != "read":
        return graph.apply("eq", node.args[1], 0)
    return graph.any_of(
        *(
            (index < -graph.size(node.key, axis)) | (index >= graph.size(node.key, axis))
            for axis, index in enumerate(node.args)
        )
    )


def _facts(root: Node) -> _Facts:
    if root not in _known:
        for node in graph.walk(root):
            if node not in _known:
                _known[node] = _infer(node, *(_known[arg] for arg in node.args))
    return _known[root]


def _infer(node: Node, *args: _Facts) -> _Facts:
    levels = {arg.level for arg in args} - {"call"}
    if levels <= {"head"}:
        return _Facts("head" if levels else "call", _STILL)
    levels.discard("head")
    own = _step(node, [arg.step for arg in args])
    moves = own
    if node.op in ("lt", "le", "eq", "ne"):
        moves = _step(node.args[0] - node.args[1], [arg.step for arg in args])
    if len(levels) == 1 and levels != {"pair"}:
        return _Facts(levels.pop(), own)
    return _Facts("diagonal" if moves and moves.query == -moves.key else "pair", own)


def _step(node: Node, steps: list[_Step | None]) -> _Step | None:
    if node.type != "int":
        return None
    if node.op in ("add", "sub", "neg"):
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
    elif node.op == "mul" and any(arg.op == "constant" for arg in node.args):
        signs = tuple(arg.key if arg.op == "constant" else 0 for arg in reversed(node.args))
    else:
        return None
    terms = [(sign, step) for sign, step in zip(signs, steps, strict=True) if step is not None]
    if len(terms) < len(steps):
        return None
    return _Step(*(sum(sign * step[axis] for sign, step in terms) for axis in (0, 1)))
