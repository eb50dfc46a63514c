"""One JAX primitive for the forward pass and all of its derivatives.

Its tangents and its transpose are more of the same primitive (see `arrays/derivatives.py`), so it
has derivatives of every order in both modes. `custom_vjp` would allow no forward mode, and
`custom_jvp` has no way to name the transpose of a tangent.
"""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilewise.arrays import derivatives, passes
from tilewise.arrays.derivatives import SAVED, Derivative, Terms
from tilewise.arrays.jax import composite
from tilewise.arrays.jax.bridge import Bridge
from tilewise.arrays.plans import announce
from tilewise.problem.call import Array, Arrays, is_differentiable
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Shape, Spec


class Pass(NamedTuple):
    """What the primitive computes. Its arguments are the call's arrays and `Derivative.flatten`."""

    bridge: Bridge
    wanted: tuple[str, ...]
    # The sizes of the axes that `vmap` has added. Each argument has those axes in front, with
    # size 1 where the examples share it.
    mapped: Shape = ()

    def bind(self, arrays: Arrays) -> Arrays:
        """The wanted results, as part of any graph that JAX is tracing."""
        results = PRIMITIVE.bind(*arrays.values(), names=tuple(arrays), what=self)
        return dict(zip(self.wanted, results, strict=True))

    def run(self, arrays: Arrays) -> Arrays:
        """The wanted results, from arrays that have contents."""
        on_cpu = all(
            device.platform == "cpu"
            for x in arrays.values()
            if isinstance(x, jax.Array)
            for device in x.devices()
        )
        return self.compute(arrays, None if on_cpu else "on a device other than the CPU")

    def compute(self, arrays: Arrays, obstacle: str | None) -> Arrays:
        """The wanted results, by a kernel if there is one and no `obstacle` is in its way."""
        derivative = Derivative.unflatten(arrays, self.wanted)
        options = self.bridge.problem.options
        if options.backend == "composite":
            obstacle = "that names it"
        if not obstacle and derivatives.has_kernel(
            derivative, derivatives.has_tangent_kernels(options)
        ):
            return self.bridge.run(arrays, self.specs())
        announce("composite", derivative.describe() if derivative.vectors else f"a call {obstacle}")
        return self._compose(arrays)

    def specs(self) -> dict[str, Spec]:
        problem = self.bridge.problem
        specs = {**problem.specs, **passes.output_specs(problem, "all")}
        return {x: Spec((*self.mapped, *specs[x].shape), specs[x].dtype) for x in self.wanted}

    def terms(self, arrays: Arrays, saved: Arrays) -> Terms:
        problem = self.bridge.problem
        own = {name: x for name, x in arrays.items() if name in problem.specs}

        def run(derivative: Derivative) -> Arrays:
            return self._replace(wanted=derivative.wanted).bind(own | derivative.flatten())

        rounded = problem.dtype != accumulator(problem.dtype)
        return Terms(run, saved, rounded, derivatives.has_tangent_kernels(problem.options))

    def _compose(self, arrays: Arrays) -> Arrays:
        if not self.mapped:
            return composite.run(self.bridge, self.wanted, arrays)
        shared = {name: x[0] for name, x in arrays.items() if x.shape[0] != self.mapped[0]}
        example = self._replace(mapped=self.mapped[1:])
        each = jax.vmap(lambda own: example._compose(own | shared), axis_size=self.mapped[0])
        return each({name: x for name, x in arrays.items() if name not in shared})


def _run(*arguments: Array, names: tuple[str, ...], what: Pass) -> list[Array]:
    return _listed(what, what.run(dict(zip(names, arguments, strict=True))))


def _listed(what: Pass, results: Arrays) -> list[Array]:
    return [results[name] for name in what.wanted]


def _lower(context: Any, *arguments: Any, names: tuple[str, ...], what: Pass) -> Any:
    module = context.module_context
    portable = module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",)
    obstacle = "that is exported, or compiled for another device" if portable else None

    def compute(*arguments: Array) -> list[Array]:
        return _listed(what, what.compute(dict(zip(names, arguments, strict=True)), obstacle))

    return mlir.lower_fun(compute)(context, *arguments)


def _result_types(*arguments: Any, names: tuple[str, ...], what: Pass) -> list[Any]:
    """A gradient is sharded like its input, and an output is not sharded."""
    types = dict(zip(names, arguments, strict=True))
    whole = types["q"].sharding.update(spec=jax.P())
    return [
        jax.core.ShapedArray(
            shape,
            jnp.dtype(dtype),
            manual_axis_type=types["q"].manual_axis_type,
            sharding=types[name].sharding if name in what.bridge.problem.specs else whole,
        )
        for name, (shape, dtype) in what.specs().items()
    ]


def _differentiate(
    primals: Sequence[Array], tangents: Sequence[Any], names: tuple[str, ...], what: Pass
) -> tuple[list[Array], list[Any]]:
    if what.bridge.problem.options.kind == "cached":
        raise ValueError(
            "cached_attention has no gradient; use attention, or stop_gradient on its inputs"
        )
    arrays = dict(zip(names, primals, strict=True))
    moved = {
        name: x
        for name, x in zip(names, tangents, strict=True)
        if (":" in name or is_differentiable(name))
        and not isinstance(x, ad.Zero)
        and x.dtype != jax.dtypes.float0
    }
    derivative = Derivative.unflatten(arrays, what.wanted)
    if derivative.vectors:
        results, saved = what.bind(arrays), derivative.saved
    else:  # the forward pass must also return what its derivatives read
        needed = passes.output_specs(
            what.bridge.problem, "all" if "lse" in what.wanted else "saved"
        )
        results = what._replace(wanted=tuple(needed)).bind(arrays)
        saved = {name: results.get(name, results["out"]) for name in SAVED}
    changes = what.terms(arrays, saved).tangents_of(derivative, moved)
    zeros = {name: ad.Zero(jax.typeof(x).to_tangent_aval()) for name, x in results.items()}
    return _listed(what, results), _listed(what, zeros | changes)


def _transpose(
    cotangents: Sequence[Any], *arguments: Any, names: tuple[str, ...], what: Pass
) -> list[Any]:
    """JAX leaves one vector undefined, and asks for its gradient."""
    arrays = dict(zip(names, arguments, strict=True))
    needed = {name: x for name, x in arrays.items() if ":" in name and ad.is_undefined_primal(x)}
    pairs = zip(what.wanted, cotangents, strict=True)
    upstream = {name: x for name, x in pairs if not isinstance(x, ad.Zero)}
    derivative = Derivative.unflatten(arrays, what.wanted)
    gradients = what.terms(arrays, arrays).cotangents_of(derivative, upstream, needed)
    for name, x in gradients.items():
        shared = [i for i, size in enumerate(what.mapped) if needed[name].aval.shape[i] != size]
        gradients[name] = x.sum(shared, keepdims=True) if shared else x
    return [*map(gradients.get, names)]


def _map(
    arguments: Sequence[Array], axes: Sequence[int | None], names: tuple[str, ...], what: Pass
) -> tuple[list[Array], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    arrays = {
        name: x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for name, x, axis in zip(names, arguments, axes, strict=True)
    }
    results = what._replace(mapped=(size, *what.mapped)).bind(arrays)
    return _listed(what, results), [0] * len(results)


PRIMITIVE = Primitive("tilewise")
PRIMITIVE.multiple_results = True
PRIMITIVE.def_impl(_run)
PRIMITIVE.def_abstract_eval(_result_types)
mlir.register_lowering(PRIMITIVE, _lower)
ad.primitive_jvps[PRIMITIVE] = _differentiate
ad.primitive_transposes[PRIMITIVE] = _transpose
batching.primitive_batchers[PRIMITIVE] = _map
