"""Tracing with torch's tensors, eagerly and under `torch.compile`."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tilewise.rules import lines, tape
from tilewise.rules.functions import FUNCTIONS
from tilewise.rules.rules import MAX_AXES
from tilewise.rules.symbol import (
    Recorder,
    Symbol,
    build_or_refuse,
    call_torch,
    recorder_of,
    type_named,
)

_F = TypeVar("_F", bound=Callable[..., Any])


class TorchRecorder(Recorder):
    def adopt(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):  # torch takes no negative stride and no other byte order
            array = torch.from_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"))
        if not isinstance(array, torch.Tensor):
            raise self.foreign(array)
        return array if array.device == self.like.device else array.to(self.like.device)


class _Proxies(TorchFunctionMode):
    """Gives the rule a tensor for each `Symbol`, and records what happens to those tensors.

    Dynamo cannot index a tensor with any other object, nor compare one with a symbolic number.
    Nothing reads the tensors' values, so a compiler drops them.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder
        self._symbols: dict[torch.Tensor, Symbol] = {}
        self._overwritten: list[int] = []  # places

    def proxy(self, symbol: Symbol) -> torch.Tensor:
        """The tensor that stands for `symbol`.

        For a single value it is empty, has an unusual rank, and has the tape position as its last
        size. Dynamo reads `.shape` without asking the mode, so a part of an array, such as `x[b]`,
        needs its true shape. That proxy is recognised by being on the meta device.
        """
        place = self._recorder.place(symbol)
        if shape := symbol.shape:
            tensor = torch.empty(shape, dtype=symbol.dtype, device="meta")
        else:
            shape = (0,) * MAX_AXES + (place,)
            tensor = torch.empty(shape, dtype=symbol.dtype, device=symbol.device)
        self._symbols[tensor] = symbol
        return tensor

    def restore(self, x: Any) -> Any:
        if type(x) is tuple or type(x) is list:
            return tuple([self.restore(item) for item in x])
        if isinstance(x, torch.Tensor) and x.is_meta and x.ndim != MAX_AXES + 1:
            if x not in self._symbols and not self._recorder.like.is_meta:
                self._recorder.refuse(
                    "a rule computes with single values, so give every axis an index"
                )
            return self._symbols.get(x, x)
        if not isinstance(x, torch.Tensor) or x.ndim != MAX_AXES + 1:
            return x
        if x.shape[-1] in self._overwritten:
            self._recorder.refuse("a rule cannot change a value in place; write x = x + y")
        if x in self._symbols:
            return self._symbols[x]
        from torch._dynamo.comptime import comptime

        comptime(_expect_abs)
        return abs(Symbol(self._recorder, x.shape[-1]))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = f"{func.__name__}", kwargs or {}  # Dynamo needs the f-string
        if name == "__get__":  # the dtype or the device
            return func(*args, **kwargs)
        operands, keywords = self.restore(args), {k: self.restore(x) for k, x in kwargs.items()}
        if recorder_of((operands, tuple(keywords.values()))) is None:
            return func(*args, **kwargs)
        if name in ("size", "__len__"):
            return getattr(operands[0], name)(*operands[1:], **keywords)
        if name in ("__bool__", "__int__", "__float__", "__index__", "item"):
            getattr(operands[0], name)()  # raises the error for the user
        if name.endswith("_") and name[:-1] in FUNCTIONS and name not in ("and_", "or_"):
            # `x += y` looks like `x.add_(y)`. They differ only if the old x is used again.
            self._overwritten.append(self._recorder.place(operands[0]))
            return self.proxy(self._recorder.call(name[:-1], operands, keywords))
        return self.proxy(call_torch(func, operands, keywords))


def _expect_abs(context: Any) -> None:
    """Python's `abs` is the one operation that Dynamo does not show to a mode."""
    function = context.get_local("x").as_proxy().node.target
    if function not in (operator.abs, "abs", "__abs__"):
        raise TypeError(f"under torch.compile, a rule cannot use {function}")


def _constant(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which takes seconds to load."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _compiled_line() -> tuple[str, int] | None:
    stack = torch._guards.TracingContext.extract_stack()
    return lines.innermost((frame.filename, frame.lineno or 0) for frame in reversed(stack))


@_constant
def _last_kind(steps: tape.Steps) -> tape.Kind:
    return tape.last_kind(steps)


@_constant
def _build(*args: Any) -> tape.Built:
    return build_or_refuse(*args)


class _CompiledRecorder(TorchRecorder):
    """Dynamo traces the recording itself, and treats the graphs built from it as constants."""

    def line(self, depth: int = 1) -> tuple[str, int] | None:
        return _compiled_line()

    def kind(self, place: int) -> tape.Kind:
        return _last_kind(tuple(self.steps[: place + 1]))

    def run(self, rule: Callable[..., Any], first: int) -> Any:
        proxies = _Proxies(self)
        inputs = [proxies.proxy(symbol) for symbol in self.inputs(first)]
        with proxies:
            result = rule(*inputs)
        return proxies.restore(result)

    def build(self, mask: int | None, score: int | None) -> tape.Built:
        return _build(tuple(self.steps), tuple(self.lines), mask, score)

    def _array(self, x: Any) -> int:
        return super()._array(torch.as_tensor(x) if isinstance(x, np.ndarray) else x)

    def _element_type(self, x: Any) -> str | None:
        return type_named(str(x.dtype))


def recorder(like: torch.Tensor) -> Recorder:
    return _CompiledRecorder(like) if torch.compiler.is_dynamo_compiling() else TorchRecorder(like)
