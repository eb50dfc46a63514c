import pytest

from tilewise.rules import graph
from tilewise.rules.analysis import level
from tilewise.rules.graph import KV_IDX, Q_IDX, SCORE, B, H

WIDTH = graph.number(0, "int")


def table(*indices):
    return graph.read("captured0", "float", *indices)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        (WIDTH * 2, "call"),
        (H + WIDTH, "head"),
        (Q_IDX // WIDTH + B, "query"),
        (table(H, KV_IDX), "key"),
        (abs(Q_IDX + WIDTH - KV_IDX) % WIDTH, "diagonal"),
        ((Q_IDX >= KV_IDX) & (KV_IDX > Q_IDX - WIDTH), "diagonal"),
        (Q_IDX * 2 - KV_IDX * 2, "diagonal"),
        (Q_IDX * WIDTH - KV_IDX, "pair"),
        (Q_IDX + KV_IDX, "pair"),
        ((Q_IDX >= KV_IDX) & (KV_IDX < WIDTH), "pair"),
        (Q_IDX // WIDTH - KV_IDX // WIDTH, "pair"),
        (SCORE * 2, "pair"),
    ],
)
def test_a_level_says_what_a_value_varies_with(node, expected):
    assert level(node) == expected
