"""torch's `scaled_dot_product_attention` on tilewise, by name or for every caller at once."""

# ruff: noqa: E402
from tilewise.requirements import require

require("torch")

from torch.nn.attention import register_flash_attention_impl

from tilewise.torch.dispatch import Patch, patch
from tilewise.torch.sdpa import scaled_dot_product_attention

__all__ = ["Patch", "patch", "scaled_dot_product_attention"]

register_flash_attention_impl("tilewise", register_fn=patch)
