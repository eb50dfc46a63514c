"""What `key_indices` means: each query has a list, whose entry e stands for a block of keys.

Every back end sorts a list, which puts the unused entries first and makes repeats neighbours.
"""

from typing import Any

from tilewise.problem.call import Options
from tilewise.problem.shapes import Problem


def counts(entry: Any, neighbour: Any) -> Any:
    """Whether an entry of a sorted list is in use and no repeat, by its neighbour on one side."""
    return (entry >= 0) & (entry != neighbour)


def block_size(problem: Problem) -> Any:
    """`key_block`, but no more keys than there are."""
    block = problem.options.key_block
    return min(block, max(problem.k_len, 1)) if type(problem.k_len) is int else block


def entry_count(k_len: Any, key_block: Any) -> Any:
    """The entries from 0 up to this are valid. The last one's block may be partial."""
    return (k_len + key_block - 1) // key_block


def check_largest_entry(largest: int, k_len: int, options: Options) -> None:
    key_block, cached = options.key_block, options.kind == "cached"
    if largest >= entry_count(k_len, key_block):
        block = f", whose block starts at key {largest * key_block}" * (key_block > 1)
        keys = f"the cache has room for {k_len} keys" if cached else f"k has {k_len} rows"
        raise ValueError(
            f"key_indices holds {largest}{block}, but {keys}; mark an unused entry with -1"
        )
