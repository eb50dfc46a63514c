"""What the bridge to JAX costs: the encoder workload on JAX arrays, beside NumPy arrays.

    python benchmarks/jax_bridge.py

The contenders take turns and each keeps its best time. The exit status is 1 if a JAX call takes
over 15% longer than the NumPy call.
"""

import argparse
import math
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np

import tilewise

LIMIT = 1.15


def best_times(contenders, rounds):
    best = dict.fromkeys(contenders, math.inf)
    for _ in range(rounds):
        for name, (function, inputs) in contenders.items():
            start = time.perf_counter()
            jax.block_until_ready(function(*inputs))
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, default=[8, 12, 512, 64], help="B H S D")
    parser.add_argument("--rounds", type=int, default=30)
    config = parser.parse_args()
    print(f"shape {tuple(config.shape)}, {tilewise.get_num_threads()} threads")

    worst = 0.0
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
        times = best_times(contenders, config.rounds)
        for name, seconds in times.items():
            print(f"{dtype:9}{name:8}{seconds * 1e3:9.3f} ms {seconds / times['NumPy']:6.3f}x")
        worst = max(worst, max(times.values()) / times["NumPy"])
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
