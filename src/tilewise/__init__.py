"""Exact attention, a tile at a time, on CPUs and GPUs."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from tilewise.api import attention, cached_attention, merge, varlen_attention
from tilewise.cache import CacheFullError, KVCache
from tilewise.cpu.threads import get_num_threads, set_num_threads
from tilewise.rules.picture import picture
from tilewise.rules.trace import lookup
from tilewise.weights import attention_weights, key_mass

__version__ = "0.1.0"
__all__ = [
    "CacheFullError",
    "KVCache",
    "attention",
    "attention_weights",
    "cached_attention",
    "get_num_threads",
    "key_mass",
    "lookup",
    "merge",
    "picture",
    "set_num_threads",
    "varlen_attention",
]

# These are loaded on first use, so that importing tilewise imports no framework.
_SUBMODULES = (
    *("distributed", "flash_attn", "flax", "flex_attention", "jax"),
    *("reference", "torch", "transformers", "xformers"),
)

if TYPE_CHECKING:
    from tilewise import distributed as distributed
    from tilewise import flash_attn as flash_attn
    from tilewise import flax as flax
    from tilewise import flex_attention as flex_attention
    from tilewise import jax as jax
    from tilewise import reference as reference
    from tilewise import torch as torch
    from tilewise import transformers as transformers
    from tilewise import xformers as xformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name in _SUBMODULES:
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
