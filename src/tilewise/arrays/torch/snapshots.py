"""Private copies for a backward pass, of tensors that their owner may change before it runs."""

import torch
from torch import Tensor

from tilewise.arrays.torch.operators import LIBRARY
from tilewise.arrays.torch.watchers import exporting, jit_tracing, watched

# A compiler may drop a `clone`, or delay it until the backward pass. It must run an operator.
LIBRARY.define("snapshot(Tensor x) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
SNAPSHOT = torch.ops.tilewise.snapshot.default


def snapshot(x: Tensor) -> Tensor:
    """A differentiable copy of `x`. A broadcast axis takes no memory in the copy either."""
    # A saved program uses a plain `clone`, since its inputs may have other strides when it runs.
    if jit_tracing() or exporting():
        return x.clone()
    if watched((x,)):
        copy: Tensor = SNAPSHOT(x)
        return copy
    return x.clone() if x.requires_grad else _copy(x)


def distinct(x: Tensor) -> Tensor:
    """`x` with size 1 along each axis that it is broadcast along."""
    return x[tuple(slice(None if stride else 1) for stride in _known_strides(x))]


def _known_strides(x: Tensor) -> list[int]:
    return [stride if type(stride) is int else 1 for stride in x.stride()]  # a 0 is never symbolic


def _copy(x: Tensor) -> Tensor:
    return x.clone() if all(_known_strides(x)) else distinct(x).clone().expand(x.shape)


LIBRARY.impl(SNAPSHOT, _copy, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake(SNAPSHOT, _copy, lib=LIBRARY)
torch.library.register_vmap(SNAPSHOT, lambda _, dims, x: (SNAPSHOT(x), dims[0]), lib=LIBRARY)
