"""The CPU kernels on NumPy views of JAX arrays: at once, or from within XLA when traced."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tilewise.arrays import batching, derivatives, passes
from tilewise.arrays.derivatives import Derivative
from tilewise.arrays.numpy import NUMPY
from tilewise.arrays.plans import describe
from tilewise.problem.call import INDICES, Arrays, Call, is_differentiable
from tilewise.problem.shapes import Problem, Shape, Spec

ALIGNMENT = 64  # bytes; JAX adopts host memory without a copy only at this alignment


@dataclass(frozen=True)
class Bridge:
    """The part of a call that is fixed while JAX traces it."""

    problem: Problem = field(compare=False)
    on_host: dict[str, Any] = field(compare=False)  # the indices that are not JAX arrays
    key: Hashable  # stands for both, so that JAX finds the program that it compiled for such a call

    def run(self, arrays: Arrays, specs: dict[str, Spec]) -> Arrays:
        """New arrays of `specs`. `arrays` are the call's own, and those of `Derivative.flatten`."""
        if traced(arrays):
            shapes = {name: jax.ShapeDtypeStruct(*spec) for name, spec in specs.items()}  # type: ignore[no-untyped-call]
            return varying(buffer_callback(self, shapes)(arrays), arrays)
        results = {name: _aligned(spec) for name, spec in specs.items()}
        self(None, results, arrays)
        q = arrays["q"]
        placed = isinstance(q, jax.Array) and q.committed and len(q.devices()) == 1
        device = q.device if placed else None
        return {name: jax.device_put(x, device, may_alias=True) for name, x in results.items()}

    def __call__(self, _context: Any, /, results: Arrays, arrays: Arrays) -> None:
        """Fill `results`. XLA calls this with its own buffers."""
        for call, derivative, into in self._calls(_views(arrays), _views(results)):
            if not derivative.vectors:
                passes.forward(NUMPY, call, "all", into)
                continue
            # These are broadcast views where `vmap` does not map them.
            arrays = {name: _contiguous(name, x) for name, x in derivative.flatten().items()}
            derivatives.run_kernel(NUMPY, call, Derivative.unflatten(arrays, into), into)

    def _calls(self, arrays: Arrays, results: Arrays) -> Iterator[tuple[Call, Derivative, Arrays]]:
        """The calls that fill `results`, each with its share of them.

        Under `vmap` every array has the mapped axes in front, of size 1 where it is not mapped.
        """
        depth = arrays["q"].ndim - len(self.problem.specs["q"].shape)
        mapped = next(iter(results.values())).shape[:depth]
        arrays = arrays | {
            name: x if type(x) is int else x[(*[None] * depth, ...)]
            for name, x in self.on_host.items()
        }
        if not depth:
            yield self._call(arrays), Derivative.unflatten(arrays, results), results
        elif batching.foldable(self.problem):
            call, derivative = self._call(arrays), Derivative.unflatten(arrays, results)
            call, derivative = batching.fold(NUMPY, self.problem, call, derivative, mapped)
            out_shape = describe(NUMPY, call).out_shape
            into = {
                name: x.reshape(call.inputs[name].shape)
                if name in call.inputs
                else batching.like_out(NUMPY, name, x, mapped, out_shape)
                for name, x in results.items()
            }
            yield call, derivative, into
        else:
            for index in np.ndindex(mapped):
                own, into = (
                    {n: _example(x, index) for n, x in y.items()} for y in (arrays, results)
                )
                yield self._call(own), Derivative.unflatten(own, into), into

    def _call(self, arrays: Arrays) -> Call:
        given = {name: arrays[name] for name in self.problem.specs}
        indices = {name: given.pop(name) for name in INDICES if name in given}
        if "seed" in given:
            given["seed"] = given["seed"].copy().view(np.int64).reshape(())
        return Call(self.problem.options, given, indices)


def _contiguous(name: str, x: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """The kernels take an input's tangent in any layout."""
    return x if is_differentiable(name.split(":")[-1]) else np.ascontiguousarray(x)


def _views(arrays: Arrays) -> Arrays:
    return {name: np.asarray(x) for name, x in arrays.items()}


def _example(x: Any, index: Shape) -> Any:
    if type(x) is int:
        return x
    return x[(*(min(i, size - 1) for i, size in zip(index, x.shape, strict=False)), ...)]


def varying(arrays: Arrays, sources: Arrays) -> Arrays:
    """Under `shard_map`, mark `arrays` as differing along each mesh axis that a source does."""
    axes = frozenset[Any]().union(
        *(jax.typeof(x).manual_axis_type.varying for x in sources.values())
    )
    if not axes:
        return arrays
    return {
        name: jax.lax.pcast(x, tuple(axes - jax.typeof(x).manual_axis_type.varying), to="varying")
        for name, x in arrays.items()
    }


def traced(arrays: Arrays) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays.values())


def _aligned(spec: Spec) -> np.ndarray[Any, Any]:
    size = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -NUMPY.address(memory) % ALIGNMENT
    return memory[start : start + size].view(spec.dtype).reshape(spec.shape)
