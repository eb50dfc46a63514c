"""Hands a call that tilewise cannot serve to `sdpa`, or to the model's eager attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tilewise.arrays.torch.watchers import known
from tilewise.transformers.keywords import LayerCode, eager_function
from tilewise.transformers.mask import plain
from tilewise.transformers.packing import Packing

_NOT_IN_SDPA = ("softcap", "s_aux", "sinks", "output_attentions")


class Visibility(NamedTuple):
    """Everything that hides keys from a layer's queries."""

    mask: Tensor | None
    options: dict[str, Any]  # what tilewise made of the mask, or of the keywords without one
    packing: Packing | None
    selected: Tensor | None  # booleans

    def is_causal(self, q_len: int, k_len: int) -> bool:
        """Whether `sdpa`'s `is_causal` flag says it all, which saves a dense mask."""
        alone = self.packing is None and self.selected is None and list(self.options) == ["causal"]
        return alone and self.options["causal"] and known(q_len == k_len)

    def additive(self, query: Tensor, key: Tensor) -> Tensor | None:
        """The mask in the form that eager attention takes, or None if no key is hidden."""
        mask = None if self.mask is None else plain(self.mask)
        conditions = [] if self.selected is None else [self.selected]
        if self.packing is not None:
            conditions.append(self.packing.mask(query, key))
        if mask is None:
            conditions += _band(self.options, query.shape[2], key.shape[2], query.device)
        elif mask.dtype is torch.bool:
            conditions.append(mask)
            mask = None
        for visible in conditions:
            mask = query.new_zeros(()) if mask is None else mask
            mask = torch.where(visible, mask, torch.finfo(mask.dtype).min)
        return mask


def _band(options: dict[str, Any], q_len: int, k_len: int, device: torch.device) -> list[Tensor]:
    if not (options.get("causal") or "window" in options):
        return []
    positions = torch.arange(q_len, device=device).view(1, 1, -1, 1) + (k_len - q_len)
    ahead = torch.arange(k_len, device=device) - positions
    within = [ahead.abs() <= options["window"][0]] if "window" in options else []
    return [ahead <= 0, *within] if options["causal"] else within


def fall_back(
    reason: str,
    code: LayerCode,
    module: torch.nn.Module,
    qkv: tuple[Tensor, Tensor, Tensor],
    visibility: Visibility,
    keywords: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """Runs the call elsewhere. If that is impossible too, the error begins with `reason`."""
    query, key, _ = qkv
    keywords = {x: y for x, y in keywords.items() if y is not None or x == "scaling"}
    if not any(name in keywords for name in (*_NOT_IN_SDPA, *code.eager_only)):
        causal = visibility.is_causal(query.shape[2], key.shape[2])
        mask = None if causal else visibility.additive(query, key)
        return sdpa_attention_forward(module, *qkv, mask, is_causal=causal, **keywords)
    if code.eager is None:
        raise ValueError(f"{reason}, and {type(module).__name__} has no eager attention function")
    if code.eager_takes is not None:
        keywords = {name: x for name, x in keywords.items() if name in code.eager_takes}
    mask = visibility.additive(query, key)
    if mask is None:  # some eager attention functions fail without a mask
        mask = query.new_zeros(1, 1, 1, key.shape[2])
    out, weights = eager_function(code.eager)(module, *qkv, mask, **keywords)
    return out, weights
