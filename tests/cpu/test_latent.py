"""Wide values that are a view of the keys are packed once. Any other values get their own copy."""

import numpy as np
import pytest

import tilewise

WIDTH, VALUES, KEYS = 264, 256, 150
_random = np.random.default_rng(0)
Q = _random.standard_normal((2, 8, 3, WIDTH), "float32")
ROWS = _random.standard_normal((2, 2, 2 * KEYS, WIDTH), "float32")
VIEWS = {  # the keys are ROWS[:, :1, :KEYS]
    "first columns": np.s_[:, :1, :KEYS, :VALUES],
    "last columns": np.s_[:, :1, :KEYS, -VALUES:],
    "every other row": np.s_[:, :1, ::2, :VALUES],
    "the first sequence's": np.s_[:1, :1, :KEYS, :VALUES],
    "another head": np.s_[:, 1:, :KEYS, :VALUES],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["float32", "float16"])  # float32 may be read in place
def test_values_that_overlap_the_keys_give_the_dense_result(view, dtype):
    rows = ROWS.astype(dtype)
    k, v = rows[:, :1, :KEYS], rows[VIEWS[view]]
    expected, _ = tilewise.reference.dense(Q, k.astype("float32"), v.astype("float32"), causal=True)
    np.testing.assert_allclose(tilewise.cached_attention(Q, k, v, KEYS), expected, atol=1e-5)


def test_a_hidden_latent_row_may_hold_nan():
    rows, visible = ROWS[:, :1, :KEYS].copy(), np.arange(KEYS) % 7 > 0
    expected, _ = tilewise.reference.dense(Q, rows, rows[..., :VALUES], mask=visible)
    rows[:, :, ~visible] = np.nan
    got = tilewise.attention(Q, rows, rows[..., :VALUES], mask=visible)
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("own_scale", [False, True])
def test_quantised_values_keep_their_own_scales(own_scale):
    rows = (ROWS[:, :1, :KEYS] * 20).astype("int8")
    scales = np.random.default_rng(1).uniform(0.02, 0.08, (2, 2, 1, KEYS)).astype("float32")
    k_scale, v_scale = scales[0], scales[int(own_scale)]
    k, v = rows * k_scale[..., None], rows[..., :VALUES] * v_scale[..., None]
    got = tilewise.cached_attention(
        Q, rows, rows[..., :VALUES], KEYS, k_scale=k_scale, v_scale=v_scale
    )
    np.testing.assert_allclose(got, tilewise.reference.dense(Q, k, v, causal=True)[0], atol=1e-5)
