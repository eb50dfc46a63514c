"""A growing, paged KV cache for all of a model's layers.

`kv_cache` and `step` are the public classes. Below them, `manager` records who holds which page,
`tables` is the arithmetic of page tables, and `pool` is the memory. `state` is the stored format,
and `tree` holds trees of draft tokens. The kernels count slots where users count positions:
`numbering` translates between the two for rules, and `selection` for `key_indices`.
"""

from tilewise.cache.kv_cache import KVCache
from tilewise.cache.pool import CacheFullError
from tilewise.cache.step import Step

__all__ = ["CacheFullError", "KVCache", "Step"]
