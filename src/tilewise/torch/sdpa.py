"""Translates a call of torch's `scaled_dot_product_attention` into one of `attention`."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.backends import cuda
from torch.compiler import is_dynamo_compiling
from torch.jit import TracerWarning, is_scripting  # type: ignore[attr-defined]

import tilewise
from tilewise.arrays.torch.devices import why_unserved
from tilewise.arrays.torch.snapshots import snapshot
from tilewise.arrays.torch.watchers import (
    exporting,
    flop_counters,
    jit_tracing,
    known,
    operators_watched,
    transformed,
    watched,
)
from tilewise.problem.shapes import MAX_HEAD_SIZE
from tilewise.torch.checkpoint import enclosing_frames
from tilewise.torch.fused import (
    CONTIGUOUS,
    Order,
    Shapes,
    holds,
    is_fused,
    keeps_inputs,
    memory_order,
)

# tilewise raises these before it does any work, so torch can still answer the call or reject it.
REFUSALS = (TypeError, ValueError)
# What a compiler puts in place of a plain tensor.
TRACING_TENSORS = (FakeTensor, FunctionalTensor)
_NESTED = "tilewise does not support nested tensors"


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
        is_causal: query i sees the keys 0 to i, so the mask is aligned at the top left.
        scale: by default `1 / sqrt(D)`.
        enable_gqa: lets Hq be a multiple of Hkv.

    Returns:
        `(..., Hq, Sq, Dv)`, laid out in memory as torch's result is.

    >>> q = k = torch.zeros(3, 8)
    >>> scaled_dot_product_attention(q, k, torch.tensor([[1.0], [2.0], [3.0]]), is_causal=True).T
    tensor([[1.0000, 1.5000, 2.0000]])
    """
    if not is_scripting():  # TorchScript cannot compile tilewise, and leaves out this branch
        out = _try(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if out is not None:
            return out
    return torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _try(*arguments: Any) -> Tensor | None:
    try:
        return serve(*arguments)
    except REFUSALS:
        return None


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
    plain = type(query) is type(key) is type(value) is Tensor and not watched(())
    if not plain:
        _check_watched(query, key, value)
    elif query.is_nested or key.is_nested or value.is_nested:
        raise TypeError(_NESTED)
    if (reason := why_unserved(query)) is not None:
        raise ValueError(reason)
    q_shape, k_shape = (query.shape, key.shape) if plain else (_sizes(query), _sizes(key))
    if len(q_shape) < 3 or len(k_shape) < 3:
        if len(q_shape) < 2 or len(k_shape) < 2:
            raise ValueError("query and key must have 2 or more axes")
    elif not enable_gqa:
        differ = q_shape[-3] != k_shape[-3]
        if (differ if plain else holds(differ)) and holds(k_shape[-3] != 1):
            raise ValueError("query and key differ in their heads, and enable_gqa is off")

    # A trace by `torch.jit` must serve every later use: any lengths, with or without a gradient.
    any_use = not plain and jit_tracing()
    q_offset = 0 if is_causal and (any_use or not known(q_shape[-2] == k_shape[-2])) else None
    training = any_use or (
        torch.is_grad_enabled()
        and (
            query.requires_grad
            or key.requires_grad
            or value.requires_grad
            or getattr(attn_mask, "requires_grad", False)
        )
    )
    contiguous = plain and query.is_contiguous()
    if contiguous and attn_mask is None and not training:  # the fast path, for decoding
        out: Tensor = tilewise.attention(
            query, key, value, causal=is_causal, q_offset=q_offset, scale=scale, dropout=dropout_p
        )
        return out

    options = {"causal": is_causal, "q_offset": q_offset, "scale": scale, "dropout": dropout_p}
    if attn_mask is not None:
        options |= _mask_options(attn_mask, is_causal, q_shape[-2], k_shape[-2])
    if contiguous and not training:
        return _attend((query, key, value), CONTIGUOUS, options)
    shapes = q_shape, k_shape, value.shape if plain else _sizes(value)
    return _imitate((query, key, value), shapes, options, enable_gqa, training, contiguous)


def _imitate(
    qkv: Sequence[Tensor],
    shapes: Shapes,
    options: dict[str, Any],
    enable_gqa: bool,
    training: bool,
    contiguous: bool,
) -> Tensor:
    """Attention with the layout and the saved tensors of the kernel that torch would choose."""
    mask = options.get("mask", options.get("bias"))
    fused = is_fused(qkv, shapes, mask, options["dropout"], enable_gqa)
    order = memory_order(shapes[0], qkv[0].stride()) if fused and not contiguous else CONTIGUOUS
    if training:
        out = _train(qkv, order, options, fused and keeps_inputs(qkv[0], shapes, mask))
    else:
        out = _attend(qkv, order, options)
    return out if order == CONTIGUOUS else _editable(out)


def _train(qkv: Sequence[Tensor], order: Order, options: dict[str, Any], kept: bool) -> Tensor:
    """Copy each tensor that torch would not save for backward, as a program may overwrite it.

    torch never saves a boolean mask. `kept` says whether it saves the other inputs and the result.
    """
    # A program that needs a second derivative asks for the math kernel in this way.
    if not (is_dynamo_compiling() or cuda.flash_sdp_enabled()) and cuda.math_sdp_enabled():  # type: ignore[no-untyped-call]
        raise ValueError("sdpa_kernel has turned flash attention off")
    if "mask" in options:
        options["mask"] = snapshot(options["mask"])
    if kept:
        return _attend(qkv, order, options)
    if "bias" in options:
        options["bias"] = snapshot(options["bias"])
    return snapshot(_attend([snapshot(x) for x in qkv], order, options))


def _attend(qkv: Sequence[Tensor], order: Order, options: dict[str, Any]) -> Tensor:
    """Callers `view` the result, so it must lie in memory as torch's does."""
    q, k, v = qkv
    if order.rows_outside_heads:
        rows_first = q.transpose(-3, -2), k.transpose(-3, -2), v.transpose(-3, -2)
        out: Tensor = tilewise.attention(*rows_first, layout="bshd", **options)
    else:
        out = tilewise.attention(q, k, v, **options)
    if order.batch:
        out = out.movedim(0, order.batch).clone(memory_format=torch.contiguous_format)
        out = out.movedim(order.batch, 0)
    return torch.transpose(out, -3, -2) if order.rows_outside_heads else out


def _editable(view: Tensor) -> Tensor:
    """A view made under `no_grad` could not be edited in place once gradients are on again."""
    if jit_tracing() or exporting():  # the program may run in either mode
        return view.clone()
    recorded = torch.is_grad_enabled() or operators_watched() or transformed()
    return view if recorded else view.detach()


def _check_watched(*qkv: Any) -> None:
    """Refuse what only torch can do under a compiler, a mode or a subclass."""
    for x in qkv:
        _check_type(x)
        if x.is_nested:
            raise TypeError(_NESTED)
    _check_sizes(*[_sizes(x) for x in qkv])
    # A checkpoint may replay a call outside the counter, or inside it, and needs the same kernel.
    if flop_counters() and not enclosing_frames():
        raise ValueError("a FlopCounterMode is counting torch's operations")


def _check_type(x: Any) -> None:
    """A subclass with handlers of its own, such as `DTensor`, knows only torch's operators."""
    kind = type(x)
    if kind is Tensor or kind is torch.nn.Parameter or kind in TRACING_TENSORS:
        return
    if (
        not isinstance(x, Tensor)
        or is_dynamo_compiling()
        or torch.overrides.has_torch_function_unary(x)
        or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    ):
        raise TypeError(f"tilewise does not support {kind.__name__}")


def _sizes(x: Tensor) -> Sequence[int]:
    if not jit_tracing():
        return x.shape
    # Under `torch.jit.trace` a size is a tensor. The decisions made from it suit every length.
    with warnings.catch_warnings(action="ignore", category=TracerWarning):
        return [int(size) for size in x.shape]


def _check_sizes(*shapes: Sequence[int]) -> None:
    """Refuse shapes that only torch takes. In a compiled graph the operator's check is too late."""
    q_heads, k_heads, v_heads = (shape[-3] if len(shape) > 2 else 1 for shape in shapes)
    if holds(k_heads != v_heads) or holds(k_heads > q_heads) or holds(k_heads == 0):
        raise ValueError("key and value must have the same heads, and no more than query")
    for shape in shapes:
        if len(shape) < 2 or holds(shape[-1] == 0) or holds(shape[-1] > MAX_HEAD_SIZE):
            raise ValueError(f"the head sizes must be from 1 to {MAX_HEAD_SIZE}")


def _mask_options(attn_mask: Tensor, is_causal: bool, q_len: int, k_len: int) -> dict[str, Any]:
    if type(attn_mask) is not Tensor and type(attn_mask) is not torch.nn.Parameter:
        # Imported only here, because it loads torch's compiler.
        from torch.nn.attention.bias import CausalBias, CausalVariant

        if isinstance(attn_mask, CausalBias):
            if (
                is_causal
                or holds(attn_mask.seq_len_q != q_len)
                or holds(attn_mask.seq_len_kv != k_len)
            ):
                raise ValueError("a CausalBias must have the call's lengths, and no is_causal")
            upper_left = attn_mask.variant == CausalVariant.UPPER_LEFT
            return {"causal": True, "q_offset": 0 if upper_left else None}
        _check_type(attn_mask)
    if attn_mask.dtype is torch.bool:
        return {"mask": attn_mask}
    # torch's autocast rounds the mask too, which can turn the lowest float32 into -inf.
    device = "cuda" if attn_mask.is_cuda else "cpu"
    if torch.is_autocast_enabled(device) and attn_mask.dtype is torch.float32:
        attn_mask = attn_mask.to(torch.get_autocast_dtype(device))
    return {"bias": attn_mask}
