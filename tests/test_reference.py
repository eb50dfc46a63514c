import math

import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tilewise import lookup
from tilewise.reference import dense, tiled

RNG = np.random.default_rng(0)
Q, K, V = RNG.normal(size=(13, 8)), RNG.normal(size=(21, 8)), RNG.normal(size=(21, 5))
OPTIONS = {
    "full": {},
    "causal": {"causal": True},
    "sub-range": {"causal": True, "q_offset": 3, "k_offset": 7},
    "window and sink": {"causal": True, "window": 3, "sinks": 0.5},
    "two-sided window": {"window": (2, 4)},
    "ranges": {"q_range": (2, 11), "k_range": (5, None)},
    "mask": {"mask": RNG.random((13, 21)) < 0.2},
    "scores": {"scale": -0.7, "softcap": 2.0, "alibi_slopes": 0.3, "bias": RNG.normal(size=21)},
    "rules": {
        "q_offset": 2,
        "mask_mod": lambda b, h, i, j: (i + j) % 3 > 0,
        "score_mod": lambda s, b, h, i, j: s * (j - i),
    },
    "dropout": {"dropout": 0.3, "seed": 5, "sinks": -1.0},
}


def means(values, **options):
    """With equal scores, each row of the output is the mean of the values that it sees."""
    zeros = np.zeros((len(values), 8))
    return dense(zeros, zeros, np.array(values)[:, None], **options)[0].ravel()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 2, 2]),
        ({"causal": True}, [1, 1.5, 2]),
        ({"causal": True, "window": 2}, [1, 1.5, 2.5]),
        ({"window": (1, 0)}, [1, 1.5, 2.5]),
        ({"window": (0, None)}, [2, 2.5, 3]),
        ({"causal": True, "q_offset": -1}, [0, 1, 1.5]),
        ({"causal": True, "q_offset": 5, "k_offset": 4}, [1.5, 2, 2]),
        ({"q_range": (1, 2), "k_range": (1, None)}, [0, 2.5, 0]),
        ({"mask": [True, False, False]}, [1, 1, 1]),
        ({"bias": [0, -np.inf, math.log(3)]}, [2.5, 2.5, 2.5]),
        ({"sinks": math.log(3)}, [1, 1, 1]),
        ({"alibi_slopes": math.log(2)}, [11 / 7, 2, 17 / 7]),
        ({"mask_mod": lambda b, h, i, j: i != j}, [2.5, 2, 1.5]),
        ({"mask_mod": lambda b, h, i, j: i == j, "q_offset": 5, "k_offset": 4}, [2, 3, 0]),
        ({"score_mod": lambda s, b, h, i, j: np.log(j * (i > 0))}, [0, 8 / 3, 8 / 3]),
        ({"score_mod": lambda s, *_: 2 * s, "bias": [0, -np.inf, math.log(3)]}, [2.8, 2.8, 2.8]),
        ({"score_mod": lambda *_: 0.0, "bias": [0, -np.inf, 5]}, [2, 2, 2]),
    ],
)
def test_dense_gives_values_worked_out_on_paper(options, expected):
    assert_allclose(means([1, 2, 3], **options), expected, atol=1e-14)


def test_dense_caps_the_scaled_score_before_the_bias():
    _, lse = dense([[3.0]], [[2.0]], [[1.0]], scale=0.5, softcap=2.0, bias=10.0, lse_base=2)
    assert_allclose(lse, (2 * math.tanh(1.5) + 10) / math.log(2))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
def test_dense_agrees_with_torch_on_grouped_heads(layout):
    q, k, v = (torch.from_numpy(RNG.normal(size=(2, heads, 9, 8))) for heads in (6, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    if layout == "bshd":
        q, k, v, expected = (x.transpose(1, 2) for x in (q, k, v, expected))
    out, lse = dense(q, k, v, causal=True, layout=layout)
    assert_allclose(out, expected, atol=1e-14)
    assert lse.shape == out.shape[:-1]


def test_dense_reads_bfloat16_from_numpy_and_torch():
    arrays = [x.astype(ml_dtypes.bfloat16) for x in (Q, K, V)]
    tensors = [torch.from_numpy(x.astype(float)).bfloat16().requires_grad_() for x in arrays]
    assert_array_equal(dense(*arrays)[0], dense(*tensors)[0])


def test_dense_lets_a_nan_reach_only_the_rows_that_see_it():
    assert_allclose(means([1, 3, np.nan], causal=True), [1, 2, np.nan])
    out, _ = dense(np.zeros((2, 1)), [[0], [np.nan]], [[1], [1]], causal=True)
    assert_allclose(out.ravel(), [1, np.nan])


@pytest.mark.parametrize(("sinks", "expected"), [(None, -np.inf), (200.0, 200.0)])
@pytest.mark.parametrize("keys", [0, 21])
def test_dense_gives_zero_where_nothing_is_visible(keys, sinks, expected):
    out, lse = dense(Q, K[:keys], V[:keys], mask=False, sinks=sinks)
    assert_array_equal(out, np.zeros((13, 5)))
    assert_array_equal(lse, np.full(13, expected))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize(("block_q", "block_k"), [(1, 1), (4, 5), (13, 2), (64, 64)])
def test_tiled_equals_dense_for_any_blocks_in_any_order(name, block_q, block_k):
    expected, lse = dense(Q, K, V, **OPTIONS[name])
    for order in None, np.random.default_rng(1).permutation(-(-len(K) // block_k)):
        out, row_max, row_sum = tiled(
            Q, K, V, block_q=block_q, block_k=block_k, key_order=order, **OPTIONS[name]
        )
        assert_allclose(out, expected, rtol=0, atol=1e-12)
        assert_allclose(np.exp(row_max) * row_sum, np.exp(lse), rtol=1e-12)


def test_tiled_survives_scores_in_the_millions():
    q, k = 1000 * Q, 1000 * K
    out, row_max, row_sum = tiled(q, k, V, block_q=4, block_k=5)
    assert_allclose(out, dense(q, k, V)[0], rtol=0, atol=1e-12)
    assert_allclose(row_max, (q @ k.T).max(axis=1) / math.sqrt(8))
    assert ((row_sum >= 1) & (row_sum <= len(K))).all()


def test_tiled_leaves_the_state_empty_when_all_keys_lie_in_the_future():
    out, row_max, row_sum = tiled(
        Q, K, V, block_q=4, block_k=5, causal=True, q_offset=0, k_offset=13
    )
    assert not out.any()
    assert not row_sum.any()
    assert (row_max == -np.inf).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"block_q": 0}, "block_q"),
        ({"block_k": -1}, "block_k"),
        ({"key_order": [0, 0, 1]}, "key_order"),
        ({"key_order": [1, 0]}, "key_order"),
        ({"q": Q * np.nan}, "q must be finite"),
        ({"v": V * np.inf}, "v must be finite"),
        ({"q": Q * 1e200, "k": K * 1e200}, "overflow"),
        ({"q": Q[None]}, "q must be a matrix"),
        ({"v": V[:3]}, "do not fit"),
        ({"window": 3}, "causal=True"),
        ({"k_offset": 3}, "q_offset"),
    ],
)
def test_tiled_refuses(change, message):
    with pytest.raises(ValueError, match=message):
        tiled(**{"q": Q, "k": K, "v": V, "block_q": 4, "block_k": 8} | change)


def test_dense_refuses_an_additive_mask_and_heads_that_do_not_group():
    x = np.ones((2, 3, 8))
    with pytest.raises(TypeError, match="mask"):
        dense(x, x, x, mask=np.zeros((3, 3)))
    with pytest.raises(ValueError, match="heads"):
        dense(x[:1], x, x)


def test_dense_takes_a_tensor_of_zeros_for_k_offset():
    x = np.ones((2, 1, 3, 8))
    assert np.allclose(dense(x, x, x, k_offset=torch.zeros(2, dtype=torch.int64))[0], 1)


@pytest.mark.parametrize("keys", [0, 3])
def test_a_nan_sink_shows_whether_the_keys_are_hidden_or_absent(keys):
    q, k = np.ones((2, 8)), np.ones((keys, 8))
    assert np.isnan(dense(q, k, k, sinks=np.nan, k_range=(0, 0))[0]).all()


@pytest.mark.parametrize("put", [np.asarray, torch.from_numpy, jnp.asarray])
def test_dense_calls_a_rule_in_the_framework_of_q(put):
    q, table = RNG.normal(size=(2, 2, 3, 5, 5)).astype(np.float32)
    captured = put(table)

    def rule(score, b, h, i, j):
        entry = lookup(captured, b, h, i, j) if put is np.asarray else captured[b][:, i][h][..., j]
        return score + entry + (i - j) / 3

    distance = np.arange(5)[:, None] - np.arange(5)
    expected = dense(q, q, q, bias=table + distance / 3, mask=distance >= 0)
    found = dense(put(q), q, q, score_mod=rule, mask_mod=lambda b, h, i, j: i >= j)
    assert_allclose(found[0], expected[0], atol=1e-13)


def test_dense_reads_one_entry_of_a_table_for_each_pair():
    """A row of this table for each pair would take terabytes."""
    q, table = torch.randn(600, 2), torch.randn(2, 1, 2**20, dtype=torch.float64)
    found = dense(q, q, q, score_mod=lambda s, b, h, i, j: s + table[i % 2, 0, j])
    assert_allclose(found[0], dense(q, q, q, bias=table[:, 0, :600].repeat(300, 1))[0], atol=1e-13)


def test_dense_gives_the_largest_visible_score_without_the_sink():
    options = {"scale": 1.0, "sinks": 9.0, "lse_base": 2, "return_max": True}
    q, k = [[1.0], [2.0], [3.0]], [[1.0], [4.0]]
    assert dense(q, k, k, causal=True, **options)[2].tolist() == [-np.inf, 2, 12]
