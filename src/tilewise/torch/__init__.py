"""torch's attention functions on tilewise, called by name or patched in for every caller."""

# ruff: noqa: E402
from tilewise.requirements import require

require("torch")

from torch.nn.attention import register_flash_attention_impl

from tilewise.torch.dispatch import Patch, patch
from tilewise.torch.sdpa import scaled_dot_product_attention
from tilewise.torch.varlen import varlen_attn

__all__ = ["Patch", "patch", "scaled_dot_product_attention", "varlen_attn"]

register_flash_attention_impl("tilewise", register_fn=patch)
