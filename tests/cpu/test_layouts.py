"""Keys and values that are stored as (..., D, S) are read by transposing, with the same bits."""

import ml_dtypes
import numpy as np
import pytest

import tilewise


def transposed(x):
    return np.ascontiguousarray(x.swapaxes(-1, -2)).swapaxes(-1, -2)


@pytest.mark.parametrize(
    ("target", "dtype"),
    [("avx2", np.float32), ("neon", np.float64), ("avx512_bf16", ml_dtypes.bfloat16)],
)
def test_transposed_arrays_give_the_same_bits(choose_target, target, dtype):
    choose_target(target)
    rng = np.random.default_rng(0)
    for queries, keys in (1, 1300), (3, 7), (70, 531):
        q = rng.standard_normal((1, 2, queries, 37)).astype(dtype)
        k, v = (rng.standard_normal((1, 2, keys, size)).astype(dtype) for size in (37, 21))
        mask = np.arange(keys) % 100 != 3
        k[:, :, ~mask] = v[:, :, ~mask] = np.nan
        expected = tilewise.attention(q, k, v, mask=mask)
        for stored in transposed, np.asfortranarray:
            actual = tilewise.attention(*map(stored, (q, k, v)), mask=mask)
            assert np.isfinite(expected).all() and actual.tobytes() == expected.tobytes()


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.float8_e4m3fn])
def test_transposed_pages_of_a_quantised_cache_give_the_same_bits(dtype):
    rng = np.random.default_rng(0)
    k, v = rng.integers(-100, 100, (2, 30, 2, 20, 40)).astype(dtype)
    k_scale, v_scale = rng.uniform(0.01, 0.02, (2, 30, 2, 20)).astype(np.float32)
    options = {"block_table": [rng.permutation(30)], "k_scale": k_scale, "v_scale": v_scale}
    for queries in 1, 40:
        q = rng.standard_normal((1, 8, queries, 40), np.float32)
        expected = tilewise.cached_attention(q, k, v, [587], **options)
        actual = tilewise.cached_attention(q, transposed(k), transposed(v), [587], **options)
        assert actual.tobytes() == expected.tobytes()
