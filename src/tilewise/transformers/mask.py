"""The mask that a model hands to its layers: a tensor that is only built if something reads it.

Some models accept any `attn_implementation` and keep their own attention, and others edit the
mask on its way. Both find eager's additive mask, while tilewise's layers read its structure.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from tilewise.transformers.structure import Request, Structure, structure_of

# These take any mask for booleans, so an additive one would hide just the keys that it should show.
_NEED_BOOLEANS = {"nemotron_asr_streaming_encoder"}
_CROSSING = ("is_encoder_decoder", "is_decoder", "add_cross_attention")


class Contents:
    """The two forms of a mask, each made on first use. Aliases of the mask share them."""

    def __init__(self, request: Request, dtype: torch.dtype) -> None:
        self.request, self.dtype = request, dtype
        self.untouched = True  # whoever gets the values may write to them

    @cached_property
    def structure(self) -> Structure:
        return structure_of(self.request)

    @cached_property
    def values(self) -> Tensor:
        self.untouched = False
        return self.request.evaluate(eager_mask, dtype=self.dtype)


class LazyMask(Tensor):
    """`(B, 1, Sq, Sk)` in the model's dtype, without storage."""

    contents: Contents
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, contents: Contents) -> Self:
        request = contents.request
        shape = request.batch_size, 1, request.q_length, request.kv_length
        mask = cls._make_wrapper_subclass(cls, shape, dtype=contents.dtype, device=request.device)
        mask.contents = contents
        return mask

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if operator is torch.ops.aten.detach.default and hasattr(args[0], "contents"):
            return cls.of(args[0].contents)  # activation checkpointing does this to every input
        args, kwargs = tree_map_only(cls, lambda mask: mask.dense, (args, kwargs or {}))
        return operator(*args, **kwargs)

    @cached_property
    def dense(self) -> Tensor:
        return self.contents.values

    # These go around the operators.

    def tolist(self) -> Any:
        return self.dense.tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dense.numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dense.__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    # With these two, a compiled function that is handed the mask takes its values as the input.

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["dense"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], _: None, shape: Any, strides: Any) -> Tensor:
        dense = inner["dense"]
        mask = LazyMask._make_wrapper_subclass(
            LazyMask, shape, strides, dtype=dense.dtype, device=dense.device
        )
        mask.dense = dense
        return mask

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype})"


def build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    use_vmap: bool = False,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    unpadded: bool = False,
    **_: Any,  # hints on when a mask may be left out; `mask_function` alone says what it holds
) -> Tensor | None:
    """What `AttentionMaskInterface` calls, once a forward pass for each kind of layer."""
    everything = mask_function is bidirectional_mask_function
    # Without a mask, a decoder that has been made bidirectional may go by its layers' `is_causal`.
    skippable = allow_is_bidirectional_skip and getattr(config, "is_causal", True)
    valueless = is_tracing(attention_mask) or torch.device(device).type == "meta"
    valueless = valueless or torch._C._are_functorch_transforms_active()
    # This may be cross-attention, whose padding is not the queries'.
    crossing = everything and any(getattr(config, x, False) for x in _CROSSING)
    if everything and skippable:
        if attention_mask is None:
            return None
        # A prefill in chunks cuts the encoder's mask short, which eager survives by dropping it.
        if crossing and not valueless and attention_mask.all():
            return None
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances it in place
    if unpadded and everything:
        unpadded = q_length == kv_length and not crossing
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    request = Request(*sizes, mask_function, attention_mask, use_vmap, device, unpadded)
    if getattr(config, "model_type", None) in _NEED_BOOLEANS:
        return request.evaluate(sdpa_mask)
    if valueless:
        return request.evaluate(eager_mask, dtype=dtype)
    if use_vmap:  # which fails inside `__torch_dispatch__`, where the values may be asked for
        request = request.without_vmap()
    return LazyMask.of(Contents(request, dtype))
