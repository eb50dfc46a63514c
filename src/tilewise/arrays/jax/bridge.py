"""The kernels on JAX arrays: on NumPy views of them at once, or from within XLA when traced."""

import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from tilewise.arrays import batching, passes
from tilewise.arrays.numpy import NUMPY
from tilewise.arrays.plans import describe
from tilewise.problem.call import INDICES, Arrays, Call
from tilewise.problem.shapes import Problem, Shape, Spec

ALIGNMENT = 64  # bytes; JAX adopts host memory without a copy only at this alignment
UPSTREAM = ("row_max", "row_sum", "unrounded", "d_out", "d_lse")


@dataclass(frozen=True)
class Bridge:
    """The part of a call that is fixed while tracing, and the passes on NumPy views of the rest."""

    problem: Problem = field(compare=False)
    on_host: dict[str, Any] = field(compare=False)  # the indices that are no JAX arrays
    key: Hashable  # both of them, so that JAX finds the program that it compiled for an equal call

    def forward(self, arrays: Arrays, results: Arrays) -> None:
        for call, own in self._calls(arrays, results, ()):
            passes.forward(NUMPY, call, "all", own)

    def backward(self, arrays: Arrays, results: Arrays) -> None:
        for call, own in self._calls(arrays, results, tuple(results)):
            upstream = {x: np.ascontiguousarray(own[x]) for x in UPSTREAM if x in own}
            into = {name: own[name] for name in results}
            passes.backward(NUMPY, call, upstream, tuple(results), into=into)

    def _calls(
        self, arrays: Arrays, results: Arrays, wanted: tuple[str, ...]
    ) -> Iterator[tuple[Call, Arrays]]:
        """The calls that fill `results`, each with its share of them and of what is no input.

        Under `vmap` every array has the mapped axes in front, of size 1 where it is not mapped.
        """
        depth = arrays["q"].ndim - len(self.problem.specs["q"].shape)
        if not depth:
            yield self._call(arrays | self.on_host), arrays | results if wanted else results
            return
        mapped = next(iter(results.values())).shape[:depth]
        arrays = arrays | {
            name: x if type(x) is int else x[(None,) * depth] for name, x in self.on_host.items()
        }
        others = {name: x for name, x in arrays.items() if name not in self.problem.specs}
        if batching.foldable(self.problem):
            call = batching.fold(NUMPY, self.problem, self._call(arrays), mapped, wanted)
            out_shape = describe(NUMPY, call).out_shape
            own = {
                name: x.reshape(call.inputs[name].shape)
                if name in wanted
                else batching.like_out(NUMPY, name, x, mapped, out_shape)
                for name, x in (others | results).items()
            }
            yield call, own
            return
        for index in np.ndindex(mapped):
            call = self._call({name: _example(x, index) for name, x in arrays.items()})
            yield call, {name: _example(x, index) for name, x in (others | results).items()}

    def _call(self, arrays: Arrays) -> Call:
        given = {name: arrays[name] for name in self.problem.specs}
        indices = {name: given.pop(name) for name in INDICES if name in given}
        if "seed" in given:
            given["seed"] = given["seed"].copy().view(np.int64).reshape(())
        return Call(self.problem.options, given, indices)


@dataclass(frozen=True)
class _Callback:
    """One of a bridge's passes. Called, it takes XLA's buffers."""

    fill: Callable[[Bridge, Arrays, Arrays], None]
    bridge: Bridge

    def __call__(self, _context: Any, /, results: Arrays, arrays: Arrays) -> None:
        self.fill(self.bridge, _views(arrays), _views(results))


def _views(arrays: Arrays) -> Arrays:
    return {name: np.asarray(x) for name, x in arrays.items()}


def _example(x: Any, index: Shape) -> Any:
    if type(x) is int:
        return x
    return x[(*(min(i, size - 1) for i, size in zip(index, x.shape, strict=False)), ...)]


def run(
    fill: Callable[[Bridge, Arrays, Arrays], None],
    bridge: Bridge,
    arrays: Arrays,
    specs: dict[str, Spec],
) -> Arrays:
    """New arrays of `specs`, which `fill`, a pass of the bridge, writes."""
    if traced(arrays):
        shapes = {name: jax.ShapeDtypeStruct(*spec) for name, spec in specs.items()}  # type: ignore[no-untyped-call]
        callback = buffer_callback(_Callback(fill, bridge), shapes, vmap_method="expand_dims")
        return varying(callback(arrays), arrays)
    results = {name: _aligned(spec) for name, spec in specs.items()}
    fill(bridge, _views(arrays), results)
    q = arrays["q"]
    device = q.device if q.committed and len(q.devices()) == 1 else None
    return {name: jax.device_put(x, device, may_alias=True) for name, x in results.items()}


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
