"""From a tile of dot products to scores, visibility and dropout, with queries along either axis."""

# mypy: disable-error-code="untyped-decorator"

from typing import NamedTuple

import triton
import triton.language as tl

from tilewise.gpu.kernels import rules
from tilewise.gpu.kernels.arguments import Layout, Sources
from tilewise.gpu.kernels.places import Place, key_span, offset, query_span, step
from tilewise.gpu.kernels.rules import INF
from tilewise.problem.shapes import Strides


class Pairs(NamedTuple):
    """A tile of queries by keys. Each tensor broadcasts to it."""

    place: Place
    head: tl.tensor
    i: tl.tensor
    j: tl.tensor
    valid: tl.tensor  # neither is padding


class Scores(NamedTuple):
    scores: tl.tensor  # -inf where hidden
    gain: tl.tensor  # what they still have to be multiplied by
    visible: tl.tensor  # known on the careful path only
    cap_slope: tl.tensor


@triton.jit
def load_pairs(x: tl.tensor, strides: Strides, layout: Layout, pairs: Pairs) -> tl.tensor:
    """A tile of the mask or the bias; a 0 if there is none."""
    if x is None:
        tile = 0.0
    else:
        x += offset(strides, layout, pairs.place.index, pairs.head)
        x += pairs.i.to(tl.int64) * strides.row
        tile = tl.load(x + pairs.j.to(tl.int64) * step(strides.column), pairs.valid, 0)
    return tile


@triton.jit
def score(
    products: tl.tensor,
    bias: tl.tensor,
    pairs: Pairs,
    sources: Sources,
    layout: Layout,
    edge: tl.constexpr,
    by_key: tl.constexpr,
    C: tl.constexpr,
) -> Scores:
    """`by_key` says that the keys go down the rows. Rows of padding may come out as anything."""
    visible, cap_slope = pairs.valid, 1.0
    if C.deferred:
        scores, gain = products, layout.scale
    else:
        scores, gain = products * layout.scale, 1.0
    if C.softcap:
        scores = rules.cap(scores, layout.softcap, rules.rough_tanh if C.rough else rules.tanh)
        cap_slope = rules.cap_slope(scores, layout.softcap)
    if sources.alibi_slopes is not None:
        at = offset(layout.strides.alibi_slopes, layout, pairs.place.index, pairs.head)
        real = pairs.place.index < layout.sequences  # and not the rows past a pack's last offset
        slope = tl.load(sources.alibi_slopes + at, real, 0.0).to(tl.float32)
        scores = rules.alibi(scores, slope, distances(pairs), rules.absolute)
    if sources.bias is not None:
        bias = rules.narrowed(bias)
        if (
            C.softcap
            or sources.alibi_slopes is not None
            or sources.q.dtype.element_ty == tl.float32
        ):
            scores = rules.add_bias(scores, bias, rules.where)
        else:  # the same on both paths, since beside a huge bias one rounding more could show
            scores = tl.fma(products, layout.scale, bias)
        visible &= bias != -INF
    if sources.mask is not None:
        allowed = load_pairs(sources.mask, layout.strides.mask, layout, pairs) != 0
        visible &= allowed
        if C.quick:
            scores = tl.where(allowed, scores, -INF)
    if not C.quick:
        visible &= _in_band(pairs, by_key)
        scores = tl.where(visible, scores, -INF)
    elif edge:
        scores = tl.where(_in_band(pairs, by_key), scores, -INF)
    return Scores(scores, gain, visible, cap_slope)


@triton.jit
def _in_band(pairs: Pairs, by_key: tl.constexpr) -> tl.tensor:
    if by_key:
        inside = rules.visible(pairs.i, *query_span(pairs.place.sequence, pairs.j))
    else:
        inside = rules.visible(pairs.j, *key_span(pairs.place.sequence, pairs.i))
    return inside


@triton.jit
def distances(pairs: Pairs) -> tl.tensor:
    """p - t."""
    shift = pairs.place.sequence.q_offset - pairs.place.sequence.k_offset
    near = tl.minimum(tl.maximum(shift, -(2**30)), 2**30 - 1)  # the part that int32 has room for
    return (pairs.i + near.to(tl.int32) - pairs.j).to(tl.float32) + (shift - near).to(tl.float32)


@triton.jit
def survives(pairs: Pairs, sources: Sources, layout: Layout) -> tl.tensor:
    """The pairs that dropout keeps."""
    seed, sequence = tl.load(sources.seed), pairs.place.sequence
    low, high = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    p = (sequence.q_offset + pairs.i).to(tl.uint32)
    t = (sequence.k_offset + pairs.j).to(tl.uint32)
    index, head = pairs.place.index.to(tl.uint32), pairs.head.to(tl.uint32)
    first, second = rules.row_key(low, high, index, head, p, rules.mix)
    return rules.keeps(
        first, second, rules.column_key(t, rules.mix), layout.threshold.to(tl.uint32)
    )
