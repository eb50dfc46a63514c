"""`torch.vmap` and the rest of `torch.func`, against loops and eager autograd."""

import functools

import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.arrays.samples import D, everything, learned, loss, qkv, randn, with_gradients


def looped(function, in_dims, inputs, size=3):
    examples = [
        function(
            *(x if d is None else x.select(d, i) for x, d in zip(inputs, in_dims, strict=True))
        )
        for i in range(size)
    ]
    return torch.utils._pytree.tree_map(lambda *parts: torch.stack(parts), *examples)


def spread(inputs, in_dims):
    """New inputs with an axis of 3 at each of `in_dims`."""
    return [
        x if d is None else randn(*x.shape[:d], 3, *x.shape[d:], grad=x.requires_grad)
        for x, d in zip(inputs, in_dims, strict=True)
    ]


MAPPINGS = [
    (0, 0, 0, 0, 0, 0),
    (1, None, None, None, None, None),
    (None, 2, 0, None, None, None),
    (None, None, None, 1, None, None),
    (None, None, None, None, 0, 1),
]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("in_dims", MAPPINGS, ids=str)
def test_vmap_and_its_gradients_equal_a_loop(in_dims, batch):
    inputs = spread([*qkv(*batch, grad=True), *learned(grad=True)], in_dims)
    expected = with_gradients(lambda *x: looped(everything, in_dims, x), *inputs)
    assert_close(with_gradients(torch.vmap(everything, in_dims), *inputs), expected)


@pytest.mark.parametrize("in_dims", MAPPINGS, ids=str)
def test_each_example_gets_its_own_gradient_of_shared_inputs(in_dims):
    def eager(*inputs):
        return with_gradients(everything, *(x.detach().requires_grad_() for x in inputs))[1]

    inputs = spread([*qkv(2), *learned()], in_dims)
    gradient = torch.func.grad(lambda *x: loss(everything(*x)), argnums=tuple(range(6)))
    assert_close(torch.vmap(gradient, in_dims)(*inputs), looped(eager, in_dims, inputs))


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("q_shape", [(5, D), (5, 5, D)])
def test_vmap_of_matrices_and_indices(layout, q_shape):
    def function(q, k, stop):
        return tilewise.attention(q, k, k, k_range=(1, stop), layout=layout, return_lse=True)

    inputs = randn(3, *q_shape, grad=True), randn(3, 7, D, grad=True), torch.tensor([7, 2, 4])
    expected = with_gradients(lambda *x: looped(function, (0, 0, 0), x), *inputs)
    assert_close(with_gradients(torch.vmap(function), *inputs), expected)


def test_vmap_and_grad_on_each_back_end(backend):
    q, k, v = qkv(3, dtype=torch.float32, grad=True, device=backend.device)
    gradient = torch.func.grad(lambda *x: loss(backend.attention(*x)), argnums=(0, 1, 2))
    assert_close(torch.vmap(gradient)(q, k, v), with_gradients(backend.attention, q, k, v)[1])


def test_nested_vmap_and_vmap_over_nothing():
    q, k, v = qkv(3, 2)
    assert_close(torch.vmap(torch.vmap(tilewise.attention))(q, k, v), tilewise.attention(q, k, v))
    assert torch.vmap(tilewise.attention)(q[:0], k[:0], v[:0]).shape == (0, 2, 2, 5, D)


def test_vmap_of_packed_sequences_with_their_own_offsets():
    def function(q, offsets):
        return tilewise.varlen_attention(q, q, q, offsets, causal=True)

    inputs = randn(3, 6, 2, D, grad=True), torch.tensor([[0, 1, 6], [0, 6, 6], [0, 2, 4]])
    expected = with_gradients(lambda *x: looped(function, (0, 0), x), *inputs)
    assert_close(with_gradients(torch.vmap(function), *inputs), expected)


def test_dropout_follows_the_randomness_of_vmap():
    dropped = functools.partial(tilewise.attention, dropout=0.3)
    q, k, v = (x.expand(2, *x.shape) for x in qkv())
    assert torch.equal(*torch.vmap(dropped, randomness="same")(q, k, v))
    assert not torch.equal(*torch.vmap(dropped, randomness="different")(q, k, v))
    with pytest.raises(RuntimeError, match="randomness"):
        torch.vmap(dropped)(q, k, v)
    assert_close(torch.vmap(dropped)(q, k, v, seed=4)[1], dropped(q[1], k[1], v[1], seed=4))


def test_vmap_over_seeds_gives_each_int_s_pattern():
    q, k, v = qkv()
    seeds = [4, -5, 2**40]
    mapped = torch.vmap(lambda seed: tilewise.attention(q, k, v, dropout=0.3, seed=seed))
    expected = [tilewise.attention(q, k, v, dropout=0.3, seed=seed) for seed in seeds]
    assert_close(mapped(torch.tensor(seeds)), torch.stack(expected))


def test_vmap_appends_to_each_example_s_cache():
    def step(q, k_cache, v_cache, stored, new):
        return tilewise.cached_attention(q, k_cache, v_cache, stored, k_new=new, v_new=-new)

    (q, *caches), stored, new = qkv(3), torch.tensor([0, 2, 1]), randn(3, 1, 5, D)
    copies = [x.clone() for x in caches]
    assert_close(torch.vmap(step)(q, *caches, stored, new), step(q, *copies, stored, new))
    assert_close(caches, copies)
    with pytest.raises(ValueError, match="k_cache, so vmap must map it"):
        torch.vmap(step, (0, None, 0, 0, 0))(q, caches[0][0], caches[1], stored, new)


def test_jacrev_equals_the_jacobian_row_by_row():
    inputs = (*qkv(), *learned())
    jacobian = torch.func.jacrev(everything, argnums=tuple(range(6)))(*inputs)
    assert_close(jacobian, torch.autograd.functional.jacobian(everything, inputs))


def test_the_function_of_vjp_works_after_its_transform_has_ended():
    inputs = qkv(grad=True)
    out, pull_back = torch.func.vjp(tilewise.attention, *inputs)
    assert_close(pull_back(out.cos()), with_gradients(tilewise.attention, *inputs)[1])


def test_the_value_of_an_inner_grad_stays_differentiable():
    q, k, v = qkv()

    def outer(k):
        return torch.func.grad_and_value(lambda q: loss(tilewise.attention(q, k, v)))(q)[1]

    expected = torch.func.grad(lambda k: loss(tilewise.attention(q, k, v)))(k)
    assert_close(torch.func.grad(outer)(k), expected)
