"""Predicts which kernel torch would choose for a call, since programs can depend on that.

A fused kernel lays out its result like the query, and its backward pass reads the inputs and the
result. The math kernel's result is contiguous, and its backward pass reads only its own copies.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewise.arrays.torch.watchers import exporting, known

Shapes = tuple[Sequence[int], Sequence[int], Sequence[int]]  # of query, key and value

# From this version on, torch also fuses calls with 3 axes, and one key head without enable_gqa.
_FUSES_MORE = torch.__version__ >= "2.14.0.dev"
_CUDA_ALIGNMENT = 8  # elements; torch pads other head sizes, and the rows of other masks


class Order(NamedTuple):
    """The order in memory of a result's batch, head and row axes."""

    rows_outside_heads: bool
    batch: int  # how many of the head and row axes lie outside the batch axis


CONTIGUOUS = Order(False, 0)


def is_fused(
    qkv: Sequence[Tensor], shapes: Shapes, mask: Tensor | None, dropout: float, enable_gqa: bool
) -> bool:
    """Whether torch would choose a fused kernel."""
    q_shape, k_shape, v_shape = shapes
    axes = len(q_shape)
    if not (axes == len(k_shape) == len(v_shape) and (axes == 4 or (axes == 3 and _FUSES_MORE))):
        return False
    q, k, v = qkv
    if q.is_cpu and (
        dropout or (mask is not None and (mask.requires_grad or mask.ndim == 3 < axes))
    ):
        return False
    unfit = (q_shape[-1] != v_shape[-1]) | (q_shape[-2] == 0) | (k_shape[-2] == 0)
    unfit = unfit | (q.stride()[-1] != 1) | (k.stride()[-1] != 1) | (v.stride()[-1] != 1)
    if axes == 4:
        unfit = unfit | (q_shape[0] != k_shape[0]) | (q_shape[0] != v_shape[0])
    if not (enable_gqa or _FUSES_MORE):
        unfit = unfit | (q_shape[-3] != k_shape[-3])
    return not holds(unfit)


def keeps_inputs(query: Tensor, shapes: Shapes, mask: Tensor | None) -> bool:
    """Whether torch's fused kernel is sure to save the caller's tensors, and not copies."""
    if query.is_cpu:
        return True
    q_shape, k_shape, _ = shapes
    # On a GPU only flash attention takes grouped heads, and it takes no mask and no float32.
    if holds(q_shape[-3] != k_shape[-3]) and (mask is not None or query.dtype is torch.float32):
        return False
    padded_mask = mask is not None and mask.is_floating_point()
    return known(q_shape[-1] % _CUDA_ALIGNMENT == 0) and (
        not padded_mask or known(k_shape[-2] % _CUDA_ALIGNMENT == 0)
    )


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> Order:
    """The order of a fused kernel's result, from the query's shape and strides."""
    head, row = strides[-3], strides[-2]
    if len(shape) == 3 or known(shape[0] == 1):
        return Order(_inside(head, row), 0)
    return Order(_inside(head, row), int(_inside(strides[0], head)) + int(_inside(strides[0], row)))


def holds(condition: Any) -> bool:
    """Evaluate a comparison of sizes, but give False where `torch.export` would fix a size.

    `torch.compile` may guard on it, since it compiles again for sizes that fail the guard.
    """
    if type(condition) is bool and not is_dynamo_compiling():
        return condition
    if exporting():
        return known(condition)
    # Imported only here, because it loads SymPy.
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def _inside(stride: int, other: int) -> bool:
    """Whether an axis lies inside another. The two strides may be equal for some traced sizes."""
    if known(stride == 0) or known(other <= stride):
        return False
    return known(stride <= other) or holds(stride < other)
