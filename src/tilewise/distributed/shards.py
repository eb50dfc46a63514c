"""Which rank holds which positions of a sequence."""

from typing import Any

import torch
from torch import Tensor

from tilewise.distributed.agreement import agreement, gather, size_and_rank, uncompiled
from tilewise.problem.call import integer, within


def shard(x: Tensor, *, group: Any = None, dim: int = -2) -> Tensor:
    """This rank's rows of `x`, whose axis `dim` is the whole sequence. Nothing is sent.

    The result is a copy, so `x` can be freed. The sequence may have any length.

    >>> shard(torch.arange(5), dim=0)
    tensor([0, 1, 2, 3, 4])
    """
    dim = _axis(x, dim)
    runs = chunks(x.shape[dim], *size_and_rank(group))
    return torch.cat([x.narrow(dim, run.start, len(run)) for run in runs], dim)


@uncompiled
def unshard(x: Tensor, *, group: Any = None, dim: int = -2) -> Tensor:
    """The whole sequence, on every rank, from each rank's shard `x`.

    A gradient flows back to this rank's own rows, which is right when every rank computes the same
    loss from the result.

    >>> unshard(shard(torch.ones(2, 5, 8))).shape
    torch.Size([2, 5, 8])
    """
    with agreement(group) as summary:
        dim = _axis(x, dim)
        shape = ["S" if axis == dim else size for axis, size in enumerate(x.shape)]
        summary.shared = {"the shape of x": shape, "the dtype of x": x.dtype}
        summary.lengths = x.shape[dim], 0
    lengths = summary.all_lengths[0]
    length, (ranks, rank) = whole_length("x", lengths), size_and_rank(group)

    # An all-gather takes equal shapes only, and not every dtype.
    padded = x.new_zeros(*x.shape[:dim], max(lengths), *x.shape[dim + 1 :])
    padded.narrow(dim, 0, lengths[rank]).copy_(x.detach())
    parts = gather(padded.view(-1).view(torch.uint8), group)
    parts = [part.view(x.dtype).view(padded.shape) for part in parts]
    parts[rank] = x
    early, late = [], []
    for owner, part in enumerate(parts):
        first, second = map(len, chunks(length, ranks, owner))
        early.append(part.narrow(dim, 0, first))
        late.append(part.narrow(dim, first, second))
    return torch.cat(early + late[::-1], dim)


def positions(length: int, *, group: Any = None, device: Any = None) -> Tensor:
    """The position of each of this rank's rows in the whole sequence, for rotary embeddings.

    >>> positions(3)
    tensor([0, 1, 2])
    """
    runs = chunks(within("length", length, 0), *size_and_rank(group))
    return torch.cat([torch.arange(run.start, run.stop, device=device) for run in runs])


def chunks(length: int, ranks: int, rank: int) -> list[range]:
    """The positions of `rank`, as two runs in order.

    The sequence is cut into `2 * ranks` chunks, and a rank holds one from the start and its mirror
    image from the end. Under a causal mask an early chunk's work and a late one's then add up to
    the same on every rank.
    """
    total = 2 * ranks
    return [range(length * i // total, length * (i + 1) // total) for i in (rank, total - 1 - rank)]


def shard_length(length: int, ranks: int, rank: int) -> int:
    return sum(map(len, chunks(length, ranks, rank)))


def whole_length(name: str, lengths: list[int]) -> int:
    """The length of the sequence whose shards have these lengths."""
    length = sum(lengths)
    expected = [shard_length(length, len(lengths), rank) for rank in range(len(lengths))]
    if lengths != expected:
        raise ValueError(
            f"the ranks hold {lengths} rows of {name}, but shard splits {length} rows as {expected}"
        )
    return length


def _axis(x: Any, dim: Any) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a torch tensor, got {type(x).__name__}")
    if not -x.ndim <= (axis := integer("dim", dim)) < x.ndim:
        raise ValueError(f"dim must be an axis of x, which has shape {tuple(x.shape)}, got {axis}")
    return axis % x.ndim
