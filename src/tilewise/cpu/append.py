"""Writing new keys and values into a cache."""

import math
from typing import Any

import numpy as np

from tilewise.problem import quantise
from tilewise.problem.backend import Memory
from tilewise.problem.call import Call
from tilewise.problem.dtypes import QUANTISED
from tilewise.problem.sequences import Integers
from tilewise.problem.shapes import Problem

Rows = np.ndarray[Any, Any]


def append(problem: Problem, call: Call, memory: Memory, slots: tuple[Integers, Integers]) -> None:
    """`slots` are from `append_slots`."""

    def view(name: str) -> Rows:
        return _by_token(memory.numpy(getattr(call.inputs, name)), problem.axes[name])

    for name in "kv":
        cache, new, scale_name = view(name), view(f"{name}_new"), f"{name}_scale"
        new = new.reshape(math.prod(new.shape[:-2]), *new.shape[-2:])[: len(slots[0])]
        batch = cache.shape[:-3]
        place = (
            *(np.unravel_index(slots[0], batch) if len(batch) > 1 else slots[: len(batch)]),
            slots[1],
        )
        dtype = problem.specs[name].dtype
        if dtype in QUANTISED:
            new, limit = new.astype(np.promote_types(new.dtype, np.float32)), QUANTISED[dtype]
            scale: Any = 1.0
            if "s" in problem.axes.get(scale_name, ""):
                scales = view(scale_name)
                scales[place] = quantise.token_scale(np.abs(new).max(-1, keepdims=True), limit)
                scale = scales[place].astype(new.dtype)  # as it was rounded
            elif scale_name in problem.specs:
                scale = memory.numpy(getattr(call.inputs, scale_name)).astype(new.dtype)[..., None]
            with np.errstate(all="ignore"):
                new = quantise.quantise(new, scale, limit, np.where)
                new = (np.rint(new) if dtype == "int8" else new).astype(cache.dtype)
        cache[place] = new


def _by_token(x: Rows, axes: str) -> Rows:
    """A view with the axes (..., token, head, column)."""
    x = x if "d" in axes else x[..., None]
    if "h" not in axes:
        return x[..., None, :]
    return x.swapaxes(-2, -3) if axes[0] == "h" else x
