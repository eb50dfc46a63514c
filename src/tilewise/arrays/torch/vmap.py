"""The operators' rules for `torch.vmap`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.arrays import batching
from tilewise.arrays.plans import describe
from tilewise.arrays.torch import operators
from tilewise.arrays.torch.operators import APPEND, ATTENTION, BACKWARD, FAKES, LIBRARY
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import known
from tilewise.problem.call import Inputs
from tilewise.problem.shapes import argument


def _rule(operator: Any, info: Any, in_dims: Sequence[int | None], *arguments: Any) -> Any:
    size = info.batch_size
    leading = [
        x if not isinstance(x, Tensor) else x[None] if dim is None else x.movedim(dim, 0)
        for x, dim in zip(arguments, in_dims, strict=True)
    ]
    example = [
        torch.empty(x.shape[1:], dtype=x.dtype, device="meta") if isinstance(x, Tensor) else x
        for x in leading
    ]
    problem = describe(TENSORS, operators.unflatten(example)[0], known)
    likes = FAKES[operator](*example)

    if operator is APPEND:
        for name in problem.written:
            if in_dims[Inputs._fields.index(name)] is None:
                shown = argument(name, "cached")
                raise ValueError(f"an append writes to {shown}, so vmap must map it too")
    if size == 0:
        results = [torch.empty(0, *x.shape, dtype=x.dtype, device=leading[0].device) for x in likes]
    elif batching.foldable(problem):
        call, extra = operators.unflatten(leading)
        wanted = extra[-1].split() if operator is BACKWARD else ()
        call = batching.fold(TENSORS, problem, call, (size,), wanted)
        if operator is BACKWARD:
            shape = describe(TENSORS, call, known).out_shape
            upstream = [
                x if x is None else batching.like_out(TENSORS, name, x, (size,), shape)
                for name, x in zip(operators.Upstream._fields, extra, strict=False)
            ]
            extra = (*upstream, extra[-1])
        folded = operator(*operators.flatten(call), *extra)
        results = [x.reshape(size, *like.shape) for x, like in zip(folded, likes, strict=True)]
    else:
        parts = [
            operator(*[_example(x, dim, i) for x, dim in zip(arguments, in_dims, strict=True)])
            for i in range(size)
        ]
        results = [torch.stack(part) for part in zip(*parts, strict=True)]
    return results if operator is ATTENTION else tuple(results), 0


def _example(x: Any, dim: int | None, i: int) -> Any:
    return x if dim is None else x.select(dim, i)


for _operator in FAKES:
    torch.library.register_vmap(_operator, functools.partial(_rule, _operator), lib=LIBRARY)
