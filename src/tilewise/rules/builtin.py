"""Softcap, ALiBi, the bias and the mask as rules, and their order around the user's."""

import functools
import math
from collections.abc import Collection
from typing import NamedTuple

from tilewise.rules import analysis, graph
from tilewise.rules.graph import COLUMN, KV_IDX, Q_IDX, ROW, SCORE, SOFTCAP, B, H, Node
from tilewise.rules.rules import Rules

MASK = graph.read("mask", "bool", B, H, ROW, COLUMN)
BIAS = graph.read("bias", "float", B, H, ROW, COLUMN)
SLOPE = graph.read("alibi_slopes", "float", B, H)


def cap(score: Node) -> Node:
    return SOFTCAP * graph.apply("tanh", score * (1 / SOFTCAP))


def alibi(score: Node) -> Node:
    return score - SLOPE * abs(graph.cast(Q_IDX - KV_IDX, "float"))


def add_bias(score: Node) -> Node:
    return score + BIAS


class Composed(NamedTuple):
    """The graphs for a query and a key that `causal`, `window` and the ranges allow."""

    score: Node  # of a visible pair; a result of -inf hides it too
    mask: Node | None  # the mask array and `mask_mod`, by which tiles are skipped
    unhidden: Node | None  # the bias is not -inf
    # For each node in `Rules.fallible`: whether it fails for this pair, and that is an error.
    faults: tuple[Node, ...]

    def final(self, masked: bool = True) -> Node:
        """The score, or -inf for a hidden pair. Pass `masked=False` for a wholly visible tile."""
        visible = graph.all_of(self.mask if masked else None, self.unhidden)
        return graph.where(visible, self.score, -math.inf)


def compose(rules: Rules | None, softcap: bool, arrays: Collection[str]) -> Composed:
    """The graphs of a call that has these rules, a softcap or none, and arrays of these names."""
    return _compose(rules, softcap, *(name in arrays for name in graph.BROADCAST))


@functools.lru_cache(maxsize=256)
def _compose(rules: Rules | None, softcap: bool, mask: bool, bias: bool, slopes: bool) -> Composed:
    score = SCORE
    for wanted, rule in (softcap, cap), (slopes, alibi), (bias, add_bias):
        score = rule(score) if wanted else score
    array = MASK if mask else None
    unhidden = graph.apply("ne", BIAS, -math.inf) if bias else None
    if rules is None:
        return Composed(score, array, unhidden, ())

    allowed, in_mask = graph.all_of(array, unhidden), graph.walk(rules.mask)
    visible = graph.all_of(allowed, rules.mask)
    faults = tuple(
        graph.all_of(_after(score, analysis.fails(node)), allowed if node in in_mask else visible)
        for node in rules.fallible
    )
    return Composed(
        score if rules.score is None else _after(score, rules.score),
        array if rules.mask is None else graph.all_of(array, rules.mask),
        unhidden,
        faults,
    )


def _after(score: Node, root: Node) -> Node:
    """`root`, with its input "score" replaced by `score`."""

    def step(node: Node, *args: Node) -> Node:
        # Dividing every score takes several times as long as multiplying by a hoisted inverse.
        if node.op == "div" and "score" in args[0].inputs and analysis.level(args[1]) != "pair":
            return args[0] * (1 / args[1])
        return graph.with_args(node, args)

    return graph.fold([root], step, {SCORE: score})[root]
