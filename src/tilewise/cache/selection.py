"""`key_indices` from the positions that a user lists to the slots that the kernels count."""

import math

import numpy as np

from tilewise.arrays.framework import Framework
from tilewise.arrays.plans import describe
from tilewise.cache.pool import Pool
from tilewise.cache.tables import Integers, Tables
from tilewise.problem.call import Call
from tilewise.problem.dtypes import INTEGERS
from tilewise.problem.selection import entry_count


def list_slots(
    framework: Framework, call: Call, pool: Pool, tables: Tables, group: int, counts: Integers
) -> Call:
    """`call`, whose lists hold positions, with lists of slots.

    A cache grows, so no entry is too large: one past the longest sequence becomes unused.
    """
    layout, where, entries = tables.layout, pool.xp.where, call.inputs["key_indices"]
    gaps = tables.released[:, group] * layout.page_size
    if gaps.any() or framework.spec(entries).dtype not in INTEGERS:
        describe(framework, call)  # which words any error
    longest = int(tables.lengths.max(initial=0))
    block, entries = min(call.options.key_block, max(longest, 1)), framework.cast(entries, "int64")
    entries = where(entries < entry_count(longest, block), entries, -1)
    if gaps.any():
        # Blocks are cut into pieces that lie within a page, and so on one side of the gap.
        size = math.gcd(block, layout.page_size)
        each, block, (*rows, length) = block // size, size, entries.shape
        pieces = entries.clip(-1, None)[..., None] * each + pool.array(np.arange(each))
        entries = pieces.reshape((*rows, length * each))
        start, slots = layout.kept_pages * layout.page_size, int((tables.lengths - gaps).max())
        gap = pool.array((gaps // size).repeat(counts))[:, None]
        moved = entries - (gap if entries.ndim < 3 else gap[:, None])
        held = (moved >= start // size) & (moved < entry_count(slots, size))
        entries = where(entries < start // size, entries, where(held, moved, -1))
    options = call.options._replace(key_block=block)
    return Call(options, call.inputs | {"key_indices": entries}, call.indices)
