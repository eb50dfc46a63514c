"""Makes transformers accept tilewise's names, for every model."""

import sys
from functools import partial, wraps
from typing import Any

from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from tilewise.transformers.cache import register_for_export
from tilewise.transformers.layer import attention_forward
from tilewise.transformers.mask import MASK_OPTIONAL, build_mask

_UNPADDED = {"tilewise": False, "tilewise_unpadded": True}
# This model drops its padding mask for any implementation other than eager and sdpa.
_LEFT_TO_SDPA = {"minimax_m3_vl_text"}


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
            if model.config.output_attentions:
                return choose(model, "eager", *args, **kwargs)
            if model.config.model_type in _LEFT_TO_SDPA:
                return choose(model, "sdpa", *args, **kwargs)
            if model._supports_sdpa:
                MASK_OPTIONAL.add(type(model.config))
            _extend_class_tables(type(model), requested_attention)
        return choose(model, requested_attention, *args, **kwargs)

    PreTrainedModel.get_correct_attn_implementation = choose_and_prepare  # type: ignore[method-assign, assignment]


def _extend_class_tables(model_class: type, name: str) -> None:
    """Gives a model that looks its attention class up by name, as SAM does, sdpa's or eager's."""
    for base in model_class.__mro__:
        for key, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if key.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault(name, table.get("sdpa", table["eager"]))
