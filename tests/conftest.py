import gc

import numpy as np
import pytest
import torch

from tests.behaviour.backend import Backend
from tests.gpu import interpreter

if torch.cuda.is_available():
    from tilewise.gpu import hopper

    hopper.LEAST_WORK = 0  # so that the tests' small calls reach the Hopper kernels too
else:
    interpreter.install()  # Triton reads its mode when a kernel is defined, so this comes first


def pytest_collection_finish():
    """Spare the garbage collector the million objects of the imports, and let it run less often."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def seeded():
    """A test draws the same numbers whichever tests have run before it."""
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.fixture(params=["cpu", "triton", "composite"])
def backend(request):
    """Each back end in turn. Triton runs on the GPU, or in its interpreter where there is none."""
    on_gpu = request.param == "triton" and torch.cuda.is_available()
    return Backend(request.param, "cuda" if on_gpu else "cpu")
