"""The patch under `torch.utils.checkpoint`, whose backward pass runs a region of the model again.

The replay must use the kernel that the first run used, although a patch may have begun or ended in
between. Another kernel would save other tensors, and drop other weights. torch has no interface
for this, so the regions are found on the call stack.
"""

import functools
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch
import torch.utils.checkpoint

_MODULE = vars(torch.utils.checkpoint)
_REENTRANT_REPLAY = "CheckpointFunction.backward"
_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks

Patcher = Callable[[], AbstractContextManager[Any]]


def enclosing_frames() -> list[FrameType]:
    """The frames of `torch.utils.checkpoint` that enclose the caller, from the inside out."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_globals is _MODULE:
            frames.append(frame)
        frame = frame.f_back
    return frames


def match_replays(patch: Patcher, origins: Collection[Collection[int]], dropout: float) -> None:
    """Make the regions around a call replay under `patch`, or refuse a call that torch ran first.

    For each active patch, `origins` has the ids of the checkpoint frames in which it began.
    """
    # Without hooks any checkpoint is reentrant, and then only dropout tells the kernels apart.
    if not dropout and _saved_tensor_hooks(True) is None:
        return
    regions = []
    for frame in enclosing_frames():
        name, began_inside = frame.f_code.co_qualname, [id(frame) in ids for ids in origins]
        if name.endswith(".unpack_hook") or (dropout and name == _REENTRANT_REPLAY):
            if not any(began_inside):
                raise ValueError("a checkpoint is replaying a call that torch computed")
            break
        if not all(began_inside):  # a region that patches itself will do so again
            regions.append(frame)
    for frame in regions:
        if frame.f_code.co_qualname == "CheckpointFunction.forward":
            _wrap(frame.f_locals["ctx"], "run_function", patch)
        elif "gen" in frame.f_code.co_varnames and "gen" in frame.f_locals:
            _wrap(frame.f_locals["gen"].gi_frame.f_locals["new_frame"], "recompute_fn", patch)


def _wrap(region: Any, name: str, patch: Patcher) -> None:
    function = getattr(region, name)
    if getattr(function, "func", None) is not _run_patched:
        setattr(region, name, functools.partial(_run_patched, patch, function))


def _run_patched(patch: Patcher, function: Callable[..., Any], *arguments: Any) -> Any:
    with patch():
        return function(*arguments)
