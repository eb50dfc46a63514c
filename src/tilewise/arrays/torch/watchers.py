"""Whether anything stands between a call and its tensors' memory."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import _C, Tensor
from torch._C._dynamo import eval_frame
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

# Bound once, since these checks are a tenth of a small call.
_dispatch_modes = _C._len_torch_dispatch_stack
_function_modes = _C._is_torch_function_mode_enabled
_transforms = _C._are_functorch_transforms_active
_jit_tracing = _C._is_tracing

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
    """Whether a compiler, a transform, a mode or a tensor needs work to go through an operator."""
    return (
        is_dynamo_compiling()
        or _transforms()
        or _dispatch_modes() > 0
        or _function_modes()
        or _jit_tracing()
        or forward_ad._current_level >= 0
        or opaque(arrays)
    )


def transformed() -> bool:
    """Whether `torch.func` or a forward-mode derivative is at work."""
    return _transforms() or forward_ad._current_level >= 0


def opaque(arrays: Iterable[Any]) -> bool:
    """Whether some tensor's values are not simply the numbers at its address."""
    try:
        for x in arrays:
            if x is not None:
                kind = type(x)
                if kind is Tensor or kind is Parameter:
                    # A view of freed storage has its offset, in bytes, for an address.
                    if x.is_neg() or x.is_nested or x.data_ptr() <= 8 * x.storage_offset():
                        return True
                elif isinstance(x, Tensor):
                    return True
    except RuntimeError:  # no storage to point to
        return True
    return False
