"""The formulas that both back ends share, as Triton functions, and the operations they take."""

# mypy: disable-error-code="untyped-decorator"

from collections.abc import Callable
from types import FunctionType
from typing import Any

import triton
import triton.language as tl

from tilewise.problem import dropout, quantise, softmax, visibility
from tilewise.rules import tables

LOG2E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)  # of float32


def _compiled(formula: Callable[..., Any]) -> Any:
    # Triton resolves annotations among a function's globals, and its interpreter wants `tl` there.
    scope = {"__name__": formula.__module__, "tl": tl, "Any": tl.tensor}
    return triton.jit(FunctionType(formula.__code__, scope))


band = _compiled(visibility.band)
span = _compiled(visibility.span)
live_ranges = _compiled(visibility.live_ranges)
visible = _compiled(visibility.visible)
advance = _compiled(softmax.advance)
normalise = _compiled(softmax.normalise)
mix = _compiled(dropout.mix)
row_key = _compiled(dropout.row_key)
column_key = _compiled(dropout.column_key)
keeps = _compiled(dropout.keeps)
token_scale = _compiled(quantise.token_scale)
quantised = _compiled(quantise.quantise)
level_start = _compiled(tables.level_start)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def where(condition: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.where(condition, a, b)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def narrowed(x: tl.tensor) -> tl.tensor:
    """To float32, in which a finite float64 stays finite."""
    narrow = x.to(tl.float32)
    if x.dtype == tl.float64:
        beyond = (tl.abs(narrow) == INF) & (tl.abs(x) != INF)
        narrow = tl.where(beyond, tl.where(x < 0, -LARGEST, LARGEST), narrow)
    return narrow


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Accurate relative to the result: near 0, where the quotient cancels, by Taylor's series."""
    square = x * x
    series = tl.fma(square, -1382 / 155925, 62 / 2835)
    series = tl.fma(square, tl.fma(square, tl.fma(square, series, -17 / 315), 2 / 15), -1 / 3)
    decay = tl.exp2(tl.abs(x) * (-2 * LOG2E))
    quotient = tl.fdiv(1.0 - decay, 1.0 + decay)
    return tl.where(square < 0.16, tl.fma(x * square, series, x), tl.where(x < 0, -1, 1) * quotient)


@triton.jit
def approximate_tanh(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
