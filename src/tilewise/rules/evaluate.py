"""A graph computed with a framework's own operations, on arrays that broadcast."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.rules import graph
from tilewise.rules.graph import Node

Array = Any

_PYTHON = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{op: getattr(operator, op) for op in ("lt", "le", "eq", "ne")},
    "div": operator.truediv,
    "exp2": lambda x: 2.0**x,  # which both of torch's ONNX exporters know
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


class Operations(NamedTuple):
    """What differs between NumPy, torch and JAX. A dtype is given by its name."""

    xp: Any
    real: str
    integer: str
    array: Callable[[Any, str], Array]  # from a Python number
    cast: Callable[[Array, str], Array]
    erf: Callable[[Array], Array]
    detach: Callable[[Array], Array]
    # `scatter(base, columns, x)` is `base` with x at those columns of each row, perhaps in place.
    scatter: Callable[[Array, Array, Array], Array]
    floor_divide: Callable[[Array, Array], Array] = operator.floordiv


def numpy_operations(real: str = "float32") -> Operations:
    erf = np.vectorize(math.erf, otypes=[real])

    def scatter(base: Array, columns: Array, x: Array) -> Array:
        np.put_along_axis(base, columns, x, -1)
        return base

    return Operations(np, real, "int64", np.asarray, np.asarray, erf, np.asarray, scatter)


def torch_operations(real: str, device: Any) -> Operations:
    import torch

    def array(value: Any, dtype: str) -> Array:
        value = int(value) if type(value) is bool else value  # `torch.jit.trace` fails on a bool
        return torch.scalar_tensor(value, dtype=getattr(torch, dtype), device=device)

    def cast(x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

    def scatter(base: Array, columns: Array, x: Array) -> Array:
        return base.scatter(-1, columns, x)

    def divide(x: Array, y: Array) -> Array:
        """The tracing ONNX exporter would round `x // y` towards zero."""
        return torch.div(x, y, rounding_mode="floor")

    return Operations(torch, real, "int64", array, cast, torch.erf, torch.detach, scatter, divide)


def jax_operations(real: str) -> Operations:
    """Without JAX's 64-bit mode, the integers are int32."""
    import jax

    xp, integer = jax.numpy, jax.dtypes.canonicalize_dtype(int).name
    erf, detach = jax.lax.erf, jax.lax.stop_gradient

    def scatter(base: Array, columns: Array, x: Array) -> Array:
        return xp.put_along_axis(base, columns, x, -1, inplace=False)

    return Operations(xp, real, integer, xp.asarray, xp.asarray, erf, detach, scatter)


def evaluate(
    roots: Sequence[Node],
    inputs: Mapping[Node, Array],
    arrays: Mapping[str, Array],
    numbers: Sequence[Any],
    operations: Operations,
) -> list[Array]:
    """The value of each root. `inputs` gives that of any node, and must hold the inputs in use.

    Failures are not reported: evaluate `analysis.fails` for that.

    >>> from tilewise.rules.graph import KV_IDX, Q_IDX, number
    >>> inputs = {Q_IDX: np.arange(3)[:, None], KV_IDX: np.arange(2)}
    >>> evaluate([(Q_IDX - KV_IDX) % number(0, "int")], inputs, {}, [3], numpy_operations())[0]
    array([[0, 2],
           [1, 0],
           [2, 1]])
    """
    dtypes = {"bool": "bool", "int": operations.integer, "float": operations.real}

    def step(node: Node, *args: Array) -> Array:
        dtype = dtypes[node.type]
        if node.op == "constant":
            return operations.array(node.key, dtype)
        if node.op == "number":
            return operations.array(numbers[node.key], dtype)
        if node.op == "size":
            return operations.array(arrays[node.key[0]].shape[node.key[1]], dtype)
        if node.op == "read":
            return _read(arrays[node.key], args, dtype, operations)
        if node.op == "input":
            raise KeyError(f"the graph needs a value for {node.key}")
        return _apply(node, args, operations)

    if operations.xp is not np:
        values = graph.fold(roots, step, inputs)
    else:
        with np.errstate(all="ignore"):
            values = graph.fold(roots, step, inputs)
    return [values[root] for root in roots]


def _apply(node: Node, args: Sequence[Array], operations: Operations) -> Array:
    op, xp, x, y = node.op, operations.xp, args[0], args[-1]
    bits, divide = int(operations.integer.removeprefix("int")), operations.floor_divide
    if op in _PYTHON:
        return _PYTHON[op](*args)
    if op in ("floordiv", "mod"):  # -1 is set apart because the least integer over it traps
        apart = (y == 0) | (y == -1)
        divisor = xp.where(apart, 1, y)
        return x % divisor if op == "mod" else xp.where(apart, x * y, divide(x, divisor))
    if op in ("shl", "shr"):
        inside = (y >= 0) & (y < bits)
        count = xp.where(inside, y, bits - 1)
        # ONNX shifts only unsigned integers. The largest power overflows, so it takes two steps.
        last = operations.cast(count == bits - 1, operations.integer)
        power, rest = 2 ** (count - last), 1 + last
        if op == "shl":
            return xp.where(inside, x * power * rest, 0)
        return divide(divide(x, power), rest)
    if op == "to_int" and node.args[0].type == "float":
        limit = 2 ** (bits - 1)
        whole = operations.cast(xp.where(abs(x) < float(limit), x, 0.0), operations.integer)
        return xp.where(x >= float(limit), limit - 1, xp.where(x <= -float(limit), -limit, whole))
    if op in ("to_int", "to_float"):
        return operations.cast(x, operations.integer if op == "to_int" else operations.real)
    if op in ("erf", "detach"):
        return getattr(operations, op)(x)
    return getattr(xp, {"min": "minimum", "max": "maximum"}.get(op, op))(*args)


def _read(array: Array, indices: Sequence[Array], dtype: str, operations: Operations) -> Array:
    xp, zero = operations.xp, operations.array(0, dtype)
    if 0 in array.shape:
        return zero
    inside, places = operations.array(True, "bool"), []
    for index, length in zip(indices, array.shape, strict=True):
        within = (index >= -length) & (index < length)
        inside = inside & within
        # The tracing ONNX exporter joins the indices into one, which a negative one would spoil.
        places.append(xp.where(within, xp.where(index < 0, index + length, index), 0))
    # Widening first lets a half type's gradient be summed in the wider one, but copies the array.
    source = array if xp is np else operations.cast(array, dtype)
    if any(place.ndim == 0 for place in places):  # torch would ask such an index for its value
        values = source[tuple(place[..., None] for place in places)][..., 0]
    else:
        values = source[tuple(places)]
    return xp.where(inside, operations.cast(values, dtype), zero)
