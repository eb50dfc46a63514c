"""The mask that a model hands to its layers: a tensor that is only built if something reads it.

Some models accept any `attn_implementation` and keep their own attention, and others edit the
mask on its way. Both find eager's additive mask, while tilewise's layers read its structure.
`torch.compile` follows all of this, so a compiled model builds no dense mask either.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    eager_mask,
    sdpa_mask,
)
from transformers.utils.import_utils import is_tracing

from tilewise.arrays.torch.watchers import exporting
from tilewise.transformers.structure import Request, Structure, structure_of

# These models read any mask as booleans, so an additive one would hide the keys it should show.
_NEED_BOOLEANS = {"nemotron_asr_streaming_encoder"}
# The configuration classes of the models that support `sdpa`, and so expect a mask of None.
MASK_OPTIONAL: set[type] = set()
_CROSSING = ("is_encoder_decoder", "is_decoder", "add_cross_attention")

# The methods that need no values. Most properties need none either.
_DESCRIPTIONS = {
    *("size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "get_device"),
    *("stride", "storage_offset", "untyped_storage", "_is_view", "is_contiguous", "is_inference"),
    *("is_floating_point", "is_complex", "is_conj", "is_neg"),
}
_VIEWS = tuple(getattr(Tensor, name).__get__ for name in ("T", "mT", "mH", "data", "real"))
# The functions that neither write to the values nor hand them on. Any other might.
_READS = {"add", "__add__", "__radd__", "cat", "eq", "__eq__", "scaled_dot_product_attention"}


class _Values:
    """Eager's mask, which a `LazyMask` shares with its aliases."""

    def __init__(self, request: Request, original: Request, dtype: torch.dtype) -> None:
        self.request, self.dtype = request, dtype
        self.original = original  # as the model made it, which `request` may have simplified
        self.tensor: Tensor | None = None
        self.exposed = False  # whether code that may write to the tensor has seen it

    def get(self, expose: bool) -> Tensor:
        tensor = self.tensor
        if tensor is None:
            tensor = self.request.evaluate(eager_mask, dtype=self.dtype)
            # torch.compile forbids a checkpointed layer to change what was made outside it.
            if expose or not is_dynamo_compiling():
                self.tensor = tensor
        if expose and not self.exposed:
            self.exposed = True
        return tensor


class Contents:
    """What a `LazyMask` stands for: the last `request.q_length` rows of `values`."""

    def __init__(self, request: Request, values: _Values) -> None:
        self.request, self.values = request, values
        self._traced = structure_of(request) if is_dynamo_compiling() else None
        self._structure: Structure | None = None

    def structure(self, batch: int, q_len: int, k_len: int) -> Structure | None:
        """The mask as options. None if it may have been edited, or must broadcast to the sizes."""
        request = self.request
        if self.values.exposed or request.q_length != q_len or request.kv_length != k_len:
            return None
        if is_dynamo_compiling():
            structure = structure_of(request) if self._traced is None else self._traced
        else:
            structure = self._structure = self._structure or structure_of(request)
        if request.batch_size == batch:
            return structure
        return (
            None
            if "mask_mod" in structure.options or structure.cu_seqlens is not None
            else structure
        )

    def dense(self, expose: bool) -> Tensor:
        whole = self.values.get(expose)
        if self.request is self.values.request:
            return whole
        return whole[:, :, whole.shape[2] - self.request.q_length :]

    def last_rows(self, start: int) -> "Contents":
        """The contents of `mask[:, :, start:]`, which Gemma 4 gives to layers with shared keys."""
        request = self.request
        count = min(-start, request.q_length) if start < 0 else max(request.q_length - start, 0)
        q_offset = request.q_offset + (request.q_length - count)
        return Contents(request._replace(q_length=count, q_offset=q_offset), self.values)


class LazyMask(Tensor):
    """A mask of shape `(B, 1, Sq, Sk)` in the model's dtype, which stores only one element."""

    contents: Contents

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = f"{function.__name__}", kwargs or {}  # Dynamo needs the copy of the name
        if name in _DESCRIPTIONS or (name == "__get__" and function not in _VIEWS):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if args and isinstance(mask := args[0], LazyMask) and not mask.contents.values.exposed:
            if name == "detach":  # activation checkpointing does this to every input
                return _lazy(mask.contents)
            if name == "contiguous" or (name == "to" and _stays(mask, *args[1:], **kwargs)):
                return mask
            if name == "__getitem__" and (start := _first_row(args[1])) is not None:
                return _lazy(mask.contents.last_rows(start))
        if name == "__set__" and args[1] is False:  # checkpointing sets `requires_grad` too
            return None
        if name == "tag_activation_checkpoint":  # `checkpoint`, as torch.compile sees it
            return _checkpoint(function, args[0], args[1:], kwargs)
        expose = name not in _READS or "out" in kwargs
        args, kwargs = tree_map_only(LazyMask, lambda x: x.contents.dense(expose), (args, kwargs))
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyMask(shape={tuple(self.shape)}, dtype={self.dtype})"


def plain(mask: Tensor) -> Tensor:
    """Any mask as an ordinary tensor, for code that only reads it."""
    return mask.contents.dense(expose=False) if isinstance(mask, LazyMask) else mask


def _lazy(contents: Contents) -> LazyMask:
    request = contents.request
    shape = request.batch_size, 1, request.q_length, request.kv_length
    # Native code that goes around `__torch_function__` finds NaN, and so fails visibly.
    element = torch.full((), torch.nan, dtype=contents.values.dtype, device=request.device)
    mask: LazyMask = element.expand(shape).as_subclass(LazyMask)
    mask.contents = contents
    return mask


def _checkpoint(checkpoint: Any, layer: Any, args: Any, kwargs: Any) -> Any:
    """Carries the masks past `checkpoint` as their contents, and gives the layer new aliases.

    Dynamo skips `__torch_function__` in the layer, so these hold real values. If the layer reads
    only the structure, the values are dead code, which the compiler removes.
    """

    def alias(contents: Contents) -> LazyMask:
        mask = contents.dense(expose=False).as_subclass(LazyMask)
        mask.contents = contents
        return mask

    def with_masks(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = tree_map_only(Contents, alias, (args, kwargs))
        return layer(*args, **kwargs)

    args, kwargs = tree_map_only(LazyMask, lambda mask: mask.contents, (args, kwargs))
    return checkpoint(with_masks, *args, **kwargs)


def _stays(mask: LazyMask, *args: Any, **kwargs: Any) -> bool:
    """Whether `mask.to` with these arguments returns the mask itself."""
    if kwargs.get("copy") or any(x is True or isinstance(x, Tensor) for x in args):
        return False
    moved = torch.empty(0, dtype=mask.dtype, device=mask.device).to(*args, **kwargs)
    return moved.dtype == mask.dtype and moved.device == mask.device


def _first_row(index: Any) -> int | None:
    """The `start` of `mask[:, :, start:]`; None for any other index."""
    if type(index) is not tuple or len(index) < 3 or not all(type(x) is slice for x in index):
        return None
    bounds = [(None if axis == 2 else x.start, x.stop, x.step) for axis, x in enumerate(index)]
    only_start = all(bound is None for each in bounds for bound in each)
    return index[2].start if only_start and isinstance(index[2].start, int) else None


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
    allow_is_causal_skip: bool = True,
    allow_is_bidirectional_skip: bool = False,
    config: Any = None,
    unpadded: bool = False,
    **_: Any,  # more hints; `mask_function` alone says what the mask holds
) -> Tensor | None:
    """What `AttentionMaskInterface` calls, once a forward pass for each kind of layer."""
    causal = mask_function is causal_mask_function and allow_is_causal_skip
    # In a small model, making any tensor would take 2% of a decoding step.
    if causal and attention_mask is None and type(config) in MASK_OPTIONAL:
        concrete = type(q_length) is type(q_offset) is type(kv_length) is int
        if concrete and q_length == 1 and q_offset + 1 == kv_offset + kv_length:
            return None
    everything = mask_function is bidirectional_mask_function
    # This may be cross-attention, whose padding is not the queries'.
    crossing = everything and any(getattr(config, x, False) for x in _CROSSING)
    dense = _must_be_dense(attention_mask, device)
    # Without a mask, a decoder that has been made bidirectional may go by its layers' `is_causal`.
    if everything and allow_is_bidirectional_skip and getattr(config, "is_causal", True):
        if attention_mask is None:
            return None
        # A prefill in chunks cuts the encoder's mask short. Eager works only since it drops it.
        if crossing and not (dense or is_dynamo_compiling()) and attention_mask.all():
            return None
    if isinstance(q_offset, Tensor):
        q_offset = q_offset.clone()  # a static cache advances it in place
    if unpadded and everything:
        unpadded = q_length == kv_length and not crossing
    sizes = batch_size, q_length, kv_length, q_offset, kv_offset
    request = Request(*sizes, mask_function, attention_mask, use_vmap, device, unpadded)
    if getattr(config, "model_type", None) in _NEED_BOOLEANS:
        return request.evaluate(sdpa_mask)
    if dense:
        return request.evaluate(eager_mask, dtype=dtype)
    # One row costs less than a rule in every layer. A cache that forbids the skip may have its
    # steps compiled, and the row keeps its size from step to step.
    simplest = request.as_padding() if not (everything or causal) and q_length == 1 else request
    return _lazy(Contents(simplest, _Values(simplest, request, dtype)))


def _must_be_dense(attention_mask: Tensor | None, device: torch.device | str) -> bool:
    """Whether a tracer, a transform or a device is at work that cannot follow a `LazyMask`."""
    if is_dynamo_compiling():
        return exporting()
    transformed = torch._C._are_functorch_transforms_active()
    return transformed or is_tracing(attention_mask) or torch.device(device).type == "meta"
