"""The composite back end on JAX arrays: the forward pass, and derivatives of any order."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from tilewise.arrays.derivatives import Derivative
from tilewise.arrays.jax.bridge import Bridge
from tilewise.composite import route
from tilewise.composite.toolkit import Toolkit
from tilewise.problem.call import INDICES, Array, Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.rules.evaluate import jax_operations

_matmul = functools.partial(jnp.matmul, precision="highest")


def run(bridge: Bridge, wanted: tuple[str, ...], arrays: Arrays) -> Arrays:
    """The `wanted` results. `arrays` are the call's own, and those of `Derivative.flatten`."""
    derivative = Derivative.unflatten(arrays, wanted)
    if not derivative.vectors:
        outputs = _attend(bridge, arrays, _matmul)
        return {name: outputs[name] for name in wanted}

    wide = accumulator(bridge.problem.dtype)
    # A half type is widened, so that its gradient is summed in the accumulator type.
    inputs = {
        name: arrays[name].astype(jnp.promote_types(arrays[name].dtype, wide))
        for name in bridge.problem.specs
        if name in arrays and (name in wanted or any(name in t for t in derivative.directions))
    }

    def forward(inputs: Arrays) -> Arrays:
        outputs = _attend(bridge, arrays | inputs, _guarded if bridge.problem.packed else _matmul)
        return {"out": outputs["unrounded"], "lse": outputs["lse"]}

    def results(cotangent: Arrays) -> Arrays:
        """The gradient for `cotangent`, and then that of each gradient times a direction."""
        function = _gradient(forward, cotangent)
        for direction in derivative.directions[derivative.cotangent is None :]:
            function = _gradient(function, direction)
        return function(inputs)

    if derivative.cotangent is not None:
        gradients = results(derivative.cotangent)
        return {name: gradients[name].astype(arrays[name].dtype) for name in wanted}
    # A tangent is the gradient of a gradient, with respect to its cotangent.
    zeros = {"out": arrays["unrounded"], "lse": arrays["row_max"]}
    tangents = _gradient(results, derivative.directions[0])(jax.tree.map(jnp.zeros_like, zeros))
    tangents |= {"out": tangents["out"].astype(arrays["q"].dtype), "unrounded": tangents["out"]}
    return {name: tangents[name] for name in wanted}


def _gradient(function: Callable[[Arrays], Arrays], vector: Arrays) -> Callable[[Arrays], Arrays]:
    """The gradient of `function`'s results times `vector`."""

    def gradient(leaves: Arrays) -> Arrays:
        results, pull_back = jax.vjp(lambda x: _only(vector, function(x)), leaves)
        gradients: Arrays = pull_back({x: vector[x].astype(results[x].dtype) for x in vector})[0]
        return gradients

    return gradient


def _only(names: Arrays, arrays: Arrays) -> Arrays:
    return {name: arrays[name] for name in names}


@jax.custom_vjp
def _guarded(x: Array, y: Array) -> Array:
    """`x @ y`, in which zero times NaN or infinity is zero. The same holds for its gradients.

    The offsets of a traced pack are unknown, so its sequences share each product. A pair from two
    sequences has a weight of zero, which must not carry a NaN from one to the other.
    """
    x_finite, y_finite = jnp.isfinite(x), jnp.isfinite(y)

    def meets(a: Array, b: Array) -> Array:
        return jnp.matmul(a.astype(x.dtype), b.astype(x.dtype)) > 0

    product = _matmul(jnp.where(x_finite, x, 0), jnp.where(y_finite, y, 0))
    return jnp.where(meets(~x_finite, y != 0) | meets(x != 0, ~y_finite), jnp.nan, product)


_guarded.defvjp(
    lambda x, y: (_guarded(x, y), (x, y)),
    lambda saved, gradient: (_guarded(gradient, saved[1].mT), _guarded(saved[0].mT, gradient)),
)


def _attend(bridge: Bridge, arrays: Arrays, matmul: Callable[[Array, Array], Array]) -> Arrays:
    problem, given = bridge.problem, arrays | bridge.on_host
    operations = jax_operations(accumulator(problem.dtype))
    limits = np.iinfo(operations.integer)

    def adopt(x: Array) -> Array:
        """A range's bound may be far past int32."""
        on_host = isinstance(x, (int, np.ndarray))
        return jnp.asarray(
            np.clip(x, limits.min // 2, limits.max // 2 + 1) if on_host else x
        ).astype(operations.integer)

    symbolic = any(jax.export.is_symbolic_dim(n) for x in arrays.values() for n in x.shape)
    toolkit = Toolkit(
        *(operations, jnp.arange, jnp.swapaxes, matmul, adopt),
        contents=lambda x: None if isinstance(x, jax.core.Tracer) else np.asarray(x),
        one_block=symbolic,
    )
    inputs = {name: given[name] for name in problem.specs if name not in INDICES}
    indices = {name: given[name] for name in problem.specs if name in INDICES}
    options = (
        problem.options._replace(check_finite=False) if "row_max" in arrays else problem.options
    )
    return route.run(toolkit, problem, Call(options, inputs, indices))
