"""Makes transformers accept tilewise's names, for every model."""

import sys
from functools import partial, wraps
from typing import Any

from torch.nn import Module
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, masking_utils

from tilewise.transformers.cache import register_for_export
from tilewise.transformers.layer import attention_forward
from tilewise.transformers.mask import MASK_OPTIONAL, build_mask
from tilewise.transformers.selection import keep_layer_mask

_UNPADDED = {"tilewise": False, "tilewise_unpadded": True}


def register() -> None:
    for name, unpadded in _UNPADDED.items():
        AttentionInterface.register(name, attention_forward)
        AttentionMaskInterface.register(name, partial(build_mask, unpadded=unpadded))
    register_for_export()

    # Every model calls this before it builds its layers. transformers has no hook at that point.
    choose = PreTrainedModel.get_correct_attn_implementation

    @wraps(choose)
    def choose_and_prepare(model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> str:
        if requested_attention in _UNPADDED:
            if model.config.output_attentions:  # transformers allows that flag only with eager
                return choose(model, "eager", *args, **kwargs)
            if _indexer_reads_padding(model):
                return choose(model, "sdpa", *args, **kwargs)
            if model._supports_sdpa:
                MASK_OPTIONAL.add(type(model.config))
            _prepare_classes(type(model), requested_attention)
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = choose_and_prepare  # type: ignore[method-assign, assignment]


def _indexer_reads_padding(model: Any) -> bool:
    """Whether this is MiniMax-M3 in a transformers as old as 5.17.

    Its indexer scores padded keys too, so its choice depends on the output for a query that sees
    no key. Only `sdpa` has the same value there as eager attention.
    """
    is_old = not hasattr(masking_utils, "create_compression_mask")
    return is_old and model.config.model_type == "minimax_m3_vl_text"


def _prepare_classes(model_class: type, name: str) -> None:
    """Adapts the attention classes of the files that define the model."""
    for base in model_class.__mro__:
        for key, x in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            # A model that looks its attention class up by name, as SAM does, gets an existing one.
            if key.endswith("ATTENTION_CLASSES") and isinstance(x, dict) and "eager" in x:
                x.setdefault(name, x.get("sdpa", x["eager"]))
            elif key.endswith("Attention") and isinstance(x, type) and issubclass(x, Module):
                keep_layer_mask(x)
