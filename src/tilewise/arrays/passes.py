"""The forward and backward pass on arrays that have contents: find the plan, allocate, and run.

Autodiff, `torch.compile`, `jax.jit` and ring attention are all built on this pair.
"""

import math
from collections.abc import Collection

from tilewise.arrays import finite
from tilewise.arrays.framework import Eager, Keep
from tilewise.arrays.plans import find_plan
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Problem, Shape, Spec

QKV = ("q", "k", "v")
_KEPT = {"out": ("out",), "lse": ("out", "lse"), "all": ("out", "lse", "row_max", "row_sum")}


def forward(framework: Eager, call: Call, keep: Keep, outputs: Arrays | None = None) -> Arrays:
    """Run the forward pass, into `outputs` if given."""
    (signature, backend, append_checks, empty, empty_wide), call, record = find_plan(
        framework, call
    )
    if call.options.check_finite:
        finite.check_inputs(call)
    if append_checks and (copied := append_checks.admit(call.inputs, record)):
        return forward(framework, call._replace(inputs=copied), keep, outputs)
    if outputs is None:
        shape = signature.out_shape(record)
        outputs = {"out": empty(shape)}
        if keep != "out" or call.options.return_max:
            for name in output_names(keep, _is_rounded(signature.first), call.options.return_max)[
                1:
            ]:
                outputs[name] = empty_wide(shape if name == "unrounded" else shape[:-1])
    backend.forward(call, record, outputs)
    if call.options.check_finite:
        finite.check_scores(call, outputs["out"], lambda x: forward(framework, x, "lse")["lse"])
    return outputs


def output_names(keep: Keep, rounded: bool, return_max: bool) -> tuple[str, ...]:
    """What `forward` returns, in order. "unrounded" is there only if "out" is `rounded`."""
    names = _KEPT[keep] + ("unrounded",) * (rounded and keep == "all")
    return (*names, "max") if return_max else names


def output_specs(problem: Problem, keep: Keep) -> dict[str, Spec]:
    shape, wide = problem.out_shape, accumulator(problem.dtype)
    specs = {"out": Spec(shape, problem.dtype), "unrounded": Spec(shape, wide)}
    names = output_names(keep, _is_rounded(problem), problem.options.return_max)
    return {name: specs.get(name, Spec(shape[:-1], wide)) for name in names}


def backward(
    framework: Eager,
    call: Call,
    upstream: Arrays,
    wanted: Collection[str],
    rounded: bool = True,
    into: Arrays | None = None,
) -> Arrays:
    """The gradients of the inputs named in `wanted`, each of its input's shape.

    `upstream` is as for `Backend.backward`, from a forward pass over these keys or over more. With
    `rounded` a gradient has its input's dtype, and otherwise the accumulator's. `into`, if given,
    has a contiguous array for each wanted gradient to be written to.
    """
    (signature, backend, _, empty, empty_wide), call, record = find_plan(framework, call)
    first = signature.first
    shapes = {name: signature.gradient_shapes[name](record) for name in wanted}
    broadcast = [name for name, shape in shapes.items() if shape != call.inputs[name].shape]
    # Where broadcast axes remain to be summed, round after the sum.
    narrow = rounded and not any(name in QKV for name in broadcast)

    gradients, unfinished = {}, []
    for name, shape in shapes.items():
        dtype = first.dtype if narrow and name in QKV else accumulator(first.dtype)
        if name in broadcast or dtype != first.specs[name].dtype:
            unfinished.append(name)
        if into is None or name in unfinished:
            gradients[name] = (empty if dtype == first.dtype else empty_wide)(shape)
        else:
            gradients[name] = into[name]
    backend.backward(call, record, upstream, gradients)

    for name in unfinished:
        total = _sum_to_input(first, name, gradients[name], tuple(call.inputs[name].shape))
        gradients[name] = framework.cast(total, first.specs[name].dtype) if rounded else total
        if into is not None:
            into[name][...] = gradients[name]
    return gradients


def _is_rounded(problem: Problem) -> bool:
    return problem.dtype != accumulator(problem.dtype)


def _sum_to_input(problem: Problem, name: str, gradient: Array, shape: Shape) -> Array:
    if math.prod(gradient.shape) == math.prod(shape):
        return gradient.reshape(shape)
    aligned = shape
    if problem.axes[name] == "sd" and problem.axes["out"] == "shd":
        aligned = (shape[0], 1, shape[1])  # a matrix among arrays that have heads
    aligned = (1,) * (gradient.ndim - len(aligned)) + aligned
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
