"""`memory_efficient_attention`, as a translation of its arguments."""

from typing import Any

import torch
from torch import Tensor

from tilewise import attention, cached_attention, varlen_attention
from tilewise.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    BandMask,
    BlockDiagonalMask,
    BlockDiagonalPaddedKeysMask,
    LowerTriangularMaskWithTensorBias,
)


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attention with the arguments of xformers. The result has the axes of `query`.

    Args:
        query: `(B, Sq, H, D)`, `(B, Sq, D)` for one head, or `(B, Sq, G, H, D)` for G groups.
        key, value: the same with Sk rows. In groups, they may be expanded along H.
        attn_bias: a mask from `attn_bias`, or a tensor that is added to the scores. The tensor is
            `(B, H, Sq, Sk)`, `(B, Sq, Sk)` or `(B, G, H, Sq, Sk)`, to match `query`.
        p: the probability of dropping a weight.
        op: is ignored, since it chooses among xformers' own kernels.

    >>> from tilewise.xformers.ops import LowerTriangularMask
    >>> q = k = torch.zeros(1, 3, 8)
    >>> v = torch.tensor([[[1.0], [3.0], [5.0]]])
    >>> memory_efficient_attention(q, k, v, LowerTriangularMask()).ravel()
    tensor([1., 2., 3.])
    """
    _check_shapes(query, key, value)
    q, k, v = map(_as_heads, (query, *_one_per_group(key, value)))
    options: dict[str, Any] = {"scale": scale, "dropout": p}
    if isinstance(attn_bias, BandMask):
        options |= {"window": attn_bias.window, "q_offset": attn_bias.q_offset}
    elif attn_bias is not None and not isinstance(attn_bias, Tensor):
        raise TypeError(
            "attn_bias must be a tensor or a mask from tilewise.xformers.ops.fmha.attn_bias, "
            f"got {type(attn_bias).__module__}.{type(attn_bias).__name__}"
        )

    if isinstance(attn_bias, BlockDiagonalMask | BlockDiagonalPaddedKeysMask):
        attn_bias.q_seqinfo.check("query", q)
        attn_bias.k_seqinfo.check("key", k)
        out: Tensor = _packed(q[0], k[0], v[0], attn_bias, options)[None]
    else:
        causal_bias = isinstance(attn_bias, LowerTriangularMaskWithTensorBias)
        bias = attn_bias._bias if causal_bias else attn_bias  # type: ignore[union-attr]
        if isinstance(bias, Tensor):
            options["bias"] = _bias_by_head(bias, query, key)
        out = attention(q, k, v, layout="bshd", **options)
    return out.reshape(*query.shape[:-1], value.shape[-1]).to(output_dtype or out.dtype)


def memory_efficient_attention_forward(*args: Any, **kwargs: Any) -> Tensor:
    """`memory_efficient_attention` for inference: the result has no gradient.

    >>> x = torch.ones(1, 3, 2, 8, requires_grad=True)
    >>> memory_efficient_attention_forward(x, x, x).requires_grad
    False
    """
    with torch.no_grad():
        return memory_efficient_attention(*args, **kwargs)


def _packed(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: BlockDiagonalMask | BlockDiagonalPaddedKeysMask,
    options: dict[str, Any],
) -> Any:
    offsets = mask.q_seqinfo.seqstart
    if isinstance(mask, BlockDiagonalMask):
        return varlen_attention(q, k, v, offsets, mask.k_seqinfo.seqstart, **options)
    if options["dropout"]:
        raise ValueError(f"padded keys are for inference, so p must be 0, got {options['dropout']}")
    lengths = mask.k_seqinfo.seqlen
    k, v = (x.reshape(len(lengths), -1, *x.shape[1:]) for x in (k, v))
    options = {"window": mask.window, "scale": options["scale"], "cu_seqlens_q": offsets}
    return cached_attention(q, k, v, lengths, causal=False, layout="bshd", **options)


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    """tilewise would broadcast other shapes, or read their axes in another way."""
    shapes = query.shape, key.shape, value.shape
    if not 3 <= query.ndim == key.ndim == value.ndim <= 5 or any(
        shape[0] != query.shape[0] or shape[2:-1] != query.shape[2:-1] for shape in shapes
    ):
        raise ValueError(
            "query, key and value must have 3, 4 or 5 axes, with the same batch size and heads, "
            f"got the shapes {', '.join(str(tuple(shape)) for shape in shapes)}"
        )


def _one_per_group(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Undoes the `expand` with which xformers spells grouped heads, so that nothing is copied.

    Training keeps the heads apart, or the first of each group would get the whole group's gradient.
    """
    trains = torch.is_grad_enabled() and (key.requires_grad or value.requires_grad)
    if key.ndim == 5 and key.stride(3) == value.stride(3) == 0 and not trains:
        return key[:, :, :, :1], value[:, :, :, :1]
    return key, value


def _as_heads(x: Tensor) -> Tensor:
    """`(B, S, heads, D)`."""
    return x.unsqueeze(2) if x.ndim == 3 else x.flatten(2, -2)


def _bias_by_head(bias: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """A bias that broadcasts to `(B, heads, Sq, Sk)`."""
    if bias.ndim != query.ndim:
        shape = query.shape[0], *query.shape[2:-1], query.shape[1], key.shape[1]
        raise ValueError(f"attn_bias must have the shape {shape}, got {tuple(bias.shape)}")
    if bias.ndim == 5:
        return bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    return bias.unsqueeze(1) if bias.ndim == 3 else bias
