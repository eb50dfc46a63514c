"""Random graphs over every operator, with awkward numbers and look-ups."""

import numpy as np

from tilewise.rules import graph
from tilewise.rules.evaluate import evaluate, numpy_operations
from tilewise.rules.graph import KV_IDX, Q_IDX, B, H

INTEGERS = (0, 1, -1, 2, 3, -5, 7, 16, 40, 63, 64, 100, 2**31, -(2**63), 2**62 + 12345)
FLOATS = (0.0, 1.0, -1.0, 0.3, -2.5, 17.0, 1e30, np.inf, -np.inf, np.nan)
NUMBERS = INTEGERS + FLOATS

_rng = np.random.default_rng(0)
ARRAYS = {
    "captured0": np.sort(_rng.integers(-3, 9, 100)).astype(np.int32),
    "captured1": np.where(_rng.random((2, 77)) < 0.02, np.nan, _rng.normal(size=(2, 77))),
    "captured2": (np.arange(90)[:, None] // 20 + np.arange(5)) % 2 == 0,
}


def draw(rng, type, depth):
    def pick(choices):
        return choices[rng.integers(len(choices))]

    def below(type):
        return draw(rng, type, depth - 1 - rng.integers(2))

    if depth <= 0:
        if type == "bool":
            return pick([Q_IDX >= KV_IDX, KV_IDX < 30, H > 0])
        if type == "float":
            number = graph.number(len(INTEGERS) + int(rng.integers(len(FLOATS))), "float")
            return pick([number, graph.cast(Q_IDX, "float"), graph.cast(KV_IDX - 20, "float")])
        number = graph.number(int(rng.integers(len(INTEGERS))), "int")
        return pick([number, number, Q_IDX, KV_IDX, Q_IDX - KV_IDX])
    if rng.random() < 0.15:
        if type == "int":
            return graph.read("captured0", "int", below("int"))
        if type == "float":
            return graph.read("captured1", "float", B, below("int"))
        return graph.read("captured2", "bool", below("int"), pick([H, KV_IDX // 32]))
    op, shared = pick(
        [
            (op, shared)
            for op, (_, allowed, result) in graph.OPERATORS.items()
            for shared in allowed
            if (result or shared) == type
        ]
    )
    types = [shared] * graph.OPERATORS[op][0]
    return graph.apply(op, *map(below, ["bool", *types[1:]] if op == "where" else types))


def values(roots, inputs, arrays=ARRAYS, numbers=NUMBERS, real="float32"):
    inputs = {B: np.int64(1), H: np.int64(1), **inputs}
    return evaluate(roots, inputs, arrays, numbers, numpy_operations(real))
