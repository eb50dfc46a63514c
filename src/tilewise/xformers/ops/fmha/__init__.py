"""The names of `xformers.ops.fmha`."""

from tilewise.xformers.ops.fmha import attn_bias
from tilewise.xformers.ops.fmha.attention import (
    memory_efficient_attention,
    memory_efficient_attention_forward,
)
from tilewise.xformers.ops.fmha.attn_bias import (
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]
