"""Two functions that DINOv2 imports together with `fmha`, and without which it uses neither."""

from collections.abc import Sequence

import torch
from torch import Tensor


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The chosen rows of each `(rows, D)` source, end to end in a tensor with one axis.

    >>> index_select_cat([torch.eye(2), torch.ones(3, 1)], [torch.tensor([1]), torch.tensor([2])])
    tensor([0., 1., 1.])
    """
    chosen = (x.index_select(0, rows) for x, rows in zip(sources, indices, strict=True))
    return torch.cat([x.reshape(-1) for x in chosen])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """Add `alpha * scaling * source[i]` to `input[index[i]]`, in place, and return `input`.

    Args:
        input: `(B, M, D)`.
        index: `(n,)`.
        source: `(n, M, D)`.
        scaling: `(D,)`.

    >>> scaled_index_add(torch.zeros(2, 1, 1), torch.tensor([1]), torch.ones(1, 1, 1)).ravel()
    tensor([0., 1.])
    """
    scaled = source if scaling is None else source * scaling
    return input.index_add_(0, index, scaled.to(input.dtype), alpha=alpha)
