"""The gradient of the bias.

A program owns a tile of it and goes through all that the tile is broadcast over. So the sum has a
fixed order, and no array of the full shape of the scores is ever needed.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, rows, schedule
from tilewise.gpu.kernels.arguments import Context, Params, Sources
from tilewise.gpu.kernels.backward import Operands, derivatives, load_queries, pairs_of
from tilewise.gpu.kernels.rows import load_keys
from tilewise.gpu.kernels.scores import Pairs, load_pairs
from tilewise.gpu.kernels.terms import Upstream, UpstreamArrays, UpstreamParams


class Broadcast(NamedTuple):
    """Along each of (*batch, head, query tile, key tile), one of `owned` and `summed` is 1."""

    owned: tuple[int, ...]
    summed: tuple[int, ...]
    tiles: int  # the product of `owned`
    members: int  # the product of `summed`
    rows: int  # of the bias
    columns: int
    size: int


@triton.jit
def bias_gradient(
    sources: Sources,
    arrays: UpstreamArrays,
    shares: tl.tensor,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    broadcast: Broadcast,
    C: tl.constexpr,
) -> None:
    """Axis 2 of the launch divides the sum into `shares`, each of the bias's shape."""
    own = Upstream(*arrays, *up), shares, broadcast
    schedule.run_jobs(_job, own, (broadcast.tiles, 1), redo, Context(sources, params), C)


@triton.jit
def _job(job: tl.tensor, own: tl.tuple, ctx: Context, C: tl.constexpr) -> None:
    upstream, shares, broadcast = own
    corner = _unravel(job, broadcast.owned)
    index, head, q_start, k_start = _member(corner, corner, 0, ctx.params, C)
    i, j = q_start + tl.arange(0, C.queries)[:, None], k_start + tl.arange(0, C.keys)[None, :]
    rows_inside, columns_inside = i < broadcast.rows, j < broadcast.columns
    entry = schedule.entry_of(ctx, index)
    pairs = Pairs(
        entry, head, i, j, (rows_inside | C.sums_rows) & (columns_inside | C.sums_columns)
    )
    bias = load_pairs(ctx.sources.bias, ctx.params.strides.bias, ctx.params, pairs)

    each = tl.cdiv(broadcast.members, tl.num_programs(2))
    first = tl.program_id(2) * each
    last = tl.minimum(first + each, broadcast.members)
    total = tl.zeros((C.queries, C.keys), tl.float32)
    # Without a table of sequences, the band is the same for every member of the sum.
    if ctx.sources.sequences is None and not C.sums_rows and not C.sums_columns:
        sequence, tile = entry.sequence, k_start // C.keys
        sweep = schedule.key_sweep(sequence, q_start, q_start + C.queries, C.keys)
        last = tl.where(formulas.visible(tile, sweep.start, sweep.stop), last, first)
        if C.fast and C.rules.mask_mod is None:
            padded = (q_start < sequence.q_start) | (q_start + C.queries > sequence.q_stop)
            stop = tl.where(padded | schedule.on_edge(sweep, tile), first, last)
            for n in tl.range(first, stop, num_stages=C.stages):
                member = _member(corner, _unravel(n, broadcast.summed), 1, ctx.params, C)
                total += _d_scores(member, (q_start, k_start), bias, upstream, ctx, C)
            suspect = rows.any_row(rows.has_nan((total,)))
            total, first = tl.where(suspect, 0.0, total), tl.where(suspect, first, stop)
    for n in tl.range(first, last, num_stages=C.stages):
        member = _member(corner, _unravel(n, broadcast.summed), 1, ctx.params, C)
        starts = (member[2] if C.sums_rows else q_start, member[3] if C.sums_columns else k_start)
        total += _d_scores(member, starts, bias, upstream, ctx, C.fallback)

    if C.sums_rows:
        total = tl.sum(total, 0, keep_dims=True)
    if C.sums_columns:
        total = tl.sum(total, 1, keep_dims=True)
    matrix = job // (broadcast.owned[-1] * broadcast.owned[-2])
    at = (matrix.to(tl.int64) * broadcast.rows + i) * broadcast.columns + j
    shares += tl.program_id(2).to(tl.int64) * broadcast.size
    tl.store(shares + at, total, rows_inside & columns_inside)


@triton.jit
def _d_scores(
    member: tl.tuple,
    starts: tl.tuple,
    bias: tl.tensor,
    upstream: Upstream,
    ctx: Context,
    C: tl.constexpr,
) -> tl.tensor:
    entry, head = schedule.entry_of(ctx, member[0]), member[1]
    queries = load_queries(ctx, upstream, entry, head, starts[0], not C.fast, C)
    keys = load_keys(ctx, entry, head // ctx.params.group, starts[1], not C.fast, C)
    operands = Operands(queries, keys, pairs_of(queries, keys, False), bias)
    return derivatives(operands, ctx, not C.fast, False, C).d_scores


@triton.jit
def _unravel(n: tl.tensor, shape: tl.tuple) -> tl.tuple:
    position: tl.tuple = ()
    for axis in tl.static_range(len(shape) - 1, -1, -1):
        position = (n % shape[axis],) + position  # noqa: RUF005
        n //= shape[axis]
    return position


@triton.jit
def _member(
    own: tl.tuple, other: tl.tuple, weight: tl.constexpr, params: Params, C: tl.constexpr
) -> tl.tuple:
    """(sequence, head, first query, first key) at the position `own + weight * other`."""
    position: tl.tuple = ()
    for axis in tl.static_range(len(own)):
        position += (own[axis] + weight * other[axis],)
    index = position[0]
    for axis in tl.static_range(1, len(params.batch)):
        index = index * params.batch[axis] + position[axis]
    return index, position[-3], position[-2] * C.queries, position[-1] * C.keys
