"""torch tensors. A call takes the cheapest of three routes that is right.

Plain tensors go straight to the passes, or through one autograd node if they need a gradient.
All else (`torch.compile`, `torch.func`, modes, subclasses) goes through custom operators.
"""

# ruff: noqa: E402
from tilewise.requirements import require

require("torch")

from typing import Any

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from tilewise.arrays import passes, shortcut
from tilewise.arrays.plans import NO_INDICES
from tilewise.arrays.torch import operators, vmap  # noqa: F401 (registers its rules)
from tilewise.arrays.torch.autograd import needs_gradient, record
from tilewise.arrays.torch.snapshots import snapshot
from tilewise.arrays.torch.tensors import Tensors
from tilewise.arrays.torch.watchers import eager_when_reached, watched
from tilewise.problem.call import Array, Call, Indices, Inputs, Options

_any_autocast = torch._C._is_any_autocast_enabled
_AUTOCAST_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Torch(Tensors):
    def adopt_traced(self, x: Any, dtype: str | None, like: Array) -> Array:
        if not is_dynamo_compiling():
            return None
        how: Any = {
            "dtype": None if dtype is None else getattr(torch, dtype),
            "device": like.device,
        }
        if type(x) in (int, float):
            return torch.full((), x, **how)
        tensor = torch.as_tensor(x, **how)
        # torch cannot see a change to a NumPy array, so a backward pass needs its own copy.
        return snapshot(tensor) if isinstance(x, np.ndarray) and torch.is_grad_enabled() else tensor

    @eager_when_reached
    def attend_quickly(self, options: Options, qkv: tuple[Array, ...], indices: Indices) -> Array:
        q, k, v = qkv
        if is_dynamo_compiling() or not (type(q) is type(k) is type(v) is torch.Tensor):
            return None
        arrays = qkv if indices is NO_INDICES else qkv + indices
        if not q.is_cpu or needs_gradient(qkv) or _any_autocast() or watched(arrays):
            return None
        return shortcut.attend(self, options, qkv, indices)

    @eager_when_reached
    def attend(self, call: Call, with_lse: bool) -> tuple[Array, Array]:
        if is_dynamo_compiling() or _any_autocast():
            call = Call(call.options, autocast(call.inputs, call.options.kind), call.indices)
        _, inputs, indices = call
        keep: passes.Keep = "lse" if with_lse else "out"
        if watched(inputs if indices is NO_INDICES else (*inputs, *indices)):
            if inputs.k_new is None:
                results = operators.ATTENTION(*operators.flatten(call), keep)
            else:
                results = operators.APPEND(*operators.flatten(call))
        elif needs_gradient(inputs):
            results = record(operators.run_forward, call, keep)
        else:
            return super().attend(call, with_lse)
        return results[0], results[1] if with_lse else None


def autocast(inputs: Inputs, kind: str) -> Inputs:
    """Cast the operands of the two products, as torch's own attention does."""
    device = inputs.q.device.type
    if device not in ("cpu", "cuda") or not torch.is_autocast_enabled(device):
        return inputs
    dtype = torch.get_autocast_dtype(device)

    def cast(x: Array) -> Array:
        return x.to(dtype) if x is not None and x.dtype in _AUTOCAST_TYPES else x

    if kind != "cached":
        return Inputs(cast(inputs.q), cast(inputs.k), cast(inputs.v), *inputs[3:])
    for cache in (inputs.k, inputs.v):  # a cache is used in place, so the rest follow it
        if cache.dtype in _AUTOCAST_TYPES:
            dtype = cache.dtype
    return inputs._replace(q=cast(inputs.q), k_new=cast(inputs.k_new), v_new=cast(inputs.v_new))


TORCH = Torch()
