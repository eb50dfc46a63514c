"""The forward and backward pass on arrays that have contents: find the plan, allocate, and run.

Autodiff, `torch.compile`, `jax.jit` and ring attention are all built on this pair. Each pass also
has a tangent, and those two give forward mode and every second derivative.
"""

import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewise.arrays import finite
from tilewise.arrays.accept import host_indices
from tilewise.arrays.framework import Eager, Keep
from tilewise.arrays.plans import Plan, find_plan
from tilewise.problem.backend import TangentBackend
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.problem.record import Record
from tilewise.problem.shapes import Problem, Shape, Spec

QKV = ("q", "k", "v")
MAX_CANCELLATION = 8  # three bits
_SAVED = ("row_max", "row_sum")
_KEPT = {"out": (), "lse": ("lse",), "saved": _SAVED, "all": ("lse", *_SAVED)}


def forward(framework: Eager, call: Call, keep: Keep, outputs: Arrays | None = None) -> Arrays:
    """Run the forward pass, into `outputs` if given."""
    if call.options.kind == "mass":
        from tilewise.arrays.mass import key_mass  # here, since it is built on these passes

        return key_mass(framework, call, outputs)
    plan, call, record = find_plan(framework, call)
    if call.options.check_finite:
        finite.check_inputs(call)
    if plan.append_checks and (copied := plan.append_checks.admit(call.inputs, record)):
        return forward(framework, call._replace(inputs=copied), keep, outputs)
    if outputs is None:
        shape = plan.signature.out_shape(record)
        outputs = {"out": plan.empty(shape)}
        if keep != "out" or call.options.return_max:
            rounded = plan.empty is not plan.empty_wide
            for name in output_names(keep, rounded, call.options.return_max)[1:]:
                outputs[name] = plan.empty_wide(shape if name == "unrounded" else shape[:-1])
    plan.backend.forward(call, record, outputs)
    if call.options.check_finite:
        finite.check_scores(call, outputs["out"], lambda x: forward(framework, x, "lse")["lse"])
    return outputs


def output_names(keep: Keep, rounded: bool, return_max: bool) -> tuple[str, ...]:
    """What `forward` returns, in order. "unrounded" is there only if "out" is `rounded`."""
    names = ("out", *_KEPT[keep])
    if rounded and "row_max" in names:
        names += ("unrounded",)
    return (*names, "max") if return_max else names


def output_specs(problem: Problem, keep: Keep) -> dict[str, Spec]:
    shape, wide = problem.out_shape, accumulator(problem.dtype)
    specs = {"out": Spec(shape, problem.out_dtype), "unrounded": Spec(shape, wide)}
    names = output_names(keep, problem.dtype != wide, problem.options.return_max)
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
    plan, call, record = find_plan(framework, call)
    recipes = plan.gradient_recipes.get(key := (rounded, *wanted))
    if recipes is None:
        recipes = plan.gradient_recipes[key] = _gradient_recipes(plan, wanted, rounded)
    gradients, unfinished = {}, []
    for name, empty, shape, final in recipes:
        gradients[name] = into[name] if into and final else empty(shape(record))
        if not final:
            unfinished.append(name)
    plan.backend.backward(call, record, upstream, gradients)

    for name in unfinished:
        first = plan.signature.first
        total = _sum_to_input(first, name, gradients[name], tuple(call.inputs[name].shape))
        gradients[name] = framework.cast(total, first.specs[name].dtype) if rounded else total
        if into is not None:
            into[name][...] = gradients[name]
    return gradients


def forward_tangent(framework: Eager, call: Call, saved: Arrays, tangents: Arrays) -> Arrays:
    """The tangents of "out", "lse" and "unrounded", where the inputs have these `tangents`.

    `saved` has the forward pass's "row_max", "row_sum" and "unrounded", which are contiguous. A
    tangent has the name and the shape of its input. One that is left out is zero, and saves work.
    """
    plan, call, record = find_plan(framework, call)
    backend, shape = _with_tangents(plan), plan.signature.out_shape(record)
    results = {"out": plan.empty(shape), "lse": plan.empty_wide(shape[:-1])}
    if plan.empty is not plan.empty_wide:
        results["unrounded"] = plan.empty_wide(shape)
    given = {name: saved[name] for name in (*_SAVED, "unrounded")}
    given |= _name_tangents(tangents, call.inputs)
    backend.forward_tangent(call, record, given, _name_tangents(results, results))
    # A half type's own rounding is larger than what cancellation costs.
    if "unrounded" not in results and 0 not in shape:
        cancelled = _cancelled_rows(framework, plan, call, saved, results)
        if cancelled.any():
            again = {name: plan.empty(tuple(x.shape)) for name, x in results.items()}
            given["t_row_max"] = results["lse"]
            backend.forward_tangent(call, record, given, _name_tangents(again, again))
            # The other sequences keep their bits, which must not depend on the rest of the batch.
            rows = framework.adopt(cancelled, results["lse"])
            for name, x in again.items():
                results[name][rows] = x[rows]
    return {"unrounded": results["out"]} | results


def _cancelled_rows(
    framework: Eager, plan: Plan, call: Call, saved: Arrays, tangents: Arrays
) -> NDArray[np.bool_]:
    """The rows of each sequence whose tangent lost too many digits by subtracting `t_lse * out`.

    That happens where the tangents of a row's scores share a large offset. A second run subtracts
    the offset first. What is not finite has no say in this.
    """
    xp, t_lse = framework.namespace, framework.numpy(tangents["lse"])
    if plan.signature.first.packed:
        offsets = host_indices(framework, call.indices)["cu_seqlens_q"]
        starts = np.unique(offsets[offsets < len(t_lse)]) * t_lse[0].size
    else:
        starts = np.arange(0, t_lse.size, math.prod(t_lse.shape[len(plan.signature.batch) :]))

    def of_rows(x: Array) -> NDArray[Any]:  # `abs` would take a copy
        return framework.numpy(xp.maximum(xp.amax(x, -1), -xp.amin(x, -1)))

    def of_sequences(x: NDArray[Any]) -> NDArray[Any]:
        return np.maximum.reduceat(np.where(np.isfinite(x), x, 0).ravel(), starts)

    with np.errstate(all="ignore"):
        shared = framework.numpy(saved["row_sum"]) != 1  # or else the kernel subtracts nothing
        subtracted = of_sequences(of_rows(saved["unrounded"]) * abs(t_lse) * shared)
        cancelled = subtracted > MAX_CANCELLATION * of_sequences(of_rows(tangents["out"]))
    return np.repeat(cancelled, np.diff(starts, append=t_lse.size)).reshape(t_lse.shape)


def backward_tangent(
    framework: Eager,
    call: Call,
    upstream: Arrays,
    tangents: Arrays,
    wanted: Collection[str],
    rounded: bool = True,
) -> Arrays:
    """The tangents of the gradients that `backward` returns for the same arguments.

    `tangents` has those of some inputs, what `forward_tangent` returns for them, and perhaps the
    tangents of "d_out" and "d_lse".
    """
    _with_tangents(find_plan(framework, call)[0])
    if not tangents.keys() >= {"unrounded", "lse"}:
        raise ValueError("tangents must include what forward_tangent returns for them")
    tangents = {name: x for name, x in tangents.items() if name != "out"}
    primals = call.inputs | upstream | {"lse": upstream["row_max"]}
    return backward(framework, call, upstream | _name_tangents(tangents, primals), wanted, rounded)


def _with_tangents(plan: Plan) -> TangentBackend:
    if plan.signature.first.options.kind not in ("dense", "packed"):
        raise NotImplementedError("only attention and varlen_attention have tangent kernels")
    if not isinstance(plan.backend, TangentBackend):
        raise NotImplementedError("only the CPU back end has tangent kernels")
    return plan.backend


def _name_tangents(tangents: Arrays, primals: Arrays) -> Arrays:
    """The tangents as a back end takes them. A kernel would read past the end of a short one."""
    for name, x in tangents.items():
        if (shape := tuple(x.shape)) != (expected := tuple(primals[name].shape)):
            raise ValueError(f"the tangent of {name} must have shape {expected}, got {shape}")
    return {f"t_{name}": x for name, x in tangents.items()}


class _Recipe(NamedTuple):
    """How a gradient is allocated for the back end, in every call of one structure."""

    name: str
    empty: Callable[[Shape], Array]
    shape: Callable[[Record], Shape]
    final: bool  # False if it has yet to be summed over broadcast axes, or rounded


def _gradient_recipes(plan: Plan, wanted: Collection[str], rounded: bool) -> list[_Recipe]:
    first, recipes = plan.signature.first, []
    broadcast = {name for name in wanted if first.gradient_shape(name) != first.specs[name].shape}
    # Where broadcast axes remain to be summed, round after the sum.
    # Under `key_indices`, no task knows whether it is the last to add to a key's gradient.
    summed = "key_indices" in first.specs or not broadcast.isdisjoint(QKV)
    narrow = QKV if rounded and not summed else ()
    for name in wanted:
        dtype = first.dtype if name in narrow else accumulator(first.dtype)
        empty = plan.empty if name in narrow else plan.empty_wide
        final = name not in broadcast and dtype == first.specs[name].dtype
        recipes.append(_Recipe(name, empty, plan.signature.gradient_shapes[name], final))
    return recipes


def _sum_to_input(problem: Problem, name: str, gradient: Array, shape: Shape) -> Array:
    if math.prod(gradient.shape) == math.prod(shape):
        return gradient.reshape(shape)
    aligned = shape
    if problem.axes[name] == "sd" and problem.axes["out"] == "shd":
        aligned = (shape[0], 1, shape[1])  # a matrix among arrays that have heads
    aligned = (1,) * (gradient.ndim - len(aligned)) + aligned
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
