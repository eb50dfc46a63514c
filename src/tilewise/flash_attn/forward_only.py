"""Results that belong to an autograd graph, and raise only if a backward pass reaches them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_NAME = "tilewise::forward_only"


def forward_only(results: Sequence[Tensor], inputs: Sequence[Any]) -> Sequence[Tensor]:
    """`results`, which were computed from `inputs` with gradients off."""
    tracked = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return results
    zero = torch.ops.tilewise.forward_only(sum(x[None][:0].sum() for x in tracked), False)
    return [x + zero for x in results]


def _run(x: Tensor, backward: bool) -> Tensor:
    if backward:
        raise NotImplementedError(
            "attention over a block_table is for inference and has no gradient"
        )
    return x.clone()


# The error comes from an operator, since a compiler traces the backward pass even if it never runs.
torch.library.define(_NAME, "(Tensor x, bool backward) -> Tensor")
torch.library.impl(_NAME, "CompositeExplicitAutograd", _run)
torch.library.register_fake(_NAME, lambda x, backward: torch.empty_like(x))
torch.library.register_autograd(
    _NAME, lambda _, gradient: (torch.ops.tilewise.forward_only(gradient, True), None)
)
