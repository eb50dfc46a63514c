"""Writes in place to any tensor, as flash_attn's kernels do without telling autograd.

Autograd refuses a write to a leaf, and to a view from `chunk` or `unbind`, yet flash_attn's callers
pass both. Such a write is hidden from it, and the gradient flows through the result alone.
"""

import torch
from torch import Tensor


def overwrite(x: Tensor, values: Tensor) -> Tensor:
    """Write `values` to `x`, and return the tensor that has the right gradient."""
    # Dynamo cannot trace these functions. As operators, they get tensors whose `_base` is known.
    refusals, write = _refusals, _hidden_write
    if torch.compiler.is_dynamo_compiling():
        refusals, write = torch.ops.tilewise.write_refusals, torch.ops.tilewise.hidden_write
    if not (x.requires_grad and torch.is_grad_enabled() and refusals(x).numel()):
        return x.copy_(values)
    with torch.no_grad():
        write(x, values)
    return values


def _refusals(x: Tensor) -> Tensor:
    """Has one element if autograd would refuse a write. A compiler can read a shape, not a bool."""
    if x._base is None:
        return x.new_empty(int(x.is_leaf))
    plain_view = torch._C._autograd._get_creation_meta(x).name == "DEFAULT"
    return x.new_empty(int(x.is_leaf or x._base.is_leaf or not plain_view))


def _hidden_write(x: Tensor, values: Tensor) -> None:
    x.data.copy_(values)
    if hasattr(x, "mark_mutation_hidden_from_autograd"):  # a compiler's stand-in for the tensor
        x.mark_mutation_hidden_from_autograd()


torch.library.define("tilewise::write_refusals", "(Tensor x) -> Tensor")
torch.library.impl("tilewise::write_refusals", "CompositeImplicitAutograd", _refusals)
torch.library.define("tilewise::hidden_write", "(Tensor(a!) x, Tensor values) -> ()")
torch.library.impl("tilewise::hidden_write", "CompositeImplicitAutograd", _hidden_write)
