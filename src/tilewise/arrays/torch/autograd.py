"""Gradients: one autograd node, for plain tensors and for the operators alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from tilewise.arrays.accept import host_index
from tilewise.arrays.passes import Keep
from tilewise.arrays.plans import NO_INDICES
from tilewise.arrays.torch import operators
from tilewise.arrays.torch.operators import APPEND, ATTENTION, BACKWARD, LIBRARY, Upstream
from tilewise.arrays.torch.snapshots import SNAPSHOT, snapshot
from tilewise.arrays.torch.watchers import eager_when_reached, watched
from tilewise.problem.call import Call, Gradients, Indices, Inputs
from tilewise.problem.shapes import argument

Run = Callable[[Call, Keep], Sequence[Tensor]]

_RESULTS = {"out": 1, "lse": 2, "all": None}  # how many of the outputs each `Keep` gives


class _FirstOrder(_SingleLevelFunction):
    """A node that refuses forward mode, where torch would take a missing tangent for zero.

    `torch.autograd.Function` is slower to apply, and refuses to work within a `torch.func` level.
    """

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("tilewise has no forward-mode derivative; use reverse mode")


class Attention(_FirstOrder):
    @staticmethod
    def forward(ctx: Any, run: Run, call: Call, keep: Keep, *differentiable: Any) -> Any:
        outputs = run(call, "all")
        out, _, row_max, row_sum, *unrounded = outputs
        ctx.options = call.options
        ctx.host_indices, index_tensors = _split_indices(call.indices)
        # torch refuses to save a tensor that was made in inference mode, as a mask often is.
        given = [
            snapshot(x) if x is not None and x.is_inference() else x
            for x in (*call.inputs, *index_tensors)
        ]
        ctx.save_for_backward(row_max, row_sum, unrounded[0] if unrounded else out, *given)
        ctx.set_materialize_grads(False)
        if keep == "all":
            ctx.mark_non_differentiable(*outputs[2:])
        return tuple(outputs[: _RESULTS[keep]])

    @staticmethod
    @eager_when_reached
    def backward(ctx: Any, d_out: Any, d_lse: Any = None, *_: Any) -> Any:
        row_max, row_sum, out, *arrays = ctx.saved_tensors
        inputs, tensors = Inputs(*arrays[: len(Inputs._fields)]), arrays[len(Inputs._fields) :]
        indices = NO_INDICES
        if tensors:
            pairs = zip(ctx.host_indices, tensors, strict=True)
            indices = Indices(*[host if tensor is None else tensor for host, tensor in pairs])
        call = Call(ctx.options, inputs, indices)
        if d_out is None:
            d_out = inputs.q.new_zeros(()).expand(out.shape)
        upstream = Upstream(row_max, row_sum, out, d_out, d_lse)
        needed = ctx.needs_input_grad[3:]
        wanted = [name for name, need in zip(Gradients._fields, needed, strict=True) if need]

        if torch.is_grad_enabled() or watched((*upstream, *arrays)):
            results = BACKWARD(*operators.flatten(call), *upstream, " ".join(wanted))
            gradients = [x if need else None for x, need in zip(results, needed, strict=True)]
            return None, None, None, *gradients
        return None, None, None, *operators.run_backward(call, upstream, wanted)


class _Final(_FirstOrder):
    """Ties results to their inputs, so that a derivative of them raises and is not taken for 0."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], *arguments: Any) -> Any:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise NotImplementedError("tilewise has no second derivative of attention")


class _Snapshot(_FirstOrder):
    """The gradient of a copy is that of its original."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], x: Tensor) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *gradients


def needs_gradient(arrays: Sequence[Any]) -> bool:
    if torch.is_grad_enabled():
        for x in arrays:
            if x is not None and x.requires_grad:
                return True
    return False


def record(run: Run, call: Call, keep: Keep) -> Sequence[Tensor]:
    """`run(call, keep)`, as a node of the autograd graph."""
    if call.options.kind == "cached":
        refuse_gradients(call.inputs)
    q, k, v, _, bias, sinks, alibi_slopes = call.inputs[:7]
    results: Sequence[Tensor] = Attention.apply(run, call, keep, q, k, v, bias, sinks, alibi_slopes)
    return results


def _split_indices(indices: Indices) -> tuple[list[Any], list[Tensor | None]]:
    """Private copies of the lists and NumPy arrays; and the tensors, which torch guards."""
    if indices is NO_INDICES:
        return [], []
    host = [
        None if isinstance(x, Tensor) else _host_copy(name, x)
        for name, x in zip(Indices._fields, indices, strict=True)
    ]
    return host, [x if isinstance(x, Tensor) else None for x in indices]


def _host_copy(name: str, x: Any) -> Any:
    return x if x is None or isinstance(x, torch.SymInt) else host_index(name, x)


def refuse_gradients(inputs: Inputs) -> None:
    for name, x in zip(Inputs._fields, inputs, strict=True):
        if x is not None and x.requires_grad:
            raise ValueError(
                f"cached_attention has no gradient, but {argument(name, 'cached')} requires one; "
                "call it under torch.no_grad(), or use attention"
            )


def _with_own_indices(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """In a compiled graph, an index may be a view of a NumPy array, whose changes torch misses."""
    indices = range(len(Inputs._fields), len(Inputs._fields) + len(Indices._fields))
    return tuple(
        snapshot(x) if i in indices and x is not None else x for i, x in enumerate(arguments)
    )


def _autograd_kernel(operator: Any) -> Callable[..., Any]:
    """What `operator` does at the dispatcher's autograd key, once for each `torch.func` level."""

    def kernel(keys: Any, *arguments: Any) -> Any:
        recording = torch.is_grad_enabled()

        def below(*arguments: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        def from_node(*arguments: Any) -> Any:
            # A node turns both modes off, but the outer levels of `torch.func` still need them.
            with torch.set_grad_enabled(recording), forward_ad._set_fwd_grad_enabled(True):
                return below(*arguments)

        tensors = [x for x in arguments if isinstance(x, Tensor)]
        reverse = needs_gradient(tensors)
        if not reverse and forward_ad._current_level < 0:
            return below(*arguments)
        with enable_single_level_autograd_function():
            if operator is SNAPSHOT:
                return _Snapshot.apply(lambda: from_node(*arguments), *tensors)
            if reverse and operator is not BACKWARD:
                arguments = _with_own_indices(arguments)
                call, extra = operators.unflatten(arguments)
                keep: Keep = extra[0] if extra else "lse"
                return list(record(lambda _, keep: from_node(*arguments[:-1], keep), call, keep))
            return _Final.apply(lambda: from_node(*arguments), *tensors)

    return kernel


for _operator in (ATTENTION, BACKWARD, APPEND, SNAPSHOT):
    LIBRARY.impl(_operator, _autograd_kernel(_operator), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
