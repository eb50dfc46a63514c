"""The part of `flash_attn.layers` that attention needs."""

from tilewise.flash_attn.layers import rotary

__all__ = ["rotary"]
