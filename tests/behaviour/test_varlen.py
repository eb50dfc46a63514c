import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward
from tests.behaviour.backend import NumPyBackend
from tests.behaviour.draw import STRUCTURES, normal, packed_case
from tilewise.reference import dense


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_any_mix_of_lengths_options_and_strides(backend, structure):
    for rng in backend.generators(12, "varlen", structure):
        check_forward(backend, packed_case(rng, structure, backend), rng)


def test_any_mix_on_numpy_arrays():
    backend = NumPyBackend()
    for rng in backend.generators(12, "varlen numpy"):
        check_forward(backend, packed_case(rng, STRUCTURES[0], backend), rng)


def test_matrices_are_one_head_and_the_keys_share_the_offsets_by_default(backend):
    q, k, v = backend.tensor(normal(np.random.default_rng(0), 3, 30, 16), backend.widest)
    out, lse = backend.varlen_attention(q, k, v, [0, 7, 7, 30], causal=True, return_lse=True)
    parts = [dense(q[rows], k[rows], v[rows], causal=True) for rows in (slice(7), slice(7, 30))]
    for result, exact in zip((out, lse), zip(*parts, strict=True), strict=True):
        assert_close(result, backend.tensor(np.concatenate(exact), backend.widest))


def test_a_pack_of_no_sequences_gives_zeros(backend):
    x = backend.tensor(torch.ones(3, 2, 16), backend.widest)
    assert_close(backend.varlen_attention(x, x, x, [0]), torch.zeros_like(x))


def test_many_short_sequences_beside_a_long_one(backend):
    rng = np.random.default_rng(0)
    lens = [2, 70, 1, 3] if backend.interpreted else [*rng.integers(4, size=300), 700, 1, 65]
    q, k, v = backend.tensor(normal(rng, 3, sum(lens), 16), backend.widest)
    document = np.repeat(np.arange(len(lens)), lens)
    exact, _ = dense(q, k, v, causal=True, mask=document[:, None] == document)
    out = backend.varlen_attention(q, k, v, np.cumsum([0, *lens]), causal=True)
    assert_close(out, backend.tensor(exact, backend.widest))


def test_a_matrix_of_queries_has_a_gradient_beside_keys_with_a_head_axis(backend):
    x = backend.tensor(normal(np.random.default_rng(0), 3, 5, 16)).requires_grad_()
    q, k, v = x
    mixed = backend.varlen_attention(q, k[:, None], v[:, None], [0, 5])
    plain = backend.varlen_attention(q, k, v, [0, 5])
    found, expected = (torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (mixed, plain))
    assert_close(found, expected)
