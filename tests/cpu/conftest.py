import numpy as np
import pytest
import torch

from tests.cpu.fence import FencedBackend, fenced
from tilewise.arrays import plans
from tilewise.arrays.torch.tensors import Tensors


@pytest.fixture
def fenced_backend(monkeypatch):
    """The CPU back end, with its inputs and all that it allocates for results fenced in."""
    rng = np.random.default_rng(0)

    def allocator(self, dtype, like):
        return lambda shape: fenced(shape, getattr(torch, dtype), rng)

    monkeypatch.setattr(Tensors, "allocator", allocator)
    plans.forget_plans()  # which keep their allocators
    yield FencedBackend()
    plans.forget_plans()


@pytest.fixture
def choose_target(monkeypatch):
    def choose(name):
        monkeypatch.setenv("TILEWISE_TARGET", name)
        monkeypatch.setattr(plans, "_plans", {})

    return choose
