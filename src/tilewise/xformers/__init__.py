"""The attention of `xformers.ops`, for torch tensors on any device."""

from tilewise.xformers import ops
from tilewise.xformers.alias import install
from tilewise.xformers.ops import memory_efficient_attention

__version__ = "0.0.32"  # of the interface: callers read it to learn which arguments there are
__all__ = ["install", "memory_efficient_attention", "ops"]
