"""Writes a rule's graph as the source of a Triton function."""

import hashlib
import linecache
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import triton
import triton.language as tl

from tilewise.gpu.kernels import formulas, operators
from tilewise.rules import graph
from tilewise.rules.graph import Node

_DTYPES = {"bool": "tl.int1", "int": "tl.int64", "float": "tl.float32"}
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}

# An operator's text, by its name, or by its name and the type of its last operand.
_TEXTS: dict[Any, str] = {
    **{op: f"{{}} {symbol} {{}}" for op, symbol in _INFIX.items()},
    **{(op, "int"): f"{{}} {symbol} {{}}" for op, symbol in _COMPARISONS.items()},
    # Triton's interpreter would take the bare result for a float when it broadcasts it.
    **{(op, "float"): f"tl.where({{}} {x} {{}}, True, False)" for op, x in _COMPARISONS.items()},
    **{op: f"tl.{op}({{}})" for op in ("abs", "floor", "exp2", "log", "log2", "sin", "cos", "erf")},
    **{op: f"operators.{op}({{}}, {{}})" for op in ("floordiv", "mod", "shl", "shr")},
    ("min", "int"): "tl.minimum({}, {})",
    ("max", "int"): "tl.maximum({}, {})",
    ("min", "float"): "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    ("max", "float"): "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    ("neg", "int"): "-{}",
    ("neg", "float"): "{} * -1.0",  # Triton's minus subtracts from 0, which never gives -0.0
    ("to_int", "bool"): "{}.to(tl.int64)",
    ("to_int", "float"): "operators.to_int({})",
    "to_float": "{}.to(tl.float32)",
    "not": "~{}",
    "where": "tl.where({}, {}, {})",
    "sqrt": "tl.sqrt_rn({})",
    "exp": "formulas.exp({})",
    "tanh": "formulas.tanh({})",
    "log1p": "operators.log1p({})",
    "detach": "{}",
}
APPROXIMATE_TANH = _TEXTS | {"tanh": "formulas.approximate_tanh({})"}


def render(
    roots: Sequence[Node],
    inputs: Sequence[Node],
    arrays: Sequence[str] | None = None,
    texts: Mapping[Any, str] = _TEXTS,
) -> Any:
    """A function that takes a tensor for each of `inputs`, and returns the value of each root.

    The tensors broadcast, so a value that depends only on the query is computed once for its row.
    Where the graph reads arrays or numbers, `arrays` names the arrays in the order in which a
    `Captured` holds them, and the function takes that `Captured` last.
    """
    parameters = [f"x{n}" for n in range(len(inputs))]
    lines: list[str] = []

    def step(node: Node, *operands: str) -> str:
        name = f"v{len(lines)}"
        lines.append(f"    {name} = {_expression(node, operands, arrays or (), texts)}\n")
        return name

    names = graph.fold(roots, step, dict(zip(inputs, parameters, strict=True)))
    lines.append(f"    return {', '.join(names[root] for root in roots)}\n")
    return _define(parameters + ([] if arrays is None else ["captured"]), lines)


def _expression(
    node: Node, operands: Sequence[str], arrays: Sequence[str], texts: Mapping[Any, str]
) -> str:
    dtype = _DTYPES[node.type]
    if node.op == "constant" and node.type == "float":  # by its bits, which keep NaN and -0.0
        with np.errstate(over="ignore"):
            bits = np.float32(node.key).view(np.int32)
        return f"tl.cast({bits}, tl.int32).to({dtype}, bitcast=True)"
    if node.op == "constant":
        return f"tl.cast({node.key}, {dtype})"
    if node.op == "number":
        return f"tl.cast(captured.numbers[{node.key}], {dtype})"
    if node.op == "size":
        name, axis = node.key
        return f"captured.arrays[{arrays.index(name)}].sizes[{axis}].to({dtype})"
    if node.op == "read":
        indices = "".join(f"{index}, " for index in operands)
        element = f"operators.read(captured.arrays[{arrays.index(node.key)}], ({indices}))"
        return f"{element} != 0" if node.type == "bool" else f"{element}.to({dtype})"
    return (texts.get(node.op) or texts[node.op, node.args[-1].type]).format(*operands)


def _define(parameters: list[str], body: list[str]) -> Any:
    """Triton reads a function's source through `linecache`, and tells functions apart by name."""
    rest = f"({', '.join(parameters)}):\n"
    name = f"rule_{hashlib.sha256(''.join([rest, *body]).encode()).hexdigest()[:24]}"
    lines, path = [f"def {name}{rest}", *body], f"<tilewise {name}>"
    linecache.cache[path] = sum(map(len, lines)), None, lines, path
    scope: dict[str, Any] = {"tl": tl, "formulas": formulas, "operators": operators}
    scope["__name__"] = __name__
    exec(compile("".join(lines), path, "exec"), scope)
    return triton.jit(scope[name])
