"""The gradient of the bias.

A program owns a tile of it and goes through all that the tile is broadcast over. So the sum has a
fixed order, and no array of the full shape of the scores is ever needed.
"""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, rows, schedule
from tilewise.gpu.kernels.arguments import Params, Sources
from tilewise.gpu.kernels.backward import derivatives, load_queries, pairs_of
from tilewise.gpu.kernels.rows import load_keys
from tilewise.gpu.kernels.scores import Pairs, load_pairs
from tilewise.gpu.kernels.terms import Upstream, UpstreamParams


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
    upstream: Upstream,
    shares: tl.tensor,
    redo: tl.tensor,
    params: Params,
    up: UpstreamParams,
    broadcast: Broadcast,
    sums_rows: tl.constexpr,
    sums_columns: tl.constexpr,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    """Axis 2 of the launch divides the sum into `shares`, each of the bias's shape."""
    if redo is None:
        _work(
            tl.program_id(0),
            sources,
            upstream,
            shares,
            params,
            up,
            broadcast,
            sums_rows,
            sums_columns,
            C,
            SAFE,
        )
    else:
        for work in range(
            tl.program_id(0), schedule.to_redo(broadcast.tiles, redo), tl.num_programs(0)
        ):
            _work(
                work,
                sources,
                upstream,
                shares,
                params,
                up,
                broadcast,
                sums_rows,
                sums_columns,
                C,
                SAFE,
            )


@triton.jit
def _work(
    work: tl.tensor,
    sources: Sources,
    upstream: Upstream,
    shares: tl.tensor,
    params: Params,
    up: UpstreamParams,
    broadcast: Broadcast,
    sums_rows: tl.constexpr,
    sums_columns: tl.constexpr,
    C: tl.constexpr,
    SAFE: tl.constexpr,
) -> None:
    own = _unravel(work, broadcast.owned)
    index, head, q_start, k_start = _member(own, own, 0, params, C)
    i, j = q_start + tl.arange(0, C.queries)[:, None], k_start + tl.arange(0, C.keys)[None, :]
    rows_inside, columns_inside = i < broadcast.rows, j < broadcast.columns
    entry = schedule.entry_of(sources, params, index)
    pairs = Pairs(entry, head, i, j, (rows_inside | sums_rows) & (columns_inside | sums_columns))
    bias = load_pairs(sources.bias, params.strides.bias, params, pairs)

    each = tl.cdiv(broadcast.members, tl.num_programs(2))
    first = tl.program_id(2) * each
    last = tl.minimum(first + each, broadcast.members)
    total = tl.zeros((C.queries, C.keys), tl.float32)
    if sources.sequences is None and not sums_rows and not sums_columns:  # all members see alike
        sequence, tile = entry.sequence, k_start // C.keys
        sweep = schedule.key_sweep(sequence, q_start, q_start + C.queries, C.keys)
        last = tl.where(formulas.visible(tile, sweep.start, sweep.stop), last, first)
        if C.fast:
            padded = (q_start < sequence.q_start) | (q_start + C.queries > sequence.q_stop)
            stop = tl.where(padded | schedule.on_edge(sweep, tile), first, last)
            for n in tl.range(first, stop, num_stages=C.stages):
                batch_head = _member(own, _unravel(n, broadcast.summed), 1, params, C)
                total += _d_scores(
                    batch_head[0],
                    batch_head[1],
                    (q_start, k_start),
                    bias,
                    sources,
                    upstream,
                    params,
                    up,
                    C,
                )
            suspect = rows.any_row(rows.has_nan((total,)))
            total, first = tl.where(suspect, 0.0, total), tl.where(suspect, first, stop)
    for n in tl.range(first, last, num_stages=C.stages):
        member = _member(own, _unravel(n, broadcast.summed), 1, params, C)
        starts = (member[2] if sums_rows else q_start, member[3] if sums_columns else k_start)
        total += _d_scores(member[0], member[1], starts, bias, sources, upstream, params, up, SAFE)

    if sums_rows:
        total = tl.sum(total, 0, keep_dims=True)
    if sums_columns:
        total = tl.sum(total, 1, keep_dims=True)
    matrix = work // (broadcast.owned[-1] * broadcast.owned[-2])
    at = (matrix.to(tl.int64) * broadcast.rows + i) * broadcast.columns + j
    shares += tl.program_id(2).to(tl.int64) * broadcast.size
    tl.store(shares + at, total, rows_inside & columns_inside)


@triton.jit
def _d_scores(
    index: tl.tensor,
    head: tl.tensor,
    starts: tl.tuple,
    bias: tl.tensor,
    sources: Sources,
    upstream: Upstream,
    params: Params,
    up: UpstreamParams,
    C: tl.constexpr,
) -> tl.tensor:
    entry = schedule.entry_of(sources, params, index)
    queries = load_queries(sources, upstream, params, up, entry, head, starts[0], not C.fast, C)
    keys = load_keys(sources, params, entry, head // params.group, starts[1], not C.fast, C)
    pairs = pairs_of(queries, keys, False)
    return derivatives(queries, keys, pairs, bias, sources, params, not C.fast, False, C).d_scores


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
