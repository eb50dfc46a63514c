"""From a tile of dot products to scores, visibility and dropout, with queries along either axis."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import builtin, formulas
from tilewise.gpu.kernels.arguments import Context, Params
from tilewise.gpu.kernels.formulas import INF
from tilewise.gpu.kernels.schedule import Entry, key_span, offset, query_span, step
from tilewise.problem.shapes import Strides


class Pairs(NamedTuple):
    """A tile of queries by keys. Each tensor broadcasts to it."""

    entry: Entry
    head: tl.tensor
    i: tl.tensor
    j: tl.tensor
    valid: tl.tensor  # neither is padding


class Scores(NamedTuple):
    scores: tl.tensor  # -inf where hidden
    gain: tl.tensor  # what they still have to be multiplied by
    visible: tl.tensor  # known on the safe path, and wherever there is a `score_mod`
    cap_slope: tl.tensor
    unmodified: tl.tensor  # the scores that `score_mod` was given


@triton.jit
def load_pairs(x: tl.tensor, strides: Strides, params: Params, pairs: Pairs) -> tl.tensor:
    """A tile of the mask or the bias; a 0 if there is none."""
    if x is None:
        tile = 0.0
    else:
        x += offset(strides, params, pairs.entry.index, pairs.head)
        x += pairs.i.to(tl.int64) * strides.row
        tile = tl.load(x + pairs.j.to(tl.int64) * step(strides.column), pairs.valid, 0)
    return tile


@triton.jit
def score(
    products: tl.tensor,
    bias: tl.tensor,
    pairs: Pairs,
    ctx: Context,
    edge: tl.constexpr,
    by_key: tl.constexpr,
    C: tl.constexpr,
) -> Scores:
    """Scale, softcap, ALiBi, bias, mask, band and the user's rules, in that order.

    `by_key` says that the keys go down the rows. Only a tile on an `edge` can hold a pair that the
    band or `mask_mod` hides. Rows of padding may come out as anything.
    """
    visible, cap_slope = pairs.valid, 1.0
    if C.deferred:
        scores, gain = products, ctx.params.scale
    else:
        scores, gain = products * ctx.params.scale, 1.0
    if C.softcap:
        cap: tl.constexpr = builtin.approximate_cap if C.approximate_tanh else builtin.cap
        scores = cap(scores, ctx.params.softcap)
        cap_slope = builtin.cap_slope(scores, ctx.params.softcap)
    if ctx.sources.alibi_slopes is not None:
        scores = builtin.alibi(scores, _slope(pairs, ctx), distances(pairs))
    if ctx.sources.bias is not None:
        bias = formulas.narrowed(bias)
        wide: tl.constexpr = ctx.sources.q.dtype.element_ty == tl.float32
        if C.softcap or ctx.sources.alibi_slopes is not None or wide:
            scores = builtin.add_bias(scores, bias)
        else:  # Both paths round once, since beside a huge bias a second rounding could show.
            scores = tl.fma(products, ctx.params.scale, bias)
        visible &= bias != -INF
    if ctx.sources.mask is not None:
        allowed = load_pairs(ctx.sources.mask, ctx.params.strides.mask, ctx.params, pairs) != 0
        visible &= allowed
        if C.fast:
            scores = tl.where(allowed, scores, -INF)

    unmodified = scores
    if C.rules.score_mod is not None or (edge and C.rules.mask_mod is not None):
        if edge:
            visible &= _in_band(pairs, by_key)
        scores, visible = _apply_rules(scores, visible, pairs, ctx, edge, C)
    elif not C.fast:
        visible &= _in_band(pairs, by_key)
        scores = tl.where(visible, scores, -INF)
    elif edge:
        scores = tl.where(_in_band(pairs, by_key), scores, -INF)
    return Scores(scores, gain, visible, cap_slope, unmodified)


@triton.jit
def _apply_rules(
    scores: tl.tensor,
    visible: tl.tensor,
    pairs: Pairs,
    ctx: Context,
    edge: tl.constexpr,
    C: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """(scores, visible). A pair for which a rule fails is visible with a NaN, and so is its row."""
    failed = tl.cast(False, tl.int1)
    if edge and C.rules.mask_mod is not None:
        allowed, mask_failed = C.rules.mask_mod(*rule_indices(pairs), ctx.sources.captured)
        failed = visible & mask_failed
        visible &= allowed
    if C.rules.score_mod is not None:
        modified, score_failed = C.rules.score_mod(
            scores, *rule_indices(pairs), ctx.sources.captured
        )
        scores = tl.broadcast(modified, scores)[0]
        failed |= visible & score_failed
        visible &= scores != -INF
    return tl.where(failed, float("nan"), tl.where(visible, scores, -INF)), visible | failed


@triton.jit
def rule_indices(pairs: Pairs) -> tl.tuple:
    """`b`, `h`, `q_idx` and `kv_idx`, in int64."""
    index, sequence = pairs.entry
    positions = sequence.q_offset + pairs.i, sequence.k_offset + pairs.j
    return index.to(tl.int64), pairs.head.to(tl.int64), positions[0], positions[1]


@triton.jit
def _slope(pairs: Pairs, ctx: Context) -> tl.tensor:
    at = offset(ctx.params.strides.alibi_slopes, ctx.params, pairs.entry.index, pairs.head)
    # The rows past a pack's last offset have no slope.
    real = pairs.entry.index < ctx.params.sequences
    return tl.load(ctx.sources.alibi_slopes + at, real, 0.0).to(tl.float32)


@triton.jit
def _in_band(pairs: Pairs, by_key: tl.constexpr) -> tl.tensor:
    if by_key:
        inside = formulas.visible(pairs.i, *query_span(pairs.entry.sequence, pairs.j))
    else:
        inside = formulas.visible(pairs.j, *key_span(pairs.entry.sequence, pairs.i))
    return inside


@triton.jit
def distances(pairs: Pairs) -> tl.tensor:
    """p - t."""
    shift = pairs.entry.sequence.q_offset - pairs.entry.sequence.k_offset
    near = tl.minimum(tl.maximum(shift, -(2**30)), 2**30 - 1)  # the part that int32 has room for
    return (pairs.i + near.to(tl.int32) - pairs.j).to(tl.float32) + (shift - near).to(tl.float32)


@triton.jit
def survives(pairs: Pairs, ctx: Context) -> tl.tensor:
    """The pairs that dropout keeps."""
    seed, sequence = tl.load(ctx.sources.seed), pairs.entry.sequence
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    p = (sequence.q_offset + pairs.i).to(tl.uint32)
    t = (sequence.k_offset + pairs.j).to(tl.uint32)
    index, head = pairs.entry.index.to(tl.uint32), pairs.head.to(tl.uint32)
    if ctx.params.broadcast_dropout is not None:
        index, head = index * 0, head * 0
    first, second = formulas.row_key(low, high, index, head, p, formulas.mix)
    return formulas.keeps(
        first, second, formulas.column_key(t, formulas.mix), ctx.params.threshold.to(tl.uint32)
    )
