import pytest
import torch

from tests.behaviour.backend import Backend


@pytest.fixture
def triton_backend():
    return Backend("triton", "cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def gpu(triton_backend):
    if triton_backend.interpreted:
        pytest.skip("needs a GPU")
    return triton_backend
