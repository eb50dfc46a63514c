"""Writes new keys and values into a cache."""

# mypy: disable-error-code="untyped-decorator"

import triton
import triton.language as tl

from tilewise.gpu.kernels import float8, formulas, rows, schedule
from tilewise.gpu.kernels.arguments import Context, Grid, Params, Sources
from tilewise.problem.dtypes import QUANTISED

INT8_LIMIT = tl.constexpr(QUANTISED["int8"])
FLOAT8_LIMIT = tl.constexpr(QUANTISED["float8_e4m3fn"])


@triton.jit
def append(
    sources: Sources,
    new: tl.tuple,
    params: Params,
    grid: Grid,
    new_strides: tl.tuple,
    fills: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """`fills` says for the keys and the values whether each token gets a scale of its own."""
    ctx = Context(sources, params)
    entry, head, start = schedule.locate(ctx, grid, tl.program_id(0), 1, C.keys, False, C.packed)
    i = start + tl.arange(0, C.keys)
    valid = i < entry.sequence.appended
    j = entry.sequence.k_len - entry.sequence.appended + i
    slots = rows.key_slots(ctx, entry, j, valid, C)

    caches, strides = (sources.k, sources.v), (params.strides.k, params.strides.v)
    for n in tl.static_range(len(new)):  # a latent cache has no values of its own
        columns = _columns(C.value_size if n else C.head_size)
        inside = valid[:, None] & (columns < (C.value_size if n else C.head_size))
        starts = rows.query_starts(new[n], new_strides[n], params, entry, head, i)
        x = tl.load(starts[:, None] + columns * new_strides[n].column, inside, 0.0)
        if caches[n].dtype.element_ty.is_int():
            x = x.to(tl.float32)
            scales = sources.v_scale if n else sources.k_scale
            if scales is not None:
                steps = params.strides.v_scale if n else params.strides.k_scale
                scales = rows.key_starts(scales, steps, params, entry, head, slots, C)
            if not fills[n]:  # noqa: SIM102 (decided when compiling)
                if caches[n].dtype.element_ty == tl.int8:
                    seen = formulas.visible(j, entry.sequence.k_start, entry.sequence.k_stop)
                    schedule.mark_bad(sources, entry, rows.any_row((x != x) & seen[:, None]))
            x = _codes(x, scales, valid, fills[n], caches[n].dtype.element_ty)
        starts = rows.key_starts(caches[n], strides[n], params, entry, head, slots, C)
        tl.store(starts[:, None] + columns * schedule.step(strides[n].column), x, inside)


@triton.jit
def _columns(size: tl.constexpr) -> tl.tensor:
    return tl.arange(0, rows.piece_width(size, 1024, 0)).to(tl.int64)[None, :]


@triton.jit
def _codes(
    x: tl.tensor, scales: tl.tensor, valid: tl.tensor, fills: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    limit: tl.constexpr = INT8_LIMIT if dtype == tl.int8 else FLOAT8_LIMIT
    if scales is None:
        scale = tl.full(valid.shape, 1.0, tl.float32)
    elif fills:
        largest = tl.where(rows.any_of(x != x, 1), float("nan"), tl.max(tl.abs(x), 1))
        scale = formulas.token_scale(largest, limit).to(scales.dtype.element_ty)
        tl.store(scales, scale, valid)
    else:
        scale = tl.load(scales, valid, 1.0)
    x = formulas.quantised(x, scale.to(tl.float32)[:, None], limit, formulas.where)
    return float8.nearest(x).to(tl.int8) if dtype == tl.int8 else float8.encode(x)
