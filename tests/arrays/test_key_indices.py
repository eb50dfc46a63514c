"""`key_indices` through each framework's compilers and transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import tilewise
from tests.arrays.exported.programs import Program
from tests.arrays.samples import D, qkv, randn, with_gradients

BLOCK = 2


def lists(*batch, queries=5, keys=7):
    return torch.randint(-1, -(-keys // BLOCK), (*batch, 1, queries, 3))


def listed(q, k, v, entries, **options):
    return tilewise.attention(q, k, v, key_indices=entries, key_block=BLOCK, **options)


def masked(q, k, v, entries):
    blocks = torch.arange(k.shape[-2])[:, None] // BLOCK
    mask = (entries[..., None, :] == blocks).any(-1)
    return tilewise.attention(q, k, v, mask=mask, backend="composite")


@pytest.mark.parametrize("backend", [None, "composite"])
def test_one_compiled_graph_serves_every_length_and_list(backend):
    compiled = torch.compile(
        lambda *x: listed(*x, backend=backend), backend="aot_eager", fullgraph=True, dynamic=True
    )
    for stance, queries, keys in ("default", 5, 7), ("fail_on_recompile", 6, 11):
        inputs = (
            *qkv(4, queries=queries, keys=keys, grad=True),
            lists(4, queries=queries, keys=keys),
        )
        with torch.compiler.set_stance(stance):
            assert_close(with_gradients(compiled, *inputs), with_gradients(masked, *inputs))


def test_a_saved_program_follows_its_lists_and_checks_them(tmp_path):
    inputs = qkv(2)
    torch.export.save(torch.export.export(Program(listed), (*inputs, lists(2))), tmp_path / "x.pt2")
    program, entries = torch.export.load(tmp_path / "x.pt2").module(), lists(2)
    assert_close(program(*inputs, entries), masked(*inputs, entries))
    with pytest.raises(ValueError, match="key_indices holds 4, whose block starts at key 8"):
        program(*inputs, torch.full_like(entries, 4))


@pytest.mark.parametrize("in_dims", [(0, 0, 0, 0), (None, None, None, 0), (0, 0, 0, None)], ids=str)
def test_vmap_maps_the_lists_or_shares_them(in_dims):
    inputs = [x if dim == 0 else x[0] for x, dim in zip((*qkv(3), lists(3)), in_dims, strict=True)]

    def mapped(function):
        return torch.vmap(torch.func.grad(lambda *x: function(*x).sin().sum(), (0, 1, 2)), in_dims)

    assert_close(mapped(listed)(*inputs), mapped(masked)(*inputs))


def test_forward_mode_and_second_derivatives():
    (q, k, v), entries, direction = qkv(), lists(), randn(1, 7, D)

    def derivatives(function):
        gradient = torch.func.grad_and_value(lambda k: function(q, k, v, entries).sin().sum())
        return torch.func.jvp(gradient, (k,), (direction,))

    assert_close(derivatives(listed), derivatives(masked))


def test_flops_count_only_the_listed_keys():
    with FlopCounterMode(display=False) as counter:
        listed(*qkv(keys=99), lists())
    assert counter.get_total_flops() == 2 * (2 * 5) * (3 * BLOCK) * (D + D)


def test_changing_a_list_before_the_backward_pass_is_an_error():
    entries = lists()
    out = listed(*qkv(grad=True), entries)
    entries.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("backend", [None, "composite"])
def test_jax_traces_maps_and_differentiates_it(backend):
    inputs = *qkv(3, dtype=torch.float32, grad=True), lists(3)
    gradient = jax.grad(lambda *x: jnp.sin(listed(*x, backend=backend)).sum(), (0, 1, 2))
    found = jax.jit(jax.vmap(gradient))(*(jnp.asarray(x.detach().numpy()) for x in inputs))
    assert_close([torch.tensor(np.array(x)) for x in found], with_gradients(masked, *inputs)[1])


def test_an_entry_beyond_int32_does_not_wrap_in_jax():
    x = jnp.ones((7, 8))
    with pytest.raises(ValueError, match="key_indices holds"):
        listed(x, x, x, np.array([2**32 + 1]))
