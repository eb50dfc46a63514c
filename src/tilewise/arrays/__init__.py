"""NumPy, torch and JAX: describe an array, allocate one, and hook into autodiff."""

import sys

from tilewise.arrays.framework import Framework
from tilewise.arrays.numpy import NUMPY
from tilewise.problem.call import Array


def framework_of(x: Array) -> Framework:
    """The framework that `x` belongs to. Lists and numbers count as NumPy's."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        import tilewise.arrays.torch

        return tilewise.arrays.torch.TORCH
    jax = sys.modules.get("jax")
    if jax is not None and isinstance(x, jax.Array):
        import tilewise.arrays.jax

        return tilewise.arrays.jax.JAX
    return NUMPY
