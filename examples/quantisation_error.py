"""The error that a narrow KV cache adds to attention, as a Markdown table."""

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and float8)
import numpy as np

import tilewise

TOKENS, QUERIES, HEADS, KV_HEADS, SIZE = 2048, 64, 8, 2, 128
LIMITS = {"int8": 127, "float8_e4m3fn": 448}


def error(q, k, v, dtype, by_token):
    """The norm of the output's error over the norm of the exact output."""
    exact, _ = tilewise.reference.dense(q, k, v, causal=True)
    if dtype == "bfloat16":
        q, k, v = (x.astype(dtype) for x in (q, k, v))
        scales = {}
    else:
        scales = {
            name: np.empty(x.shape[:-1], np.float32) if by_token else abs(x).max() / LIMITS[dtype]
            for name, x in (("k_scale", k), ("v_scale", v))
        }
    caches = np.empty((2, *k.shape), dtype)
    out = tilewise.cached_attention(q, *caches, 0, k_new=k, v_new=v, **scales)
    return np.linalg.norm(out.astype(np.float64) - exact) / np.linalg.norm(exact)


def measure():
    """For each (dtype, kind of scale), the error on each kind of input."""
    rng = np.random.default_rng(0)
    q = rng.standard_normal((HEADS, QUERIES, SIZE), np.float32)
    k, v = rng.standard_normal((2, KV_HEADS, TOKENS, SIZE), np.float32)
    outlier = np.where(np.arange(SIZE) < 2, 20, 1).astype(np.float32)
    inputs = {
        "normal": (q, k, v),
        "sharp": (4 * q, k, v),
        "outliers": (q / outlier, k * outlier, v),
    }
    rows = [("bfloat16", "none"), *((name, by) for name in LIMITS for by in ("token", "tensor"))]
    return {
        (dtype, by): [error(*arrays, dtype, by == "token") for arrays in inputs.values()]
        for dtype, by in rows
    }


def main():
    errors = measure()
    print("| cache | scale | normal | sharp | outliers |\n|---|---|---|---|---|")
    for (dtype, by), row in errors.items():
        print(f"| {dtype} | {by} |", " | ".join(f"{x:.1%}" for x in row), "|")
    return errors


if __name__ == "__main__":
    main()
