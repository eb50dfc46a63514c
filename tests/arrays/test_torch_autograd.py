"""Eager autograd, autocast and activation checkpointing."""

import functools
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import (
    checkpoint,
    create_selective_checkpoint_contexts,
)

import tilewise
from tests.arrays.samples import D, everything, learned, loss, qkv, randn, with_gradients

gradcheck = functools.partial(torch.autograd.gradcheck, check_batched_grad=True)


def test_gradcheck_of_every_input_through_both_results():
    assert gradcheck(everything, [*qkv(grad=True), *learned(grad=True)])


def test_gradcheck_with_dropout_and_shared_keys():
    q, (_, k, v) = qkv(2, grad=True)[0], qkv(grad=True)
    assert gradcheck(functools.partial(tilewise.attention, dropout=0.3, seed=1), [q, k, v])


def test_gradcheck_of_packed_sequences_with_the_lse_in_base_2():
    def packed(q, k, v):
        return tilewise.varlen_attention(q, k, v, [0, 2, 2, 6], return_lse=True, lse_base=2)

    assert gradcheck(packed, [randn(6, D, grad=True) for _ in "qkv"])


@pytest.mark.parametrize("wanted", range(6))
def test_one_gradient_alone_equals_it_among_all(wanted):
    inputs = [*qkv(grad=True), *learned(grad=True)]
    _, together = with_gradients(everything, *inputs)
    some = [x.detach().requires_grad_(i == wanted) for i, x in enumerate(inputs)]
    assert_close(with_gradients(everything, *some)[1][0], together[wanted])


def test_changing_a_list_or_numpy_index_after_the_call_changes_no_gradient():
    q = randn(6, D, grad=True)
    _, (expected,) = with_gradients(lambda q: tilewise.varlen_attention(q, q, q, [0, 2, 6]), q)
    for offsets in ([0, 2, 6], np.array([0, 2, 6])):
        out = tilewise.varlen_attention(q, q, q, offsets)
        offsets[1] = 5
        assert_close(torch.autograd.grad(loss(out), q)[0], expected, rtol=0, atol=0)


@pytest.mark.parametrize("changed", ["k", "offsets", "out"])
def test_changing_a_saved_tensor_is_an_error(changed):
    q, k, offsets = randn(6, D, grad=True), randn(6, D), torch.tensor([0, 2, 6])
    out = tilewise.varlen_attention(q, k, k, offsets)
    {"k": k, "offsets": offsets, "out": out}[changed].mul_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_the_graph_lets_go_of_its_inputs_after_the_backward_pass():
    q, k, v = qkv(grad=True)
    hidden = k * 2
    watch = weakref.ref(hidden)
    out = tilewise.attention(q, hidden, v)
    del hidden
    out.sum().backward()
    assert watch() is None


def test_saved_tensors_may_come_back_in_another_layout():
    inputs = qkv(2, grad=True)
    expected = with_gradients(tilewise.attention, *inputs)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.mT.contiguous(), lambda x: x.mT):
        assert_close(with_gradients(tilewise.attention, *inputs), expected)


def test_cached_attention_refuses_gradients_before_it_writes():
    q, k_cache, v_cache = qkv()
    new, before = randn(1, 5, D, grad=True), k_cache.clone()
    with pytest.raises(ValueError, match=r"k_new requires one.*no_grad"):
        tilewise.cached_attention(q, k_cache, v_cache, 1, k_new=new, v_new=new)
    assert torch.equal(k_cache, before)
    with torch.no_grad():
        tilewise.cached_attention(q, k_cache, v_cache, 1, k_new=new, v_new=new)
    assert torch.equal(k_cache[:, 1:6], new)


def _selective():
    return create_selective_checkpoint_contexts([torch.ops.tilewise.attention.default])


@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": _selective},
    ],
    ids=["reentrant", "hooks", "selective"],
)
def test_checkpointing_replays_the_dropout_pattern(how):
    def gradients(run):
        torch.manual_seed(1)
        inputs = qkv(grad=True)
        loss(run(functools.partial(tilewise.attention, dropout=0.3), *inputs)).backward()
        return [x.grad for x in inputs]

    expected = gradients(lambda function, *inputs: function(*inputs))
    assert_close(gradients(functools.partial(checkpoint, **how)), expected, rtol=0, atol=0)


def test_autocast_casts_q_k_and_v_and_the_gradients_keep_their_dtype(backend):
    q, k, v = qkv(dtype=torch.float32, grad=True, device=backend.device)
    expected = with_gradients(lambda *x: backend.attention(*(y.bfloat16() for y in x)), q, k, v)
    with torch.autocast(backend.device, torch.bfloat16):
        out = backend.attention(q, k.bfloat16(), v)
    assert_close((out, torch.autograd.grad(loss(out), (q, k, v))), expected, rtol=0, atol=0)


def test_autocast_leaves_float64_alone_and_follows_a_cache():
    q, k_cache, v_cache = qkv(dtype=torch.float32)
    new = randn(1, 5, D, dtype=torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        assert tilewise.attention(*qkv()).dtype == torch.float64
        out = tilewise.cached_attention(q.bfloat16(), k_cache, v_cache, 2, k_new=new, v_new=new)
    assert torch.equal(k_cache[:, 2:], new.float())
    assert_close(out, tilewise.attention(q.bfloat16().float(), k_cache, v_cache, causal=True))


def test_training_does_not_load_the_compiler():
    program = (
        "import sys, torch, tilewise\n"
        "q = torch.ones(4, 8, requires_grad=True)\n"
        "tilewise.attention(q, q, q).sum().backward()\n"
        "with torch.device('cpu'):\n"  # a mode, which sends the call through the operators
        "    tilewise.attention(q, q, q).sum().backward()\n"
        "assert not {'torch._dynamo', 'sympy', 'jax'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["k", "mask", "bias", "sinks", "q_offset"])
def test_a_tensor_made_in_inference_mode_serves_in_training(name):
    (q, k, v), (bias, sinks, _) = qkv(), learned()
    q.requires_grad_()
    given = {"k": k, "mask": bias > -1, "bias": bias, "sinks": sinks, "q_offset": torch.tensor(1)}
    expected = with_gradients(lambda q: tilewise.attention(q, v=v, causal=True, **given), q)
    with torch.inference_mode():
        given[name] = given[name].clone()
    out = tilewise.attention(q, v=v, causal=True, **given)
    with torch.inference_mode():
        given[name].zero_()
    assert_close((out, torch.autograd.grad(loss(out), q)), expected, rtol=0, atol=0)
