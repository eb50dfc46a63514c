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

from tilewise.arrays import derivatives, passes
from tilewise.arrays.derivatives import SAVED, Derivative
from tilewise.arrays.framework import Keep
from tilewise.arrays.plans import check_devices, describe
from tilewise.arrays.torch import composite, schema
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import flop_counters, known
from tilewise.problem import selection
from tilewise.problem.call import DIFFERENTIABLE, Arrays, Call, is_captured, present
from tilewise.problem.shapes import argument

LIBRARY = torch.library.Library("tilewise", "DEF")  # type: ignore[no-untyped-call]

_BACKWARD_ARGUMENTS = [*(f"Tensor? {name}" for name in (*SAVED, "d_out", "d_lse")), "str wanted"]
_WRITTEN = ("k", "v", "k_scale", "v_scale")  # by an append
_OWN_ARGUMENTS: dict[Any, int] = {}


def _define(name: str, own: Sequence[str], returns: int | None, written: Sequence[str] = ()) -> Any:
    """Define an operator that returns `returns` tensors, or a list of them if that is None."""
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
# The backward operators compute a gradient, and return a tensor for each of `_gradient_names`.
# `wanted` lists names between spaces. The tensors that it does not list are empty.
BACKWARD = _define("attention_backward", _BACKWARD_ARGUMENTS, len(DIFFERENTIABLE))
BACKWARD_WITH_CAPTURED = _define("attention_backward_with_captured", _BACKWARD_ARGUMENTS, None)
# This computes any other derivative from `Derivative.flatten`, and returns the wanted tensors.
DERIVATIVE = _define("attention_derivative", ["Tensor[] arrays", "str names", "str wanted"], None)

APPENDS, BACKWARDS = (APPEND, APPEND_WITH_MAX), (BACKWARD, BACKWARD_WITH_CAPTURED)
DERIVATIVES = (*BACKWARDS, DERIVATIVE)
OPERATORS = (ATTENTION, *APPENDS, *DERIVATIVES)


def forward(call: Call, keep: Keep) -> Arrays:
    """The forward pass, through its operator."""
    _teach_flop_counters()
    if "k_new" in call.inputs:
        operator = APPEND_WITH_MAX if call.options.return_max else APPEND
        return name_outputs(call, "lse", operator(*schema.flatten(call)))
    return name_outputs(call, keep, ATTENTION(*schema.flatten(call, keep)))


def derive(call: Call, derivative: Derivative) -> Arrays:
    """A derivative, through its operator."""
    _teach_flop_counters()
    operator = BACKWARD_WITH_CAPTURED if any(map(is_captured, call.inputs)) else BACKWARD
    operator = DERIVATIVE if derivative.directions else operator
    results = operator(*flatten_derivative(operator, call, derivative))
    return name_results(operator, call, derivative, results)


def run_forward(call: Call, keep: Keep) -> Arrays:
    """The forward pass on plain tensors, by whichever back end serves the call."""
    if reason := composite.why_needed(call):
        outputs = composite.attend(call, reason)
        return {name: outputs[name].detach() for name in output_names(call, keep)}
    return passes.forward(TENSORS, call, keep)


def run_derivative(call: Call, derivative: Derivative) -> Arrays:
    """A derivative on plain tensors, by a kernel if there is one."""
    (vectors, wanted, saved), cotangent = derivative, derivative.cotangent
    gradient = cotangent is not None and len(vectors) == 1  # tested first, since it is the quickest
    kernel = gradient or derivatives.has_kernel(derivative, has_tangent_kernels(call))
    if not kernel or composite.why_needed(call):
        return composite.derive(call, derivative)
    if not all(map(Tensor.is_contiguous, (*saved.values(), *(cotangent or {}).values()))):
        vectors = tuple(_readable(x, "out") if x is cotangent else x for x in vectors)
        derivative = Derivative(vectors, wanted, _readable(saved))
    return derivatives.run_kernel(TENSORS, call, derivative)


def run_backward(
    call: Call, upstream: Arrays, wanted: Collection[str], rounded: bool = True
) -> Arrays:
    """`passes.backward`, for `upstream` in any layout."""
    return passes.backward(TENSORS, call, _readable(upstream, "d_out"), wanted, rounded)


def _readable(arrays: Arrays, strided: str = "") -> Arrays:
    """Contiguous tensors. A compiler or a hook on saved tensors may have changed their layout.

    The kernels read the one named `strided` in any layout. But the gradient of `out.sum()` is a
    broadcast view, and a CPU copies such rows faster than it gathers them.
    """
    return {
        name: x if name == strided and (x.stride(-1) == 1 or not x.is_cpu) else x.contiguous()
        for name, x in arrays.items()
    }


def has_tangent_kernels(call: Call) -> bool:
    return bool(call.inputs["q"].is_cpu) and derivatives.has_tangent_kernels(call.options)


def unflatten(operator: Any, arguments: Sequence[Any]) -> tuple[Call, list[Any]]:
    """The call, and the arguments that are particular to `operator`."""
    return schema.unflatten(arguments, _OWN_ARGUMENTS[operator])


def unflatten_forward(operator: Any, arguments: Sequence[Any]) -> tuple[Call, Keep]:
    call, own = unflatten(operator, arguments)
    return call, own[0] if own else "lse"


def flatten_derivative(operator: Any, call: Call, derivative: Derivative) -> tuple[Any, ...]:
    wanted = " ".join(derivative.wanted)
    if operator is DERIVATIVE:
        arrays = derivative.flatten()
        return schema.flatten(call, [*arrays.values()], " ".join(arrays), wanted)
    (cotangent,), saved = derivative.vectors, map(derivative.saved.get, SAVED)
    return schema.flatten(call, *saved, cotangent.get("out"), cotangent.get("lse"), wanted)


def unflatten_derivative(operator: Any, arguments: Sequence[Any]) -> tuple[Call, Derivative]:
    call, (*own, wanted) = unflatten(operator, arguments)
    if operator is DERIVATIVE:
        arrays = dict(zip(own[1].split(), own[0], strict=True))
    else:
        arrays = present(**dict(zip((*SAVED, "0:out", "0:lse"), own, strict=True)))
    return call, Derivative.unflatten(arrays, wanted.split())


def output_names(call: Call, keep: Keep) -> tuple[str, ...]:
    return passes.output_names(keep, call.inputs["q"].itemsize < 4, call.options.return_max)


def name_outputs(call: Call, keep: Keep, tensors: Sequence[Tensor]) -> Arrays:
    if len(tensors) == 1:
        return {"out": tensors[0]}
    return dict(zip(output_names(call, keep), tensors, strict=True))


def list_outputs(operator: Any, call: Call, keep: Keep, outputs: Arrays) -> Sequence[Tensor]:
    return as_results(operator, [outputs[name] for name in output_names(call, keep)])


def name_results(
    operator: Any, call: Call, derivative: Derivative, tensors: Sequence[Tensor]
) -> Arrays:
    names = derivative.wanted if operator is DERIVATIVE else _gradient_names(call)
    results = dict(zip(names, tensors, strict=True))
    return {name: results[name] for name in derivative.wanted}


def list_results(operator: Any, call: Call, results: Arrays) -> Sequence[Tensor]:
    q, names = call.inputs["q"], results if operator is DERIVATIVE else _gradient_names(call)
    return as_results(operator, [results[x] if x in results else q.new_empty(0) for x in names])


def _gradient_names(call: Call) -> list[str]:
    return [*DIFFERENTIABLE, *filter(is_captured, call.inputs)]


def as_results(operator: Any, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
    """A list or a tuple, as the operator's schema says."""
    return tuple(tensors) if operator in (*APPENDS, BACKWARD) else list(tensors)


def _run(operator: Any, *arguments: Any) -> Sequence[Tensor]:
    if operator in DERIVATIVES:
        call, derivative = unflatten_derivative(operator, arguments)
        _check_storage(call)
        return list_results(operator, call, run_derivative(call, derivative))
    call, keep = unflatten_forward(operator, arguments)
    _check_storage(call)
    return list_outputs(operator, call, keep, run_forward(call, keep))


def _check_storage(call: Call) -> None:
    """A kernel would read whatever lies at the address of a tensor whose storage is gone."""
    if composite.why_needed(call):
        return
    for name, x in (call.inputs | call.indices).items():
        if isinstance(x, Tensor) and x.numel() and not x.untyped_storage().nbytes():
            raise ValueError(f"{argument(name)} has no contents: its storage has been freed")


def fake(operator: Any, *arguments: Any) -> Sequence[Tensor]:
    """Results of the right shapes, with no contents."""
    if operator in DERIVATIVES:
        call, derivative = unflatten_derivative(operator, arguments)
        saved = derivative.saved
        likes = call.inputs | {"lse": saved["row_max"], "unrounded": saved["unrounded"]}
        results = {
            name: call.inputs["q"].new_empty(saved["unrounded"].shape)
            if name == "out"
            else likes[name].new_empty(likes[name].shape)
            for name in derivative.wanted
        }
        return list_results(operator, call, results)
    call, keep = unflatten_forward(operator, arguments)
    offsets = (x.storage_offset() for x in call.inputs.values())
    if operator in APPENDS and any(isinstance(offset, torch.SymInt) for offset in offsets):
        _lower_storage_offsets()
    problem, q = describe(TENSORS, call, known), call.inputs["q"]
    check_devices(TENSORS, call)
    specs = passes.output_specs(problem, keep).values()
    return as_results(operator, [q.new_empty(x, dtype=getattr(torch, dtype)) for x, dtype in specs])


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
    """Count every pair of a query and a key, hidden or not, as torch does for its own kernels."""
    call, _ = unflatten(operator, arguments)
    problem = describe(TENSORS, call, known)
    keys, lists = problem.k_len, problem.specs.get("key_indices")
    if lists is not None:  # only these are visited
        keys = lists.shape[-1] * selection.block_size(problem)
    pairs = problem.q_len * keys * (1 if problem.packed else math.prod(problem.batch))
    q_offsets = call.indices.get("cu_seqlens_q")
    if call.options.kind == "packed" and type(q_offsets) is Tensor and not q_offsets.is_meta:
        k_offsets = call.indices.get("cu_seqlens_k", q_offsets)
        pairs = int((q_offsets.diff().long() * k_offsets.diff()).sum())
    qk_products, v_products = 1, 1
    if operator in DERIVATIVES:
        derivative = unflatten_derivative(operator, arguments)[1]
        if derivative.cotangent is not None:  # the scores, dq and dk; and dp and dv
            qk_products, v_products = 3, 2
        # The tangent of a product is two more products.
        factor = 3 ** len(derivative.directions)
        qk_products, v_products = factor * qk_products, factor * v_products
    columns = qk_products * problem.head_size + v_products * problem.value_size
    return 2 * problem.q_heads * pairs * columns


def _teach_flop_counters() -> None:
    """Add the operators to each active counter, which may have copied torch's table too early."""
    for counter in flop_counters():
        formulas = {x.overloadpacket: functools.partial(_count_flops, x) for x in OPERATORS}
        counter.flop_registry = formulas | counter.flop_registry


for _operator in OPERATORS:
    LIBRARY.impl(_operator, functools.partial(_run, _operator), "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, functools.partial(fake, _operator), lib=LIBRARY)
