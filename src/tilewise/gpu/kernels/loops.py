"""The loops over the tiles that a program meets, on either path.

Each calls `step(state, own, start, ctx, edge, C)` for the tile that begins at row `start`, and
returns the last state. With `suspect` None, that is the fast path. Otherwise it is the safe path,
which is skipped unless `suspect` is true.

With a `mask_mod`, the loops run once for each run of tiles that it leaves.
"""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from tilewise.gpu.kernels import schedule, search
from tilewise.gpu.kernels.arguments import Context
from tilewise.gpu.kernels.schedule import Sweep


@triton.jit
def over_keys(
    step: tl.constexpr,
    state: tl.tuple,
    queries: tl.tuple,
    sweep: Sweep,
    ctx: Context,
    suspect: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """For a program that owns `queries`."""
    if C.rules.tile_test is None:
        state = _key_tiles(step, state, queries, sweep, ctx, suspect, C)
    else:
        heads = queries.head + 0 * queries.i
        own = search.owned(
            queries.entry, (tl.min(heads), tl.max(heads)), queries.i, queries.q.valid
        )
        start = sweep.start if suspect is None else tl.where(suspect, sweep.start, sweep.stop)
        while start < sweep.stop:
            run = search.next_run(sweep, start, own, ctx, False, C)
            state, start = _key_tiles(step, state, queries, run, ctx, suspect, C), run.stop
    return state


@triton.jit
def _key_tiles(
    step: tl.constexpr,
    state: tl.tuple,
    queries: tl.tuple,
    sweep: Sweep,
    ctx: Context,
    suspect: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    if suspect is None and ctx.sources.lists is not None:  # any tile may hold unused entries
        for tile in tl.range(sweep.start, sweep.stop, num_stages=C.stages):
            state = step(state, queries, tile * C.keys, ctx, True, C)
    elif suspect is None:
        for tile in tl.range(sweep.inner_start, sweep.inner_stop, num_stages=C.stages):
            state = step(state, queries, tile * C.keys, ctx, False, C)
        for n in tl.range(schedule.edge_count(sweep), num_stages=C.stages):
            state = step(state, queries, schedule.edge_tile(sweep, n) * C.keys, ctx, True, C)
    else:
        stop = tl.where(suspect, sweep.stop, 0) * C.keys
        for start in tl.range(
            sweep.start * C.keys, stop, C.fallback.keys, num_stages=C.fallback.stages
        ):
            state = step(state, queries, start, ctx, True, C.fallback)
    return state


@triton.jit
def over_queries(
    step: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    sweep: Sweep,
    ctx: Context,
    suspect: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """For a program that owns `own.keys`, whose group begins at `own.head`.

    Here `start` is a pair: the query head, and the row.
    """
    if C.rules.tile_test is None:
        state = _query_tiles(step, state, own, sweep, ctx, suspect, C)
    else:
        heads = own.head, own.head + ctx.params.group - 1
        keys = search.owned(own.entry, heads, own.keys.j, own.keys.k.valid)
        start = sweep.start if suspect is None else tl.where(suspect, sweep.start, sweep.stop)
        while start < sweep.stop:
            run = search.next_run(sweep, start, keys, ctx, True, C)
            state, start = _query_tiles(step, state, own, run, ctx, suspect, C), run.stop
    return state


@triton.jit
def _query_tiles(
    step: tl.constexpr,
    state: tl.tuple,
    own: tl.tuple,
    sweep: Sweep,
    ctx: Context,
    suspect: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    group = ctx.params.group if ctx.sources.lists is None else 1  # a use has its heads as rows
    if suspect is None and ctx.sources.lists is not None:
        for tile in tl.range(sweep.start, sweep.stop, num_stages=C.stages):
            state = step(state, own, (own.head, tile * C.queries), ctx, True, C)
    elif suspect is None:
        tiles = sweep.inner_stop - sweep.inner_start
        for n in tl.range(tiles * group, num_stages=C.stages):
            first = (sweep.inner_start + n % tiles) * C.queries
            state = step(state, own, (own.head + n // tiles, first), ctx, False, C)
        tiles = schedule.edge_count(sweep)
        for n in tl.range(tiles * group, num_stages=C.stages):
            first = schedule.edge_tile(sweep, n % tiles) * C.queries
            state = step(state, own, (own.head + n // tiles, first), ctx, True, C)
    else:
        tiles = tl.where(suspect, sweep.stop - sweep.start, 0) * (C.queries // C.fallback.queries)
        for n in tl.range(tiles * group, num_stages=C.fallback.stages):
            first = sweep.start * C.queries + n % tiles * C.fallback.queries
            state = step(state, own, (own.head + n // tiles, first), ctx, True, C.fallback)
    return state
