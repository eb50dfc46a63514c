"""torch's `varlen_attn`, which has the conventions of `flash_attn_varlen_func`."""

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest

from tilewise.flash_attn import flash_attn_varlen_func


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: AuxRequest | None = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`torch.nn.attention.varlen.varlen_attn`, for n packed sequences on any device.

    Args:
        query: `(total_q, Hq, D)`.
        key, value: `(total_k, Hkv, D)`, or with `block_table` `(pages, page_size, Hkv, D)`.
        cu_seq_q, cu_seq_k: the n + 1 row offsets. `block_table` makes `cu_seq_k` unnecessary.
        max_q, max_k, num_splits: are ignored, since the kernels need none of them.
        return_aux: with `AuxRequest(lse=True)`, the result is `(out, lse)`. As in torch, `lse` is
            `(Hq, total_q)`, and +inf for a query that sees no key.
        window_size: how many keys a query sees on either side, or -1 for all; `(-1, 0)` is causal.
            It is aligned at the bottom right of each sequence.
        enable_gqa: allows Hkv to be less than Hq.
        seqused_k: `(n,)`, how many of each sequence's keys are in use.
        block_table: `(n, max_pages)`. It needs `seqused_k`, and there is no gradient.

    >>> q = k = v = torch.ones(5, 2, 8)
    >>> offsets = torch.tensor([0, 2, 5], dtype=torch.int32)
    >>> varlen_attn(q, k, v, offsets, offsets, 3, 3, window_size=(-1, 0)).shape
    torch.Size([5, 2, 8])
    """
    if not enable_gqa and query.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"query has {query.shape[-2]} heads and key has {key.shape[-2]}, "
            "which needs enable_gqa=True"
        )
    if block_table is not None:
        if seqused_k is None:
            raise ValueError("block_table needs seqused_k, the number of keys in each sequence")
        cu_seq_k = torch.nn.functional.pad(torch.as_tensor(seqused_k).cumsum(0), (1, 0))
    elif cu_seq_k is None:
        raise ValueError("cu_seq_k may be None only with block_table")
    elif seqused_k is not None:
        cu_seq_q, cu_seq_k = _skip_unused(*map(torch.as_tensor, (cu_seq_q, cu_seq_k, seqused_k)))
    return_lse = return_aux is not None and return_aux.lse
    try:
        result = flash_attn_varlen_func(
            *(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k),
            softmax_scale=scale,
            window_size=window_size,
            return_attn_probs=return_lse,
            block_table=block_table,
        )
    except ValueError as error:
        if seqused_k is not None and ("cu_seqlens_k" in str(error) or "cache_lens" in str(error)):
            error.add_note("seqused_k must be from 0 to the keys that each sequence has room for")
        raise
    return result[:2] if return_lse else result


def _skip_unused(cu_seq_q: Tensor, cu_seq_k: Tensor, used: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets in which each sequence's unused keys form one more sequence, which has no queries."""
    starts, stops = cu_seq_k[:-1], cu_seq_k[1:]
    if used.shape != starts.shape:
        raise ValueError(f"seqused_k must have shape ({len(starts)},), got {tuple(used.shape)}")
    ends = torch.stack([starts + used, stops], 1)
    return cu_seq_q.repeat_interleave(2)[1:], torch.cat([cu_seq_k[:1], ends.flatten()])
