"""Tiles under `key_indices`.

A tile of query rows holds heads of one query, which share a list, and it meets that list's keys in
the place of a range. A tile of keys meets the rows that list one of them.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, schedule
from tilewise.gpu.kernels.arguments import Context, Sequence
from tilewise.gpu.kernels.schedule import BAD, Entry, Sweep


class OwnList(NamedTuple):
    """The list of a tile of query rows."""

    entries: tl.tensor  # a pointer
    kv_head: tl.tensor
    first: tl.tensor  # the keys [first, last) are within the query's band
    last: tl.tensor


class OwnUses(NamedTuple):
    """The entries that list any of a tile's keys."""

    start: tl.tensor  # in the arrays of `Uses`
    rows: tl.tensor  # one for each of their heads


@triton.jit
def rows_per_query(ctx: Context, plain: tl.tensor, C: tl.constexpr) -> tl.tensor:
    """A query's rows in a KV head: `plain`, or under `key_indices` whole tiles for each list."""
    if ctx.sources.lists is not None:
        heads = ctx.sources.lists.heads
        plain = ctx.params.group // heads * tl.cdiv(heads, C.queries) * C.queries
    return plain


@triton.jit
def query_rows(
    ctx: Context, entry: Entry, kv_head: tl.tensor, start: tl.tensor, C: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, OwnList, Sweep]:
    """(head, query, list, its tiles) of the tile at `start`. Spare rows lie past the last query."""
    lists, sequence, group = ctx.sources.lists, entry.sequence, ctx.params.group
    padded, rows = tl.cdiv(lists.heads, C.queries) * C.queries, rows_per_query(ctx, group, C)
    query, member = start // rows, start % padded + tl.arange(0, C.queries)
    first_head = kv_head * group + start % rows // padded * lists.heads
    head = first_head + tl.minimum(member, lists.heads - 1)
    i = tl.where(member < lists.heads, query, sequence.q_len)

    entries = lists.entries + schedule.offset(
        lists.strides, ctx.params, entry.index, first_head // lists.heads
    )
    entries += (sequence.q_first + query).to(tl.int64) * lists.strides.row
    first, last = schedule.key_span(sequence, query)
    sees = formulas.visible(query, sequence.q_start, sequence.q_stop)
    tiles = tl.where(sees, tl.cdiv(lists.length * lists.block, C.keys), 0)
    return head, i, OwnList(entries, kv_head, first, last), Sweep(tiles * 0, tiles, tiles, tiles)


@triton.jit
def checked(ctx: Context, entry: Entry, own: OwnList) -> Entry:
    """`entry`, marked as bad if the list has an entry past the keys, which is then its last."""
    lists = ctx.sources.lists
    largest = tl.load(own.entries + lists.length - 1, lists.length > 0, -1)
    fields: tl.tuple = ()
    for field in tl.static_range(BAD):
        fields += (entry.sequence[field],)
    fields += (entry.sequence.bad | (largest >= lists.blocks).to(tl.int32),)
    return Entry(entry.index, Sequence(*fields))


@triton.jit
def listed_keys(
    ctx: Context, own: OwnList, start: tl.tensor, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The keys from rank `start` on, and which count. The others are -1, outside every band."""
    lists, rank = ctx.sources.lists, start + tl.arange(0, size)
    place = rank // lists.block
    j = tl.load(own.entries + place, place < lists.length, -1) * lists.block + rank % lists.block
    valid = formulas.visible(j, own.first, own.last)
    return tl.where(valid, j, -1), valid


@triton.jit
def uses_of(
    ctx: Context, entry: Entry, kv_head: tl.tensor, start: tl.tensor, C: tl.constexpr
) -> tuple[OwnUses, Sweep]:
    """The uses of the tile of keys at `start`, and their tiles of rows."""
    lists, uses = ctx.sources.lists, ctx.sources.uses
    starts = uses.starts + schedule.offset(uses.strides, ctx.params, entry.index, kv_head)
    first = tl.load(starts + start // lists.block)
    stop = tl.load(starts + tl.minimum(tl.cdiv(start + C.keys, lists.block), lists.blocks))
    rows = (stop - first).to(tl.int32) * lists.heads
    tiles = tl.cdiv(rows, C.queries)
    return OwnUses(first, rows), Sweep(tiles * 0, tiles, tiles, tiles)


@triton.jit
def using_rows(
    ctx: Context, entry: Entry, own: OwnUses, start: tl.tuple, size: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each row's (head, query, whether it counts, entry). `start` is (the group's head, a row)."""
    lists, uses, sequence = ctx.sources.lists, ctx.sources.uses, entry.sequence
    row = start[1] + tl.arange(0, size)
    at, present = own.start + row // lists.heads, row < own.rows
    number = (tl.load(uses.places + at, present, 0) // lists.length).to(tl.int32)  # of the list
    i, head = number % sequence.q_len, start[0] + number // sequence.q_len + row % lists.heads
    valid = present & formulas.visible(i, sequence.q_start, sequence.q_stop)
    return head, i, valid, tl.load(uses.entries + at, present, -1)
