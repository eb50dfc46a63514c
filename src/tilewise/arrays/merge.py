"""Partial results joined with a framework's own operations, which makes it differentiable."""

import contextlib
import functools
import math
from collections.abc import Sequence

import numpy as np

from tilewise.arrays.framework import Framework
from tilewise.problem import softmax
from tilewise.problem.call import Array
from tilewise.problem.dtypes import FLOATS, accumulator


def merge_parts(
    framework: Framework, outs: Sequence[Array], lses: Sequence[Array], unit: float
) -> tuple[Array, Array]:
    """A normalised part is a partial result with `row_max = lse` and `row_sum = 1`.

    `unit` takes a natural logarithm to the base of the lses.
    """
    dtype = framework.spec(outs[0]).dtype
    xp, wide = framework.namespace, accumulator(dtype)
    lses = [framework.cast(lse, wide) / unit for lse in lses]
    # A NaN goes through in silence, as in the kernels.
    with np.errstate(invalid="ignore") if xp is np else contextlib.nullcontext():
        top = functools.reduce(xp.maximum, lses)
        row_max, base, _ = softmax.advance(top, top, xp.maximum, xp.where, xp.exp)
        weights = [xp.exp(lse - base) for lse in lses]
        factor, lse = softmax.normalise(row_max, sum(weights), xp.where, xp.log)
        merged = sum(
            xp.where(part[..., None] == -math.inf, 0.0, framework.cast(out, wide))
            * (weight * factor)[..., None]
            for out, part, weight in zip(outs, lses, weights, strict=True)
        )
    lse = convert_lse(framework, lse, unit)
    return framework.cast(merged, dtype), xp.where(row_max == -math.inf, -math.inf, lse)


def convert_lse(framework: Framework, lse: Array, unit: float) -> Array:
    """A natural lse in another base. A finite one stays finite, since -inf means an empty row."""
    if unit == 1:
        return lse
    xp, fixed = framework.namespace, framework.detach(lse)
    largest = float(np.finfo(framework.spec(lse).dtype).max) / unit * (1 - 2**-20)
    fixed = xp.where(xp.isfinite(fixed), fixed, 0.0)
    return (lse - (fixed - fixed.clip(-largest, largest))) * unit


def check_parts(framework: Framework, outs: Sequence[Array], lses: Sequence[Array]) -> None:
    shape, dtype = framework.spec(outs[0])
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        out_spec, lse_spec = framework.spec(out), framework.spec(lse)
        if dtype not in FLOATS or out_spec.dtype != dtype or lse_spec.dtype not in FLOATS:
            raise TypeError(
                f"outs must share a floating dtype and lses be floating; "
                f"part {i} has {out_spec.dtype} and {lse_spec.dtype}"
            )
        if not shape or out_spec.shape != shape or lse_spec.shape != shape[:-1]:
            raise ValueError(
                f"outs must all have shape {shape} and lses that shape without its last axis; "
                f"part {i} has {out_spec.shape} and {lse_spec.shape}"
            )
