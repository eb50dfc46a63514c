"""Builds the rules' graphs from the steps that a trace recorded.

Every eager call is traced, so a trace only appends tuples to a tape. The graphs are built once
for each distinct tape. A step is a name and its details. It refers to an earlier step by its
*place*, which is that step's position on the tape:

    ("input", name)             ("number", type)            ("array", type, ndim)
    ("constant", value, type)   ("setting", value)          ("index", array, *indices)
    (function, keywords, *operands), where the last operands belong to the keywords
"""

import functools
from typing import Any, NamedTuple

from tilewise.rules import graph
from tilewise.rules.functions import FUNCTIONS
from tilewise.rules.graph import Node, Type
from tilewise.rules.rules import Rules, captured_name, rules_of

Steps = tuple[tuple[Any, ...], ...]
# A value's type, and each axis that has no index yet: the array's number, and the axis of that.
Kind = tuple[Type, tuple[tuple[int, int], ...]]
WHOLE_AXIS, ELLIPSIS = ":", "..."  # as settings
_CASTS = ("to", "type_as")  # they take only the type of a second array


class StepError(Exception):
    """A step is not valid. Its arguments are the reason and the step's place."""


class Built(NamedTuple):
    rules: Rules | None
    # For each number and array of the rules, its index among those on the tape.
    numbers: tuple[int, ...]
    arrays: tuple[int, ...]
    fallible: tuple[int, ...]  # the step that made each of `rules.fallible`


class _View(NamedTuple):
    """An array with some of its indices. None stands for each that is yet to come."""

    place: int
    type: Type
    indices: tuple[Node | None, ...]


@functools.lru_cache(maxsize=256)
def build(steps: Steps, mask: int | None, score: int | None) -> Built:
    """`mask` and `score` are the places of the two results."""
    values = _replay(steps)
    roots = _mask(values, mask), _score(values, score)
    if roots == (None, None):
        return Built(None, (), (), ())

    # Numbers and arrays that the results do not need are dropped. The rest are renumbered.
    numbers: dict[int, int] = {}
    arrays: dict[str, int] = {}

    def renumber(node: Node, *args: Node) -> Node:
        if node.op == "number":
            return graph.number(numbers.setdefault(node.key, len(numbers)), node.type)
        if node.op == "read":
            name = captured_name(arrays.setdefault(node.key, len(arrays)))
            return graph.read(name, node.type, *args)
        return graph.with_args(node, args)

    final = graph.fold([root for root in roots if root is not None], renumber)
    rules = rules_of(*(None if root is None else final[root] for root in roots))
    made: dict[Node, int] = {}
    for place, value in enumerate(values):
        for node in graph.walk(value, known=made) if isinstance(value, Node) else ():
            made[node] = place
    origins = {new: made.get(old, 0) for old, new in final.items()}
    fallible = tuple(origins[node] for node in rules.fallible)
    return Built(rules, tuple(numbers), tuple(map(int, arrays)), fallible)


@functools.lru_cache(maxsize=256)
def last_kind(steps: Steps) -> Kind:
    """The `Kind` of the last step's value. If that step is not valid, `build` reports it."""
    try:
        value = _replay(steps)[-1]
    except StepError:
        return "float", ()
    indices = enumerate(value.indices) if isinstance(value, _View) else ()
    return value.type, tuple((value.place, axis) for axis, index in indices if index is None)


def _replay(steps: Steps) -> list[Any]:
    values: list[Any] = []
    counts = {"number": 0, "array": 0}
    for place, (name, detail, *rest) in enumerate(steps):
        try:
            values.append(_value(name, detail, rest, values, counts.get(name, 0)))
        except TypeError as error:
            raise StepError(str(error), place) from None
        if name in counts:
            counts[name] += 1
    return values


def _value(name: str, detail: Any, rest: list[Any], values: list[Any], count: int) -> Any:
    if name == "input":
        return graph.input_(detail)
    if name == "number":
        return graph.number(count, detail)
    if name == "constant":
        return graph.constant(detail, *rest)
    if name == "setting":
        return detail
    if name == "array":
        return _index(_View(count, detail, (None,) * rest[0]), [])
    operands = [values[place] for place in rest]
    if name == "index":
        return _index(values[detail], operands)
    if name in _CASTS:
        operands[1:] = [x.type if isinstance(x, _View) else x for x in operands[1:]]
    operands = [_element(x) for x in operands]
    split = len(operands) - len(detail)
    try:
        return FUNCTIONS[name](
            *operands[:split], **dict(zip(detail, operands[split:], strict=True))
        )
    except (TypeError, AttributeError):
        given = [x.type if isinstance(x, Node) else repr(x) for x in operands]
        given[split:] = map("{}={}".format, detail, given[split:])
        raise TypeError(f"a rule cannot compute {name}({', '.join(given)})") from None


def _index(view: Any, indices: list[Any]) -> Any:
    missing = view.indices.count(None) if isinstance(view, _View) else 0
    if ELLIPSIS in indices:
        at = indices.index(ELLIPSIS)
        indices[at : at + 1] = [WHOLE_AXIS] * (missing - len(indices) + 1)
    if len(indices) > missing:
        raise TypeError(f"{len(indices)} indices are too many for a value with {missing} axes")
    if not isinstance(view, _View):
        return view
    for index in map(_element, indices):
        if index != WHOLE_AXIS and getattr(index, "type", None) != "int":
            raise TypeError(f"an index must be an integer, got {getattr(index, 'type', index)}")
    given = (None if index == WHOLE_AXIS else index for index in indices)
    filled: Any = tuple(next(given, None) if index is None else index for index in view.indices)
    if None in filled:
        return view._replace(indices=filled)
    return graph.read(str(view.place), view.type, *filled)


def _element(value: Any) -> Any:
    if isinstance(value, _View):
        raise TypeError(
            "a rule computes with single values, so give every axis of an array an index; "
            f"{value.indices.count(None)} of {len(value.indices)} have none"
        )
    return value


def _mask(values: list[Any], place: int | None) -> Node | None:
    if place is None:
        return None
    node = _result("mask_mod", "a boolean", ("bool",), values, place)
    return None if node is graph.constant(True) else node


def _score(values: list[Any], place: int | None) -> Node | None:
    if place is None:
        return None
    node = _result("score_mod", "a number", ("int", "float"), values, place)
    return None if node is graph.SCORE else graph.cast(node, "float")


def _result(rule: str, kind: str, types: tuple[Type, ...], values: list[Any], place: int) -> Node:
    value = values[place]
    if isinstance(value, Node) and value.type in types:
        return value
    got = value.type if isinstance(value, Node) else repr(value)
    got = "an array with an axis that has no index" if isinstance(value, _View) else got
    raise StepError(f"{rule} must return {kind}, got {got}", place)
