"""Importing this registers `attn_implementation="tilewise"` with transformers.

"tilewise_unpadded" is the same, but also skips the queries at padded positions.
"""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from tilewise.transformers.cache import InPlaceCache
from tilewise.transformers.layer import UNRELATED_KEYWORDS, attention_forward
from tilewise.transformers.mask import build_mask

__all__ = ["UNRELATED_KEYWORDS", "InPlaceCache", "attention_forward"]

for _name, _unpadded in (("tilewise", False), ("tilewise_unpadded", True)):
    AttentionInterface.register(_name, attention_forward)
    AttentionMaskInterface.register(_name, partial(build_mask, unpadded=_unpadded))
