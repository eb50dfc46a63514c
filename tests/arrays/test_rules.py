"""`mask_mod`, `score_mod` and `return_max` under the frameworks' autodiff and compilers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewise
from tests.arrays.samples import D, qkv, randn, ruled, spelled_out, with_gradients

DOCUMENTS = [[0, 0, 0, 1, 1, 1, 1], [0, 0, 1, 1, 1, 2, 2]]


def inputs(keys=7):
    document = torch.tensor(DOCUMENTS)[:, :keys].clone()
    return *qkv(2, keys=keys, grad=True), randn(2, keys, grad=True), document


def assert_same(function, arguments, **options):
    expected = with_gradients(lambda *x: spelled_out(*x, **options), *arguments)
    assert_close(with_gradients(function, *arguments), expected)


def test_gradients_reach_a_captured_array():
    assert_same(lambda *x: ruled(*x, return_lse=True), inputs(), return_lse=True)


def test_a_backward_pass_uses_the_values_of_its_forward_pass():
    def refilled(q, k, v, table, document):
        out = ruled(q, k, v, table, document := document.clone())
        document.zero_()
        return out

    assert_same(refilled, inputs())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    *leaves, _ = arguments = inputs()
    checkpoint(ruled, *arguments, use_reentrant=reentrant).sin().sum().backward()
    assert_close([x.grad for x in leaves], list(with_gradients(spelled_out, *arguments)[1]))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_a_whole_graph_compiles_for_every_length(compiler):
    torch.compiler.reset()
    compiled = torch.compile(ruled, backend=compiler, fullgraph=True, dynamic=True)
    assert_same(compiled, inputs(7))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same(compiled, inputs(6))


def test_vmap_may_map_a_captured_array_alone():
    q, k, v, _, document = inputs()
    tables = randn(3, 2, 7)

    def gradient(function):
        return torch.func.grad(lambda table: function(q, k, v, table, document).sin().sum())

    expected = torch.stack([gradient(spelled_out)(table) for table in tables])
    assert_close(torch.vmap(gradient(ruled))(tables), expected)


def test_under_vmap_a_rule_does_not_count_the_mapped_axis():
    _, k, v, table, document = inputs()
    queries = randn(3, 2, 2, 5, D)
    expected = torch.stack([spelled_out(q, k, v, table, document) for q in queries])
    assert_close(torch.vmap(lambda q: ruled(q, k, v, table, document))(queries), expected)


def test_the_largest_score_of_a_compiled_append():
    def append(q, k, v, new):
        return tilewise.cached_attention(q, k, v, 2, k_new=new, v_new=new, return_max=True)

    (q, k, v), new = qkv(2), randn(2, 1, 5, D)
    out, largest = torch.compile(append, backend="aot_eager", fullgraph=True)(q, k, v, new)
    scores = (q @ k.mT / D**0.5).masked_fill(torch.ones(5, 7).triu(3).bool(), -torch.inf)
    assert_close((out, largest), (scores.softmax(-1) @ v, scores.amax(-1)))
    assert torch.equal(k[:, :, 2:], new)


def test_the_largest_score_has_no_gradient_and_leaves_out_the_sink():
    q, k, v = qkv(2, grad=True)
    for function in tilewise.attention, torch.compile(tilewise.attention, backend="aot_eager"):
        out, largest = function(q, k, v, sinks=50.0, return_max=True)
        assert out.requires_grad and not largest.requires_grad
        assert_close(largest, (q @ k.mT).amax(-1) / D**0.5)


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint])
def test_jax(transform):
    *floats, document = arguments = [x.float() if x.requires_grad else x for x in inputs()]
    _, expected = with_gradients(spelled_out, *arguments)

    def loss(*arguments):
        out, largest = ruled(*arguments, return_max=True)
        return jnp.sin(out).sum() + largest.sum()

    given = [jnp.asarray(x.detach().numpy()) for x in (*floats, document.int())]
    gradients = jax.grad(transform(loss), (0, 1, 2, 3))(*given)
    assert_close([torch.tensor(np.asarray(x)) for x in gradients], list(expected))


def test_jax_may_map_a_captured_array():
    q, k, v, _, document = (x.detach().float() if x.requires_grad else x.int() for x in inputs())
    tables = randn(3, 2, 7).float()
    expected = torch.stack([spelled_out(q, k, v, table, document) for table in tables])
    q, k, v, tables, document = (jnp.asarray(x.numpy()) for x in (q, k, v, tables, document))
    outs = jax.jit(jax.vmap(lambda table: ruled(q, k, v, table, document)))(tables)
    assert_close(torch.tensor(np.asarray(outs)), expected)
