"""What must hold of the memory that an append writes to."""

from tilewise.arrays.framework import Eager
from tilewise.problem.call import Array, Inputs
from tilewise.problem.shapes import Problem, argument

NEW = ("k_new", "v_new")


class Guard:
    """Readies each append of one plan, whose arrays all have the shapes and strides of `inputs`."""

    def __init__(self, framework: Eager, problem: Problem, inputs: Inputs) -> None:
        _check_distinct(framework, problem, inputs)
        self._framework = framework
        self._written = [(name, argument(name, "cached")) for name in problem.written]
        extents = {name: _extent(framework, getattr(inputs, name)) for name in ("k", "v", *NEW)}
        # New tokens overlap a cache if their address less the cache's lies between these bounds.
        self._overlaps = [
            (extents[cache][0] - extents[new][1], extents[cache][1] - extents[new][0])
            for new in NEW
            for cache in "kv"
        ]

    def admit(self, inputs: Inputs) -> Inputs:
        """Claim the caches. New tokens that lie in one are copied, lest the append change them."""
        framework, address = self._framework, self._framework.address
        for name, shown in self._written:
            framework.claim(shown, getattr(inputs, name))
        k, v, k_new, v_new = map(address, (inputs.k, inputs.v, inputs.k_new, inputs.v_new))
        distances = k_new - k, k_new - v, v_new - k, v_new - v
        for distance, (low, high) in zip(distances, self._overlaps, strict=True):
            if low < distance < high:
                return inputs._replace(
                    k_new=self._copy(inputs.k_new), v_new=self._copy(inputs.v_new)
                )
        return inputs

    def _copy(self, x: Array) -> Array:
        copy = self._framework.allocator(self._framework.spec(x), x)()
        copy[...] = x
        return copy


def _check_distinct(framework: Eager, problem: Problem, inputs: Inputs) -> None:
    """An append must not write several tokens to one place."""
    for name in problem.written:
        x = getattr(inputs, name)
        steps = zip(x.shape, framework.byte_strides(x), strict=True)
        if 0 not in x.shape and any(size > 1 and step == 0 for size, step in steps):
            shown = argument(name, "cached")
            raise ValueError(f"{shown} is a broadcast view, so it cannot be appended to")


def _extent(framework: Eager, x: Array) -> tuple[int, int]:
    """The bytes that `x` spans, from its address."""
    steps = zip(x.shape, framework.byte_strides(x), strict=True)
    reaches = [(size - 1) * step for size, step in steps]
    return sum(min(n, 0) for n in reaches), sum(max(n, 0) for n in reaches) + x.itemsize
