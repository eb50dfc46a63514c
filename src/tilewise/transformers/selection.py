"""The keys that a model's indexer selects for each query, as in DeepSeek-V3.2 or MiniMax-M3."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.problem.selection import entry_count
from tilewise.transformers.mask import build_mask

# The keyword under which a layer with blocks hands on the mask that it was given.
_LAYER_MASK = "tilewise_layer_mask"


class Selection(NamedTuple):
    """The options of `tilewise.attention` with these names."""

    key_indices: Tensor  # (B, H, Sq, n)
    key_block: int

    def mask(self, query: Tensor, key: Tensor) -> Tensor:
        """The same selection as booleans `(B, 1 or Hq, Sq, Sk)`."""
        (indices, block), k_len = self, key.shape[2]
        shape = *indices.shape[:-1], entry_count(k_len, block) + 1  # slot 0 takes unused entries
        chosen = indices.new_zeros(shape, dtype=torch.bool).scatter_(-1, indices.long() + 1, True)
        chosen = chosen[..., 1:].repeat_interleave(block, -1)[..., :k_len]
        heads = chosen.shape[1]
        return chosen if heads == 1 else chosen.repeat_interleave(query.shape[1] // heads, 1)


def selection_of(
    module: torch.nn.Module, indices: Tensor | None, block_indices: Tensor | None, k_len: int
) -> Selection | None:
    block: Any = 1
    if block_indices is not None:
        indices, block = block_indices, getattr(getattr(module, "indexer", None), "block_size", 0)
        if not block:
            raise ValueError(
                f"block_indices needs the size of a block, but {type(module).__name__} has no "
                "indexer.block_size"
            )
    if indices is None:
        return None
    # To transformers, an entry past the last key is unused too.
    indices = indices.where((indices >= 0) & (indices < entry_count(k_len, block)), -1)
    return Selection(indices[:, None] if indices.ndim == 3 else indices, block)


def mask_for_blocks(
    module: torch.nn.Module, query: Tensor, key: Tensor, keywords: dict[str, Any]
) -> Tensor | None:
    """The causal mask and the padding that MiniMax-M3 leaves out when it passes blocks."""
    if (positions := keywords.get("cache_position")) is None:
        return None
    (batch, _, q_len, _), k_len, real = query.shape, key.shape[2], None
    if (counts := keywords.get(_LAYER_MASK)) is not None:
        # This mask counts the real tokens before each slot. A static cache shifts it to the right
        # by the number of its unused slots, and its first entry is minus that number.
        slots = torch.arange(k_len, device=key.device) - counts[:, :1]
        real = counts.diff().gather(1, slots.clamp(max=counts.shape[1] - 2)) > 0
    elif _place_of_mask(type(module).forward) is not None:  # as after unpickling a whole model
        raise ValueError(
            f"{type(module).__name__} passed block_indices without its padding; "
            "call model.set_attn_implementation('eager'), and then set 'tilewise' again"
        )
    sizes = batch, q_len, k_len, positions[0]
    return build_mask(*sizes, attention_mask=real, dtype=query.dtype, device=query.device)


def keep_layer_mask(layer_class: Any) -> None:
    """Makes a layer that passes `block_indices` hand on its own mask, which has the padding.

    MiniMax-M3 gives the padding only to eager attention and `sdpa`, although a selected block may
    hold padded keys.
    """
    forward = layer_class.forward
    if hasattr(forward, _LAYER_MASK) or (place := _place_of_mask(forward)) is None:
        return

    @functools.wraps(forward)
    def with_mask(layer: Any, *args: Any, **kwargs: Any) -> Any:
        name = getattr(getattr(layer, "config", None), "_attn_implementation", None)
        if name in ("tilewise", "tilewise_unpadded"):
            kwargs[_LAYER_MASK] = args[place] if place < len(args) else kwargs.get("attention_mask")
        return forward(layer, *args, **kwargs)

    setattr(with_mask, _LAYER_MASK, True)
    layer_class.forward = with_mask


def _place_of_mask(forward: Any) -> int | None:
    """Among the arguments of a layer that passes blocks. None for any other layer."""
    names = getattr(getattr(inspect.unwrap(forward), "__code__", None), "co_varnames", ())
    if "block_indices" in names and "attention_mask" in names:
        return names.index("attention_mask") - 1
    return None
