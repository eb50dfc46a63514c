"""Derivatives of a score's graph, as graphs.

The *leaves* are `score` and each `read` of floats. Unlike in torch and JAX, a branch that `where`
does not take adds exactly nothing, even where its own derivative is infinite or NaN.
"""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilewise.rules import graph
from tilewise.rules.graph import Node, apply, where

ZERO, ONE, ALWAYS = graph.constant(0.0), graph.constant(1.0), graph.constant(True)


class _Term(NamedTuple):
    """A value that counts only where `guard` holds."""

    value: Node
    guard: Node = ALWAYS

    def guarded(self) -> Node:
        return where(self.guard, self.value, 0.0)


def leaves(root: Node, arrays: Collection[str] | None = None) -> list[Node]:
    """`score`, and the reads of floats from `arrays`, or from every array."""
    reads = [node for node in graph.walk(root) if node.op == "read" and node.type == "float"]
    return [graph.SCORE, *(node for node in reads if arrays is None or node.key in arrays)]


def gradients(
    root: Node, seed: Node = ONE, wrt: Collection[Node] | None = None
) -> dict[Node, Node]:
    """`seed` times the derivative of `root` by each leaf in `wrt`: reverse mode.

    A leaf that `root` does not vary with gets `ZERO`, and one that is only added gets `seed`
    itself. The caller zeroes the results for hidden pairs, with `where`, since they may be NaN.
    """
    terms = {root: [_Term(seed)]}
    totals: dict[Node, _Term] = {}
    for node in reversed(graph.walk(root)):
        if node in terms:
            total = totals[node] = _total(terms[node])
            for arg, slope in _slopes(node):
                guard = graph.all_of(total.guard, slope.guard)
                terms.setdefault(arg, []).append(_Term(_times(total.value, slope.value), guard))
    wanted = leaves(root) if wrt is None else wrt
    return {leaf: totals[leaf].guarded() if leaf in totals else ZERO for leaf in wanted}


def tangent(root: Node, tangents: Mapping[Node, Node]) -> Node:
    """How `root` changes when each leaf changes by its entry in `tangents`: forward mode."""
    found = dict(tangents)
    for node in graph.walk(root, known=tangents):
        terms = [
            _Term(_times(found[arg], slope.value), slope.guard)
            for arg, slope in _slopes(node)
            if found[arg] is not ZERO
        ]
        found[node] = _total(terms).guarded() if terms else ZERO
    return found[root]


def _total(terms: list[_Term]) -> _Term:
    first, *rest = terms
    if all(term.guard is first.guard for term in rest):
        return _Term(sum((term.value for term in rest), first.value), first.guard)
    value = sum((term.guarded() for term in rest), first.guarded())
    return _Term(value, graph.any_of(*(term.guard for term in terms)))


def _times(x: Node, y: Node) -> Node:
    if x is ONE or y is ONE:
        return y if x is ONE else x
    # A cap's two factors cancel, which also keeps a huge cap from overflowing its gradient.
    if x.op == "mul" and y is ONE / graph.SOFTCAP:
        factors = [factor for factor in x.args if factor is not graph.SOFTCAP]
        if len(factors) == 1:
            return factors[0]
        if factors[0].op == "mul" and graph.SOFTCAP in factors[0].args:
            return _times(factors[0], y) * factors[1]
    return x * y


def _slopes(node: Node) -> list[tuple[Node, _Term]]:
    """The derivative of one operation by each of its operands that are floats."""
    if node.type != "float" or node.op in ("read", "to_float", "floor", "detach") or not node.args:
        return []
    if node.op == "where":
        condition, yes, no = node.args
        return [(yes, _Term(ONE, condition)), (no, _Term(ONE, ~condition))]
    x, y = node.args[0], node.args[-1]
    if node.op in ("min", "max"):  # equal operands share the gradient, as in torch and JAX
        share = where(apply("eq", x, y), 0.5, 1.0)
        return [(arg, _Term(share, apply("eq", arg, node))) for arg in (x, y)]
    slopes: list[Node] = {
        "add": lambda: [ONE, ONE],
        "sub": lambda: [ONE, graph.constant(-1.0)],
        "mul": lambda: [y, x],
        "div": lambda: [ONE / y, -(node / y)],
        "neg": lambda: [graph.constant(-1.0)],
        "abs": lambda: [where(x > 0, 1.0, where(x < 0, -1.0, 0.0))],
        "sqrt": lambda: [0.5 / node],
        "exp": lambda: [node],
        "exp2": lambda: [node * math.log(2)],
        "log": lambda: [1 / x],
        "log2": lambda: [math.log2(math.e) / x],
        "log1p": lambda: [1 / (1 + x)],
        "tanh": lambda: [1 - node * node],
        "sin": lambda: [apply("cos", x)],
        "cos": lambda: [-apply("sin", x)],
        "erf": lambda: [apply("exp", -(x * x)) * (2 / math.sqrt(math.pi))],
    }[node.op]()
    return [(arg, _Term(slope)) for arg, slope in zip(node.args, slopes, strict=True)]
