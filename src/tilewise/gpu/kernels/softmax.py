"""The softmax over a tile of scores, and its derivative. Nothing here multiplies matrices."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, schedule
from tilewise.gpu.kernels.arguments import Context, Outputs, Writes
from tilewise.gpu.kernels.formulas import INF, LOG2E
from tilewise.gpu.kernels.schedule import Entry
from tilewise.gpu.kernels.scores import Pairs, Scores, rule_indices, survives

# Up to this score, a fused exponent is rounded less than a float16 weight is.
FAST_LIMIT = tl.constexpr(2048.0)


class Statistics(NamedTuple):
    row_max: tl.tensor
    row_sum: tl.tensor


class Derivatives(NamedTuple):
    kept: tl.tensor  # the probabilities that dropout keeps
    d_modified: tl.tensor  # of the scores after `score_mod`; anything where hidden
    d_scores: tl.tensor  # of the scores before it, and so of the bias
    d_products: tl.tensor  # not yet scaled
    forward: Scores


@triton.jit
def update(
    old: Statistics, scores: Scores, pairs: Pairs, ctx: Context, C: tl.constexpr
) -> tuple[Statistics, tl.tensor, tl.tensor]:
    """(statistics, the weights that dropout keeps, rescale) with one more tile of keys."""
    top = tl.max(scores.scores, 1) * scores.gain
    row_max, base, rescale = formulas.advance(
        old.row_max, top, formulas.maximum, formulas.where, formulas.exp
    )
    if C.fused:
        weights = tl.exp2(tl.fma(scores.scores, scores.gain * LOG2E, (base * -LOG2E)[:, None]))
    else:
        weights = formulas.exp(scores.scores - base[:, None])
    row_sum = tl.fma(old.row_sum, rescale, tl.sum(weights, 1))
    if ctx.sources.seed is not None:
        weights = tl.where(survives(pairs, ctx), weights, 0.0)
    return Statistics(row_max, row_sum), weights, rescale


@triton.jit
def inexact(statistics: Statistics, C: tl.constexpr) -> tl.tensor:
    """The rows whose weights the fast path may have got wrong."""
    row_max, row_sum = statistics
    rows = row_sum != row_sum
    if C.fused:
        rows |= (tl.abs(row_max) > FAST_LIMIT) & (row_max != -INF)
    return rows


@triton.jit
def only(statistics: Statistics, kept: tl.tensor) -> Statistics:
    row_max, row_sum = statistics
    return Statistics(tl.where(kept, row_max, -INF), tl.where(kept, row_sum, 0.0))


@triton.jit
def conclude(
    statistics: Statistics, entry: Entry, head: tl.tensor, ctx: Context
) -> tuple[Statistics, tl.tensor, tl.tensor]:
    """(statistics with the sink, the factor that turns the weighted values into `out`, lse)."""
    row_max, row_sum = statistics
    gain = ctx.params.kept_gain
    if ctx.sources.sinks is not None:
        at = schedule.offset(ctx.params.strides.sinks, ctx.params, entry.index, head)
        sinks = ctx.sources.sinks + at
        owned = (tl.program_id(2) == 0) & (entry.index < ctx.params.sequences)  # by the first split
        sink = formulas.narrowed(tl.load(sinks, owned, -INF))
        row_max, base, rescale = formulas.advance(
            row_max, sink, formulas.maximum, formulas.where, formulas.exp
        )
        row_sum = row_sum * rescale + formulas.exp(sink - base)
        gain *= rescale
    row_sum = tl.where(entry.sequence.bad != 0, float("nan"), row_sum)
    factor, lse = formulas.normalise(row_max, row_sum, formulas.where, formulas.log)
    return Statistics(row_max, row_sum), factor * gain, lse


@triton.jit
def largest_score(statistics: Statistics, entry: Entry) -> tl.tensor:
    """NaN for a row with a NaN score, which `row_max` passes over, and for a bad sequence."""
    row_max, row_sum = statistics
    undefined = ((row_sum != row_sum) & (row_max != INF)) | (entry.sequence.bad != 0)
    return tl.where(undefined, float("nan"), row_max)


@triton.jit
def store(
    outputs: Outputs,
    writes: Writes,
    at: tl.tensor,
    inside: tl.tensor,
    statistics: Statistics,
    lse: tl.tensor,
) -> None:
    tl.store(outputs.lse + at, lse, inside & (writes.lse != 0))
    tl.store(outputs.row_max + at, statistics.row_max, inside & (writes.row_max != 0))
    tl.store(outputs.row_sum + at, statistics.row_sum, inside & (writes.row_sum != 0))


@triton.jit
def rebuild(
    scores: Scores, lse2: tl.tensor, base: tl.tensor, factor: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """The probabilities, from the planes of `terms`."""
    if C.fused:
        weights = tl.exp2(tl.fma(scores.scores, scores.gain * LOG2E, lse2 * -1.0))
    elif C.fast:
        weights = tl.exp2(tl.fma(scores.scores - base, LOG2E, lse2 * -1.0))
    else:
        weights = formulas.exp(scores.scores - base) * factor
    return weights


@triton.jit
def derivatives(
    weights: tl.tensor,
    d_kept: tl.tensor,
    delta: tl.tensor,
    scores: Scores,
    pairs: Pairs,
    ctx: Context,
    C: tl.constexpr,
) -> Derivatives:
    """Back through dropout, the softmax, `score_mod` and the softcap."""
    kept = weights
    if ctx.sources.seed is not None:
        survivors = survives(pairs, ctx)
        kept = tl.where(survivors, weights, 0.0)
        d_kept = tl.where(survivors, d_kept * ctx.params.kept_gain, 0.0)
    d_modified = weights * (d_kept - delta)
    d_scores = d_modified
    if C.rules.score_mod is not None:
        d_scores = C.rules.score_gradient(
            d_modified, scores.unmodified, *rule_indices(pairs), ctx.sources.captured
        )
    d_products = d_scores * scores.cap_slope if C.softcap else d_scores
    if not C.fast or C.rules.score_mod is not None:
        d_scores = tl.where(scores.visible, d_scores, 0.0)
        d_products = tl.where(scores.visible, d_products, 0.0)
    return Derivatives(kept, d_modified, d_scores, d_products, scores)
