import collections
import ctypes

import numpy as np
import pytest
import torch

from tests.cpu.fence import FencedBackend, fenced
from tilewise.arrays import plans
from tilewise.arrays.torch.tensors import Tensors
from tilewise.cpu import launch


@pytest.fixture
def fenced_backend(monkeypatch):
    """The CPU back end, with its inputs and all that it allocates for results fenced in.

    Each pass also finds its scratch memory full of NaN, which a product with zero would spread.
    """
    rng = np.random.default_rng(0)

    class SpoiledWorkspace(launch.Workspace):
        def __init__(self, size):
            super().__init__(size)
            ctypes.memset(self.address, 0xFF, self.size)

    def allocator(self, dtype, like):
        return lambda shape: fenced(shape, getattr(torch, dtype), rng)

    monkeypatch.setattr(Tensors, "allocator", allocator)
    monkeypatch.setattr(launch, "Workspace", SpoiledWorkspace)
    monkeypatch.setattr(launch, "_idle", collections.deque(maxlen=0))  # so that none is used twice
    plans.forget_plans()  # which keep their allocators
    yield FencedBackend()
    plans.forget_plans()


@pytest.fixture
def choose_target(monkeypatch):
    def choose(name):
        monkeypatch.setenv("TILEWISE_TARGET", name)
        monkeypatch.setattr(plans, "_plans", {})

    return choose
