"""The arguments of torch's `scaled_dot_product_attention`, in tilewise's terms."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

import tilewise
from tilewise.problem.shapes import MAX_HEAD_SIZE

# tilewise raises these before it does any work, so torch can still answer the call or reject it.
REFUSALS = (TypeError, ValueError)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, computed by tilewise.

    A call that tilewise cannot serve, such as one on another device, goes on to torch.

    Args:
        query: `(..., Hq, Sq, D)`.
        key: `(..., Hkv, Sk, D)`.
        value: `(..., Hkv, Sk, Dv)`.
        attn_mask: broadcasts to `(..., Hq, Sq, Sk)`; booleans (True is visible), floats to add
            to the scores, or a `CausalBias`.
        dropout_p: the probability of dropping a weight.
        is_causal: query i sees the keys up to i, so the first query stands on the first key.
        scale: by default `1 / sqrt(D)`.
        enable_gqa: lets Hq be a multiple of Hkv.

    Returns:
        `(..., Hq, Sq, Dv)`, laid out in memory as torch's result is.

    >>> q = k = torch.zeros(3, 8)
    >>> scaled_dot_product_attention(q, k, torch.tensor([[1.0], [2.0], [3.0]]), is_causal=True).T
    tensor([[1.0000, 1.5000, 2.0000]])
    """
    try:
        return serve(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    except REFUSALS:
        pass
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def serve(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The result from tilewise, or one of `REFUSALS`."""
    if type(query) is not Tensor or type(key) is not Tensor or type(value) is not Tensor:
        _check_types(query, key, value)
    if query.is_nested or key.is_nested or value.is_nested:
        raise TypeError("tilewise takes no nested tensors")
    if not (query.is_cpu or query.is_cuda):
        raise ValueError(f"tilewise has no back end for {query.device}")
    q_shape, k_shape = query.shape, key.shape
    if (axes := min(len(q_shape), len(k_shape))) < 2:
        raise ValueError("query and key must have 2 or more axes")
    if is_dynamo_compiling():
        _check_sizes(query, key, value)
    broadcast = not enable_gqa and axes > 2 and k_shape[-3] != q_shape[-3]
    if broadcast and k_shape[-3] != 1:
        raise ValueError("query and key differ in their heads, and enable_gqa is off")

    options: dict[str, Any] = {"scale": scale, "dropout": dropout_p, "causal": is_causal}
    if is_causal and q_shape[-2] != k_shape[-2]:
        options["q_offset"] = 0
    if attn_mask is not None:
        options |= _mask_options(attn_mask, is_causal, q_shape[-2], k_shape[-2])

    # Callers `view` the result, so it must lie in memory as torch's does: in the query's order
    # where the fused kernels apply, and otherwise contiguous.
    steps = None
    if not (query.is_contiguous() or broadcast) and _fusable(query, key, value, options):
        steps = query.stride()
    if steps and 0 < steps[1] < steps[2]:
        rows_first = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        out: Tensor = tilewise.attention(*rows_first, layout="bshd", **options).transpose(1, 2)
    else:
        out = tilewise.attention(query, key, value, **options)
    if steps and q_shape[0] > 1 and 0 < steps[0] < max(steps):  # the batch is not outermost
        return torch.empty_like(query, dtype=out.dtype).copy_(out)
    return out


def _check_types(*tensors: Any) -> None:
    for x in tensors:
        if not isinstance(x, Tensor) or is_traceable_wrapper_subclass(x):  # a DTensor, say
            raise TypeError(f"tilewise takes no {type(x).__name__}")


def _check_sizes(*qkv: Tensor) -> None:
    """What only torch takes. The operator refuses it too, but that would end a compilation."""
    q_heads, k_heads, v_heads = (x.shape[-3] if x.ndim > 2 else 1 for x in qkv)
    if k_heads != v_heads or not 0 < k_heads <= q_heads:
        raise ValueError("key and value must have the same heads, and no more than query")
    if not all(0 < x.shape[-1] <= MAX_HEAD_SIZE for x in qkv):
        raise ValueError(f"the head sizes must be from 1 to {MAX_HEAD_SIZE}")


def _fusable(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> bool:
    mask = options.get("mask", options.get("bias"))
    odd_mask = mask is not None and (mask.ndim == 3 or mask.requires_grad)
    return (
        query.ndim == key.ndim == 4
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and query.stride(3) == key.stride(3) == value.stride(3) == 1
        and not (query.is_cpu and (options["dropout"] or odd_mask))
    )


def _mask_options(attn_mask: Tensor, is_causal: bool, q_len: int, k_len: int) -> dict[str, Any]:
    if type(attn_mask) is not Tensor:
        # Here, because this import loads torch's compiler.
        from torch.nn.attention.bias import CausalBias, CausalVariant

        if isinstance(attn_mask, CausalBias):
            if is_causal or (attn_mask.seq_len_q, attn_mask.seq_len_kv) != (q_len, k_len):
                raise ValueError("a CausalBias must have the call's lengths, and no is_causal")
            upper_left = attn_mask.variant == CausalVariant.UPPER_LEFT
            return {"causal": True, "q_offset": 0 if upper_left else None}
        _check_types(attn_mask)
    return {"mask" if attn_mask.dtype is torch.bool else "bias": attn_mask}
