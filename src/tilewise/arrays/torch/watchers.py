"""Tests for what is active around a call: a compiler, a transform, a mode or forward-mode autodiff.

A call may read its tensors' memory directly only if none of them is.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch import _C, Tensor
from torch._C._dynamo import eval_frame
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter
from torch.overrides import has_torch_function_unary
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

# These are looked up once, because the checks take a tenth of a small call's time.
_dispatch_modes = _C._len_torch_dispatch_stack
_transforms = _C._are_functorch_transforms_active
jit_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]

PLAIN_TYPES = frozenset((Tensor, Parameter))

_F = TypeVar("_F", bound=Callable[..., Any])


def eager_when_reached(function: _F) -> _F:
    """Keep `torch.compile` from starting a graph in `function` or below it; it may still inline it.

    Where the compiler gives up on a caller it tries each callee, and so would go on to trace the
    code that builds kernels. `torch.compiler.disable` forbids inlining, and takes seconds to load.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def watched(arrays: Iterable[Any]) -> bool:
    """Whether a compiler, a transform, a mode or one of `arrays` requires the operators."""
    return (
        is_dynamo_compiling()
        or _transforms()
        or _dispatch_modes() > 0
        or has_torch_function_unary(None)  # true of any object while a function mode is on
        or jit_tracing()
        or forward_ad._current_level >= 0
        or opaque(arrays)
    )


def transformed() -> bool:
    """Whether `torch.func` or a forward-mode derivative is at work."""
    return _transforms() or forward_mode()


def forward_mode() -> bool:
    """Whether a forward-mode derivative is being taken."""
    return forward_ad._current_level >= 0


class _Probe(_SingleLevelFunction):
    """A node that computes nothing. torch calls its `jvp` only if a tensor has a tangent."""

    apply: Callable[..., Any]

    @staticmethod
    def forward(ctx: Any, found: list[bool], *tensors: Tensor) -> None:
        ctx.found = found
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> None:
        ctx.found.append(True)


def has_tangents(tensors: Iterable[Tensor]) -> bool:
    """Whether one of these has a tangent at the present level of `torch.func`.

    A compiled graph enters forward mode in a way that `forward_mode` cannot see, and `unpack_dual`
    would add a view of each tensor to any graph that is being traced.
    """
    found: list[bool] = []
    if _transforms():
        with enable_single_level_autograd_function():
            _Probe.apply(found, *tensors)
    elif _C._is_fwd_grad_enabled():
        _Probe.apply(found, *tensors)
    return bool(found)


def will_be_used(ctx: Any) -> list[bool]:
    """For each tensor of a node, whether the running backward pass needs its gradient.

    `needs_input_grad` also counts the tensors that `torch.autograd.grad` was not asked about.
    """

    def runs(node: Any) -> bool:
        try:
            return bool(_C._will_engine_execute_node(node))
        except RuntimeError:  # it refuses to answer for a leaf whose gradient was asked for
            return True

    return [node is not None and runs(node) for node, _ in ctx.next_functions]


def exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11, `is_exporting` is true in `compile` too."""
    return torch.compiler._is_exporting_flag


def operators_watched() -> bool:
    """Whether a compiler or a dispatch mode sees each operator, and so may record it."""
    return is_dynamo_compiling() or _dispatch_modes() > 0


def flop_counters() -> list[Any]:
    """The `FlopCounterMode`s that are counting."""
    if is_dynamo_compiling() or not _dispatch_modes():
        return []
    counters = (getattr(mode, "counter", None) for mode in _get_current_dispatch_mode_stack())
    return [counter for counter in counters if hasattr(counter, "flop_registry")]


def known(condition: Any) -> bool:
    """Whether a comparison of sizes holds for all the sizes that a trace stands for.

    Asking for its value would tie the trace to the sizes of its example, or fail if they depend on
    a tensor's contents.
    """
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    if isinstance(condition, Tensor):  # `torch.jit.trace` turns sizes into tensors
        return False
    # Imported late, because it loads SymPy.
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def opaque(arrays: Iterable[Any]) -> bool:
    """Whether some tensor's values are not simply the numbers at its address."""
    try:
        for x in arrays:
            if type(x) in PLAIN_TYPES:
                # If a view's storage has been freed, its address is just its offset in bytes.
                if x.is_neg() or x.is_nested or x.data_ptr() <= 8 * x.storage_offset():
                    return True
            elif isinstance(x, Tensor):
                return True
    except RuntimeError:  # no storage to point to
        return True
    return False
