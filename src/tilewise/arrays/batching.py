"""`vmap`, for torch and JAX: the mapped axes become batch axes of a single call where they can."""

from tilewise.arrays.derivatives import Derivative
from tilewise.arrays.framework import Framework
from tilewise.arrays.plans import describe
from tilewise.problem.call import Array, Call
from tilewise.problem.shapes import Problem, Shape


def foldable(problem: Problem) -> bool:
    """Whether one call can stand for many. Otherwise they run one by one.

    Packed sequences and pages have no batch axes to add to, and a dropout pattern depends on a
    sequence's place in the batch, as a rule may.
    """
    extras = ("cu_seqlens_q", "block_table", "seed", "k_new", "k_scale", "v_scale")
    return problem.options.rules is None and not any(name in problem.specs for name in extras)


def fold(
    framework: Framework, problem: Problem, call: Call, derivative: Derivative, mapped: Shape
) -> tuple[Call, Derivative]:
    """One call and derivative that stand for those of every example, but for axes of size 1.

    Each array has the `mapped` axes in front of its shape in `problem`, with size 1 where the
    examples share it. For a forward pass, `derivative` has no vectors.
    """
    # Each example has its own gradient and tangent for these, even where it shares the input.
    spread = {"q", *derivative.wanted}.union(*derivative.directions)

    def align(name: str, x: Array) -> Array:
        if not framework.owns(x):
            return x
        own, axes = problem.specs[name].shape, problem.axes.get(name, "")
        if axes == "sd":  # a matrix gets its head axis
            axes = problem.options.layout[1:]
            own = (1, *own) if axes == "hsd" else (own[0], 1, own[1])
        own = (1,) * (len(problem.batch) + len(axes) - len(own)) + own
        x = x.reshape((*x.shape[: len(mapped)], *own))
        return framework.namespace.broadcast_to(x, (*mapped, *own)) if name in spread else x

    inputs, indices = ({name: align(name, x) for name, x in each.items()} for each in call[1:])
    call, arrays = Call(call.options, inputs, indices), derivative.flatten()
    out_shape = describe(framework, call).out_shape if arrays else ()
    for flat_name, x in arrays.items():
        name = flat_name.split(":")[-1]
        arrays[flat_name] = (
            align(name, x) if name in inputs else like_out(framework, name, x, mapped, out_shape)
        )
    return call, Derivative.unflatten(arrays, derivative.wanted)


def like_out(framework: Framework, name: str, x: Array, mapped: Shape, out_shape: Shape) -> Array:
    """An array shaped like an output, with mapped axes as in `fold`, in the folded call's shape."""
    shape = out_shape if name in ("out", "unrounded", "unrounded_tangent") else out_shape[:-1]
    x = x.reshape((*x.shape[: len(mapped)], *shape[len(mapped) :]))
    return x if tuple(x.shape) == shape else framework.namespace.broadcast_to(x, shape)
