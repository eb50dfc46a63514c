"""`vmap`, for torch and JAX: the mapped axes become batch axes of a single call where they can."""

from collections.abc import Collection

from tilewise.arrays.framework import Framework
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
    framework: Framework, problem: Problem, call: Call, mapped: Shape, wanted: Collection[str] = ()
) -> Call:
    """A call whose results are, but for axes of size 1, those of `problem` for each example.

    Each array of `call` has the `mapped` axes in front of its shape in `problem`, with size 1 where
    the examples share it. Each example gets its own gradient for the inputs named in `wanted`.
    """

    def align(name: str, x: Array) -> Array:
        if not framework.owns(x):
            return x
        own, axes = problem.specs[name].shape, problem.axes.get(name, "")
        if axes == "sd":  # a matrix gets its head axis
            axes = problem.options.layout[1:]
            own = (1, *own) if axes == "hsd" else (own[0], 1, own[1])
        own = (1,) * (len(problem.batch) + len(axes) - len(own)) + own
        x = x.reshape((*x.shape[: len(mapped)], *own))
        spread = name == "q" or name in wanted
        return framework.namespace.broadcast_to(x, (*mapped, *own)) if spread else x

    inputs, indices = ({name: align(name, x) for name, x in each.items()} for each in call[1:])
    return Call(call.options, inputs, indices)


def like_out(framework: Framework, name: str, x: Array, mapped: Shape, out_shape: Shape) -> Array:
    """An output or its gradient, with mapped axes as in `fold`, in the folded call's shape."""
    shape = out_shape if name in ("out", "unrounded", "d_out") else out_shape[:-1]
    x = x.reshape((*x.shape[: len(mapped)], *shape[len(mapped) :]))
    return x if tuple(x.shape) == shape else framework.namespace.broadcast_to(x, shape)
