"""`tilewise.flax.dot_product_attention` against Flax's own, alone and in its layers."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import tilewise.jax
from tilewise.flax import dot_product_attention

rng = np.random.default_rng(0)
Q, K, V = (jnp.asarray(rng.normal(size=(2, n, 4, 8)), jnp.float32) for n in (5, 7, 7))
X = jnp.asarray(rng.normal(size=(2, 6, 32)), jnp.float32)
CAUSAL = linen.make_causal_mask(X[..., 0])  # of floats
BIAS = jnp.asarray(rng.normal(size=(4, 5, 7)), jnp.float32)


def assert_close(ours, theirs, tolerance=1e-5):
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)
    for x, y in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(np.float32(x), np.float32(y), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("library", [linen, nnx], ids=lambda x: x.__name__)
def test_it_takes_every_argument_of_flax_s(library):
    ours, theirs = (
        inspect.signature(function).parameters
        for function in (dot_product_attention, library.dot_product_attention)
    )
    assert [*ours][:12] == [*theirs][:12]
    assert {name: ours[name].default for name in theirs} == {
        n: p.default for n, p in theirs.items()
    }


@pytest.mark.parametrize(
    ("library", "arrays", "options"),
    [
        (linen, (Q, K, V), {}),
        (linen, (Q[0], K[0], V[0]), {"dropout_rate": 0.5, "deterministic": True}),
        (linen, (Q[None], K[None], V[None]), {"bias": BIAS, "mask": jnp.arange(7.0) % 3}),
        (linen, (Q.astype(jnp.bfloat16), K, V), {}),
        (nnx, (Q, K[:, :, :2], V[:, :, :2]), {"is_causal": True}),
    ],
    ids=["plain", "no batch", "bias and float mask", "mixed dtypes", "grouped and causal"],
)
def test_it_matches_flax_s(library, arrays, options):
    ours = dot_product_attention(*arrays, **options)
    assert_close(ours, library.dot_product_attention(*arrays, **options))


@pytest.mark.parametrize("force", [False, True])
def test_the_result_has_flax_s_dtype(force):
    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": force}
    ours = dot_product_attention(Q, K, V, **options)
    assert_close(ours, linen.dot_product_attention(Q, K, V, **options), tolerance=0.03)


def test_a_linen_layer_has_the_same_results_sown_weights_and_gradients():
    variables = linen.MultiHeadAttention(4).init(jax.random.key(0), X)

    def results(function):
        def loss(variables):
            out, sown = linen.MultiHeadAttention(4, attention_fn=function).apply(
                variables, X, mask=CAUSAL, sow_weights=True, mutable="intermediates"
            )
            (weights,) = sown["intermediates"]["attention_weights"]
            return jnp.square(out).mean() + jnp.square(weights).mean(), (out, weights)

        return jax.jit(jax.grad(loss, has_aux=True))(variables)

    assert_close(results(dot_product_attention), results(linen.dot_product_attention))


def test_an_nnx_layer_has_the_same_results_and_sown_weights_and_decodes():
    def results(function):
        layer = nnx.MultiHeadAttention(4, 32, attention_fn=function, rngs=nnx.Rngs(0))
        out = layer(X, mask=CAUSAL, decode=False, sow_weights=True)
        (weights,) = layer.attention_weights.get_value()
        layer.init_cache(X.shape)
        return out, weights, [layer(X[:, i : i + 1], decode=True) for i in range(2)]

    assert_close(results(dot_product_attention), results(nnx.dot_product_attention))


@pytest.mark.parametrize("broadcast", [True, False])
def test_dropout_has_flax_s_rate_gain_and_sharing(broadcast):
    """With equal scores and the identity for values, the result is the weights."""
    zeros, identity = jnp.zeros((2, 64, 4, 64)), jnp.eye(64)[None, :, None] * jnp.ones((2, 1, 4, 1))
    options = {"dropout_rate": 0.25, "broadcast_dropout": broadcast}
    for function in (dot_product_attention, linen.dot_product_attention):
        out, other = (
            np.asarray(function(zeros, zeros, identity, dropout_rng=jax.random.key(n), **options))
            for n in range(2)
        )
        kept = out != 0
        np.testing.assert_allclose(out, kept / (64 * 0.75), rtol=1e-6)
        assert abs(kept.mean() - 0.75) < 0.03
        assert (kept[0] == kept[1]).all() == (kept[:, :, 0] == kept[:, :, 1]).all() == broadcast
        assert (out != other).any()


@pytest.mark.parametrize("function", [dot_product_attention, tilewise.jax.dot_product_attention])
def test_a_linen_layer_keeps_its_dropout(function):
    layer = linen.MultiHeadAttention(4, dropout_rate=0.5, attention_fn=function)
    variables = layer.init(jax.random.key(0), X, deterministic=True)
    first, again, other = (
        layer.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(n)})
        for n in (1, 1, 2)
    )
    assert (first == again).all()
    assert abs(first - other).max() > 0.1
    plain = linen.MultiHeadAttention(4).apply(variables, X)
    assert_close(layer.apply(variables, X, deterministic=True), plain)


def test_an_nnx_layer_keeps_its_dropout_and_sows_the_weights_from_before_it():
    layer = nnx.MultiHeadAttention(
        4, 32, dropout_rate=0.5, attention_fn=dot_product_attention, decode=False, rngs=nnx.Rngs(0)
    )
    first, second = (layer(X, deterministic=False, sow_weights=True) for _ in range(2))
    assert abs(first - second).max() > 0.1
    np.testing.assert_allclose(layer.attention_weights.get_value()[0].sum(-1), 1, rtol=1e-5)


def test_the_rate_may_be_an_array():
    rates, key = (0.5, jnp.float32(0.5)), jax.random.key(0)
    assert_close(*(dot_product_attention(Q, K, V, dropout_rate=x, dropout_rng=key) for x in rates))


def test_a_row_that_sees_no_key_gives_zeros():
    assert not dot_product_attention(Q, K, V, mask=jnp.arange(5.0)[:, None])[:, 0].any()


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((Q, K, V), {"dropout_rate": 0.1}, "needs dropout_rng"),
        ((Q, K, V), {"qk_attn_weights_einsum": jnp.einsum}, "must be None"),
        ((Q[0, 0], K[0, 0], V[0, 0]), {}, r"must be \(\.\.\., length, heads, size\)"),
    ],
)
def test_what_it_cannot_do_is_refused(arrays, options, message):
    with pytest.raises(ValueError, match=message):
        dot_product_attention(*arrays, **options)
