"""Finds the parts of a traced mask function that tilewise has options for.

Passed as options, a causal mask, a window and packed sequences need no search for visible tiles,
and can use the Hopper kernels. A step of a `KVCache` also needs to recognise chunks.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch

from tilewise.rules import graph
from tilewise.rules.graph import KV_IDX, Q_IDX, B, Node
from tilewise.rules.rules import Rules, parse


class Pattern(NamedTuple):
    """The conditions that a key must all meet. Each int indexes a captured number or array."""

    causal: bool = False
    behind: tuple[int, ...] = ()  # kv_idx > q_idx - number
    around: tuple[int, ...] = ()  # abs(q_idx - kv_idx) <= number
    first: tuple[int, ...] = ()  # q_idx >= number, which is how transformers writes "always"
    # (array, number, number): (kv_idx - array[b]) // number == (q_idx - array[b]) // number
    chunks: tuple[tuple[int, int, int], ...] = ()
    sequences: int | None = None  # array[b, q_idx] == array[b, kv_idx]
    positions: int | None = None  # the conditions above read their indices from this array
    complete: bool = True  # whether there is no other condition


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def pattern_of(text: str) -> Pattern:
    """The pattern of a `mask_mod`, given as the `text` of its rules."""
    return _match(text)


@lru_cache(maxsize=64)
def _match(text: str) -> Pattern:
    rules, pattern = parse(text), Pattern()
    conditions = set(_conjuncts(rules.mask))
    look_ups = {
        place: [graph.read(array.name, "int", B, index) for index in (Q_IDX, KV_IDX)]
        for place, array in enumerate(rules.arrays)
        if (array.type, array.ndim) == ("int", 2)
    }
    for place, pair in look_ups.items():
        if pattern.sequences is None and (same := graph.apply("eq", *pair)) in conditions:
            pattern = pattern._replace(sequences=place)
            conditions.remove(same)
    others = [place for place in look_ups if place != pattern.sequences]
    if pattern.sequences is not None and len(others) == 1:
        pattern = pattern._replace(positions=others[0])
        indices = dict(zip(look_ups[others[0]], (Q_IDX, KV_IDX), strict=True))
        conditions = {graph.substitute(condition, indices) for condition in conditions}

    numbers = {i: graph.number(i, "int") for i, type in enumerate(rules.numbers) if type == "int"}
    forms = {
        "behind": {Q_IDX - n < KV_IDX: place for place, n in numbers.items()},
        "around": {abs(Q_IDX - KV_IDX) <= n: place for place, n in numbers.items()},
        "first": {n <= Q_IDX: place for place, n in numbers.items()},
    }
    behind, around, first = (
        tuple(place for node, place in form.items() if node in conditions)
        for form in forms.values()
    )
    chunks = {node: places for node, places in _chunk_forms(rules, numbers) if node in conditions}
    causal = KV_IDX <= Q_IDX
    rest = conditions.difference([causal, graph.constant(True)], chunks, *forms.values())
    pattern = pattern._replace(causal=causal in conditions, behind=behind, around=around)
    return pattern._replace(first=first, chunks=tuple(chunks.values()), complete=not rest)


def _chunk_forms(
    rules: Rules, numbers: dict[int, Node]
) -> Iterator[tuple[Node, tuple[int, int, int]]]:
    for place, array in enumerate(rules.arrays):
        if (array.type, array.ndim) == ("int", 1):
            start = graph.read(array.name, "int", B)
            for (i, m), (j, n) in product(numbers.items(), repeat=2):
                yield graph.apply("eq", (KV_IDX - start) // m, (Q_IDX - start) // n), (place, i, j)


def _conjuncts(node: Node | None) -> Iterator[Node]:
    if node is not None and node.op == "and":
        for operand in node.args:
            yield from _conjuncts(operand)
    elif node is not None:
        yield node
