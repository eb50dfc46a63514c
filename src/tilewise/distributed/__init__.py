"""Exact attention over a sequence that is split across the ranks of a `torch.distributed` group.

Every function but `shard` and `positions` is collective: all ranks of the group call it, in the
same order. In the examples the group has one rank.
"""

from tilewise.distributed.api import attention, cached_attention
from tilewise.distributed.shards import positions, shard, unshard

__all__ = ["attention", "cached_attention", "positions", "shard", "unshard"]
