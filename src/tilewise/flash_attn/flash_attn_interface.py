"""The seven attention functions of `flash_attn`, each a translation of its arguments."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewise import attention, cached_attention, varlen_attention
from tilewise.flash_attn.forward_only import forward_only
from tilewise.flash_attn.layers.rotary import apply_rotary_emb
from tilewise.flash_attn.tracing import is_recording

Sides = tuple[int, int]
# A tensor, or a tuple if a flag asks for more. With `Any` for the tuple, an editor completes a
# tensor's methods and still lets a caller unpack, without overloads of seven long signatures.
Result = Tensor | Any


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Attention over a batch. Causal masks and windows are aligned at the bottom right.

    Args:
        q: `(B, Sq, Hq, D)`.
        k, v: `(B, Sk, Hkv, D)`.
        window_size: how many keys a query sees on either side of its own; -1 for all.
        softcap: off unless positive.
        alibi_slopes: `(Hq,)` or `(B, Hq)`.
        deterministic: is ignored, since the gradients are always repeatable.
        return_attn_probs: return `(out, lse, third)`. `lse` is `(B, Hq, Sq)`, and +inf for a row
            that sees no key. `third` is an empty tensor, or None with dropout.

    >>> q = k = v = torch.ones(1, 5, 2, 8)
    >>> flash_attn_func(q, k, v, causal=True).shape
    torch.Size([1, 5, 2, 8])
    """
    _check_axes(4, q=q, k=k, v=v)
    if not q.shape[0] == k.shape[0] == v.shape[0]:
        raise ValueError(f"q, k and v must have one batch size, got {len(q)}, {len(k)}, {len(v)}")
    q, options = _scores(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"dropout": _number(dropout_p), "return_lse": return_attn_probs}
    result = attention(q, k, v, layout="bshd", **options)
    return _with_probabilities(result, dropout_p) if return_attn_probs else result


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` with k and v as one `(B, Sk, 2, Hkv, D)`.

    >>> flash_attn_kvpacked_func(torch.ones(1, 3, 2, 8), torch.ones(1, 5, 2, 1, 8)).shape
    torch.Size([1, 3, 2, 8])
    """
    k, v = _unpack("kv", kv, 5)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *tail, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_func` with q, k and v as one `(B, S, 3, H, D)`.

    >>> flash_attn_qkvpacked_func(torch.ones(1, 5, 3, 2, 8)).shape
    torch.Size([1, 5, 2, 8])
    """
    q, k, v = _unpack("qkv", qkv, 5)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *tail, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """`flash_attn_func` for B sequences that are packed end to end.

    Args:
        q: `(total_q, Hq, D)`. The LSE is `(Hq, total_q)`.
        k, v: `(total_k, Hkv, D)`, or with `block_table` `(pages, page_size, Hkv, D)`.
        cu_seqlens_q, cu_seqlens_k: the B + 1 row offsets.
        max_seqlen_q, max_seqlen_k: are ignored.
        block_table: `(B, max_pages)`. It is for inference: no dropout, and a backward pass raises.

    >>> q = k = v = torch.ones(5, 2, 8)
    >>> offsets = torch.tensor([0, 2, 5], dtype=torch.int32)
    >>> flash_attn_varlen_func(q, k, v, offsets, offsets, 3, 3).shape
    torch.Size([5, 2, 8])
    """
    _check_axes(3, q=q)
    q, options = _scores(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["return_lse"] = return_attn_probs
    if block_table is None:
        _check_axes(3, k=k, v=v)
        options["dropout"] = _number(dropout_p)
        result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    else:
        cu_seqlens_q, cu_seqlens_k = map(torch.as_tensor, (cu_seqlens_q, cu_seqlens_k))
        if dropout_p:
            raise ValueError(f"with block_table, dropout_p must be 0, got {dropout_p}")
        if cu_seqlens_k.shape != cu_seqlens_q.shape:
            raise ValueError(
                f"cu_seqlens_k must have the {len(cu_seqlens_q)} entries of cu_seqlens_q, "
                f"got {len(cu_seqlens_k)}"
            )
        options |= {"block_table": block_table, "cu_seqlens_q": cu_seqlens_q, "layout": "bshd"}
        with torch.set_grad_enabled(False):
            result = cached_attention(q, k, v, cu_seqlens_k.diff(), **options)
        results = forward_only(result if return_attn_probs else [result], (q, k, v, alibi_slopes))
        result = results if return_attn_probs else results[0]
    return _with_probabilities(result, dropout_p) if return_attn_probs else result


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` with k and v as one `(total_k, 2, Hkv, D)`.

    >>> q, kv, offsets = torch.ones(5, 2, 8), torch.ones(5, 2, 1, 8), torch.tensor([0, 2, 5])
    >>> flash_attn_varlen_kvpacked_func(q, kv, offsets, offsets, 3, 3).shape
    torch.Size([5, 2, 8])
    """
    k, v = _unpack("kv", kv, 4)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *tail, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """`flash_attn_varlen_func` with q, k and v as one `(total, 3, H, D)`.

    >>> flash_attn_varlen_qkvpacked_func(torch.ones(5, 3, 2, 8), torch.tensor([0, 2, 5]), 3).shape
    torch.Size([5, 2, 8])
    """
    q, k, v = _unpack("qkv", qkv, 4)
    tail = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *tail, return_attn_probs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | Tensor | None = None,
    causal: bool = False,
    window_size: Sides = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Result:
    """Append `k` and `v` to a cache in place, then attend to it. There is no gradient.

    Args:
        q: `(B, Sq, Hq, D)`.
        k_cache, v_cache: `(rows, capacity, Hkv, D)`, or with `block_table` `(pages, page_size,
            Hkv, D)`.
        k, v: `(B, S_new, Hkv, D)`.
        rotary_cos, rotary_sin: `(positions, R / 2)`. They rotate `k` and q, whose first tokens
            are at `cache_seqlens`. Without `causal` or a window, every query has that position.
        cache_seqlens: the slots already filled, left padding included; by default all of them.
        cache_batch_idx: `(B,)`, each sequence's row of the cache; by default the first B rows.
        cache_leftpad: `(B,)`, the slots of padding at the start of each sequence.
        block_table: `(B, max_pages)`.
        num_splits: is ignored, since the kernels choose how to split the keys.
        return_softmax_lse: return `(out, lse)`.

    The other arguments are those of `flash_attn_func` and `apply_rotary_emb`.

    >>> k_cache, v_cache = torch.zeros(2, 1, 16, 1, 8)
    >>> q, k, v = torch.zeros(1, 1, 1, 8), torch.ones(1, 1, 1, 8), torch.ones(1, 1, 1, 8)
    >>> flash_attn_with_kvcache(q, k_cache, v_cache, k, v, cache_seqlens=3)[0, 0, 0, 0]
    tensor(0.2500)
    """
    _check_axes(4, q=q, k_cache=k_cache, v_cache=v_cache)
    q, options = _scores(q, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if cache_batch_idx is not None:
        block_table = _rows_as_pages(cache_batch_idx, block_table, q)
    elif block_table is None and (
        is_recording() or not q.shape[0] == k_cache.shape[0] == v_cache.shape[0]
    ):
        k_cache, v_cache = _first_rows("k_cache", k_cache, q), _first_rows("v_cache", v_cache, q)
    if cache_seqlens is None:
        if k is not None:
            raise ValueError("k and v need cache_seqlens, which says where they go")
        pages = 1 if block_table is None else torch.as_tensor(block_table).shape[-1]
        cache_seqlens = pages * k_cache.shape[1]
    if rotary_cos is not None or rotary_sin is not None:
        if rotary_cos is None or rotary_sin is None or k is None:
            raise ValueError("rotary_cos and rotary_sin need each other, and new k and v")
        rotary = rotary_cos, rotary_sin, rotary_interleaved, False, cache_seqlens
        k = apply_rotary_emb(k, *rotary)
        if causal or options["window"] != (None, None):
            q = apply_rotary_emb(q, *rotary)
        else:  # as heads of one token, the queries share its position
            q = apply_rotary_emb(q.flatten(1, 2)[:, None], *rotary).reshape(q.shape)
    try:
        with torch.set_grad_enabled(False):  # half the cost of `no_grad`
            result = cached_attention(
                q,
                k_cache,
                v_cache,
                cache_seqlens,
                k_new=k,
                v_new=v,
                block_table=block_table,
                k_range=None if cache_leftpad is None else (cache_leftpad, None),
                layout="bshd",
                return_lse=return_softmax_lse,
                # Servers pad a batch with sequences that all append to one spare page.
                check_slots=cache_batch_idx is not None,
                **options,
            )
    except (TypeError, ValueError) as error:
        if cache_batch_idx is not None and "block_table" in str(error):
            error.add_note("block_table is cache_batch_idx here, with a row of the cache as a page")
        if "k_range" in str(error):
            error.add_note("k_range is cache_leftpad here")
        raise
    return (result[0], _heads_first(result[1])) if return_softmax_lse else result


def _scores(
    q: Tensor, scale: Any, causal: Any, window_size: Any, softcap: Any, slopes: Any
) -> tuple[Tensor, dict[str, Any]]:
    """Translate the options that all the functions share. Also returns q, perhaps scaled."""
    if isinstance(scale, Tensor) and scale.numel() == 1:
        learned = scale.requires_grad and torch.is_grad_enabled()
        if learned or torch.compiler.is_compiling() or is_recording():
            q, scale = q * scale.reshape(()).to(q.device), 1.0  # a float would not be traced
    scale, softcap = _number(scale), _number(softcap)
    try:
        left, right = window_size
        window = None if left < 0 else left, None if right < 0 else right
    except (TypeError, ValueError):
        raise TypeError(f"window_size must be a pair of ints, got {window_size!r}") from None
    if isinstance(softcap, (float, int, Real)) and softcap <= 0:
        softcap = None
    return q, {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": slopes,
    }


def _number(x: Any) -> Any:
    """flash_attn takes a tensor of one element wherever it takes a number."""
    return x.item() if isinstance(x, Tensor) and x.numel() == 1 else x


def _check_axes(count: int, **tensors: Tensor) -> None:
    """tilewise also takes fewer or more axes, and would give them another meaning."""
    for name, x in tensors.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch tensor, got {type(x).__name__}")
        if x.ndim != count:
            raise ValueError(f"{name} must have {count} axes, got shape {tuple(x.shape)}")


def _unpack(name: str, packed: Tensor, axes: int) -> tuple[Tensor, ...]:
    """A view for each letter of `name`."""
    _check_axes(axes, **{name: packed})
    if packed.shape[-3] != len(name):
        raise ValueError(f"{name} must be (..., {len(name)}, H, D), got {tuple(packed.shape)}")
    return packed.unbind(-3)


def _rows_as_pages(cache_batch_idx: Tensor, block_table: Tensor | None, q: Tensor) -> Tensor:
    """The block table in which each sequence has one page: its whole row of the cache."""
    if block_table is not None:
        raise ValueError("give cache_batch_idx or block_table, not both")
    rows = torch.as_tensor(cache_batch_idx)
    if rows.shape != (q.shape[0],):
        raise ValueError(f"cache_batch_idx must have shape ({len(q)},), got {tuple(rows.shape)}")
    return rows.unsqueeze(1)


def _first_rows(name: str, cache: Tensor, q: Tensor) -> Tensor:
    if cache.shape[0] < q.shape[0]:
        raise ValueError(f"{name} must have a row for each of {len(q)} sequences, got {len(cache)}")
    return cache[: q.shape[0]]


def _heads_first(lse: Tensor) -> Tensor:
    """The LSE in flash_attn's form, where +inf marks a row that sees nothing."""
    return lse.nan_to_num(math.nan, math.inf, math.inf).mT.contiguous()


def _with_probabilities(result: Sequence[Tensor], dropout_p: float) -> tuple[Any, ...]:
    out, lse = result
    return out, _heads_first(lse), None if dropout_p else out.new_empty(0)
