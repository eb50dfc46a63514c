"""The operators' rules for `torch.vmap`."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from tilewise.arrays import batching
from tilewise.arrays.derivatives import Derivative
from tilewise.arrays.plans import describe
from tilewise.arrays.torch import operators, schema
from tilewise.arrays.torch.operators import APPENDS, DERIVATIVES, LIBRARY, OPERATORS
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import known
from tilewise.problem.shapes import Problem, argument


def _rule(operator: Any, info: Any, in_dims: Sequence[Any], *arguments: Any) -> Any:
    return operators.as_results(operator, _map(operator, info.batch_size, in_dims, arguments)), 0


def _map(operator: Any, size: int, in_dims: Sequence[Any], arguments: Any) -> list[Tensor]:
    """The operator's results for `size` examples, which lie along their first axis."""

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
        folded = operator(*_fold(operator, problem, each(lead), size))
        results = [x.reshape(size, *like.shape) for x, like in zip(folded, likes, strict=True)]
    else:
        parts = [operator(*each(functools.partial(_example, i))) for i in range(size)]
        results = [torch.stack(part) for part in zip(*parts, strict=True)]
    return results


def _fold(operator: Any, problem: Problem, arguments: Sequence[Any], size: int) -> Sequence[Any]:
    if operator in DERIVATIVES:
        call, derivative = operators.unflatten_derivative(operator, arguments)
        call, derivative = batching.fold(TENSORS, problem, call, derivative, (size,))
        return operators.flatten_derivative(operator, call, derivative)
    call, own = operators.unflatten(operator, arguments)
    call, _ = batching.fold(TENSORS, problem, call, Derivative((), (), {}), (size,))
    return schema.flatten(call, *own)


def _older_rule(operator: Any, *arguments: Any) -> Any:
    """The rule for the older `vmap` behind `is_grads_batched` and `vectorize=True`.

    That one cannot loop over an operator that has a list of tensors. Nor does it tell a rule its
    level and size, but removing a level that a tensor lacks gives an axis of the size asked for.
    """
    tensors = [x for x in tree_leaves(arguments) if isinstance(x, Tensor)]
    sizes = (
        (n, len(torch._remove_batch_dim(x, n, 0, 0))) for n in itertools.count(1) for x in tensors
    )
    level, size = next((level, size) for level, size in sizes if size)
    leading = tree_map_only(Tensor, lambda x: torch._remove_batch_dim(x, level, size, 0), arguments)
    results = _map(operator, size, tree_map_only(Tensor, lambda _: 0, arguments), leading)
    return operators.as_results(operator, [torch._add_batch_dim(x, 0, level) for x in results])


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
for _operator in DERIVATIVES:
    LIBRARY.impl(_operator, functools.partial(_older_rule, _operator), "Batched")  # type: ignore[no-untyped-call]
