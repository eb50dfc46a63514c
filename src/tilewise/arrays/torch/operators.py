"""The passes as custom operators, which is the form that torch's compilers and transforms see.

`torch.library.custom_op` is not used: its first call imports the compiler, which takes seconds,
and its autograd neither works under `torch.func` nor notices a forward-mode derivative.
"""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewise.arrays import passes
from tilewise.arrays.accept import host_index
from tilewise.arrays.plans import check_devices, describe
from tilewise.arrays.torch.tensors import TENSORS
from tilewise.arrays.torch.watchers import flop_counters, jit_tracing, known
from tilewise.problem.call import Call, Gradients, Indices, Inputs, Options, Outputs
from tilewise.problem.shapes import argument

LIBRARY = torch.library.Library("tilewise", "DEF")  # type: ignore[no-untyped-call]

_WRITTEN = ("k", "v", "k_scale", "v_scale")  # by an append
_ARRAYS = Inputs._fields + Indices._fields
_SCALARS = (*Indices._fields[:6], "cache_lens")  # the indices that may be one int
_OPTIONS = (
    "str kind, str layout, SymInt left, SymInt right, float? scale, float? softcap, "
    "float dropout, bool check_finite, str? backend"
)


class Upstream(NamedTuple):
    """What a backward pass takes besides the call."""

    row_max: Tensor
    row_sum: Tensor
    unrounded: Tensor
    d_out: Tensor
    d_lse: Tensor | None


def _define(name: str, extra: Sequence[str], returns: str, written: Sequence[str] = ()) -> Any:
    """Every operator takes a flattened call, and then what is its own."""
    arguments = [f"Tensor({x}!)? {x}" if x in written else f"Tensor? {x}" for x in _ARRAYS]
    arguments += [*(f"SymInt? same_{x}" for x in _SCALARS), _OPTIONS, *extra]
    schema = f"{name}({', '.join(arguments)}) -> {returns}"
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    return getattr(torch.ops.tilewise, name).default


# Returns the `Outputs` that are not None.
ATTENTION = _define("attention", ["str keep"], "Tensor[]")
# Returns all the `Gradients`; those that `wanted` does not name, between spaces, are empty.
BACKWARD = _define(
    "attention_backward",
    [*(f"Tensor? {name}" for name in Upstream._fields), "str wanted"],
    f"({', '.join(['Tensor'] * len(Gradients._fields))})",
)
# Returns out and lse.
APPEND = _define("append_attention", [], "(Tensor, Tensor)", _WRITTEN)


def flatten(call: Call) -> tuple[Any, ...]:
    """`call` as an operator's first arguments. An int stays one, so that it can be symbolic."""
    # A counter copies torch's table of formulas when it is made, perhaps before tilewise loads.
    for counter in flop_counters():
        counter.flop_registry = _FLOP_FORMULAS | counter.flop_registry
    tensors, scalars = [], []
    for name, x in zip(Indices._fields, call.indices, strict=True):
        scalar = name in _SCALARS and (type(x) is int or isinstance(x, torch.SymInt))
        if name in _SCALARS:
            scalars.append(None if not scalar else host_index(name, x) if type(x) is int else x)
        tensors.append(None if scalar or x is None else _index_tensor(name, x))
    for name, x in zip(_ARRAYS, (*call.inputs, *tensors), strict=True):
        if x is not None and (x.is_nested or x.layout != torch.strided):
            came = "a nested one; see varlen_attention" if x.is_nested else f"layout {x.layout}"
            raise TypeError(
                f"{argument(name, call.options.kind)} must be a dense tensor, got {came}"
            )
    return (*call.inputs, *tensors, *scalars, *call.options)


def unflatten(arguments: Sequence[Any]) -> tuple[Call, tuple[Any, ...]]:
    """An operator's arguments as the call, and those that follow it."""
    rest = iter(arguments)
    inputs = Inputs(*[next(rest) for _ in Inputs._fields])
    indices = {name: next(rest) for name in Indices._fields}
    for name in _SCALARS:
        if (scalar := next(rest)) is not None:
            indices[name] = scalar
    options = Options(*[next(rest) for _ in Options._fields])
    return Call(options, inputs, Indices(**indices)), tuple(rest)


def run_forward(call: Call, keep: passes.Keep) -> list[Tensor]:
    return [x for x in passes.forward(TENSORS, call, keep) if x is not None]


def run_backward(
    call: Call, upstream: Upstream, wanted: Collection[str], rounded: bool = True
) -> Gradients:
    # A compiler or a hook on saved tensors may have moved them into another layout.
    row_max, row_sum, out, d_out, d_lse = upstream
    out, d_lse = out.contiguous(), None if d_lse is None else d_lse.contiguous()
    saved = Outputs(out, None, row_max.contiguous(), row_sum.contiguous(), out)
    return passes.backward(TENSORS, call, saved, d_out, d_lse, wanted, rounded)


def _index_tensor(name: str, x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if torch.compiler.is_dynamo_compiling():  # the contents are checked when the graph runs
        return torch.as_tensor(x, device="cpu")
    if isinstance(x, (list, tuple)) and any(isinstance(entry, torch.SymInt) for entry in x):
        return torch.tensor(x, device="cpu")  # `torch.export` keeps such entries symbolic
    if isinstance(x, (list, tuple)) and jit_tracing() and any(map(torch.is_tensor, x)):
        # There a size is a tensor, and reading it would make it a constant of the trace.
        return torch.stack([n if torch.is_tensor(n) else torch.full((), n) for n in x])
    return torch.as_tensor(host_index(name, x), device="cpu")


def _with_contents(arguments: Sequence[Any]) -> tuple[Call, tuple[Any, ...]]:
    for name, x in zip(_ARRAYS, arguments, strict=False):
        if x is not None and x.numel() and not x.untyped_storage().nbytes():
            raise ValueError(f"{argument(name)} has no contents: its storage has been freed")
    return unflatten(arguments)


def _attention(*arguments: Any) -> list[Tensor]:
    call, (keep,) = _with_contents(arguments)
    return run_forward(call, keep)


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (*upstream, wanted) = _with_contents(arguments)
    gradients = run_backward(call, Upstream(*upstream), wanted.split())
    return tuple(call.inputs.q.new_empty(0) if x is None else x for x in gradients)


def _append(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(_attention(*arguments, "lse"))


def _fake_attention(*arguments: Any) -> list[Tensor]:
    call, (keep,) = unflatten(arguments)
    problem, q = describe(TENSORS, call, known), call.inputs.q
    placed = (x if isinstance(x, Tensor) and x.device.type != "cpu" else None for x in call.indices)
    check_devices(TENSORS, call._replace(indices=Indices(*placed)))
    specs = passes.output_specs(problem, keep)
    return [q.new_empty(x.shape, dtype=getattr(torch, x.dtype)) for x in specs if x is not None]


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    call, (*_, wanted) = unflatten(arguments)
    likes = (getattr(call.inputs, x) if x in wanted.split() else None for x in Gradients._fields)
    return tuple(call.inputs.q.new_empty(0) if x is None else x.new_empty(x.shape) for x in likes)


def _fake_append(*arguments: Any) -> tuple[Tensor, ...]:
    if any(isinstance(x.storage_offset(), torch.SymInt) for x in arguments if torch.is_tensor(x)):
        _lower_storage_offsets()
    return tuple(_fake_attention(*arguments, "lse"))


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


def _count_flops(qk_products: int, v_products: int, *arguments: Any, out_val: Any) -> int:
    """As torch counts its fused kernels: every pair of a query and a key, hidden or not."""
    call, _ = unflatten(arguments)
    problem = describe(TENSORS, call, known)
    pairs = problem.q_len * problem.k_len * (1 if problem.packed else math.prod(problem.batch))
    q_offsets, k_offsets = call.indices.cu_seqlens_q, call.indices.cu_seqlens_k
    if call.options.kind == "packed" and type(q_offsets) is Tensor and not q_offsets.is_meta:
        k_offsets = q_offsets if k_offsets is None else k_offsets
        pairs = int((q_offsets.diff().long() * k_offsets.diff()).sum())
    columns = qk_products * problem.head_size + v_products * problem.value_size
    return 2 * problem.q_heads * pairs * columns


_FLOP_FORMULAS = {
    ATTENTION.overloadpacket: functools.partial(_count_flops, 1, 1),
    APPEND.overloadpacket: functools.partial(_count_flops, 1, 1),
    BACKWARD.overloadpacket: functools.partial(_count_flops, 3, 2),  # scores, dq, dk; dp, dv
}

FAKES = {ATTENTION: _fake_attention, BACKWARD: _fake_backward, APPEND: _fake_append}

for _operator, _kernel in ((ATTENTION, _attention), (BACKWARD, _backward), (APPEND, _append)):
    LIBRARY.impl(_operator, _kernel, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(_operator, FAKES[_operator], lib=LIBRARY)
