"""`patch` registers kernels in torch's dispatcher, through which every attention call goes."""

import sys
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch._guards import CompileContext
from torch.backends import cuda

from tilewise.arrays.torch.watchers import eager_when_reached, has_tangents, transformed
from tilewise.torch import checkpoint, multihead, sdpa
from tilewise.torch.kernels import Kernel, between_compilations, registered

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_MULTIHEAD = torch.ops.aten._native_multi_head_attention.default
# A call reaches an autograd key first, except in inference mode. Devices other than CPU and CUDA
# are listed only so that their calls are counted.
_SDPA_KEYS = (
    *("CPU", "CUDA", "MPS", "XPU", "NestedTensorCPU", "NestedTensorCUDA"),
    *("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU", "AutogradNestedTensor"),
    "AutogradMeta",
)


@dataclass(eq=False)
class Patch:
    """An active patch. It counts the attention calls since it began."""

    served: int = 0  # the calls that tilewise computed
    passed: int = 0  # the calls that it left to torch
    reason: str | None = None  # why it left the latest of those

    @eager_when_reached
    def remove(self) -> None:
        """End this patch. torch is restored once no patch is left."""
        global _patches
        with between_compilations(), _lock:
            _patches = {other: ids for other, ids in _patches.items() if other is not self}
            if not _patches:
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


# Each patch in force, with the ids of the checkpoint frames around its start. The dict is replaced
# and never changed, so that a call needs no lock.
_patches: dict[Patch, set[int]] = {}
_undo = ExitStack()
_lock = threading.Lock()


@eager_when_reached
def patch() -> Patch:
    """Send torch's own attention calls to tilewise, in every thread.

    The patch lasts until its `remove()`, or to the end of a `with` block. Patches may overlap.

    >>> layer = torch.nn.TransformerEncoderLayer(32, nhead=2).eval()
    >>> with patch() as calls, torch.no_grad():
    ...     out = layer(torch.randn(10, 1, 32))
    >>> calls
    Patch(served=1, passed=0, reason=None)
    """
    global _patches
    with between_compilations(), _lock:
        if not _patches:
            _undo.enter_context(registered(_KERNELS))
        new = Patch()
        _patches = _patches | {new: {id(frame) for frame in checkpoint.enclosing_frames()}}
        return new


@eager_when_reached
def _sdpa_kernel(*arguments: Any, **keywords: Any) -> Any:
    try:
        _check_wanted()
        if type(arguments[0]) in sdpa.TRACING_TENSORS or transformed():
            _check_trace(arguments[0])
        # A graph that Dynamo runs as it is can be in forward mode without `transformed` knowing.
        elif _has_compiled() and has_tangents(arguments[:4]):
            raise ValueError("a compiled graph has entered forward mode outside torch.func")
        dropout = arguments[4] if len(arguments) > 4 else 0.0
        checkpoint.match_replays(patch, _patches.values(), dropout)
        return _served(sdpa.serve(*arguments, **keywords))
    except sdpa.REFUSALS as refusal:
        _count_passed(refusal)
    return _SDPA.decompose(*arguments, **keywords)


@eager_when_reached
def _multihead_kernel(keys: Any, *arguments: Any) -> Any:
    try:
        _check_wanted()
        return _served(multihead.serve(*arguments))
    except sdpa.REFUSALS as refusal:
        _count_passed(refusal)
    return _MULTIHEAD.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *arguments)


# Every call passes `BackendSelect` just before its device's kernel, which thus stays in place.
_KERNELS = (
    Kernel(_SDPA, _SDPA_KEYS, _sdpa_kernel),
    Kernel(_MULTIHEAD, ["BackendSelect"], _multihead_kernel, with_keyset=True),
)


def _has_compiled() -> bool:
    """Whether Dynamo has made a graph. Until then, calls are spared the test for tangents."""
    return getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0) > 0


def _check_wanted() -> None:
    if not _patches:
        raise ValueError("another thread has just ended the patch")
    # Although it is in `torch.backends.cuda`, this switch applies to every device.
    if not cuda.flash_sdp_enabled():  # type: ignore[no-untyped-call]
        raise ValueError("sdpa_kernel has turned flash attention off")


def _check_trace(query: Any) -> None:
    compiling = CompileContext.current_compile_id() is not None
    if torch.compiler.is_exporting() or (not compiling and type(query) in sdpa.TRACING_TENSORS):
        raise ValueError("an exported program keeps torch's operator, so that it runs anywhere")


def _served(result: Any) -> Any:
    for each in _patches:
        each.served += 1
    return result


def _count_passed(refusal: Exception) -> None:
    for each in _patches:
        each.passed += 1
        each.reason = str(refusal)
