"""Which framework an array belongs to. No framework is imported to find out."""

import functools
import sys
from typing import Any

from tilewise.arrays.framework import Framework
from tilewise.arrays.numpy import NUMPY
from tilewise.problem.call import Array


def framework_of(x: Array) -> Framework:
    """The framework that `x` belongs to. Lists and numbers count as NumPy's."""
    # A module that another thread is still importing may not have its array type yet.
    torch: Any = sys.modules.get("torch")
    if isinstance(x, getattr(torch, "Tensor", ())):
        return _import_torch() if torch.compiler.is_dynamo_compiling() else _torch()
    if isinstance(x, getattr(sys.modules.get("jax"), "Array", ())):
        import tilewise.arrays.jax.framework

        return tilewise.arrays.jax.framework.JAX
    return NUMPY


def _import_torch() -> Framework:
    import tilewise.arrays.torch.framework

    return tilewise.arrays.torch.framework.TORCH


_torch = functools.cache(_import_torch)  # an import statement is slow; a compiler cannot use this
