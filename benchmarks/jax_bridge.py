"""What the bridge to JAX costs: the encoder workload on JAX arrays, beside NumPy arrays.

    python benchmarks/jax_bridge.py

The contenders take turns and each time is a median.
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from comparison import medians

import tilewise


def finished(function, inputs):
    return jax.block_until_ready(function(*inputs))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, default=[8, 12, 512, 64], help="B H S D")
    parser.add_argument("--rounds", type=int, default=30)
    config = parser.parse_args()
    print(f"shape {tuple(config.shape)}, {tilewise.get_num_threads()} threads")

    for dtype in ("float32", "bfloat16"):
        arrays = list(np.random.default_rng(0).normal(size=(3, *config.shape)).astype(dtype))
        on_jax = [jnp.asarray(x) for x in arrays]
        contenders = {
            "NumPy": (tilewise.attention, arrays),
            "JAX": (tilewise.attention, on_jax),
            "jax.jit": (jax.jit(tilewise.attention), on_jax),
        }
        expected = tilewise.attention(*arrays)
        for function, inputs in contenders.values():
            assert np.array_equal(function(*inputs), expected)
        calls = [partial(finished, *contender) for contender in contenders.values()]
        times = dict(zip(contenders, medians(*calls, rounds=config.rounds), strict=True))
        for name, seconds in times.items():
            print(f"{dtype:9}{name:8}{seconds * 1e3:9.3f} ms {seconds / times['NumPy']:6.3f}x")


if __name__ == "__main__":
    main()
