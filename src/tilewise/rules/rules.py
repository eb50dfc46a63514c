"""The two graphs of a call, and their text, which exported programs store."""

import functools
import json
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewise.rules import graph, lines
from tilewise.rules.graph import Node, Type

# Compiling takes time in proportion to the nodes, and each array is an argument of the kernels.
MAX_NODES = 1000
MAX_ARRAYS = 16
MAX_AXES = 8
VERSION = 1


class Captured(NamedTuple):
    """What a graph expects of an array."""

    name: str
    type: Type
    ndim: int


class RuleDivisionError(IndexError, ZeroDivisionError):
    """An integer division by zero, which is reported like an index outside an array."""


class Rules:
    """A user's `mask_mod` and `score_mod`. Equal rules are one object; `rules_of` makes it."""

    def __init__(self, mask: Node | None, score: Node | None) -> None:
        self.mask, self.score = mask, score
        nodes = graph.walk(mask, score)
        _check(mask, score, nodes)
        self.arrays = _arrays(nodes)  # named "captured0", "captured1" and so on, in that order
        self.numbers = _numbers(nodes)  # the type of each
        self.fallible = tuple(filter(graph.can_fail, nodes))
        self.text = _text(mask, score, nodes)
        # The user's line for each fallible node, in the latest trace. Equality ignores it.
        self.lines: Sequence[tuple[str, int] | None] = [None] * len(self.fallible)

    def __repr__(self) -> str:
        return f"Rules(mask={self.mask}, score={self.score})"

    def __reduce__(self) -> tuple[Any, ...]:
        return parse, (self.text,)

    def error(self, place: int) -> IndexError:
        """What to raise when `fallible[place]` has failed for a pair that is not hidden."""
        node = self.fallible[place]
        rule = "mask_mod" if node in graph.walk(self.mask) else "score_mod"
        if node.op != "read":
            return RuleDivisionError(
                lines.at(f"{rule} divides an integer by zero", self.lines[place])
            )
        reason = (
            f"{rule} reads outside an array. `where` and `&` do not guard an index, so clamp "
            "it, as in x[i.clip(0, len(x) - 1)]"
        )
        return IndexError(lines.at(reason, self.lines[place]))


_rules: "weakref.WeakValueDictionary[Any, Rules]" = weakref.WeakValueDictionary()
_lock = threading.RLock()


def rules_of(mask: Node | None = None, score: Node | None = None) -> Rules:
    with _lock:
        return _rules.get((mask, score)) or _rules.setdefault((mask, score), Rules(mask, score))


def captured_name(place: int) -> str:
    return f"captured{place}"


def too_large() -> ValueError:
    return ValueError(
        f"mask_mod and score_mod may have at most {MAX_NODES} operations and numbers in all; "
        "put the values of a long loop in an array, and index it"
    )


@functools.lru_cache(maxsize=256)
def parse(text: str) -> Rules:
    """The rules whose `text` this is."""
    if len(text) > 100 * MAX_NODES:
        raise too_large()
    try:
        stored = json.loads(text)
        version = stored["version"]
        if version == VERSION:
            nodes: dict[int, Node] = {}
            for place, (op, type, key, *args) in enumerate(stored["nodes"]):
                nodes[place] = _node(op, type, key, [nodes[arg] for arg in args])
            roots = (stored["mask"], stored["score"])
            return rules_of(*(None if root is None else nodes[root] for root in roots))
    except (ValueError, TypeError, LookupError, OverflowError, RecursionError) as error:
        raise ValueError(f"the stored text of a rule is damaged: {error!r}") from error
    raise ValueError(
        f"this rule was stored in format {version!r}, and this tilewise reads format {VERSION}; "
        "upgrade tilewise, or export the program again"
    )


def _text(mask: Node | None, score: Node | None, nodes: list[Node]) -> str:
    places: dict[Node | None, int] = {node: place for place, node in enumerate(nodes)}
    rows = [[node.op, node.type, node.key, *(places[arg] for arg in node.args)] for node in nodes]
    stored = {"version": VERSION, "mask": places.get(mask), "score": places.get(score)}
    return json.dumps({**stored, "nodes": rows}, separators=(",", ":"))


def _node(op: str, type: Type, key: Any, args: list[Node]) -> Node:
    if type not in ("bool", "int", "float"):
        raise ValueError(f"unknown type {type!r}")
    if op == "input":
        node = graph.input_(key)
    elif op == "constant" and isinstance(key, int | float):
        node = graph.constant(key)
    elif op == "number" and graph.type_of(key) == "int" and type != "bool":
        node = graph.number(key, type)
    elif op == "read" and isinstance(key, str):
        node = graph.read(key, type, *args)
    else:
        node = graph.apply(op, *args)
    if node.type != type or len(node.args) != len(args):
        raise ValueError(f"{op} does not give {type} from {len(args)} operands")
    return node


def _check(mask: Node | None, score: Node | None, nodes: list[Node]) -> None:
    if len(nodes) > MAX_NODES:
        raise too_large()
    indices = {"b", "h", "q_idx", "kv_idx"}
    if mask is not None and (mask.type != "bool" or mask.inputs - indices):
        raise TypeError("mask_mod must compute a boolean from b, h, q_idx and kv_idx")
    if score is not None and (score.type != "float" or score.inputs - indices - {"score"}):
        raise TypeError("score_mod must compute a float from score, b, h, q_idx and kv_idx")


def _arrays(nodes: list[Node]) -> tuple[Captured, ...]:
    found = {Captured(node.key, node.type, len(node.args)) for node in nodes if node.op == "read"}
    if len(found) > MAX_ARRAYS or any(array.ndim > MAX_AXES for array in found):
        raise ValueError(
            f"mask_mod and score_mod may read at most {MAX_ARRAYS} arrays in all, "
            f"of up to {MAX_AXES} axes each"
        )
    by_name, names = {array.name: array for array in found}, map(captured_name, range(len(found)))
    try:
        return tuple(by_name[name] for name in names)
    except KeyError:
        raise ValueError(f"a rule's arrays must be numbered from 0, got {sorted(found)}") from None


def _numbers(nodes: list[Node]) -> tuple[Type, ...]:
    found = sorted((node.key, node.type) for node in nodes if node.op == "number")
    if [place for place, _ in found] != list(range(len(found))):
        raise ValueError(f"a rule's numbers must be numbered from 0, got {found}")
    return tuple(type for _, type in found)
