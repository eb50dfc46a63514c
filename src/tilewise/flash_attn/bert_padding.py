"""Differentiable conversions between padded batches and the packed `varlen` form."""

from typing import Any

import torch
from torch import Tensor


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the tokens that are not padding.

    Args:
        hidden_states: `(B, S, ...)`.
        attention_mask: `(B, S)`, nonzero for a token.
        unused_mask: `(B, S)`, nonzero for a slot that is packed too but holds no token.

    Returns:
        The values `(total, ...)`, their indices among the B * S rows, `cu_seqlens`, the longest
        length, and each sequence's number of tokens without the unused slots.

    >>> unpad_input(torch.tensor([[1, 2], [3, 4]]), torch.tensor([[1, 0], [1, 1]]))[:2]
    (tensor([1, 3, 4]), tensor([0, 2, 3]))
    """
    used = kept = _flags("attention_mask", attention_mask, hidden_states)
    if unused_mask is not None:
        kept = used | _flags("unused_mask", unused_mask, hidden_states)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for rows that each hold several sequences.

    A row of `attention_mask_in_length`, `(B, S)`, lists their lengths and then zeros.

    >>> unpad_input_for_concatenated_sequences(torch.ones(1, 4), torch.tensor([[1, 2, 0, 0]]))[2]
    tensor([0, 1, 3], dtype=torch.int32)
    """
    lengths = attention_mask_in_length
    listed = _flags("attention_mask_in_length", lengths, hidden_states)
    width, totals = lengths.shape[1], lengths.sum(1, keepdim=True)
    if (lengths < 0).any() or (totals > width).any():
        raise ValueError(f"attention_mask_in_length must hold lengths that fit rows of {width}")
    kept = torch.arange(width, device=lengths.device) < totals
    return _pack(hidden_states, kept, lengths[listed])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undo `unpad_input`: `(total, ...)` becomes `(batch, seqlen, ...)`, with zeros as padding.

    >>> pad_input(torch.tensor([1, 3, 4]), torch.tensor([0, 2, 3]), 2, 2).tolist()
    [[1, 0], [3, 4]]
    """
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.view(batch, seqlen, *rows.shape[1:])


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """The rows of `input` at `indices`.

    >>> index_first_axis(torch.tensor([[1], [2]]), torch.tensor([1]))
    tensor([[2]])
    """
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`index_first_axis`, and `input` itself for a residual connection.

    >>> index_first_axis_residual(torch.tensor([1, 2]), torch.tensor([1]))
    (tensor([2]), tensor([1, 2]))
    """
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows of zeros, with `values` at `indices`.

    >>> index_put_first_axis(torch.tensor([7]), torch.tensor([1]), 3)
    tensor([0, 7, 0])
    """
    rows = values.new_zeros(first_axis_dim, *values.shape[1:])
    return rows.index_copy_(0, indices.long(), values)


def _flags(name: str, mask: Tensor, hidden_states: Tensor) -> Tensor:
    if mask.ndim != 2 or mask.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} must have the first two axes of hidden_states {tuple(hidden_states.shape)}, "
            f"got {tuple(mask.shape)}"
        )
    return mask != 0


def _pack(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    lengths = torch.nn.functional.pad(lengths, (1, 0)).int()
    longest: Any = lengths.max().item()  # `int` would stop an export
    values = index_first_axis(padded.flatten(0, 1), indices)
    return values, indices, lengths.cumsum(0, dtype=torch.int32), longest
