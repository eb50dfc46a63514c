"""`tilewise.jax.dot_product_attention` against JAX's own."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tilewise.jax import dot_product_attention

rng = np.random.default_rng(0)
Q, K, V = (rng.normal(size=(2, *rows, 8)).astype("f") for rows in ((5, 4), (7, 2), (7, 2)))
CASES = {
    "plain": {},
    "causal from the top left": {"is_causal": True, "scale": np.float32(0.2)},
    "window of one int": {"local_window_size": 1, "implementation": "xla"},
    "causal window": {"local_window_size": (2, 3), "is_causal": True},
    "lengths": {
        "query_seq_lengths": np.int32([5, 3]),
        "key_value_seq_lengths": np.int32([2, 7]),
    },
    "bias and mask": {"bias": rng.normal(size=(4, 5, 7)).astype("f"), "mask": np.arange(7) != 2},
    "integer bias": {"bias": np.arange(7)},
}


def assert_close(ours, theirs):
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5, strict=True)


def test_the_signature_is_jax_s_followed_by_flax_s_dropout():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours[: len(theirs)] == theirs
    added = [name for name, _, _ in ours[len(theirs) :]]
    assert added == ["broadcast_dropout", "dropout_rng", "dropout_rate", "deterministic"]


@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_are_jax_s(case):
    @functools.partial(jax.jit, static_argnums=0)
    def both_passes(function, *inputs):
        out, pull_back = jax.vjp(functools.partial(function, **CASES[case]), *inputs)
        return out, pull_back(jnp.cos(out))

    expected = both_passes(jax.nn.dot_product_attention, Q, K, V)
    assert_close(both_passes(dot_product_attention, Q, K, V), expected)


def test_without_a_batch_axis_and_with_the_residual():
    expected = jax.nn.dot_product_attention(Q[0], K[0], V[0], return_residual=True)
    assert_close(dot_product_attention(Q[0], K[0], V[0], return_residual=True), expected)


def test_the_residual_has_the_inputs_dtype_and_no_gradient():
    def residual(q):
        return dot_product_attention(q, q, q, return_residual=True)[1]

    q = jnp.asarray(Q, jnp.bfloat16)
    assert residual(q).dtype == jnp.bfloat16
    assert not jax.grad(lambda q: residual(q).sum())(q).any()


def test_a_traced_scale_has_a_gradient():
    ours, theirs = (
        jax.value_and_grad(lambda scale, f=f: f(Q, K, V, scale=scale).sum())(0.3)
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["traced", "known"])
def test_a_scale_for_each_head_is_refused_and_not_taken_for_one_a_row(transform):
    q = Q[:, :4]  # as many rows as heads
    with pytest.raises(ValueError, match="scale must be one number"):
        transform(lambda scale: dot_product_attention(q, q, q, scale=scale))(jnp.ones((4, 1, 1)))


def test_a_row_that_sees_nothing_gives_zeros():
    assert not dot_product_attention(Q, K, V, key_value_seq_lengths=[7, 0])[1].any()


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"implementation": "cudnn"}, "implementation"),
        ({"key": K[:1], "value": V[:1]}, "batch size"),
        ({"query": Q[None]}, "query must have 4 axes"),
    ],
)
def test_what_jax_cannot_run_on_a_cpu_is_refused(wrong, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(**{"query": Q, "key": K, "value": V} | wrong)
