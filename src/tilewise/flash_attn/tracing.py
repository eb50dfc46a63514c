"""Whether a branch on a size would be frozen."""

import torch

from tilewise.arrays.torch.watchers import exporting


def is_recording() -> bool:
    """Whether this call becomes a program for other inputs too, with no second look at Python."""
    return exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined,no-untyped-call]
