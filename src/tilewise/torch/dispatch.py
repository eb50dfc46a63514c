"""The patch: a kernel in torch's dispatcher, where every caller of the operator arrives."""

import threading
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch.backends import cuda, mha
from torch.library import _scoped_library

from tilewise.torch.sdpa import REFUSALS, serve

_OPERATOR = torch.ops.aten.scaled_dot_product_attention.default
# Autograd's keys come first in a call, except in inference mode. All but CPU and CUDA are here
# only so that their calls are counted.
_KEYS = (
    *("CPU", "CUDA", "MPS", "XPU", "NestedTensorCPU", "NestedTensorCUDA"),
    *("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU", "AutogradNestedTensor"),
    "AutogradMeta",
)


@dataclass(eq=False)
class Patch:
    """A patch that is in force, and what has become of the calls since it began."""

    served: int = 0
    passed: int = 0  # on to torch
    reason: str | None = None  # why the latest of those was passed on

    def remove(self) -> None:
        """End this patch. torch is restored once no patch is left."""
        global _patches
        with _lock:
            _patches = tuple(other for other in _patches if other is not self)
            if not _patches:
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


_patches: tuple[Patch, ...] = ()
_undo = ExitStack()
_lock = threading.Lock()


def patch() -> Patch:
    """Send torch's own `scaled_dot_product_attention` calls to tilewise, in every thread.

    The patch lasts until its `remove()`, or to the end of a `with` block. Patches may overlap.

    >>> layer = torch.nn.TransformerEncoderLayer(32, nhead=2).eval()
    >>> with patch() as calls, torch.no_grad():
    ...     out = layer(torch.randn(10, 1, 32))
    >>> calls
    Patch(served=1, passed=0, reason=None)
    """
    global _patches
    with _lock:
        if not _patches:
            library = _undo.enter_context(_scoped_library("aten", "IMPL"))
            for key in _KEYS:
                library.impl(_OPERATOR, _kernel, key)
            # The compiler's dispatcher remembers where the operator led when it last traced it.
            _OPERATOR._dispatch_cache.clear()
            _undo.callback(_OPERATOR._dispatch_cache.clear)
            # In inference, the fast path of torch's own layers goes around the operator.
            _undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
        _patches = (*_patches, Patch())
        return _patches[-1]


def _kernel(*arguments: Any, **keywords: Any) -> Any:
    # Code that needs a second or forward-mode derivative asks for the math kernel in this way.
    # The switch holds for every device, in spite of its module.
    reason = "sdpa_kernel has turned flash attention off"
    if cuda.flash_sdp_enabled():  # type: ignore[no-untyped-call]
        try:
            out = serve(*arguments, **keywords)
        except REFUSALS as refusal:
            reason = str(refusal)
        else:
            for each in _patches:
                each.served += 1
            return out
    for each in _patches:
        each.passed += 1
        each.reason = reason
    return _OPERATOR.decompose(*arguments, **keywords)
