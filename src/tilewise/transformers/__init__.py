"""Importing this registers `attn_implementation="tilewise"` with transformers.

"tilewise_unpadded" is the same, but also skips the queries at padded positions.
"""

from tilewise.requirements import require

require("transformers")

from tilewise.transformers.cache import InPlaceCache  # noqa: E402
from tilewise.transformers.cache_setup import cache_for  # noqa: E402
from tilewise.transformers.keywords import UNRELATED_KEYWORDS  # noqa: E402
from tilewise.transformers.layer import attention_forward  # noqa: E402
from tilewise.transformers.registration import register  # noqa: E402

__all__ = ["UNRELATED_KEYWORDS", "InPlaceCache", "attention_forward", "cache_for"]

register()
