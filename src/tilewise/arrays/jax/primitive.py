"""One primitive for a pass that a kernel runs, and that JAX's own operations can stand in for.

`custom_vjp` allows no forward mode, and `custom_jvp` has no way to name a tangent's transpose.
"""

# mypy: disable-error-code="no-untyped-call"

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from tilewise.problem.call import Array

Function = Callable[..., Sequence[Array]]  # of a flat list of arrays


class Pass(NamedTuple):
    kernel: Function | None  # on the CPU
    composite: Function  # the same, for other devices, for `jax.export` and for derivatives
    results: tuple[Any, ...]  # their abstract values
    # Where the pass is linear in its last so many arguments: the kernel of its transpose, which
    # takes the other arguments and then a cotangent for each result.
    linear: int = 0
    transposed: Function | None = None

    def __call__(self, *arguments: Array) -> Sequence[Array]:
        results: Sequence[Array] = PASS.bind(*arguments, run=self)
        return results


def _run(*arguments: Array, run: Pass) -> Sequence[Array]:
    return (run.kernel or run.composite)(*arguments)


def _lower(context: Any, *arguments: Any, run: Pass) -> Any:
    module = context.module_context
    portable = module.lowering_parameters.for_export or tuple(module.platforms) != ("cpu",)
    function = run.composite if portable else run.kernel or run.composite
    return mlir.lower_fun(function)(context, *arguments)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], run: Pass) -> Any:
    tangents = [ad.instantiate_zeros(x) for x in tangents]
    return jax.jvp(run.composite, tuple(primals), tuple(tangents))


def _transpose(cotangents: Sequence[Any], *arguments: Any, run: Pass) -> list[Any]:
    fixed, linear = arguments[: -run.linear], arguments[-run.linear :]
    types = tuple(x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in linear)

    def composite(*given: Array) -> Sequence[Array]:
        def forward(*tangents: Array) -> Sequence[Array]:
            return list(run.composite(*given[: len(fixed)], *tangents))

        pull = jax.vjp(forward, *map(ad.zeros_like_aval, types))[1]
        results: Sequence[Array] = pull(list(given[len(fixed) :]))
        return results

    transposed = Pass(run.transposed, composite, types, len(cotangents), run.kernel)
    results = transposed(*fixed, *map(ad.instantiate_zeros, cotangents))
    pairs = zip(linear, results, strict=True)
    return [None] * len(fixed) + [y if ad.is_undefined_primal(x) else None for x, y in pairs]


def _map(arguments: Sequence[Array], axes: Sequence[int | None], run: Pass) -> Any:
    """The linear arguments and the results get the mapped axis first, so they still transpose."""
    size = next(x.shape[axis] for x, axis in zip(arguments, axes, strict=True) if axis is not None)
    split = len(arguments) - run.linear
    pairs = zip(arguments[split:], axes[split:], strict=True)
    linear = [batching.bdim_at_front(x, axis, size) for x, axis in pairs]

    def mapped(function: Function | None, leading: int) -> Any:
        return function and jax.vmap(function, (*axes[:split], *[0] * leading))

    results = tuple(x.update(shape=(size, *x.shape)) for x in run.results)
    kernel, composite = mapped(run.kernel, run.linear), mapped(run.composite, run.linear)
    run = Pass(kernel, composite, results, run.linear, mapped(run.transposed, len(results)))
    return run(*arguments[:split], *linear), [0] * len(results)


PASS = Primitive("tilewise")
PASS.multiple_results = True
PASS.def_impl(_run)
PASS.def_abstract_eval(lambda *_, run: run.results)
mlir.register_lowering(PASS, _lower)
ad.primitive_jvps[PASS] = _differentiate
ad.primitive_transposes[PASS] = _transpose
batching.primitive_batchers[PASS] = _map
