"""`torch.nn.attention.flex_attention` on tilewise: change the import, and nothing else.

The records and the helpers that compute no attention are torch's own, so a `BlockMask` passes
freely between the two. No `torch.compile` is needed, and a CPU can train.
"""

import itertools
from collections.abc import Callable
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original
from torch.nn.attention.flex_attention import (
    AuxOutput,
    AuxRequest,
    BlockMask,
    FlexKernelOptions,
    and_masks,
    create_mask,
    noop_mask,
    or_masks,
)

from tilewise.api import attention
from tilewise.problem.call import within
from tilewise.requirements import require
from tilewise.rules.tile_counts import Mask
from tilewise.rules.trace import trace
from tilewise.typing import Off, On

require("torch")

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

Rule = Callable[..., Any]

_PARTIAL, _FULL = 1, 2  # the kinds of block; 0 is hidden


@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Rule | None = ...,
    block_mask: BlockMask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: Off = ..., kernel_options: FlexKernelOptions | None = ...,
    *, return_aux: None = ...,
) -> Tensor: ...  # fmt: skip
@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Rule | None = ...,
    block_mask: BlockMask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: On = ..., kernel_options: FlexKernelOptions | None = ...,
    *, return_aux: None = ...,
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Rule | None = ...,
    block_mask: BlockMask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: Off = ..., kernel_options: FlexKernelOptions | None = ...,
    *, return_aux: AuxRequest,
) -> tuple[Tensor, AuxOutput]: ...  # fmt: skip
@overload
def flex_attention(
    query: Tensor, key: Tensor, value: Tensor, score_mod: Rule | None = ...,
    block_mask: BlockMask | None = ..., scale: float | None = ..., enable_gqa: bool = ...,
    return_lse: bool = ..., kernel_options: FlexKernelOptions | None = ...,
    *, return_aux: AuxRequest | None = ...,
) -> Tensor | tuple[Tensor, Tensor | AuxOutput]: ...  # fmt: skip
def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Rule | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Attention of `(B, Hq, Sq, D)` queries over `(B, Hkv, Sk, D)` keys, as compiled by torch.

    The blocks that `block_mask` does not list are hidden, and its full blocks ignore its
    `mask_mod`. `kernel_options` only tune torch's kernels, and change nothing here.

    Returns:
        `out` of shape `(B, Hq, Sq, Dv)`, `(out, lse)`, or with `return_aux` `(out, AuxOutput)`.

    >>> q, v = torch.zeros(1, 1, 3, 8), torch.tensor([1.0, 2.0, 3.0]).view(1, 1, 3, 1)
    >>> causal = create_block_mask(lambda b, h, i, j: i >= j, None, None, 3, 3, device="cpu")
    >>> flex_attention(q, q, v, block_mask=causal).flatten()
    tensor([1.0000, 1.5000, 2.0000])
    """
    if not query.ndim == key.ndim == value.ndim == 4:
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise NotImplementedError(f"query, key and value must have 4 axes each, got {shapes}")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError(
            f"query has {query.shape[1]} heads and key has {key.shape[1]}; set enable_gqa=True"
        )
    if return_lse and return_aux is not None:
        raise ValueError("give return_aux=AuxRequest(lse=True) or return_lse, but not both")
    wanted = AuxRequest(lse=return_lse) if return_aux is None else return_aux
    results = attention(
        query,
        key,
        value,
        q_offset=0,
        scale=scale,
        mask_mod=None if block_mask is None else _as_rule(block_mask, query, key),
        score_mod=score_mod,
        return_lse=wanted.lse,
        return_max=wanted.max_scores,
    )
    if return_aux is None:
        return results
    out = results[0] if wanted.lse or wanted.max_scores else results
    lse, largest = results[1] if wanted.lse else None, results[-1] if wanted.max_scores else None
    return out, AuxOutput(lse, largest)


def create_block_mask(
    mask_mod: Rule,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    **more: Any,
) -> BlockMask:
    """The `BlockMask` that torch makes. On a CPU it visits only the blocks at the mask's edges.

    `B` or `H` is None when the rule is the same for every sequence or head.

    >>> mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 384, 384, device="cpu")
    >>> mask.full_kv_num_blocks.flatten().tolist(), mask.kv_num_blocks.flatten().tolist()
    ([0, 1, 2], [1, 1, 1])
    """
    device = device if device is not None else torch.accelerator.current_accelerator(True) or "cpu"
    if torch.compiler.is_compiling() or torch.device(device).type != "cpu" or more:
        more |= {} if separate_full_blocks else {"separate_full_blocks": False}
        arguments = mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, _compile
        return original.create_block_mask(*arguments, **more)

    sides = (BLOCK_SIZE, BLOCK_SIZE) if isinstance(BLOCK_SIZE, int) else BLOCK_SIZE
    block = within("BLOCK_SIZE", sides[0], 1), within("BLOCK_SIZE", sides[1], 1)
    lengths = within("Q_LEN", Q_LEN, 0), within("KV_LEN", KV_LEN, 0)
    heads = [1 if n is None else within(name, n, 1) for name, n in (("B", B), ("H", H))]
    mask = Mask(trace(mask_mod, None, torch.zeros(0, device=device)), lengths)
    distinct = [n if name in mask.root.inputs else 1 for name, n in zip("bh", heads, strict=True)]
    counts = [mask.count(b, h, block).pairs for b, h in itertools.product(*map(range, distinct))]
    pairs = torch.from_numpy(np.reshape(counts, (*distinct, *counts[0].shape)))
    pairs = pairs.expand(*heads, -1, -1)
    full = (pairs == block[0] * block[1]) & separate_full_blocks
    partial_lists = _as_lists((pairs > 0) & ~full)
    full_counts, full_indices = _as_lists(full) if separate_full_blocks else (None, None)
    return BlockMask.from_kv_blocks(
        *partial_lists, full_counts, full_indices, block, mask_mod, lengths
    )


def _as_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each row of blocks, how many are set, and the columns with those first."""
    return blocks.sum(-1, dtype=torch.int32), (~blocks).argsort(dim=-1, stable=True).int()


def _as_rule(block_mask: BlockMask, query: Tensor, key: Tensor) -> Rule:
    lengths = query.shape[2], key.shape[2]
    if tuple(block_mask.seq_lengths) != lengths:
        raise ValueError(
            f"block_mask was made for {block_mask.seq_lengths} queries and keys, but got "
            f"{lengths}; make a new one, or crop it with block_mask._adjust{lengths}"
        )
    (height, width), mask_mod = block_mask.BLOCK_SIZE, block_mask.mask_mod
    columns = (lengths[1] + width - 1) // width
    kinds = _listed(block_mask.kv_num_blocks, block_mask.kv_indices, columns, _PARTIAL)
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        full = _listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices, columns, _FULL)
        kinds = kinds | full
    kinds = kinds[(None,) * (4 - kinds.ndim)]
    if kinds.shape[2] * height < lengths[0]:
        raise ValueError(
            f"block_mask lists {kinds.shape[2]} rows of {height} queries, but got {lengths[0]}"
        )
    # The search for tiles sees only one block at a time in `kinds`, but can bound a row's ends.
    listed = torch.nn.functional.pad(kinds.clamp(max=1), (1, 1))  # so that no row is empty
    first, stop = listed.argmax(-1) - 1, columns + 1 - listed.flip(-1).argmax(-1)

    def visible(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
        # As in torch, a mask with fewer sequences or heads than the call repeats.
        sequence = b % kinds.shape[0] if kinds.shape[0] > 1 else 0
        head = h % kinds.shape[1] if kinds.shape[1] > 1 else 0
        row, column = (sequence, head, q_idx // height), kv_idx // width
        kind, near = kinds[(*row, column)], (column >= first[row]) & (column < stop[row])
        return near & ((kind >= _FULL) | ((kind >= _PARTIAL) & mask_mod(b, h, q_idx, kv_idx)))

    return visible


def _listed(counts: Tensor, indices: Tensor, columns: int, kind: int) -> Tensor:
    """`kind` for each block that its row lists, and 0 for the others."""
    used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    # The other entries may hold anything, so they go to a spare column.
    places = torch.where(used & (indices >= 0) & (indices < columns), indices, columns).long()
    blocks = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.int8)
    return blocks.scatter(-1, places, kind)[..., :columns]
