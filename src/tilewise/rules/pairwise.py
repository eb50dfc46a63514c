"""A user's rule called on real numbers, in float64. The reference uses this, and no graph."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.rules.trace import is_a

Rule = Callable[..., Any]


def call_on_pairs(rule: Rule, arguments: Sequence[NDArray[Any]], like: Any) -> NDArray[Any]:
    """Each argument has one entry for each pair. The rule runs in the framework of `like`."""
    if is_a("torch", "Tensor", like):
        tensors = [sys.modules["torch"].from_numpy(x).to(like.device) for x in arguments]
        result = call_on_tensors(rule, tensors).detach().cpu()
    elif is_a("jax", "Array", like):
        jax = sys.modules["jax"]
        with jax.enable_x64():
            result = jax.vmap(rule)(*map(jax.numpy.asarray, arguments))
    else:
        with np.errstate(all="ignore"):
            result = rule(*arguments)
    return np.broadcast_to(np.asarray(result), arguments[0].shape)


def call_on_tensors(rule: Rule, arguments: Sequence[Any]) -> Any:
    """The same on torch's vectors, with gradients."""
    import torch

    def widened(x: Any) -> Any:
        """A rule may have captured a tensor on the host."""
        return x.to(arguments[0].device, torch.float64 if x.is_floating_point() else x.dtype)

    class Scalars(torch.overrides.TorchFunctionMode):
        """Widens every float, and rewrites `x[i]`, which `vmap` cannot do with a scalar `i`."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            args = [widened(x) if torch.is_tensor(x) else x for x in args]
            if func is not torch.Tensor.__getitem__:
                return func(*args, **(kwargs or {}))
            x, indices = args[0], args[1] if isinstance(args[1], tuple) else (args[1],)
            # The tensors index together. One at a time, they would copy a slice for every pair.
            by_axis: list[Any] = []
            for number, index in enumerate(indices):
                if torch.is_tensor(index):
                    by_axis.append(index.long())
                elif index is Ellipsis:
                    by_axis += [None] * (x.ndim - len(by_axis) - (len(indices) - number - 1))
                else:
                    x = x[(slice(None),) * len(by_axis) + (index,)]
                    by_axis += [None] * (type(index) is not int)
            return torch.ops.aten.index(x, by_axis) if any(map(torch.is_tensor, by_axis)) else x

    def of_one_pair(*scalars: Any) -> Any:
        with Scalars():
            return torch.as_tensor(rule(*scalars))

    if not len(arguments[0]):  # which vmap refuses
        return arguments[0] if len(arguments) == 5 else arguments[0].bool()
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)  # for the quotient of two integers
    try:
        return torch.vmap(of_one_pair)(*arguments)
    finally:
        torch.set_default_dtype(default)
