"""JAX arrays. The passes run on NumPy views of them: at once, or from within XLA when traced."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from tilewise.arrays import batching, passes
from tilewise.arrays.accept import host_index, seed_bits
from tilewise.arrays.framework import Framework, Keep
from tilewise.arrays.numpy import NUMPY
from tilewise.arrays.plans import describe
from tilewise.problem.call import INDICES, Array, Arrays, Call, is_differentiable
from tilewise.problem.shapes import Problem, Shape, Spec, argument

ALIGNMENT = 64  # bytes; JAX adopts host memory without a copy only at this alignment
DLPACK_CPU = 1

_ROW_STATE = ("row_max", "row_sum")
_UPSTREAM = (*_ROW_STATE, "unrounded", "d_out", "d_lse")


class Jax(Framework):
    name = "JAX"
    namespace = jnp

    def owns(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def adopt(self, x: np.ndarray[Any, Any], like: Array) -> Array:
        if x.dtype == np.float64 and jnp.result_type(x) == np.float32:
            largest = np.finfo(np.float32).max  # a finite bias must not become one that hides
            x = np.where(np.isinf(x), x, x.clip(-largest, largest))
        return jnp.asarray(x)

    def spec(self, x: Array) -> Spec:
        return Spec(x.shape, x.dtype.name)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def seed(self, seed: Any, like: Array) -> Array:
        """The int64 as two uint32, low half first, since JAX has no wider type by default."""
        if seed is None:
            raise ValueError("with JAX arrays, dropout needs seed: an int or a PRNG key")
        if not self.owns(seed):
            return jnp.asarray(np.array([seed_bits(seed)], "<i8").view("<u4"))
        if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
            is_key = seed.ndim == 0
        elif seed.ndim == 0 and jnp.issubdtype(seed.dtype, jnp.integer):
            seed = seed.astype(jnp.int32) if seed.itemsize < 4 else seed
            return jnp.stack([seed, seed >> 16 >> 16]).astype(jnp.uint32)
        else:
            is_key = seed.ndim == 1 and seed.dtype == jnp.uint32
        if not is_key:
            raise TypeError(f"seed must be an int or one PRNG key, got {seed.dtype}{seed.shape}")
        return jax.random.bits(seed, (2,), jnp.uint32)

    def detach(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)

    def attend(self, call: Call, keep: Keep) -> Arrays:
        if "k_new" in call.inputs or "v_new" in call.inputs:
            raise ValueError(
                "JAX arrays cannot be written in place, so k_new and v_new cannot be appended; "
                "update the caches with .at[].set() and count the new tokens in cache_lens"
            )
        arrays, on_host = {}, {}
        for name, x in (call.inputs | call.indices).items():
            if self.owns(x):
                _check_on_cpu(argument(name, call.options.kind), x)
                arrays[name] = x
            else:
                on_host[name] = host_index(name, x)
        problem = describe(self, call._replace(indices=call.indices | on_host))
        contents = (np.asarray(x).tobytes() for x in on_host.values())
        bridge = _Bridge(
            problem, on_host, (call.options, *problem.specs.items(), *on_host, *contents)
        )
        if not _traced(arrays):
            return _undifferentiated(bridge, keep, arrays)
        outputs: Arrays = _differentiable(bridge, keep, _varying(arrays, arrays))
        return outputs


JAX = Jax()


@dataclass(frozen=True)
class _Bridge:
    """The part of a call that is fixed while tracing, and the passes on NumPy views of the rest."""

    problem: Problem = field(compare=False)
    on_host: dict[str, Any] = field(compare=False)  # the indices that are no JAX arrays
    key: Hashable  # both of them, so that JAX finds the program that it compiled for an equal call

    def forward(self, arrays: Arrays, results: Arrays) -> None:
        for call, own in self._calls(arrays, results, ()):
            passes.forward(NUMPY, call, "all", own)

    def backward(self, arrays: Arrays, results: Arrays) -> None:
        for call, own in self._calls(arrays, results, tuple(results)):
            upstream = {x: np.ascontiguousarray(own[x]) for x in _UPSTREAM if x in own}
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
class _Pass:
    """One of a bridge's passes. Called, it takes XLA's buffers."""

    fill: Callable[[_Bridge, Arrays, Arrays], None]
    bridge: _Bridge

    def __call__(self, _context: Any, /, results: Arrays, arrays: Arrays) -> None:
        if arrays["q"].__dlpack_device__()[0] != DLPACK_CPU:
            raise ValueError("tilewise takes JAX arrays on the CPU only, but q is on a GPU")
        self.fill(self.bridge, _views(arrays), _views(results))


def _views(arrays: Arrays) -> Arrays:
    return {name: np.asarray(x) for name, x in arrays.items()}


def _example(x: Any, index: Shape) -> Any:
    if type(x) is int:
        return x
    return x[(*(min(i, size - 1) for i, size in zip(index, x.shape, strict=False)), ...)]


def _undifferentiated(bridge: _Bridge, keep: Any, arrays: Arrays) -> Arrays:
    return _run(_Pass(_Bridge.forward, bridge), arrays, passes.output_specs(bridge.problem, keep))


def _forward(bridge: _Bridge, keep: str, primals: Arrays) -> tuple[Arrays, Any]:
    arrays = {name: x.value for name, x in primals.items()}
    # A dict's keys are static, so they carry the names across to the backward pass.
    wanted = {name: None for name, x in primals.items() if x.perturbed and is_differentiable(name)}
    if bridge.problem.options.kind == "cached":
        raise ValueError(
            "cached_attention has no gradient; use attention, or stop_gradient on its inputs"
        )
    outputs = _undifferentiated(bridge, "saved" if keep == "out" else "all", arrays)
    saved = {name: outputs[name] for name in _ROW_STATE}
    saved["unrounded"] = outputs.get("unrounded", outputs["out"])
    return {name: x for name, x in outputs.items() if name in ("out", keep, "max")}, (
        arrays,
        saved,
        wanted,
    )


def _backward(bridge: _Bridge, keep: str, residuals: Any, cotangents: Arrays) -> tuple[Arrays]:
    arrays, saved, wanted = residuals
    upstream = {f"d_{x}": d for x, d in cotangents.items() if not isinstance(d, SymbolicZero)}
    upstream.pop("d_max", None)
    gradients = {}
    if upstream and wanted:
        if "d_out" not in upstream:
            upstream["d_out"] = jnp.zeros_like(saved["unrounded"], bridge.problem.dtype)
        specs = {name: bridge.problem.specs[name] for name in wanted}
        gradients = _run(_Pass(_Bridge.backward, bridge), arrays | saved | upstream, specs)
    return ({name: gradients.get(name) for name in arrays},)


_differentiable = jax.custom_vjp(_undifferentiated, nondiff_argnums=(0, 1))
_differentiable.defvjp(_forward, _backward, symbolic_zeros=True)


def _run(work: _Pass, arrays: Arrays, specs: dict[str, Spec]) -> Arrays:
    """New arrays of `specs`, which `work` writes."""
    if _traced(arrays):
        return _varying(_callback(work, specs, arrays), arrays)
    results = {name: _aligned(spec) for name, spec in specs.items()}
    work.fill(work.bridge, _views(arrays), results)
    q = arrays["q"]
    device = q.device if q.committed and len(q.devices()) == 1 else None
    return {name: jax.device_put(x, device, may_alias=True) for name, x in results.items()}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _callback(work: _Pass, specs: dict[str, Spec], arrays: Arrays) -> Arrays:
    shapes = {name: jax.ShapeDtypeStruct(*spec) for name, spec in specs.items()}  # type: ignore[no-untyped-call]
    results: Arrays = buffer_callback(work, shapes, vmap_method="expand_dims")(arrays)
    return results


@_callback.defjvp
def _no_second_derivative(*_: Any) -> Any:
    raise NotImplementedError("tilewise has no second derivative of attention")


def _varying(arrays: Arrays, sources: Arrays) -> Arrays:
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


def _traced(arrays: Arrays) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in arrays.values())


def _check_on_cpu(name: str, x: Array) -> None:
    if not isinstance(x, jax.core.Tracer):
        for device in x.devices():
            if device.platform != "cpu":
                raise ValueError(
                    f"tilewise takes JAX arrays on the CPU only, but {name} is on {device}"
                )


def _aligned(spec: Spec) -> np.ndarray[Any, Any]:
    size = math.prod(spec.shape) * np.dtype(spec.dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -NUMPY.address(memory) % ALIGNMENT
    return memory[start : start + size].view(spec.dtype).reshape(spec.shape)
