"""Which framework an array belongs to. No framework is imported to find out."""

import sys

from tilewise.arrays.framework import Framework
from tilewise.arrays.numpy import NUMPY
from tilewise.problem.call import Array


def framework_of(x: Array) -> Framework:
    """The framework that `x` belongs to. Lists and numbers count as NumPy's."""
    # A module that another thread is still importing may not have its array type yet.
    if isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ())):
        import tilewise.arrays.torch.framework

        return tilewise.arrays.torch.framework.TORCH
    if isinstance(x, getattr(sys.modules.get("jax"), "Array", ())):
        import tilewise.arrays.jax.framework

        return tilewise.arrays.jax.framework.JAX
    return NUMPY
