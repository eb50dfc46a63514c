"""The forward and backward pass on arrays that have contents: allocate, then run the plan.

Autodiff, `torch.compile`, `jax.jit` and ring attention are all built on this pair.
"""

from collections.abc import Collection
from typing import Literal

from tilewise.arrays import finite
from tilewise.arrays.framework import Eager
from tilewise.arrays.plans import prepare
from tilewise.problem.call import Array, Call, Gradients, Outputs
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Problem, Spec, argument

QKV = ("q", "k", "v")
Keep = Literal["out", "lse", "all"]  # each includes the one before; a backward pass needs "all"


def forward(framework: Eager, call: Call, keep: Keep, outputs: Outputs | None = None) -> Outputs:
    """Run the forward pass, into `outputs` if given."""
    prepared, call = prepare(framework, call)
    q = call.inputs.q
    if outputs is None and keep == "out":
        outputs = Outputs(framework.empty(*prepared.out, q))
    elif outputs is None:
        specs = output_specs(prepared.problem, keep)
        outputs = Outputs(*[x and framework.empty(x.shape, x.dtype, q) for x in specs])
    if call.options.check_finite:
        finite.check_inputs(call)
    if call.inputs.k_new is not None:
        for name in prepared.problem.written:
            framework.claim(argument(name, "cached"), getattr(call.inputs, name))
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
    problem = prepared.problem
    dtype, wide = problem.dtype, accumulator(problem.dtype)
    shapes = {name: problem.gradient_shape(name) for name in wanted}
    # Where broadcast axes remain to be summed, round after the sum.
    direct = rounded and all(
        shape == problem.specs[name].shape for name, shape in shapes.items() if name in QKV
    )
    full = {}
    for name, shape in shapes.items():
        spec = Spec(shape, dtype if direct and name in QKV else wide)
        fits = into is not None and framework.spec(getattr(into, name)) == spec
        full[name] = getattr(into, name) if fits else framework.empty(*spec, call.inputs.q)
    if saved.unrounded is None:
        saved = saved._replace(unrounded=saved.out)
    prepared.plan.backward(call, saved, d_out, d_lse, Gradients(**full))
    for name, gradient in full.items():
        gradient = _sum_to_input(problem, name, gradient)
        full[name] = framework.cast(gradient, problem.specs[name].dtype) if rounded else gradient
        if into is not None and full[name] is not getattr(into, name):
            getattr(into, name)[...] = full[name]
    return Gradients(**full)


def _sum_to_input(problem: Problem, name: str, gradient: Array) -> Array:
    shape = aligned = problem.specs[name].shape
    if tuple(gradient.shape) == shape:
        return gradient
    if problem.axes[name] == "sd" and problem.axes["out"] == "shd":
        aligned = (shape[0], 1, shape[1])  # a matrix among arrays that have heads
    aligned = (1,) * (gradient.ndim - len(aligned)) + aligned
    axes = tuple(axis for axis, size in enumerate(aligned) if size != gradient.shape[axis])
    return (gradient.sum(axes) if axes else gradient).reshape(shape)
