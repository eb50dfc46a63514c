"""JAX's functions do not accept a `Symbol`, so JAX traces the rule and its jaxpr is replayed."""

import os
import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from tilewise.rules import lines, symbol
from tilewise.rules.symbol import Recorder, Symbol, type_named

# These stay single operations. Their primitives would round, fail or differentiate differently.
_WHOLE = ("floor_divide", "remainder", "relu", "softplus", "logaddexp")
_REASONS = {
    jax.errors.TracerBoolConversionError: symbol.BRANCH,
    jax.errors.TracerArrayConversionError: symbol.PLAIN_INDEX,
    jax.errors.TracerIntegerConversionError: symbol.PLAIN_INDEX,
    jax.errors.ConcretizationTypeError: symbol.PYTHON_NUMBER,
}


class _Slice(NamedTuple):
    """Part of an array. JAX keeps an indexed axis, with length 1, until it squeezes it."""

    view: Any
    indexed: tuple[bool, ...]


class JaxRecorder(Recorder):
    def __init__(self, like: Any) -> None:
        super().__init__(like)
        self._equations: list[Any] = []  # those being replayed, from the outermost
        self._origins: dict[int, tuple[Any, ...]] = {}  # by place: a primitive and its operands
        self._sizes: dict[int, tuple[Any, Any]] = {}  # by id: a tracer, and the dynamic size it is

    def line(self, depth: int = 1) -> tuple[str, int] | None:
        stacks = (equation.source_info.traceback for equation in self._equations[:1])
        frames = (frame for stack in stacks if stack is not None for frame in stack.frames)
        return lines.innermost((frame.file_name, frame.line_num) for frame in frames)

    def adopt(self, array: Any) -> Any:
        return jnp.asarray(array)

    def run(self, rule: Callable[..., Any], first: int) -> Any:
        real = np.float64 if self.like.dtype == np.float64 else np.float32
        examples = (real(0), 0, 0, 0, 0)[first:]
        try:  # JAX caches on the function's identity, and would miss a changed closure
            traced = jax.make_jaxpr(lambda *args: rule(*args))(*examples)
        except tuple(_REASONS) as error:
            stack = reversed(traceback.extract_tb(error.__traceback__))
            line = lines.innermost((frame.filename, frame.lineno or 0) for frame in stack)
            raise TypeError(lines.at(_REASONS[type(error)], line)) from error
        results = self._replay(traced, self.inputs(first))
        if len(results) != 1:
            return tuple(results) or None
        return self._single(results[0], traced.out_avals[0].size)

    def _replay(self, closed: Any, args: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*closed.consts, *args), strict=True))

        def value(var: Any) -> Any:
            literal = isinstance(var, Literal)
            return np.asarray(var.val, var.aval.dtype)[()] if literal else values[var]

        for equation in jaxpr.eqns:
            operands = [value(var) for var in equation.invars]
            self._equations.append(equation)
            traced = any(isinstance(x, Symbol | _Slice | list) for x in operands)
            results = self._translate(equation, operands) if traced else _bind(equation, operands)
            self._equations.pop()
            self._note_size(equation, operands, results)
            values.update(zip(equation.outvars, results, strict=True))
        return [value(var) for var in jaxpr.outvars]

    def _note_size(self, equation: Any, operands: list[Any], results: list[Any]) -> None:
        name = equation.primitive.name
        if name == "dim_as_value":
            self._sizes[id(results[0])] = results[0], equation.params["dim"]
        elif name == "convert_element_type" and id(operands[0]) in self._sizes:
            self._sizes[id(results[0])] = results[0], self._sizes[id(operands[0])][1]

    def _size(self, x: Any) -> Any:
        """The fixed or dynamic size that `x` is, or None."""
        if id(x) in self._sizes:
            return self._sizes[id(x)][1]
        return x if isinstance(x, np.integer) else None

    def _translate(self, equation: Any, args: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if name == "custom_jvp_call":  # a user's own derivative must not be dropped
            function = params["call_jaxpr"].jaxpr.debug_info.func_name
            if _is_whole(function, params["call_jaxpr"]):
                return [self.call(function, args)]
        if name == "jit" and not _is_whole(params["name"], params["jaxpr"]):
            return self._replay(params["jaxpr"], args)
        if name == "cond":
            branches = [self._replay(branch, args[1:]) for branch in params["branches"]]
            return [self._select(args[0], cases) for cases in zip(*branches, strict=True)]
        if equation.primitive.multiple_results and name != "jit":
            self.refuse(f"a rule cannot use {name}")
        if name in ("dynamic_slice", "slice", "gather", "squeeze"):
            return [self._cut(name, params, equation.invars[0].aval.shape, *args)]
        sizes = (var.aval.size for var in equation.invars)
        if name == "concatenate":  # the indices of a gather
            return [[self._single(x, size) for x, size in zip(args, sizes, strict=True)]]
        args = [self._single(x, equation.outvars[0].aval.size) for x in args]
        result = self._elementwise(params.get("name", name), equation, args)
        if type(result) is Symbol:
            self._origins.setdefault(result._place, (name, *args))
        return [result]

    def _elementwise(self, name: str, equation: Any, args: list[Any]) -> Any:
        params, type = equation.params, type_named(str(equation.invars[0].aval.dtype))
        if name in ("broadcast_in_dim", "reshape", "pvary"):
            return args[0]
        if name == "convert_element_type":
            new = type_named(str(params["new_dtype"]))
            return args[0] if new == type else self.call("astype", (args[0], new))
        if name == "select_n":
            return self._select(args[0], args[1:])
        if name == "integer_pow":
            return args[0] ** params["y"]
        if name == "clamp":
            return self.call("clip", (args[1], args[0], args[2]))
        if name == "div" and type == "int":
            return self.call(name, args, {"rounding_mode": "trunc"})
        if name == "round" and params["rounding_method"] != jax.lax.RoundingMethod.TO_NEAREST_EVEN:
            self.refuse("a rule cannot use lax.round; use jnp.round")
        return self.call(name, args)

    def _select(self, which: Any, cases: Sequence[Any]) -> Any:
        result = cases[0]
        for number, case in enumerate(cases[1:], 1):
            chosen = which if len(cases) == 2 else self.call("eq", (which, number))
            result = self.call("where", (chosen, case, result))
        return result

    def _cut(self, name: str, params: Any, shape: tuple[int, ...], x: Any, *starts: Any) -> Any:
        """One of the primitives that indexing turns into."""
        if isinstance(x, list):
            self.refuse("a rule cannot make an array of its arguments; choose with where")
        if any(stride != 1 for stride in params.get("strides") or ()):
            self.refuse(symbol.SLICE)
        part = x if isinstance(x, _Slice) else _Slice(x, (type(x) is Symbol,) * len(shape))
        if name == "squeeze":
            return self._squeeze(part, params["dimensions"])
        if name == "slice":
            starts = params["start_indices"]
            sizes = np.subtract(params["limit_indices"], starts)
            return self._narrow(part, shape, starts, sizes)
        if name == "dynamic_slice":
            return self._narrow(part, shape, starts, params["slice_sizes"])
        axes, (given,) = params["dimension_numbers"], starts
        given = given if isinstance(given, list) else [given]
        by_axis = dict(zip(axes.start_index_map, given, strict=True))
        if params["mode"] == jax.lax.GatherScatterMode.CLIP:
            by_axis = {a: self.call("clip", (i, 0, shape[a] - 1)) for a, i in by_axis.items()}
        starts = tuple(by_axis.get(axis, 0) for axis in range(len(shape)))
        part = self._narrow(part, shape, starts, params["slice_sizes"])
        return self._squeeze(part, axes.collapsed_slice_dims)

    def _narrow(self, part: _Slice, shape: Any, starts: Any, sizes: Any) -> _Slice:
        indices: list[Any] = []
        indexed = list(part.indexed)
        for axis, (length, start, size) in enumerate(zip(shape, starts, sizes, strict=True)):
            if indexed[axis]:
                continue
            indexed[axis] = size == 1 and (length != 1 or type(start) is Symbol)
            if not indexed[axis] and size != length:
                self.refuse(symbol.SLICE)
            indices.append(self._as_written(start, length) if indexed[axis] else slice(None))
        return _Slice(self.index(part.view, tuple(indices)), tuple(indexed))

    def _squeeze(self, part: _Slice, axes: Sequence[int]) -> Any:
        left = [axis for axis, indexed in enumerate(part.indexed) if not indexed]
        indices = tuple(0 if axis in axes else slice(None) for axis in left)
        view = self.index(part.view, indices) if set(left) & set(axes) else part.view
        indexed = tuple(done for axis, done in enumerate(part.indexed) if axis not in axes)
        return view if all(indexed) else _Slice(view, indexed)

    def _single(self, x: Any, size: int) -> Any:
        if size != 1:
            self.refuse("a rule computes with single values, so give every axis an index")
        return self._squeeze(x, range(len(x.indexed))) if isinstance(x, _Slice) else x

    def _as_written(self, index: Any, length: int) -> Any:
        """Undoes JAX's `where(i < 0, i + length, i)`, since a `read` does that by itself."""

        def origin(x: Any) -> tuple[Any, ...]:
            return self._origins.get(x._place, ()) if type(x) is Symbol else ()

        match origin(index):
            case ("select_n", negative, plain, wrapped):
                match origin(negative), origin(wrapped):
                    case ("lt", x, np.integer() as zero), ("add", y, added):
                        if x is y is plain and zero == 0 and self._size(added) == length:
                            return plain
        return index


def _is_whole(name: str, closed: Any) -> bool:
    """A user's own function may have the name of one of JAX's."""
    file = closed.jaxpr.debug_info.func_filename or ""
    return name in _WHOLE and file.startswith(jax.__path__[0] + os.sep)


def _bind(equation: Any, operands: list[Any]) -> list[Any]:
    """Computes a step that needs none of the rule's arguments. Numbers stay numbers."""
    primitive = equation.primitive

    def compute() -> list[Any]:
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
        return list(results) if primitive.multiple_results else [results]

    is_size = primitive.name == "dim_as_value"  # in an export, known only when that runs
    if is_size or not all(isinstance(x, np.generic) for x in operands):
        return compute()
    with jax.ensure_compile_time_eval():
        return [np.asarray(x)[()] if np.ndim(x) == 0 else x for x in compute()]
