import numpy as np
import pytest
import torch

from tests.cpu.fence import FencedBackend, fenced
from tilewise.arrays.torch import TORCH


@pytest.fixture
def fenced_backend(monkeypatch):
    """The CPU back end, with its inputs and all that it allocates for results fenced in."""
    rng = np.random.default_rng(0)

    def empty(shape, dtype, like):
        return fenced(shape, getattr(torch, dtype), rng)

    monkeypatch.setattr(TORCH, "empty", empty)
    return FencedBackend()
