"""A call that tilewise cannot serve, handed to `sdpa` or to the model's eager attention."""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tilewise.transformers.keywords import LayerCode, eager_function

_NOT_IN_SDPA = ("softcap", "s_aux", "sinks", "output_attentions")


def fall_back(
    reason: str,
    code: LayerCode,
    module: torch.nn.Module,
    qkv: tuple[Tensor, Tensor, Tensor],
    mask: Tensor | None,
    visible: Tensor | None,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Attention under the layer's `mask` and a boolean one, `visible`. None hides no key."""
    keywords = {x: y for x, y in keywords.items() if y is not None or x == "scaling"}
    if mask is not None and mask.dtype is torch.bool:
        visible = mask if visible is None else mask & visible
        mask = None
    if visible is not None:
        mask = qkv[0].new_zeros(()) if mask is None else mask
        mask = torch.where(visible, mask, torch.finfo(mask.dtype).min)
    if not any(name in keywords for name in (*_NOT_IN_SDPA, *code.eager_only)):
        return sdpa_attention_forward(module, *qkv, mask, is_causal=False, **keywords)
    if code.eager is None:
        raise ValueError(f"{reason}, and {type(module).__name__} has no eager attention function")
    if code.eager_takes is not None:
        keywords = {name: x for name, x in keywords.items() if name in code.eager_takes}
    out, weights = eager_function(code.eager)(module, *qkv, mask, **keywords)
    return out, weights
