"""A call on torch tensors takes the cheapest of three routes that gives the right result.

Plain tensors go straight to the passes, or through one autograd node if they need a gradient.
Everything else goes through custom operators: `torch.compile`, `torch.func`, forward mode, dispatch
modes and tensor subclasses. At the end of each route, the composite back end serves any call that
no kernel can.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import is_autocast_enabled
from torch.compiler import is_dynamo_compiling

from tilewise.arrays import passes
from tilewise.arrays.framework import Keep
from tilewise.arrays.torch import composite, operators
from tilewise.arrays.torch.autograd import needs_gradient, record
from tilewise.arrays.torch.snapshots import snapshot
from tilewise.arrays.torch.tensors import Tensors
from tilewise.arrays.torch.watchers import eager_when_reached, watched
from tilewise.problem.call import Array, Arrays, Call
from tilewise.rules.trace import Rule

_AUTOCAST_TYPES = (torch.float32, torch.bfloat16, torch.float16)


class Torch(Tensors):
    def owns_all(self, arrays: Collection[Any]) -> bool:
        return all(map(isinstance, arrays, [torch.Tensor] * len(arrays)))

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
    def with_rules(self, call: Call, mask_mod: Rule, score_mod: Rule, aligned: bool) -> Call:
        return super().with_rules(call, mask_mod, score_mod, aligned)

    @eager_when_reached
    def attend(self, call: Call, keep: Keep) -> Arrays:
        if is_dynamo_compiling() or is_autocast_enabled("cpu") or is_autocast_enabled("cuda"):
            call = Call(call.options, autocast(call.inputs, call.options.kind), call.indices)
        inputs = call.inputs.values()
        if watched((*inputs, *call.indices.values())):
            if not is_dynamo_compiling() and torch.onnx.is_in_onnx_export():
                return composite.attend(call, "a call that is exported to ONNX")
            return operators.forward(call, keep)
        if needs_gradient(inputs):
            return record(operators.run_forward, call, keep)
        if call.options.backend or not call.inputs["q"].is_cpu:
            return operators.run_forward(call, keep)
        return passes.forward(self, call, keep)


def autocast(inputs: Arrays, kind: str) -> Arrays:
    """Cast the operands of the two products, as torch's own attention does."""
    device = inputs["q"].device.type
    if device not in ("cpu", "cuda") or not is_autocast_enabled(device):
        return inputs
    dtype, names = torch.get_autocast_dtype(device), ("q", "k", "v")
    if kind == "cached":  # a cache is used in place, so the rest follow it
        names = ("q", "k_new", "v_new")
        for cache in (inputs["k"], inputs["v"]):
            if cache.dtype in _AUTOCAST_TYPES:
                dtype = cache.dtype
    return {
        name: x.to(dtype) if name in names and x.dtype in _AUTOCAST_TYPES else x
        for name, x in inputs.items()
    }


TORCH = Torch()
