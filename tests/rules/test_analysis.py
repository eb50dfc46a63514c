import pytest

from tilewise.rules import builtin, graph
from tilewise.rules.analysis import access, hoisted, level
from tilewise.rules.graph import KV_IDX, Q_IDX, SCORE, B, H, apply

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


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (builtin.SLOPE, "scalar"),
        (builtin.BIAS, "dense"),
        (table(KV_IDX + WIDTH, H, Q_IDX), "dense"),
        (table(B, Q_IDX // WIDTH), "query"),
        (table(H, apply("min", KV_IDX - Q_IDX, WIDTH)), "diagonal"),
        (table(Q_IDX, KV_IDX // WIDTH), "gather"),
        (table(Q_IDX, KV_IDX, Q_IDX), "gather"),
    ],
)
def test_each_read_gets_the_cheapest_access_that_serves_it(read, expected):
    assert access(read) == expected


def test_only_the_comparison_of_chunks_stays_in_the_loop():
    mask = apply("eq", Q_IDX // WIDTH, KV_IDX // WIDTH)
    assert hoisted([mask], ("call", "head", "query", "key")) == list(mask.args)
