"""The operators' rules for `torch.vmap`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.arrays import batching
from tilewise.arrays.plans import describe
from tilewise.arrays.torch import operators, schema
from tilewise.arrays.torch.operators import APPENDS, BACKWARDS, LIBRARY, OPERATORS, UPSTREAM
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import known
from tilewise.problem.shapes import argument


def _rule(operator: Any, info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    size = info.batch_size

    def each(view: Callable[[Tensor, int | None], Tensor]) -> list[Any]:
        return _map_tensors(view, arguments, in_dims)

    def lead(x: Tensor, dim: int | None) -> Tensor:
        return x[None] if dim is None else x.movedim(dim, 0)

    example = each(lambda x, dim: torch.empty(lead(x, dim).shape[1:], dtype=x.dtype, device="meta"))
    problem = describe(TENSORS, operators.unflatten(operator, example)[0], known)
    likes = operators.fake(operator, *example)

    if operator in APPENDS:
        for name in problem.written:
            if in_dims[schema.INPUTS.index(name)] is None:
                shown = argument(name, "cached")
                raise ValueError(f"an append writes to {shown}, so vmap must map it too")
    if size == 0:
        device = arguments[0].device
        results = [torch.empty(0, *x.shape, dtype=x.dtype, device=device) for x in likes]
    elif batching.foldable(problem):
        call, own = operators.unflatten(operator, each(lead))
        wanted = own[-1].split() if operator in BACKWARDS else ()
        call = batching.fold(TENSORS, problem, call, (size,), wanted)
        if operator in BACKWARDS:
            shape = describe(TENSORS, call, known).out_shape
            own[:-1] = [
                x if x is None else batching.like_out(TENSORS, name, x, (size,), shape)
                for name, x in zip(UPSTREAM, own, strict=False)
            ]
        folded = operator(*schema.flatten(call, *own))
        results = [x.reshape(size, *like.shape) for x, like in zip(folded, likes, strict=True)]
    else:
        parts = [operator(*each(functools.partial(_example, i))) for i in range(size)]
        results = [torch.stack(part) for part in zip(*parts, strict=True)]
    return operators.as_results(operator, results), 0


def _map_tensors(view: Any, arguments: Sequence[Any], dims: Sequence[Any]) -> list[Any]:
    """`view(tensor, its mapped axis)` in the place of each tensor, also within a list."""
    mapped = []
    for x, dim in zip(arguments, dims, strict=True):
        if isinstance(x, list):
            x = _map_tensors(view, x, dim or [None] * len(x))
        mapped.append(view(x, dim) if isinstance(x, Tensor) else x)
    return mapped


def _example(i: int, x: Tensor, dim: int | None) -> Tensor:
    return x if dim is None else x.select(dim, i)


for _operator in OPERATORS:
    torch.library.register_vmap(_operator, functools.partial(_rule, _operator), lib=LIBRARY)
