"""Gradients: one autograd node, for plain tensors and for the operators alike."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from tilewise.arrays.accept import host_index
from tilewise.arrays.framework import Keep
from tilewise.arrays.torch import composite, operators, schema
from tilewise.arrays.torch.operators import BACKWARDS, LIBRARY, OPERATORS, UPSTREAM
from tilewise.arrays.torch.snapshots import SNAPSHOT, snapshot
from tilewise.arrays.torch.watchers import eager_when_reached, forward_mode, watched
from tilewise.problem.call import Arrays, Call, is_captured, present
from tilewise.problem.shapes import argument

Run = Callable[[Call, Keep], Arrays]


class _Node(_SingleLevelFunction):
    """`torch.autograd.Function` is slower to apply, and refuses to work within `torch.func`.

    No node is made in forward mode, where the composite back end serves the whole call.
    """

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class Attention(_Node):
    @staticmethod
    def forward(ctx: Any, run: Run, call: Call, keep: Keep, *inputs: Tensor) -> Any:
        outputs, saved = run(call, "saved" if keep == "out" else "all"), call.inputs
        host_indices: Arrays = {}
        if call.indices or call.options.rules or any(map(Tensor.is_inference, inputs)):
            saved, host_indices = for_backward(call)
        ctx.call = call.options, [*saved], host_indices, keep
        unrounded = outputs.get("unrounded", outputs["out"])
        ctx.save_for_backward(outputs["row_max"], outputs["row_sum"], unrounded, *saved.values())
        ctx.set_materialize_grads(False)
        if keep == "out" and not call.options.return_max:
            return (outputs["out"],)
        names = operators.output_names(call, keep)
        ctx.mark_non_differentiable(*[outputs[x] for x in names if x not in ("out", "lse")])
        return tuple([outputs[name] for name in names])

    @staticmethod
    @eager_when_reached
    def backward(ctx: Any, d_out: Any, d_lse: Any = None, *_: Any) -> Any:
        row_max, row_sum, out, *tensors = saved = ctx.saved_tensors
        (options, names, indices, keep), needed = ctx.call, ctx.needs_input_grad[3:]
        inputs = dict(zip(names, tensors, strict=True))
        if len(names) > len(needed):  # indices that are tensors follow the inputs
            indices = indices | {name: inputs.pop(name) for name in names[len(needed) :]}
        if d_out is None:
            d_out = inputs["q"].new_zeros(()).expand(out.shape)
        upstream = {"row_max": row_max, "row_sum": row_sum, "unrounded": out, "d_out": d_out}
        if d_lse is not None and keep in ("lse", "all"):
            upstream["d_lse"] = d_lse
        recorded = torch.is_grad_enabled() or watched((*saved, d_out, d_lse))
        run = operators.backward if recorded else operators.run_backward
        gradients = run(Call(options, inputs, indices), upstream, [*compress(names, needed)])
        return None, None, None, *map(gradients.get, inputs)


def for_backward(call: Call) -> tuple[Arrays, Arrays]:
    """The tensors to save, and private copies of the indices that are no tensors."""
    tensors, host_indices = {}, {}
    for name, x in (call.inputs | call.indices).items():
        if not isinstance(x, Tensor):
            host_indices[name] = x if isinstance(x, torch.SymInt) else host_index(name, x)
        # torch refuses to save a tensor that was made in inference mode, as a mask often is. What a
        # rule reads is often refilled for the next call; torch guards it only if it is a weight.
        elif x.is_inference() or (is_captured(name) and not x.requires_grad):
            tensors[name] = snapshot(x)
        else:
            tensors[name] = x
    return tensors, host_indices


class _Backward(_Node):
    """A backward pass, whose own gradient is the composite back end's."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], call: Call, own: Arrays, *tensors: Tensor) -> Any:
        ctx.call, ctx.names, ctx.wanted = (
            call._replace(inputs={}),
            [*call.inputs],
            own["wanted"].split(),
        )
        ctx.results, ctx.upstream = operators.gradient_names(call), [*_cotangents(own)]
        ctx.save_for_backward(*tensors)
        return tuple(run())

    @staticmethod
    @eager_when_reached
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        tensors = dict(zip(ctx.names + ctx.upstream, ctx.saved_tensors, strict=True))

        def gradients(leaves: Arrays) -> Arrays:
            given = tensors | leaves
            call = ctx.call._replace(inputs={name: given[name] for name in ctx.names})
            return composite.gradients(call, given, ctx.wanted, "a derivative of a gradient")

        pull = torch.func.vjp(gradients, dict(compress(tensors.items(), ctx.needs_input_grad[3:])))[
            1
        ]
        upstream = dict(zip(ctx.results, cotangents, strict=True))
        return None, None, None, *map(pull({x: upstream[x] for x in ctx.wanted})[0].get, tensors)


def _cotangents(own: Arrays) -> Arrays:
    return present(d_out=own["d_out"], d_lse=own["d_lse"])


class _Snapshot(_Node):
    """The gradient of a copy is that of its original."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Tensor], x: Tensor) -> Any:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *gradients


def needs_gradient(tensors: Iterable[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for x in tensors:
            if x.requires_grad:
                return True
    return False


def record(run: Run, call: Call, keep: Keep) -> Arrays:
    """`run(call, keep)`, as a node of the autograd graph."""
    if call.options.kind == "cached":
        refuse_gradients(call.inputs)
    return operators.name_outputs(
        call, keep, Attention.apply(run, call, keep, *call.inputs.values())
    )


def refuse_gradients(inputs: Arrays) -> None:
    for name, x in inputs.items():
        if x.requires_grad:
            raise ValueError(
                f"cached_attention has no gradient, but {argument(name, 'cached')} requires one; "
                "call it under torch.no_grad(), or use attention"
            )


def _with_own_indices(call: Call) -> Call:
    """In a compiled graph, an index may be a view of a NumPy array, whose changes torch misses."""
    indices = {
        name: snapshot(x) if isinstance(x, Tensor) else x for name, x in call.indices.items()
    }
    return call._replace(indices=indices)


def _has_tangents(arguments: Iterable[Any], tensors: Iterable[Tensor]) -> bool:
    """A graph of `torch.compile` enters forward mode in a way that `forward_mode` cannot see.

    Its calls name the composite back end. Only those are asked, since each question makes a view.
    """
    duals = (forward_ad.unpack_dual(x, level=0) for x in tensors)  # type: ignore[no-untyped-call]
    return _names_composite(arguments) and any(x.tangent is not None for x in duals)


def _names_composite(arguments: Iterable[Any]) -> bool:
    return "composite" in [x for x in arguments if type(x) is str]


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

        def run(call: Call, keep: Keep) -> Arrays:
            return operators.name_outputs(call, keep, from_node(*schema.flatten(call, keep)))

        flat = (x for each in arguments for x in (each if isinstance(each, list) else [each]))
        tensors = [x for x in flat if isinstance(x, Tensor)]
        if forward_mode() or _has_tangents(arguments, tensors):
            if operator is SNAPSHOT:
                return arguments[0].clone()
            return operators.compose(operator, arguments, "a forward-mode derivative")
        # The composite backward pass uses `torch.func`, which cannot work below a dispatch mode.
        composed = operator in BACKWARDS and _names_composite(arguments)
        if not composed and not needs_gradient(tensors):
            return below(*arguments)
        with enable_single_level_autograd_function():
            if operator is SNAPSHOT:
                return _Snapshot.apply(lambda: from_node(*arguments), *tensors)
            call, own = operators.unflatten(operator, arguments)
            if call.options.kind != "cached" and (reason := composite.why_needed(call)):
                return operators.compose(operator, arguments, reason)
            call = _with_own_indices(call)
            if operator not in BACKWARDS:
                return [*record(run, call, own[0] if own else "lse").values()]
            named = dict(zip((*UPSTREAM, "wanted"), own, strict=True))
            tensors = [*call.inputs.values(), *_cotangents(named).values()]
            results = _Backward.apply(lambda: from_node(*arguments), call, named, *tensors)
            return operators.as_results(operator, results)

    return kernel


for _operator in (*OPERATORS, SNAPSHOT):
    LIBRARY.impl(_operator, _autograd_kernel(_operator), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
