"""Derivatives in JAX: a gradient by the backward kernel, all others by the composite back end."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from tilewise.arrays import passes
from tilewise.arrays.framework import Keep
from tilewise.arrays.jax import bridge as bridges
from tilewise.arrays.jax.bridge import Bridge
from tilewise.arrays.jax.primitive import Pass
from tilewise.arrays.plans import announce
from tilewise.composite import route
from tilewise.composite.toolkit import Toolkit
from tilewise.problem.call import INDICES, Array, Arrays, Call, is_differentiable
from tilewise.problem.dtypes import accumulator
from tilewise.rules.evaluate import jax_operations

SAVED = ("row_max", "row_sum", "unrounded")


def compose(bridge: Bridge, arrays: Arrays, reason: str) -> Arrays:
    """Every output, from JAX's own operations."""
    announce("composite", reason)
    problem, given = bridge.problem, arrays | bridge.on_host
    operations = jax_operations(accumulator(problem.dtype))
    limits = np.iinfo(operations.integer)

    def adopt(x: Any) -> Array:
        """A range's bound may be far past int32."""
        on_host = isinstance(x, (int, np.ndarray))
        return jnp.asarray(
            np.clip(x, limits.min // 2, limits.max // 2 + 1) if on_host else x
        ).astype(operations.integer)

    symbolic = any(jax.export.is_symbolic_dim(n) for x in arrays.values() for n in x.shape)
    toolkit = Toolkit(
        operations,
        *(jnp.arange, jnp.swapaxes, functools.partial(jnp.matmul, precision="highest"), adopt),
        contents=lambda x: None if isinstance(x, jax.core.Tracer) else np.asarray(x),
        one_block=symbolic,
    )
    inputs = {name: given[name] for name in problem.specs if name not in INDICES}
    indices = {name: given[name] for name in problem.specs if name in INDICES}
    return route.run(toolkit, problem, Call(problem.options, inputs, indices))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def differentiable(bridge: Bridge, keep: Keep, arrays: Arrays) -> Arrays:
    names, specs = [*arrays], passes.output_specs(bridge.problem, keep)

    def kernel(*given: Array) -> Sequence[Array]:
        results = bridges.run(Bridge.forward, bridge, dict(zip(names, given, strict=True)), specs)
        return [results[name] for name in specs]

    def composite(*given: Array) -> Sequence[Array]:
        named = dict(zip(names, given, strict=True))
        results = compose(bridge, named, "a call that is exported, or compiled for another device")
        return [results[name] for name in specs]

    q = jax.typeof(arrays["q"])
    types = [
        jax.core.ShapedArray(
            shape,
            jnp.dtype(dtype),
            manual_axis_type=q.manual_axis_type,
            sharding=q.sharding.update(spec=jax.P(*[None] * len(shape))),  # type: ignore[no-untyped-call]
        )
        for shape, dtype in specs.values()
    ]
    return dict(zip(specs, Pass(kernel, composite, tuple(types))(*arrays.values()), strict=True))


def _tangents(bridge: Bridge, keep: Keep, primals: tuple[Arrays], tangents: tuple[Arrays]) -> Any:
    """The tangents come from a linear pass, whose transpose is the backward kernel."""
    (arrays,), problem = primals, bridge.problem
    if problem.options.kind == "cached":
        raise ValueError(
            "cached_attention has no gradient; use attention, or stop_gradient on its inputs"
        )
    moved = {
        name: x
        for name, x in tangents[0].items()
        if is_differentiable(name) and not isinstance(x, SymbolicZero)
    }
    outputs = differentiable(bridge, {"out": "saved", "lse": "all"}.get(keep, keep), arrays)
    saved = {name: jax.lax.stop_gradient(outputs.get(name, outputs["out"])) for name in SAVED}
    outputs = {name: outputs[name] for name in passes.output_specs(problem, keep)}
    fixed, moving = arrays | saved, [name for name in ("out", "lse") if name in outputs]
    names, count = [*fixed], len(fixed)

    def composite(*given: Array) -> Sequence[Array]:
        named = dict(zip(names, given, strict=False))

        def forward(*leaves: Array) -> Sequence[Array]:
            inputs = named | dict(zip(moved, leaves, strict=True))
            results = compose(bridge, inputs, "a derivative other than a gradient on the CPU")
            return [results[name] for name in moving]

        results: Sequence[Array] = jax.jvp(forward, [named[x] for x in moved], [*given[count:]])[1]
        return results

    def backward(*given: Array) -> Sequence[Array]:
        named = dict(zip([*names, *(f"d_{name}" for name in moving)], given, strict=True))
        specs = {name: problem.specs[name] for name in moved}
        gradients = bridges.run(Bridge.backward, bridge, named, specs)
        return [gradients[name] for name in moved]

    changes = {name: SymbolicZero(jax.typeof(x).to_tangent_aval()) for name, x in outputs.items()}
    if moved:
        types = tuple(jax.typeof(outputs[name]) for name in moving)
        linear = Pass(None, composite, types, len(moved), backward)
        changes |= dict(zip(moving, linear(*fixed.values(), *moved.values()), strict=True))
    return outputs, changes


differentiable.defjvp(_tangents, symbolic_zeros=True)
