"""`attention_weights` and `key_mass` under the frameworks' transforms and compilers."""

import io
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
import torch
from jax.test_util import check_grads
from torch.testing import assert_close

import tilewise

FUNCTIONS = [tilewise.attention_weights, tilewise.key_mass]


def formula(function, q, k):
    """Causal, on torch tensors."""
    scores = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3], -3).mT / q.shape[-1] ** 0.5
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril(k.shape[-2] - q.shape[-2])
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return weights.sum(-2) if function is tilewise.key_mass else weights


def inputs(queries=9, keys=13):
    return (
        torch.randn(3, 4, n, 8, dtype=torch.float64)[:, :h] for h, n in ((4, queries), (2, keys))
    )


@pytest.mark.parametrize("function", FUNCTIONS)
def test_torch_compiles_one_graph_for_every_length(function):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda q, k: function(q.transpose(1, 2), k.transpose(1, 2), causal=True, layout="bshd"),
        backend="aot_eager",
        fullgraph=True,
        dynamic=True,
    )
    for lengths, stance in ((9, 13), "default"), ((21, 30), "fail_on_recompile"):
        q, k = inputs(*lengths)
        with torch.compiler.set_stance(stance):
            result, exact = compiled(q.requires_grad_(), k), formula(function, q, k)
        assert_close(result, exact)
        assert result.requires_grad == (function is tilewise.attention_weights)
        if result.requires_grad:
            assert_close(*(torch.autograd.grad(x.square().sum(), q) for x in (result, exact)))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_torch_maps_them(function):
    q, k = inputs()
    mapped = torch.vmap(lambda q, k: function(q, k, causal=True), (0, None))
    assert_close(mapped(q, k[0]), formula(function, q, k[:1]))


def test_they_are_exported_to_onnx_for_any_length():
    """With no mask or rule, which the tracing exporter meets as the constant True."""

    class Both(torch.nn.Module):
        def forward(self, q, k):
            return [function(q, k, causal=True) for function in FUNCTIONS]

    file, (q, k) = io.BytesIO(), (x.float() for x in inputs(21, 30))
    names = {"input_names": ["q", "k"], "dynamic_axes": {"q": {2: "queries"}, "k": {2: "keys"}}}
    torch.onnx.export(Both(), (q[:, :, :5], k[:, :, :7]), file, dynamo=False, **names)
    session = onnxruntime.InferenceSession(file.getvalue())
    results = session.run(None, {"q": q.numpy(), "k": k.numpy()})
    assert_close(results, [formula(function, q, k).numpy() for function in FUNCTIONS])


def test_the_weights_have_derivatives_of_every_order_in_torch():
    q, k = (x[:1, :, :, :].clone().requires_grad_() for x in inputs(3, 4))

    def weights(q, k):
        return tilewise.attention_weights(q, k, causal=True)

    assert torch.autograd.gradcheck(weights, (q, k), check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(weights, (q, k), fast_mode=True)
    each = torch.vmap(torch.func.grad(lambda q, k: weights(q, k).square().sum()))(q, k)
    assert_close(each, torch.autograd.grad(weights(q, k).square().sum(), q)[0])


@pytest.mark.parametrize("function", FUNCTIONS)
def test_jax_compiles_maps_and_exports_them(function):
    q, k = inputs()
    exact = formula(function, q, k).numpy()

    def causal(q, k):
        return function(q, k, causal=True)

    with jax.enable_x64():
        q, k = jnp.asarray(q), jnp.asarray(k)
        exported = jax.export.export(jax.jit(causal))(q, k).call
        for form in (causal, jax.jit(causal), jax.vmap(causal), exported):
            np.testing.assert_allclose(form(q, k), exact, atol=1e-13)


def test_the_weights_have_derivatives_in_jax_and_the_mass_has_none():
    with jax.enable_x64():
        q, k = map(jnp.asarray, inputs(3, 4))
        weights = jax.jit(lambda q, k: tilewise.attention_weights(q, k, causal=True))
        check_grads(weights, (q, k), order=1)
        gradient = jax.grad(lambda q: (tilewise.key_mass(q, k, causal=True) ** 2).sum())(q)
        assert not gradient.any()


@pytest.mark.parametrize("module", [np, jnp], ids=lambda x: x.__name__)
def test_the_composite_back_end_spreads_listed_keys_in_each_framework(module):
    def weights(q, k):
        return tilewise.attention_weights(q, k, key_indices=[[3, -1, 0, 3]], backend="composite")

    weights = jax.jit(weights) if module is jnp else weights
    assert weights(module.zeros((1, 8)), module.zeros((5, 8))).tolist() == [[0.5, 0, 0, 0.5, 0]]


def test_the_mass_takes_linear_memory():
    q = np.ones((1, 2, 4096, 8))
    tilewise.key_mass(q, q, causal=True)
    tracemalloc.start()
    mass = tilewise.key_mass(q, q, causal=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16 * q.nbytes  # the weights would take 512 times as much as q
    np.testing.assert_allclose(mass.sum(-1), 4096)


def test_the_mass_of_a_group_with_more_heads_than_one_pass_takes(monkeypatch):
    monkeypatch.setattr("tilewise.arrays.mass.MAX_COLUMNS", 2)
    monkeypatch.setattr("tilewise.arrays.mass.FEW_QUERIES", 0)
    q, k = torch.randn(1, 4, 300, 8).double(), torch.randn(1, 1, 300, 8).double()
    assert_close(tilewise.key_mass(q, k, causal=True), formula(tilewise.key_mass, q, k))
