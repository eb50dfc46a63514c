import numpy as np
import pytest

from tests.rules.graphs import ARRAYS, NUMBERS, draw, values
from tilewise.rules import analysis, bounds, graph
from tilewise.rules.graph import KV_IDX, Q_IDX, read
from tilewise.rules.tables import Table, level_start, tables_of


def over_tiles(roots, q_first, kv_first, side, arrays=ARRAYS):
    tables = {table.name: table.build(arrays[table.array], np) for table in tables_of(*roots)}
    ends = {
        bounds.Q_FIRST: q_first,
        bounds.Q_LAST: q_first + side - 1,
        bounds.KV_FIRST: kv_first,
        bounds.KV_LAST: kv_first + side - 1,
    }
    return values(roots, ends, arrays | tables)


def over_pairs(roots, q_first, kv_first, side, arrays=ARRAYS):
    """Each with two more axes than the tiles have."""
    q = q_first[..., None, None] + np.arange(side)[:, None]
    kv = kv_first[..., None, None] + np.arange(side)
    return np.broadcast_arrays(q, kv, *values(roots, {Q_IDX: q, KV_IDX: kv}, arrays))[2:]


@pytest.mark.parametrize("type", ["bool", "int", "float"])
def test_an_interval_holds_every_value_of_its_tile(type):
    for seed in range(150):
        rng = np.random.default_rng(seed)
        root, side = draw(rng, type, 4), int(rng.choice([1, 2, 5, 16]))
        tiles = (*rng.integers(-30, 90, (2, 60)), side)
        found = over_tiles(bounds.intervals([root])[root], *tiles)
        low, high, unknown = (np.asarray(x)[..., None, None] for x in found)
        (value,) = over_pairs([root], *tiles)
        assert (unknown | ((low <= value) & (value <= high))).all(), (seed, root)


@pytest.mark.parametrize("tables", [True, False])
def test_a_decided_tile_is_uniform_and_fails_nowhere(tables):
    for seed in range(100):
        rng = np.random.default_rng(seed)
        mask, tiles = draw(rng, "bool", 4), (*rng.integers(-30, 90, (2, 60)), 4)
        failure = graph.any_of(*map(analysis.fails, filter(graph.can_fail, graph.walk(mask))))
        some, every = over_tiles(bounds.tile_test(mask, tables=tables), *tiles)
        visible, fails = over_pairs([mask, failure], *tiles)
        assert (some | ~(visible | fails).any((1, 2))).all(), (seed, mask)
        assert (~every | (visible & ~fails).all((1, 2))).all(), (seed, mask)


SIXTEEN = graph.number(NUMBERS.index(16), "int")


@pytest.mark.parametrize(
    "mask",
    [
        (Q_IDX >= KV_IDX) & ((KV_IDX < 4) | (Q_IDX - KV_IDX < SIXTEEN)),
        graph.apply("eq", Q_IDX // SIXTEEN, KV_IDX // SIXTEEN),
        abs(Q_IDX % SIXTEEN - KV_IDX % SIXTEEN) <= 2,
        graph.apply("eq", read("captured0", "int", Q_IDX), read("captured0", "int", KV_IDX)),
        read("captured2", "bool", Q_IDX // SIXTEEN * 16, KV_IDX // 32),
    ],
)
def test_common_rules_leave_no_uniform_tile_undecided(mask):
    arrays = ARRAYS | {"captured0": np.arange(96) // 21}
    tiles = (*np.meshgrid(np.arange(0, 96, 8), np.arange(0, 96, 8)), 8)
    some, every = over_tiles(bounds.tile_test(mask), *tiles, arrays)
    (visible,) = over_pairs([mask], *tiles, arrays)
    assert (some == visible.any((2, 3))).all() and (every == visible.all((2, 3))).all()


@pytest.mark.parametrize("length", [0, 1, 2, 7, 64, 100])
@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_a_table_holds_the_extreme_of_each_run(length, framework):
    xp = pytest.importorskip(framework)
    array = np.random.default_rng(0).integers(0, 200, (length, 3)).astype(np.uint16)
    table = np.asarray(Table("captured0", 0, True).build(xp.asarray(array), xp))
    for level in range(length.bit_length() + 1):
        for i, start in enumerate(range(0, length, 2**level)):
            expected = array[start : start + 2**level].max(0)
            assert (table[level_start(length, level) + i] == expected).all()
