"""From a tile of dot products to scores, visibility and dropout, with queries along either axis."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas
from tilewise.gpu.kernels.arguments import Params, Sources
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
    visible: tl.tensor  # known on the safe path only
    cap_slope: tl.tensor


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
    sources: Sources,
    params: Params,
    edge: tl.constexpr,
    by_key: tl.constexpr,
    C: tl.constexpr,
) -> Scores:
    """`by_key` says that the keys go down the rows. Rows of padding may come out as anything."""
    visible, cap_slope = pairs.valid, 1.0
    if C.deferred:
        scores, gain = products, params.scale
    else:
        scores, gain = products * params.scale, 1.0
    if C.softcap:
        scores = formulas.cap(
            scores,
            params.softcap,
            formulas.approximate_tanh if C.approximate_tanh else formulas.tanh,
        )
        cap_slope = formulas.cap_slope(scores, params.softcap)
    if sources.alibi_slopes is not None:
        at = offset(params.strides.alibi_slopes, params, pairs.entry.index, pairs.head)
        real = pairs.entry.index < params.sequences  # and not the rows past a pack's last offset
        slope = tl.load(sources.alibi_slopes + at, real, 0.0).to(tl.float32)
        scores = formulas.alibi(scores, slope, distances(pairs), formulas.absolute)
    if sources.bias is not None:
        bias = formulas.narrowed(bias)
        if (
            C.softcap
            or sources.alibi_slopes is not None
            or sources.q.dtype.element_ty == tl.float32
        ):
            scores = formulas.add_bias(scores, bias, formulas.where)
        else:  # the same on both paths, since beside a huge bias one rounding more could show
            scores = tl.fma(products, params.scale, bias)
        visible &= bias != -INF
    if sources.mask is not None:
        allowed = load_pairs(sources.mask, params.strides.mask, params, pairs) != 0
        visible &= allowed
        if C.fast:
            scores = tl.where(allowed, scores, -INF)
    if not C.fast:
        visible &= _in_band(pairs, by_key)
        scores = tl.where(visible, scores, -INF)
    elif edge:
        scores = tl.where(_in_band(pairs, by_key), scores, -INF)
    return Scores(scores, gain, visible, cap_slope)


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
def survives(pairs: Pairs, sources: Sources, params: Params) -> tl.tensor:
    """The pairs that dropout keeps."""
    seed, sequence = tl.load(sources.seed), pairs.entry.sequence
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    p = (sequence.q_offset + pairs.i).to(tl.uint32)
    t = (sequence.k_offset + pairs.j).to(tl.uint32)
    index, head = pairs.entry.index.to(tl.uint32), pairs.head.to(tl.uint32)
    first, second = formulas.row_key(low, high, index, head, p, formulas.mix)
    return formulas.keeps(
        first, second, formulas.column_key(t, formulas.mix), params.threshold.to(tl.uint32)
    )
