"""Tracing with torch's tensors, eagerly and under `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from tilewise.rules import lines, tape
from tilewise.rules.symbol import Recorder, build_or_refuse, call_torch, type_named

_F = TypeVar("_F", bound=Callable[..., Any])


class TorchRecorder(Recorder):
    def adopt(self, array: Any) -> Any:
        if isinstance(array, np.ndarray):
            return torch.tensor(array, device=self.like.device)
        if not isinstance(array, torch.Tensor):
            raise self.foreign(array)
        return array if array.device == self.like.device else array.to(self.like.device)


class _Interception(TorchFunctionMode):
    """Dynamo offers a tensor's operations to a mode, but not to a stand-in among its operands."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_torch(func, args, kwargs)


def _constant(function: _F) -> _F:
    """`torch.compiler.assume_constant_result`, which takes seconds to load."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@_constant
def _compiled_line() -> tuple[str, int] | None:
    stack = torch._guards.TracingContext.extract_stack()
    return lines.innermost((frame.filename, frame.lineno or 0) for frame in reversed(stack))


@_constant
def _last_type(steps: tape.Steps) -> str:
    return tape.last_type(steps)


@_constant
def _build(*args: Any) -> tape.Built:
    return build_or_refuse(*args)


class _CompiledRecorder(TorchRecorder):
    """Dynamo follows the recording, and takes all that comes of the tape for a constant."""

    def line(self, depth: int = 1) -> tuple[str, int] | None:
        return _compiled_line()

    def last_type(self, count: int) -> str:
        return _last_type(tuple(self.steps[:count]))

    def run(self, rule: Callable[..., Any], first: int) -> Any:
        with _Interception():
            return super().run(rule, first)

    def build(self, mask: int | None, score: int | None) -> tape.Built:
        return _build(tuple(self.steps), tuple(self.lines), mask, score)

    def _array(self, x: Any) -> int:
        return super()._array(torch.as_tensor(x) if isinstance(x, np.ndarray) else x)

    def _element_type(self, x: Any) -> str | None:
        return type_named(str(x.dtype))


def recorder(like: torch.Tensor) -> Recorder:
    return _CompiledRecorder(like) if torch.compiler.is_dynamo_compiling() else TorchRecorder(like)
