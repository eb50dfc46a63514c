"""A call on JAX arrays: its arguments are checked here, and `primitive` computes it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tilewise.arrays import passes
from tilewise.arrays.accept import host_index, seed_bits
from tilewise.arrays.framework import Framework, Keep
from tilewise.arrays.jax import bridge as bridges
from tilewise.arrays.jax.bridge import Bridge
from tilewise.arrays.jax.primitive import Pass
from tilewise.arrays.plans import describe
from tilewise.problem.call import Array, Arrays, Call
from tilewise.problem.shapes import Spec


class Jax(Framework):
    name = "JAX"
    namespace = jnp

    def owns(self, x: Any) -> bool:
        return isinstance(x, jax.Array)

    def adopt(self, x: np.ndarray[Any, Any], like: Array) -> Array:
        if x.dtype == np.float64 and jnp.result_type(x) == np.float32:
            largest = np.finfo(np.float32).max  # a finite bias must not become -inf
            x = np.where(np.isinf(x), x, x.clip(-largest, largest))
        return jnp.asarray(x)

    def spec(self, x: Array) -> Spec:
        return Spec(x.shape, x.dtype.name)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def seed(self, seed: Any, like: Array) -> Array:
        """The seed as two uint32, low half first, since JAX has no int64 by default."""
        if seed is None:
            raise ValueError("with JAX arrays, dropout needs seed: an int or a PRNG key")
        if isinstance(seed, np.ndarray) and seed.ndim:
            seed = jnp.asarray(seed)  # a key of the old style, as a checkpoint restores it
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
        call = call._replace(indices={name: _with_sizes(x) for name, x in call.indices.items()})
        arrays, on_host = {}, {}
        for name, x in (call.inputs | call.indices).items():
            if self.owns(x):
                arrays[name] = x
            else:
                on_host[name] = host_index(name, x)
        problem = describe(self, call._replace(indices=call.indices | on_host))
        contents = (np.asarray(x).tobytes() for x in on_host.values())
        bridge = Bridge(
            problem, on_host, (call.options, *problem.specs.items(), *on_host, *contents)
        )
        forward = Pass(bridge, tuple(passes.output_specs(problem, keep)))
        if bridges.traced(arrays):
            return forward.bind(bridges.varying(arrays, arrays))
        return forward.run(arrays)


def _with_sizes(index: Any) -> Any:
    """An index that holds a dynamic size of an export becomes a traced array."""
    if type(index) is int or not any(map(jax.export.is_symbolic_dim, jax.tree.leaves(index))):
        return index
    return jnp.asarray(jax.tree.map(jnp.asarray, index))


JAX = Jax()
