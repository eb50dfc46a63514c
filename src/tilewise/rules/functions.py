"""The elementwise functions of NumPy, torch and JAX, by name, in terms of the graph's operators.

Each promotes its operands as the frameworks do: `bool`, then `int`, then `float`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from tilewise.rules import graph
from tilewise.rules.graph import Node, Type, apply, cast, constant

Function = Callable[..., Node]
_RANKS: tuple[Type, ...] = ("bool", "int", "float")


def _promote(*nodes: Node, least: Type = "int") -> list[Node]:
    type = max(least, *(node.type for node in nodes), key=_RANKS.index)
    return [cast(node, type) for node in nodes]


def _operator(op: str, least: Type = "int") -> Function:
    return lambda *nodes: apply(op, *_promote(*nodes, least=least))


def _binary(op: str, of_bools: Function, least: Type = "int") -> Function:
    def function(x: Node, other: Node) -> Node:
        if x.type == other.type == "bool":
            return of_bools(x, other)
        return apply(op, *_promote(x, other, least=least))

    return function


def _real(function: Function) -> Function:
    return lambda x, *args, **settings: function(cast(x, "float"), *args, **settings)


def _rounding(function: Function) -> Function:
    return lambda x: function(x) if x.type == "float" else x


def _logical(function: Function) -> Function:
    return lambda *nodes: function(*(cast(node, "bool") for node in nodes))


_add, _multiply = _binary("add", graph.any_of), _binary("mul", graph.all_of)
_minimum, _maximum = _binary("min", graph.all_of), _binary("max", graph.any_of)
_subtract, _equal, _unequal, _less, _at_most = map(_operator, ("sub", "eq", "ne", "lt", "le"))
_xor = _operator("xor", "bool")
_floor, _exp, _exp2, _log, _log2, _log1p, _sqrt, _tanh, _sin, _cos, _erf = (
    _operator(op, "float")
    for op in ("floor", "exp", "exp2", "log", "log2", "log1p", "sqrt", "tanh", "sin", "cos", "erf")
)


def _with_alpha(function: Function) -> Function:
    def scaled(x: Node, other: Node, *, alpha: Node | None = None) -> Node:
        return function(x, other if alpha is None else _multiply(other, alpha))

    return scaled


def _where(condition: Node, input: Node, other: Node) -> Node:
    return graph.where(cast(condition, "bool"), *_promote(input, other, least="bool"))


def _clip(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    if x.type == "float":  # a value at a bound keeps its whole gradient, as in torch
        x = x if min is None else _where(_less(x, min), min, x)
        return x if max is None else _where(_less(max, x), max, x)
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _sign(x: Node) -> Node:
    (x,) = _promote(x)
    return graph.where(x > 0, constant(1, x.type), graph.where(x < 0, -1, _detach(x)))


def _detach(x: Node) -> Node:
    return apply("detach", x) if x.type == "float" else x


def _trunc(x: Node) -> Node:
    return graph.where(x < 0, -_floor(-x), _floor(x))


def _round(x: Node) -> Node:
    """A half goes to the even neighbour."""
    below = _floor(x)
    odd = apply("ne", below, 2 * _floor(below * 0.5))
    return graph.where((x - below > 0.5) | (apply("eq", x - below, 0.5) & odd), below + 1, below)


def _floor_divide(x: Node, other: Node) -> Node:
    x, y = _promote(x, other)
    return x // y if x.type == "int" else _floor(x / y)


def _remainder(x: Node, other: Node) -> Node:
    x, y = _promote(x, other)
    return x % y if x.type == "int" else x - _floor(x / y) * y


def _fmod(x: Node, other: Node) -> Node:
    x, y = _promote(x, other)
    return x - _divide(x, y, rounding_mode="trunc") * y


def _divide(x: Node, other: Node, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return cast(x, "float") / cast(other, "float")
    if rounding_mode == "floor":
        return _floor_divide(x, other)
    if rounding_mode != "trunc":
        raise TypeError(f"rounding_mode must be None, 'floor' or 'trunc', got {rounding_mode!r}")
    x, y = _promote(x, other)
    if x.type == "float":
        return _trunc(x / y)
    return graph.where((x < 0) ^ (y < 0), -(-x // y), x // y)


def _power(x: Node, exponent: Node) -> Node:
    if exponent.op == "constant" and exponent.key in EXPONENTS:
        x, n = _promote(x, exponent)[0], exponent.key
        if n < 0:
            return 1 / _power(cast(x, "float"), constant(-n))
        if n == 0.5:
            return _sqrt(x)
        return functools.reduce(_multiply, [x] * int(n)) if n else constant(1, x.type)
    x, y = _promote(x, exponent)
    return _integer_power(x, y) if x.type == "int" else _real_power(x, y)


def _integer_power(x: Node, y: Node) -> Node:
    """A negative power is 0 unless x is 1 or -1, as in torch."""
    bits = graph.where((y < 0) | (y > 63), 62 + (y & 1), y)
    result, square = constant(1), x
    for bit in range(6):
        result = graph.where(apply("ne", bits & 1 << bit, 0), result * square, result)
        square = square * square
    return graph.where((y < 0) & (abs(x) > 1), 0, result)


def _real_power(x: Node, y: Node) -> Node:
    size, half = _exp2(y * _log2(abs(x))), _floor(y * 0.5)
    odd = graph.where(apply("eq", y, 2 * half + 1), -size, math.nan)
    signed = graph.where((x >= 0) | apply("eq", y, 2 * half), size, odd)
    of_zero = graph.where(y > 0, 0.0, graph.where(y < 0, math.inf, 1.0))
    return graph.where(apply("eq", x, 0), of_zero, signed)


def _decay(x: Node) -> Node:
    """exp(-|x|), which never overflows, with a derivative at 0."""
    return _exp(graph.where(x < 0, x, -x))


def _sigmoid(x: Node) -> Node:
    return graph.where(x < 0, _decay(x), 1.0) / (1 + _decay(x))


def _softplus(x: Node) -> Node:
    return graph.where(x < 0, 0.0, x) + _log1p(_decay(x))


def _logaddexp(x: Node, other: Node) -> Node:
    x, y = _promote(x, other, least="float")
    gap = graph.where(apply("eq", x, y) & (abs(x) >= math.inf), 0.0, x - y)
    return graph.where(gap < 0, y, x) + _log1p(_decay(gap))


def _expm1(x: Node) -> Node:
    return graph.where(abs(x) < 1, _tanh(x * 0.5) * (_exp(x) + 1), _exp(x) - 1)


def _relu(x: Node, inplace: Node | None = None) -> Node:
    (x,) = _promote(x)
    return graph.where(x <= 0, 0, x)


def _leaky_relu(x: Node, negative_slope: Node | None = None, inplace: Node | None = None) -> Node:
    slope = 0.01 if negative_slope is None else cast(negative_slope, "float")
    return graph.where(x > 0, x, x * slope)


def _shift_right_logical(x: Node, count: Node) -> Node:
    return graph.where(count > 0, (x >> count) & ~apply("shl", -1, 64 - count), x)


def _convert(x: Node, *targets: Any, dtype: Any = None, **placement: Any) -> Node:
    """Convert to a dtype, or to that of another value. A device is ignored."""
    for target in *targets, dtype:
        if isinstance(target, Node):
            return cast(x, target.type)
        if target in _RANKS:
            return cast(x, target)
        if "complex" in str(target):
            raise TypeError(f"a rule cannot convert a value to {target}")
    return x


def _convert_to(x: Node, dtype: Any, **placement: Any) -> Node:
    if dtype not in _RANKS and not isinstance(dtype, Node):
        raise TypeError(f"{dtype} is not a dtype")
    return _convert(x, dtype)


def _full(like: Node, fill_value: Node, dtype: Type | None = None, **placement: Any) -> Node:
    type = dtype or like.type
    if fill_value.op == "constant" and type == "float":
        return constant(fill_value.key, type)
    return cast(fill_value, type)


# Powers that become products and square roots. Each is a graph of its own.
EXPONENTS = (2, 0.5, 3, -1, -0.5, 1, 4, -2, 0)

_BY_NAMES: dict[str, Function] = {
    "add": _with_alpha(_add),
    "sub subtract": _with_alpha(_subtract),
    "mul multiply": _multiply,
    "div divide truediv true_divide": _divide,
    "floordiv floor_divide": _floor_divide,
    "mod remainder": _remainder,
    "fmod rem": _fmod,
    "pow power": _power,
    "float_power": _real(_power),
    "square": lambda x: _multiply(x, x),
    "reciprocal": _real(lambda x: 1 / x),
    "rsqrt": lambda x: 1 / _sqrt(x),
    "hypot": lambda x, y: _sqrt(_add(_multiply(x, x), _multiply(y, y))),
    "neg negative": _operator("neg"),
    "abs absolute fabs": _operator("abs"),
    "sign sgn": _sign,
    "min minimum": _minimum,
    "max maximum": _maximum,
    "clip clamp": lambda x, a_min=None, a_max=None, **ends: _clip(
        x, **{"min": a_min, "max": a_max, **ends}
    ),
    "clamp_min": lambda x, min: _clip(x, min=min),
    "clamp_max": lambda x, max: _clip(x, max=max),
    "where": _where,
    "masked_fill": lambda x, mask, value: _where(mask, cast(value, x.type), x),
    "lt less": _less,
    "le less_equal": _at_most,
    "gt greater": lambda x, other: _less(other, x),
    "ge greater_equal": lambda x, other: _at_most(other, x),
    "eq equal": _binary("eq", lambda x, y: ~(x ^ y)),
    "ne not_equal": _binary("ne", _xor),
    "isnan": lambda x: _unequal(x, x),
    "isinf": _real(lambda x: abs(x) >= math.inf),
    "isfinite is_finite": _real(lambda x: abs(x) < math.inf),
    "and bitwise_and": _binary("and", graph.all_of),
    "or bitwise_or": _binary("or", graph.any_of),
    "xor bitwise_xor": _xor,
    "not invert bitwise_not": lambda x: ~x,
    "logical_and": _logical(graph.all_of),
    "logical_or": _logical(graph.any_of),
    "logical_xor": _logical(_xor),
    "logical_not": _logical(lambda x: ~x),
    "lshift left_shift bitwise_left_shift shift_left": _operator("shl"),
    "rshift right_shift bitwise_right_shift shift_right_arithmetic": _operator("shr"),
    "shift_right_logical": _shift_right_logical,
    "floor": _rounding(_floor),
    "ceil": _rounding(lambda x: -_floor(-x)),
    "trunc fix": _rounding(_trunc),
    "round rint": _rounding(_round),
    **{op: _operator(op, "float") for op in graph.FUNCTIONS if op != "floor"},
    "log10": lambda x: _log(x) / math.log(10),
    "expm1": _real(_expm1),
    "logaddexp": _logaddexp,
    "tan": lambda x: _sin(x) / _cos(x),
    "sinh": _real(lambda x: (_expm1(x) - _expm1(-x)) * 0.5),
    "cosh": _real(lambda x: (_exp(x) + _exp(-x)) * 0.5),
    "sigmoid logistic expit": _real(_sigmoid),
    "softplus": _real(_softplus),
    "logsigmoid log_sigmoid": _real(lambda x: -_softplus(-x)),
    "silu": _real(lambda x, inplace=None: x * _sigmoid(x)),
    "gelu": _real(lambda x: x * 0.5 * (1 + _erf(x * math.sqrt(0.5)))),
    "relu": _relu,
    "leaky_relu": _real(_leaky_relu),
    "detach stop_gradient": _detach,
    "pos positive clone copy contiguous squeeze": lambda x: x,
    "to as_tensor": _convert,
    "astype type type_as": _convert_to,
    "float double half bfloat16": lambda x: cast(x, "float"),
    "long int short": lambda x: cast(x, "int"),
    "bool": lambda x: cast(x, "bool"),
    "full_like new_tensor": _full,
    "zeros_like": lambda x, **settings: _full(x, constant(0), **settings),
    "ones_like": lambda x, **settings: _full(x, constant(1), **settings),
    "new_full": lambda x, size, fill_value, **settings: _full(x, fill_value, **settings),
    "new_zeros": lambda x, size, **settings: _full(x, constant(0), **settings),
    "new_ones": lambda x, size, **settings: _full(x, constant(1), **settings),
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
