from xml.etree import ElementTree

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tilewise
from tilewise.cli.bench.rules import NAMED_RULES

MASKS = [name for name, make in NAMED_RULES.items() if make(1, 1, np.asarray).mask_mod]


@pytest.mark.parametrize("name", MASKS)
def test_the_shares_are_those_of_the_dense_mask(name):
    rule = NAMED_RULES[name](301, 1, np.asarray).mask_mod
    dense = np.pad(rule(0, 0, np.arange(301)[:, None], np.arange(301)), (0, 19))
    picture = tilewise.picture(rule, 301, tile=8, cells=10)
    assert picture.visible == dense.sum() / 301**2
    assert picture.work == dense.reshape(40, 8, 40, 8).any((1, 3)).sum() / 38**2
    assert (picture.cells[:9, :9] == dense.reshape(10, 32, 10, 32).mean((1, 3))[:9, :9]).all()


@pytest.mark.parametrize("put", [np.asarray, torch.tensor, jnp.asarray])
def test_it_shows_the_sequence_head_and_positions_that_are_asked_for(put):
    start = put([[0, 0], [0, 2]])

    def rule(b, h, i, j):
        return j >= tilewise.lookup(start, b, h)

    like = start if put is jnp.asarray else None
    picture = tilewise.picture(rule, 2, 4, causal=True, b=1, h=1, tile=1, like=like)
    assert str(picture).splitlines()[:2] == ["· · ██·", "· · ████"]


def test_a_notebook_gets_a_square_for_each_cell_in_use():
    html = tilewise.picture(lambda b, h, i, j: i >= j, 256)._repr_html_()
    drawing, caption = ElementTree.fromstring(html)
    assert len(drawing) == 1 + 10 and "62.5% of the tiles" in caption.text


def test_a_long_mask_is_not_visited_pair_by_pair():
    picture = tilewise.picture(lambda b, h, i, j: i // 4096 == j // 4096, 2**26)
    assert picture.visible == picture.work == 2**-14


def test_an_index_outside_an_array_is_reported():
    short = np.arange(9)
    with pytest.raises(IndexError, match=r"lookup\(short, j\)"):
        tilewise.picture(lambda b, h, i, j: tilewise.lookup(short, j) > 0, 10)
