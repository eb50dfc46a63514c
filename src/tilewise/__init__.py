"""Exact attention, a tile at a time, on CPUs and GPUs."""

import importlib
from typing import Any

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

_SUBMODULES = (
    "distributed",
    "flash_attn",
    "flax",
    "jax",
    "reference",
    "torch",
    "transformers",
    "xformers",
)


def __getattr__(name: str) -> Any:
    """Load a submodule on first use, so that importing tilewise imports no framework."""
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
