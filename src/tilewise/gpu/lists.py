"""`key_indices` as the kernels take it: sorted for each query, and for dk and dv, by entry."""

import math

import torch

from tilewise.gpu.geometry import as_argument
from tilewise.gpu.kernels.arguments import Lists, Uses
from tilewise.problem import selection
from tilewise.problem.shapes import MAX_LENGTH, Problem, Strides

MAX_ROWS = 2**24  # of a KV head; in int32, a tile for each, or a row for each key of a tile


def sorted_lists(problem: Problem, key_indices: torch.Tensor) -> Lists:
    block, length = selection.block_size(problem), key_indices.shape[-1]
    if length * block > MAX_LENGTH or problem.q_len * problem.group > MAX_ROWS:
        raise ValueError(
            f"on a GPU, key_indices may list 2**30 keys for each of 2**24 rows of a KV head; got "
            f"{length * block} for each of {problem.q_len * problem.group}"
        )
    blocks, entries = selection.entry_count(problem.k_len, block), key_indices
    if entries.dtype not in (torch.int32, torch.int64):
        entries = entries.long()
    if key_indices.dtype == torch.uint64:  # a huge entry has wrapped round to a negative one
        entries = torch.where(entries < 0, blocks, entries)
    entries = entries.clamp(-1, blocks).int().contiguous().sort(-1).values
    entries[..., :-1].masked_fill_(~selection.counts(entries[..., :-1], entries[..., 1:]), -1)
    strides = _strides(problem, entries)
    return Lists(entries, strides, length, block, blocks, max(problem.heads_per_list, 1))


def uses_by_entry(problem: Problem, lists: Lists) -> Uses:
    """The sort is stable, so each key's gradient sums over the queries in their order."""
    entries = lists.entries[(None,) * max(3 - lists.entries.ndim, 0)]
    *batch, heads, _, length = entries.shape
    owners = heads if problem.shares_lists else problem.kv_heads
    size = heads // max(owners, 1) * problem.q_len * length
    entries = entries.expand(*batch, heads, problem.q_len, length).reshape(*batch, owners, 1, size)
    entries, places = entries.contiguous().sort(dim=-1, stable=True)

    wanted = torch.arange(lists.blocks + 1, dtype=torch.int32, device=entries.device)
    starts = torch.searchsorted(entries, wanted.repeat(*batch, owners, 1, 1))
    earlier = torch.arange(math.prod(batch) * owners, device=entries.device) * size
    starts += earlier.view(*batch, owners, 1, 1)
    return Uses(entries, places, starts, _strides(problem, starts))


def _strides(problem: Problem, x: torch.Tensor) -> Strides:
    return as_argument(problem.strides("key_indices", x.shape, x.stride()))
