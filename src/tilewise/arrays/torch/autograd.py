"""torch's autodiff: one node for a forward pass, and one for any derivative of it.

Both have a reverse and a forward mode, and serve plain tensors and the operators alike.
"""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from tilewise.arrays import derivatives
from tilewise.arrays.accept import host_index
from tilewise.arrays.derivatives import MOVING, SAVED, Derivative, Terms
from tilewise.arrays.framework import Keep
from tilewise.arrays.torch import composite, operators, schema
from tilewise.arrays.torch.operators import DERIVATIVES, LIBRARY, OPERATORS
from tilewise.arrays.torch.snapshots import SNAPSHOT, snapshot
from tilewise.arrays.torch.watchers import eager_when_reached, has_tangents, watched, will_be_used
from tilewise.problem.call import Arrays, Call, is_captured, present
from tilewise.problem.shapes import argument

RunForward = Callable[[Call, Keep], Arrays]
RunDerivative = Callable[[Call, Derivative], Arrays]


class _Node(_SingleLevelFunction):
    """`torch.autograd.Function` is slower to apply, and refuses to work within `torch.func`."""

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class Attention(_Node):
    @staticmethod
    def forward(ctx: Any, run: RunForward, call: Call, keep: Keep, *inputs: Tensor) -> Any:
        outputs = run(call, "saved" if keep == "out" else "all")
        unrounded = outputs.get("unrounded", outputs["out"])
        row_max, row_sum = outputs["row_max"], outputs["row_sum"]
        _save(ctx, call, {"row_max": row_max, "row_sum": row_sum, "unrounded": unrounded})
        if keep == "out" and not call.options.return_max:
            ctx.results = ("out",)
            return (outputs["out"],)
        ctx.results = operators.output_names(call, keep)
        return _results(ctx, outputs, constant=[x for x in ctx.results if x not in MOVING])

    @staticmethod
    @eager_when_reached
    def backward(ctx: Any, d_out: Any, d_lse: Any = None, *_: Any) -> Any:
        call, saved = _restore(ctx, ctx.saved_tensors)
        if d_out is None:
            d_out = call.inputs["q"].new_zeros(()).expand(saved["unrounded"].shape)
        cotangent = {"out": d_out}
        if d_lse is not None and "lse" in ctx.results:
            cotangent["lse"] = d_lse
        wanted = tuple(compress(call.inputs, ctx.needs_input_grad[3:]))
        gradients = derive(call, Derivative((cotangent,), wanted, saved))
        return None, None, None, *map(gradients.get, call.inputs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _tangents(ctx, tangents[3:])


class _Derivative(_Node):
    """Its tensors are the call's inputs, and then the arrays of the derivative's vectors."""

    @staticmethod
    def forward(
        ctx: Any, run: RunDerivative, call: Call, derivative: Derivative, *tensors: Tensor
    ) -> Any:
        results, ctx.results = run(call, derivative), derivative.wanted
        arrays = derivatives.flatten(derivative.vectors) | {x: derivative.saved[x] for x in SAVED}
        if len(derivative.vectors) == 1 and derivative.directions:  # its gradient reads these
            arrays |= {f"tangent of {name}": x for name, x in results.items()}
        _save(ctx, call, arrays)
        return _results(ctx, results, constant=["unrounded"] * ("unrounded" in results))

    @staticmethod
    @eager_when_reached
    def backward(ctx: Any, *cotangents: Any) -> Any:
        call, arrays = _restore(ctx, ctx.saved_tensors)
        derivative, terms = Derivative.unflatten(arrays, ctx.results), _terms(call, arrays)
        if "tangent of out" in arrays:
            terms.remember(
                derivative.vectors[0], {x: arrays[f"tangent of {x}"] for x in ctx.results}
            )
        tensors = call.inputs | derivatives.flatten(derivative.vectors)
        # A term that nobody reads may be one with no kernel, as in `torch.autograd.functional.hvp`.
        needed = dict(compress(tensors.items(), will_be_used(ctx)))
        upstream = present(**dict(zip(ctx.results, cotangents, strict=True)))
        gradients = terms.cotangents_of(derivative, upstream, needed)
        return None, None, None, *map(gradients.get, tensors)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return _tangents(ctx, tangents[3:])


def _save(ctx: Any, call: Call, arrays: Arrays) -> None:
    """Keep `call` and `arrays`. Every tensor goes through torch's checks and hooks."""
    options, inputs, indices = call
    index_tensors: Arrays = {}
    on_host: Arrays = {}
    for name, x in indices.items():
        (index_tensors if isinstance(x, Tensor) else on_host)[name] = x
    ctx.call = options, on_host, [*inputs], [*index_tensors], [*arrays]
    tensors = *inputs.values(), *index_tensors.values(), *arrays.values()
    ctx.save_for_backward(*tensors)
    ctx.saved_for_forward = tensors  # `save_for_forward` would check each one again
    ctx.set_materialize_grads(False)


def _restore(ctx: Any, tensors: Iterable[Tensor]) -> tuple[Call, Arrays]:
    (options, on_host, input_names, index_names, names), rest = ctx.call, iter(tensors)
    # Each `zip` stops at the end of its names, and leaves the other tensors to the next.
    inputs = dict(zip(input_names, rest))  # noqa: B905
    indices = dict(zip(index_names, rest), **on_host)  # noqa: B905
    return Call(options, inputs, indices), dict(zip(names, rest))  # noqa: B905


def _results(ctx: Any, results: Arrays, constant: list[str]) -> tuple[Tensor, ...]:
    ctx.mark_non_differentiable(*[results[name] for name in constant])
    return tuple([results[name] for name in ctx.results])


def _terms(call: Call, saved: Arrays) -> Terms:
    rounded, fused = call.inputs["q"].itemsize < 4, operators.has_tangent_kernels(call)
    return Terms(lambda derivative: derive(call, derivative), saved, rounded, fused)


def _tangents(ctx: Any, tangents: Iterable[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The tangents of a node's results, from those of its tensors."""
    # A node turns forward mode off, but the outer levels of `torch.func` still need it. This
    # level's tangents are dropped instead.
    with forward_ad._set_fwd_grad_enabled(True):
        call, arrays = _restore(ctx, map(_primal, ctx.saved_tensors))
        derivative = Derivative.unflatten(arrays, ctx.results)
        primals = call.inputs | derivatives.flatten(derivative.vectors)
        moved = {
            name: x.to(primal.dtype)
            for (name, primal), x in zip(primals.items(), tangents, strict=True)
            if x is not None
        }
        return tuple(map(_terms(call, arrays).tangents_of(derivative, moved).get, ctx.results))


def _primal(x: Tensor) -> Tensor:
    return x if x.is_inference() else forward_ad.unpack_dual(x, level=0).primal  # type: ignore[no-untyped-call]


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


def record(run: RunForward, call: Call, keep: Keep) -> Arrays:
    """`run(call, keep)`, as a node of the autograd graph."""
    if call.options.kind == "cached":
        refuse_gradients(call.inputs)
    call = _safe_to_save(call)
    results = Attention.apply(run, call, keep, *call.inputs.values())
    return operators.name_outputs(call, keep, results)


def derive(call: Call, derivative: Derivative) -> Arrays:
    """The results of `derivative`, as part of any graph that is being recorded."""
    tensors = [*call.inputs.values(), *derivative.saved.values()]
    for vector in derivative.vectors:
        tensors += vector.values()
    if watched((*tensors, *call.indices.values())):
        return operators.derive(call, derivative)
    if needs_gradient(tensors):
        return _record_derivative(operators.run_derivative, call, derivative)
    return operators.run_derivative(call, derivative)


def _record_derivative(run: RunDerivative, call: Call, derivative: Derivative) -> Arrays:
    call = _safe_to_save(_with_own_indices(call))
    vectors = tuple(
        {name: snapshot(x) if x.is_inference() else x for name, x in vector.items()}
        for vector in derivative.vectors
    )
    derivative = Derivative(vectors, derivative.wanted, _detached(derivative.saved))
    tensors = call.inputs | derivatives.flatten(vectors)
    results = _Derivative.apply(run, call, derivative, *tensors.values())
    return dict(zip(derivative.wanted, results, strict=True))


def _detached(arrays: Arrays) -> Arrays:
    return {name: x.detach() for name, x in arrays.items()}


def refuse_gradients(inputs: Arrays) -> None:
    for name, x in inputs.items():
        if x.requires_grad:
            raise ValueError(
                f"cached_attention has no gradient, but {argument(name, 'cached')} requires one; "
                "call it under torch.no_grad(), or use attention"
            )


def for_backward(call: Call) -> tuple[Arrays, Arrays]:
    """The tensors to save, and private copies of the indices that are not tensors."""
    tensors, host_indices = {}, {}
    for name, x in (call.inputs | call.indices).items():
        if not isinstance(x, Tensor):
            host_indices[name] = x if isinstance(x, torch.SymInt) else host_index(name, x)
        # torch refuses to save a tensor that was made in inference mode, as a mask often is. And
        # users often refill an array that a rule reads for the next call, unless it is a weight.
        elif x.is_inference() or (is_captured(name) and not x.requires_grad):
            tensors[name] = snapshot(x)
        else:
            tensors[name] = x
    return tensors, host_indices


def _safe_to_save(call: Call) -> Call:
    """The copies are made outside a node, so that they keep tangents and outer gradients."""
    options, inputs, indices = call
    if not (indices or options.rules or any(map(Tensor.is_inference, inputs.values()))):
        return call
    tensors, on_host = for_backward(call)
    inputs = {name: tensors.pop(name) for name in inputs}
    return Call(options, inputs, tensors | on_host)


def _with_own_indices(call: Call) -> Call:
    """In a compiled graph, an index may be a view of a NumPy array, whose changes torch misses."""
    indices = {
        name: snapshot(x) if isinstance(x, Tensor) else x for name, x in call.indices.items()
    }
    return call._replace(indices=indices)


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

        def run_forward(call: Call, keep: Keep) -> Arrays:
            return operators.name_outputs(call, keep, from_node(*schema.flatten(call, keep)))

        def run_derivative(call: Call, derivative: Derivative) -> Arrays:
            results = from_node(*operators.flatten_derivative(operator, call, derivative))
            return operators.name_results(operator, call, derivative, results)

        flat = (x for each in arguments for x in (each if isinstance(each, list) else [each]))
        tensors = [x for x in flat if isinstance(x, Tensor)]
        forward_mode = has_tangents(tensors)
        if not forward_mode and not needs_gradient(tensors):
            return below(*arguments)
        with enable_single_level_autograd_function():
            if operator is SNAPSHOT and forward_mode:
                return tensors[0].clone()
            if operator is SNAPSHOT:
                return _Snapshot.apply(lambda: from_node(*arguments), *tensors)
            if operator in DERIVATIVES:
                call, derivative = operators.unflatten_derivative(operator, arguments)
                results = _record_derivative(run_derivative, call, derivative)
                return operators.list_results(operator, call, results)
            call, keep = operators.unflatten_forward(operator, arguments)
            if call.options.kind == "cached" and forward_mode:  # the tangents are appended too
                outputs = composite.attend(call, "a forward-mode derivative over a cache")
            else:
                outputs = record(run_forward, _with_own_indices(call), keep)
            return operators.list_outputs(operator, call, keep, outputs)

    return kernel


for _operator in (*OPERATORS, SNAPSHOT):
    LIBRARY.impl(_operator, _autograd_kernel(_operator), "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
