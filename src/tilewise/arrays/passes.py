"""The forward and backward pass on arrays that have contents: allocate, then run the plan.

Autodiff, `torch.compile`, `jax.jit` and ring attention are all built on this pair.
"""

import math
from collections.abc import Callable, Collection
from typing import Literal, NamedTuple

from tilewise.arrays import finite
from tilewise.arrays.framework import Eager
from tilewise.arrays.plans import prepare
from tilewise.problem.call import Array, Call, Gradients, Outputs
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Problem, Spec

QKV = ("q", "k", "v")
Keep = Literal["out", "lse", "all"]  # each includes the one before; a backward pass needs "all"


def forward(framework: Eager, call: Call, keep: Keep, outputs: Outputs | None = None) -> Outputs:
    """Run the forward pass, into `outputs` if given."""
    prepared, call = prepare(framework, call)
    if outputs is None:
        if keep not in prepared.recipes:
            specs = output_specs(prepared.problem, keep)
            prepared.recipes[keep] = [x and framework.allocator(x, call.inputs.q) for x in specs]
        outputs = Outputs._make([allocate and allocate() for allocate in prepared.recipes[keep]])
    if call.options.check_finite:
        finite.check_inputs(call)
    if prepared.guard and (inputs := prepared.guard.admit(call.inputs)) is not call.inputs:
        prepared, call = prepare(framework, call._replace(inputs=inputs))
    prepared.plan.forward(call, outputs)
    if call.options.check_finite:
        scale = prepared.problem.scale
        finite.check_scores(call, scale, outputs.out, lambda x: forward(framework, x, "lse").lse)
    return outputs


def output_specs(problem: Problem, keep: Keep) -> Outputs:
    """What `forward` allocates."""
    shape, wide = problem.out_shape, accumulator(problem.dtype)
    out, rows = Spec(shape, problem.dtype), Spec(shape[:-1], wide)
    if keep != "all":
        return Outputs(out, rows if keep == "lse" else None)
    return Outputs(out, rows, rows, rows, None if out.dtype == wide else Spec(shape, wide))


def backward(
    framework: Eager,
    call: Call,
    saved: Outputs,
    d_out: Array,
    d_lse: Array,
    wanted: Collection[str],
    rounded: bool = True,
    into: Gradients | None = None,
) -> Gradients:
    """The gradients of the inputs named in `wanted`, each of its input's shape.

    `saved` is a forward pass's "all", over these keys or over more. `d_lse` is contiguous, or None
    for zeros. With `rounded` a gradient has its input's dtype, and otherwise the accumulator's.
    `into`, if given, has a contiguous array for each wanted gradient to be written to.
    """
    prepared, call = prepare(framework, call)
    problem, key = prepared.problem, (rounded, *wanted)
    if key not in prepared.recipes:
        prepared.recipes[key] = _gradient_recipes(framework, problem, call, wanted, rounded)
    recipes: list[_Recipe] = prepared.recipes[key]

    gradients: list[Array] = [None] * len(Gradients._fields)
    for i, allocate, unfinished in recipes:
        gradients[i] = allocate() if unfinished or into is None else into[i]
    if saved.unrounded is None:
        saved = saved._replace(unrounded=saved.out)
    prepared.plan.backward(call, saved, d_out, d_lse, Gradients._make(gradients))

    for i, _, unfinished in recipes:
        if unfinished:
            name = Gradients._fields[i]
            total = _sum_to_input(problem, name, gradients[i])
            gradients[i] = framework.cast(total, problem.specs[name].dtype) if rounded else total
            if into is not None:
                into[i][...] = gradients[i]
    return Gradients._make(gradients)


class _Recipe(NamedTuple):
    """How one gradient is made."""

    field: int  # of `Gradients`
    allocate: Callable[[], Array]  # what the back end writes to
    unfinished: bool  # whether that has yet to be summed or rounded


def _gradient_recipes(
    framework: Eager, problem: Problem, call: Call, wanted: Collection[str], rounded: bool
) -> list[_Recipe]:
    shapes = {name: problem.gradient_shape(name) for name in wanted}
    # Where broadcast axes remain to be summed, round after the sum.
    direct = rounded and all(
        shape == problem.specs[name].shape for name, shape in shapes.items() if name in QKV
    )
    recipes = []
    for name, shape in shapes.items():
        spec = Spec(shape, problem.dtype if direct and name in QKV else accumulator(problem.dtype))
        allocate = framework.allocator(spec, call.inputs.q)
        recipes.append(
            _Recipe(Gradients._fields.index(name), allocate, spec != problem.specs[name])
        )
    return recipes


def _sum_to_input(problem: Problem, name: str, gradient: Array) -> Array:
    shape = aligned = problem.specs[name].shape
    if math.prod(gradient.shape) == math.prod(shape):
        return gradient.reshape(shape)
    if problem.axes[name] == "sd" and problem.axes["out"] == "shd":
        aligned = (shape[0], 1, shape[1])  # a matrix among arrays that have heads
    aligned = (1,) * (gradient.ndim - len(aligned)) + aligned
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
