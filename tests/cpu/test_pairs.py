"""The targets that multiply pairs of bfloat16, at edges that fall inside a pair or a tile.

A few random cases seldom meet such an edge, so these are listed.
"""

import itertools

import numpy as np
import pytest
import torch

from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.draw import Sizes, Structure, plain_case
from tests.cpu.fence import FencedBackend, fenced
from tests.cpu.tangents import attend_with_tangents, check_tangents
from tests.cpu.test_tangents import CompactBackend
from tilewise.arrays.torch.framework import Torch
from tilewise.cpu.simd.targets import TARGETS

KEYS = 171
PAIRED = [name for name, target in TARGETS.items() if target.pairs or target.matrix]

pytestmark = pytest.mark.usefixtures("fenced_backend")


class TransposedBackend(FencedBackend):
    """It stores the keys and the values as (D, S)."""

    def place(self, x, rng):
        if x.dtype == torch.bfloat16 and x.shape[-2] == KEYS:
            return fenced(x.mT.shape, x.dtype, rng).mT.copy_(x)
        return fenced(x.shape, x.dtype, rng).copy_(x)


def banded_cases(rng):
    """Windows narrower and wider than a strip, over keys that start and end at either parity."""
    case = plain_case(rng, Structure(torch.bfloat16, 33, 17), Sizes(1, 1, 1, 71, KEYS))
    for window, odd in itertools.product([(2, 1), (40, 0), (75, 22), (None, None)], (0, 1)):
        yield case.with_options(window=window, q_offset=50 + odd, k_range=(4 + odd, KEYS - odd))


@pytest.mark.parametrize("target", PAIRED)
def test_any_band(choose_target, target):
    choose_target(target)
    rng = np.random.default_rng(0)
    for case in banded_cases(rng):
        check_forward(CompactBackend(), case, rng)
        check_gradients(CompactBackend(), case, rng)


@pytest.mark.parametrize("target", PAIRED)
def test_a_mask_that_splits_pairs_of_transposed_keys(choose_target, target):
    choose_target(target)
    rng, keys = np.random.default_rng(0), torch.arange(KEYS)
    masks = keys >= 37, keys < 97, keys // 33 % 2 == 1
    for case, mask in zip(banded_cases(rng), itertools.cycle(masks)):
        masked = case.with_options(mask=mask.expand(71, KEYS))
        check_forward(TransposedBackend(), masked, rng)
        check_gradients(TransposedBackend(), masked, rng)


@pytest.mark.parametrize("target", [name for name in PAIRED if TARGETS[name].matrix])
def test_tangents_in_any_band(choose_target, monkeypatch, target):
    choose_target(target)
    rng, backend = np.random.default_rng(0), CompactBackend()
    monkeypatch.setattr(Torch, "attend", attend_with_tangents(lambda x: backend.place(x, rng)))
    for case in banded_cases(rng):
        check_tangents(backend, case, rng)
