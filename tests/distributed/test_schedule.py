"""The schedule against a table of who sees whom."""

import itertools

import numpy as np
import pytest

from tilewise.distributed import shards
from tilewise.distributed.schedule import Pattern
from tilewise.problem.visibility import UNBOUNDED


def random_pattern(rng):
    q_len, k_len = rng.integers(40, size=2).tolist()
    left, right = rng.choice([0, 1, 3, 12, UNBOUNDED], 2).tolist()
    if rng.random() < 0.5:
        return Pattern(q_len, k_len, left, right, *rng.integers(-20, 20, 2).tolist())
    offsets = np.array([0, *sorted(rng.integers(q_len + 1, size=rng.integers(5)))])
    return Pattern(q_len, q_len, left, right, 0, 0, offsets)


def table(pattern):
    i, j = np.ogrid[: pattern.q_len, : pattern.k_len]
    distance = (pattern.q_offset + i) - (pattern.k_offset + j)
    visible = (distance <= pattern.left) & (-distance <= pattern.right)
    if (cu := pattern.cu_seqlens) is not None:
        visible &= (cu.searchsorted(i, "right") == cu.searchsorted(j, "right")) & (i < cu[-1])
    return visible


def pieces(pattern, ranks, rank):
    for owner in range(ranks):
        for block in itertools.chain(*pattern.between(ranks, rank, owner, parcels=3)):
            for piece in block.pieces:
                yield np.ix_(piece.queries.positions, piece.keys.positions)


@pytest.mark.parametrize("ranks", [1, 2, 3, 7])
def test_each_visible_pair_is_in_one_piece_and_no_piece_has_an_unseen_row(ranks):
    rng = np.random.default_rng(ranks)
    for pattern in (random_pattern(rng) for _ in range(100)):
        visible = table(pattern)
        covered = np.zeros(visible.shape, int)
        for area in itertools.chain(*(pieces(pattern, ranks, rank) for rank in range(ranks))):
            covered[area] += 1
            assert visible[area].any(0).all() and visible[area].any(1).all(), pattern
        assert (covered[visible] == 1).all(), pattern


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_even_in_every_step(ranks):
    length = 10 * ranks
    pattern = Pattern(length, length, UNBOUNDED, 0, 0, 0)
    held = [[*itertools.chain(*shards.chunks(length, ranks, rank))] for rank in range(ranks)]
    for step in range(ranks):
        work = {table(pattern)[np.ix_(held[r], held[r - step])].sum() for r in range(ranks)}
        assert len(work) == 1
