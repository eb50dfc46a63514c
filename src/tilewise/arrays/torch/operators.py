"""The passes as custom operators, which is the form that torch's compilers and transforms see.

`torch.library.custom_op` is not used: its first call imports the compiler, which takes seconds,
and its autograd neither works under `torch.func` nor notices a forward-mode derivative.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewise.arrays import passes
from tilewise.arrays.framework import Keep
from tilewise.arrays.plans import check_devices, describe
from tilewise.arrays.torch import composite, schema
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import flop_counters, known
from tilewise.problem.call import DIFFERENTIABLE, Arrays, Call, is_captured, present
from tilewise.problem.shapes import argument

LIBRARY = torch.library.Library("tilewise", "DEF")  # type: ignore[no-untyped-call]

UPSTREAM = ("row_max", "row_sum", "unrounded", "d_out", "d_lse")
_BACKWARD_ARGUMENTS = [*(f"Tensor? {name}" for name in UPSTREAM), "str wanted"]
_WRITTEN = ("k", "v", "k_scale", "v_scale")  # by an append
_OWN_ARGUMENTS: dict[Any, int] = {}


def _define(name: str, own: Sequence[str], returns: int | None, written: Sequence[str] = ()) -> Any:
    """An operator that returns so many tensors, or a list of them."""
    results = "Tensor[]" if returns is None else f"({', '.join(['Tensor'] * returns)})"
    text = f"{name}({schema.signature(own, written)}) -> {results}"
    LIBRARY.define(text, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.tilewise, name).default
    _OWN_ARGUMENTS[operator] = len(own)
    return operator


# The forward operators return the outputs that `passes.output_names` lists; an append keeps "lse".
ATTENTION = _define("attention", ["str keep"], None)
APPEND = _define("append_attention", [], 2, _WRITTEN)
APPEND_WITH_MAX = _define("append_attention_with_max", [], 3, _WRITTEN)
# The backward operators return a tensor for each of `gradient_names`. Those that `wanted` does not
# name, between spaces, are empty.
BACKWARD = _define("attention_backward", _BACKWARD_ARGUMENTS, len(DIFFERENTIABLE))
BACKWARD_WITH_CAPTURED = _define("attention_backward_with_captured", _BACKWARD_ARGUMENTS, None)

APPENDS, BACKWARDS = (APPEND, APPEND_WITH_MAX), (BACKWARD, BACKWARD_WITH_CAPTURED)
OPERATORS = (ATTENTION, *APPENDS, *BACKWARDS)


def forward(call: Call, keep: Keep) -> Arrays:
    """The forward pass, through its operator."""
    _teach_flop_counters()
    if "k_new" in call.inputs:
        operator = APPEND_WITH_MAX if call.options.return_max else APPEND
        return name_outputs(call, "lse", operator(*schema.flatten(call)))
    return name_outputs(call, keep, ATTENTION(*schema.flatten(call, keep)))


def backward(call: Call, upstream: Arrays, wanted: Collection[str]) -> Arrays:
    """The backward pass, through its operator."""
    _teach_flop_counters()
    names = gradient_names(call)
    operator = BACKWARD if len(names) == len(DIFFERENTIABLE) else BACKWARD_WITH_CAPTURED
    results = operator(*schema.flatten(call, *map(upstream.get, UPSTREAM), " ".join(wanted)))
    return {name: x for name, x in zip(names, results, strict=True) if name in wanted}


def run_forward(call: Call, keep: Keep) -> Arrays:
    return passes.forward(TENSORS, call, keep)


def run_backward(
    call: Call, upstream: Arrays, wanted: Collection[str], rounded: bool = True
) -> Arrays:
    # A compiler or a hook on saved tensors may have moved them into another layout.
    # And the gradient of `out.sum()` is a broadcast view, whose rows a CPU would have to gather.
    if not all(map(Tensor.is_contiguous, upstream.values())):
        d_out = upstream["d_out"]
        kept = {"d_out": d_out} if d_out.stride(-1) == 1 or not d_out.is_cpu else {}
        upstream = {name: x.contiguous() for name, x in upstream.items() if name not in kept} | kept
    return passes.backward(TENSORS, call, upstream, wanted, rounded)


def unflatten(operator: Any, arguments: Sequence[Any]) -> tuple[Call, list[Any]]:
    return schema.unflatten(arguments, _OWN_ARGUMENTS[operator])


def output_names(call: Call, keep: Keep) -> tuple[str, ...]:
    return passes.output_names(keep, call.inputs["q"].itemsize < 4, call.options.return_max)


def name_outputs(call: Call, keep: Keep, tensors: Sequence[Tensor]) -> Arrays:
    if len(tensors) == 1:
        return {"out": tensors[0]}
    return dict(zip(output_names(call, keep), tensors, strict=True))


def gradient_names(call: Call) -> list[str]:
    return [*DIFFERENTIABLE, *filter(is_captured, call.inputs)]


def as_results(operator: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A list or a tuple, as the operator's schema says."""
    return list(tensors) if operator in (ATTENTION, BACKWARD_WITH_CAPTURED) else tuple(tensors)


def compose(operator: Any, arguments: Sequence[Any], reason: str) -> Sequence[Tensor]:
    """An operator's results from torch's own operations, which have every derivative."""
    call, own = unflatten(operator, arguments)
    if operator in BACKWARDS:
        upstream = present(**dict(zip(UPSTREAM, own, strict=False)))
        gradients = composite.gradients(call, upstream, own[-1].split(), reason)
        return _list_gradients(operator, call, gradients)
    outputs = composite.attend(call, reason)
    return as_results(operator, [outputs[x] for x in output_names(call, own[0] if own else "lse")])


def _run(operator: Any, *arguments: Any) -> Sequence[Tensor]:
    call, own = unflatten(operator, arguments)
    if reason := composite.why_needed(call):
        return compose(operator, arguments, reason)
    for name, x in (call.inputs | call.indices).items():
        if isinstance(x, Tensor) and x.numel() and not x.untyped_storage().nbytes():
            raise ValueError(f"{argument(name)} has no contents: its storage has been freed")
    if operator not in BACKWARDS:
        return as_results(operator, [*run_forward(call, own[0] if own else "lse").values()])
    upstream = present(**dict(zip(UPSTREAM, own, strict=False)))
    return _list_gradients(operator, call, run_backward(call, upstream, own[-1].split()))


def fake(operator: Any, *arguments: Any) -> Sequence[Tensor]:
    """Results of the right shapes, with no contents."""
    call, own = unflatten(operator, arguments)
    if operator in BACKWARDS:
        likes = {name: call.inputs[name] for name in own[-1].split()}
        return _list_gradients(operator, call, {n: x.new_empty(x.shape) for n, x in likes.items()})
    offsets = (x.storage_offset() for x in call.inputs.values())
    if operator in APPENDS and any(isinstance(offset, torch.SymInt) for offset in offsets):
        _lower_storage_offsets()
    problem, q = describe(TENSORS, call, known), call.inputs["q"]
    check_devices(TENSORS, call)
    specs = passes.output_specs(problem, own[0] if own else "lse").values()
    return as_results(operator, [q.new_empty(x, dtype=getattr(torch, dtype)) for x, dtype in specs])


def _list_gradients(operator: Any, call: Call, gradients: Arrays) -> Sequence[Tensor]:
    q, names = call.inputs["q"], gradient_names(call)
    return as_results(operator, [gradients[x] if x in gradients else q.new_empty(0) for x in names])


def _lower_storage_offsets() -> None:
    """Give Inductor the rule for a symbolic storage offset that it has for sizes and strides.

    Without one (torch 2.13) it takes the offset of a view that an operator writes to for 0, and an
    append to `kv[0]` and `kv[1]` puts both keys and values in `kv[0]`.
    """
    from torch._inductor.lowering import lowerings
    from torch._inductor.virtualized import V

    def traced_value(_: Any) -> Any:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset

    lowerings[torch.ops.aten.sym_storage_offset.default] = traced_value


def _count_flops(operator: Any, *arguments: Any, out_val: Any) -> int:
    """As torch counts its fused kernels: every pair of a query and a key, hidden or not."""
    call, _ = unflatten(operator, arguments)
    problem = describe(TENSORS, call, known)
    pairs = problem.q_len * problem.k_len * (1 if problem.packed else math.prod(problem.batch))
    q_offsets = call.indices.get("cu_seqlens_q")
    if call.options.kind == "packed" and type(q_offsets) is Tensor and not q_offsets.is_meta:
        k_offsets = call.indices.get("cu_seqlens_k", q_offsets)
        pairs = int((q_offsets.diff().long() * k_offsets.diff()).sum())
    # The backward pass computes the scores, dq and dk; and dp and dv.
    qk_products, v_products = (3, 2) if operator in BACKWARDS else (1, 1)
    columns = qk_products * problem.head_size + v_products * problem.value_size
    return 2 * problem.q_heads * pairs * columns


def _teach_flop_counters() -> None:
    """A counter copies torch's table of formulas when it is made, perhaps before tilewise loads."""
    for counter in flop_counters():
        formulas = {x.overloadpacket: functools.partial(_count_flops, x) for x in OPERATORS}
        counter.flop_registry = formulas | counter.flop_registry


for _operator in OPERATORS:
    LIBRARY.impl(_operator, functools.partial(_run, _operator), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, functools.partial(fake, _operator), lib=LIBRARY)
