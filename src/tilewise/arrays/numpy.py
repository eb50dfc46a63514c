"""NumPy arrays."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.arrays import passes
from tilewise.arrays.accept import accept_indices, accept_inputs, seed_bits
from tilewise.arrays.framework import Eager, Keep
from tilewise.arrays.plans import admit_append, announce, describe
from tilewise.composite import route
from tilewise.composite.toolkit import Toolkit
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.problem.shapes import Shape, Spec, argument
from tilewise.rules.evaluate import numpy_operations
from tilewise.rules.trace import Rule


class NumPy(Eager):
    name = "NumPy"
    namespace = np

    def owns(self, x: Any) -> bool:
        return type(x) is np.ndarray and x.dtype.isnative

    def adopt(self, x: np.ndarray[Any, Any], like: Array) -> Array:
        return x

    def spec(self, x: Array) -> Spec:
        return Spec(x.shape, x.dtype.name)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    def seed(self, seed: Any, like: Array) -> Array:
        return np.array(
            np.random.randint(2**63, dtype=np.int64) if seed is None else seed_bits(seed)
        )

    def detach(self, x: Array) -> Array:
        return x

    def with_rules(self, call: Call, mask_mod: Rule, score_mod: Rule, aligned: bool) -> Call:
        """A rule may have captured a subclass, or an array in another byte order."""
        options, inputs, indices = super().with_rules(call, mask_mod, score_mod, aligned)
        return Call(options, accept_inputs(self, inputs, options.kind), indices)

    def attend(self, call: Call, keep: Keep) -> Arrays:
        if call.options.backend == "composite":
            return self._compose(call)
        return passes.forward(self, call, keep)

    def _compose(self, call: Call) -> Arrays:
        call = call._replace(indices=accept_indices(self, call.indices))
        problem = describe(self, call)
        announce("composite", "a call that names it")
        toolkit = Toolkit(
            numpy_operations(accumulator(problem.dtype)),
            *(np.arange, np.swapaxes, np.matmul),
            adopt=lambda x: np.asarray(x, np.int64),
            contents=np.asarray,
        )
        call = admit_append(self, call) if "k_new" in call.inputs else call
        with np.errstate(all="ignore"):
            outputs = route.run(toolkit, problem, call)
        return {name: np.ascontiguousarray(x) for name, x in outputs.items()}

    def address(self, x: Array) -> int:
        return int(x.ctypes.data)

    def numpy(self, x: Array) -> np.ndarray[Any, Any]:
        return np.asarray(x)

    def device(self, x: Array) -> str:
        return "cpu"

    def allocator(self, dtype: str, like: Array) -> Callable[[Shape], Array]:
        return functools.partial(np.empty, dtype=np.dtype(dtype))

    def copy(self, x: Array) -> Array:
        return x.copy()

    def claim(self, inputs: Arrays, names: tuple[str, ...]) -> None:
        for name in names:
            if not inputs[name].flags.writeable:
                shown = argument(name, "cached")
                raise ValueError(f"{shown} is read-only, so it cannot be appended to")


NUMPY = NumPy()
