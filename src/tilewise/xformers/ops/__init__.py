"""The names of `xformers.ops` that attention code imports."""

from torch import unbind

from tilewise.xformers.ops import fmha
from tilewise.xformers.ops.fmha import (
    AttentionBias,
    LowerTriangularMask,
    memory_efficient_attention,
    memory_efficient_attention_forward,
)
from tilewise.xformers.ops.indexing import index_select_cat, scaled_index_add

__all__ = [
    "AttentionBias",
    "LowerTriangularMask",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "scaled_index_add",
    "unbind",
]
