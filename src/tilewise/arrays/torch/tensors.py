"""How a back end allocates torch tensors and finds their memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tilewise.arrays import passes
from tilewise.arrays.accept import seed_bits
from tilewise.arrays.framework import Eager, Keep
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.shapes import Shape, Spec

# Types that torch and NumPy exchange only as integers of the same width.
_FOREIGN = {"bfloat16": "int16", "float8_e4m3fn": "int8"}


class Tensors(Eager):
    name = "torch"
    namespace = torch
    tensor_type = torch.Tensor

    def owns(self, x: Any) -> bool:
        return isinstance(x, torch.Tensor)

    def adopt(self, x: np.ndarray[Any, Any], like: Array) -> Array:
        name = x.dtype.name
        if x.ndim == 0 and name not in _FOREIGN:  # a fill needs no copy from the host
            return like.new_full((), x.item(), dtype=getattr(torch, name))
        bits = x.view(_FOREIGN[name]) if name in _FOREIGN else x
        # Copy only the distinct elements of a broadcast mask or bias.
        distinct = bits[(*(slice(None if stride else 1) for stride in x.strides), ...)]
        tensor = torch.from_numpy(distinct.copy()).to(like.device)
        if name in _FOREIGN:  # ONNX cannot export such a view, even to the same dtype
            tensor = tensor.view(getattr(torch, name))
        return tensor if distinct.shape == x.shape else tensor.expand(x.shape)

    def spec(self, x: Array) -> Spec:
        return Spec(tuple(x.shape), _dtype_name(x.dtype))

    def cast(self, x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

    def seed(self, seed: Any, like: Array) -> Array:
        if seed is None:
            return torch.randint(2**63 - 1, (), device=like.device)
        if self.owns(seed) and seed.ndim == 0 and seed.dtype in (torch.int32, torch.int64):
            return seed.to(like.device, torch.int64, copy=True)  # not read, so vmap can map it
        return torch.full((), seed_bits(seed), dtype=torch.int64, device=like.device)

    def detach(self, x: Array) -> Array:
        return x.detach()

    def attend(self, call: Call, keep: Keep) -> Arrays:
        return passes.forward(self, call, keep)

    address = staticmethod(torch.Tensor.data_ptr)  # type: ignore[assignment]

    def device(self, x: Array) -> str:
        return "cpu" if x.is_cpu else str(x.device)

    def allocator(self, dtype: str, like: Array) -> Callable[[Shape], Array]:
        element, device = getattr(torch, dtype), like.device
        # torch parses separate sizes faster than a tuple of them.
        return lambda shape: torch.empty(*shape or [()], dtype=element, device=device)

    def copy(self, x: Array) -> Array:
        return x.clone()

    def numpy(self, x: Array) -> np.ndarray[Any, Any]:
        """A view through DLPack. After `Tensor.numpy`, a tensor could never be resized."""
        if type(x) is np.ndarray:
            return x
        name, x = _dtype_name(x.dtype), x.detach() if x.requires_grad else x
        if name not in _FOREIGN:
            return np.from_dlpack(x)
        import ml_dtypes  # imported late, since it takes as long as compiling a kernel

        bits = np.from_dlpack(x.view(getattr(torch, _FOREIGN[name])))
        return np.asarray(bits.view(getattr(ml_dtypes, name)))

    def claim(self, inputs: Arrays, names: tuple[str, ...]) -> None:
        torch.autograd.graph.increment_version(map(inputs.__getitem__, names))


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


TENSORS = Tensors()
