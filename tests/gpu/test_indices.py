"""Indices that lie on the device, where nothing can raise."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.backend import Backend
from tests.behaviour.draw import Structure, cached_case, dense_case, normal, packed_case
from tilewise.gpu import indices

INDICES = ("q_offset", "k_offset", "cu_seqlens_q", "cu_seqlens_k", "cache_lens", "block_table")


class Resident(Backend):
    """Moves the indices that are given by name to the device."""

    def attention(self, *arrays, **options):
        return super().attention(*arrays, **self._moved(options))

    def varlen_attention(self, *arrays, **options):
        return super().varlen_attention(*arrays, **self._moved(options))

    def cached_attention(self, *arrays, **options):
        return super().cached_attention(*arrays, **self._moved(options))

    def _moved(self, options):
        def move(x):
            return x if x is None else self.tensor(x, torch.int64)

        ranges = {n: tuple(map(move, options[n])) for n in ("q_range", "k_range") if n in options}
        return options | ranges | {n: move(options[n]) for n in INDICES if n in options}


@pytest.fixture
def resident(triton_backend, monkeypatch):
    if triton_backend.interpreted:
        monkeypatch.setattr(indices, "_on_device", lambda _, x: torch.is_tensor(x))
        monkeypatch.setattr("tilewise.arrays.plans._plans", {})
    return Resident("triton", triton_backend.device)


def ones(backend, *shape):
    return backend.tensor(torch.ones(*shape, 16))


def spoiled_rows(out):
    """Each row must be all NaN, or all 1 as the values are."""
    spoiled = out.isnan().all(-1)
    assert_close(out[~spoiled], torch.ones_like(out[~spoiled]))
    return spoiled.flatten().tolist()


@pytest.mark.parametrize("draw", [dense_case, packed_case, cached_case])
def test_good_indices_mean_what_they_mean_on_the_host(resident, draw):
    for rng in resident.generators(32, "resident", draw.__name__):
        check_forward(resident, draw(rng, Structure(torch.float32), resident), rng)


@pytest.mark.usefixtures("gpu")
def test_gradients_of_a_pack(resident):
    for rng in resident.generators(16, "resident gradients"):
        check_gradients(resident, packed_case(rng, Structure(torch.float32), resident), rng)


def test_rows_past_the_last_offset_give_zeros(resident):
    x = ones(resident, 5)
    out = resident.varlen_attention(x, x, x, cu_seqlens_q=[0, 1, 3], sinks=-100.0)
    assert out[:, 0].tolist() == pytest.approx([1, 1, 1, 0, 0])


@pytest.mark.parametrize(
    ("offsets", "spoiled"),
    [
        ([0, 2, 9], [0, 0, 1, 1]),
        ([0, 3, 2, 4], [0, 0, 0, 1]),
        ([0, 1, 2**40, 4], [0, 1, 1, 1]),
        ([0, 2, -(2**63), 4], [0, 0, 1, 1]),
        ([-5, 2, 4], [1, 1, 0, 0]),
        ([1, 2, 4], [1, 1, 0, 0]),
    ],
    ids=str,
)
def test_a_bad_offset_spoils_only_its_sequences(resident, offsets, spoiled):
    x = ones(resident, 4)
    assert spoiled_rows(resident.varlen_attention(x, x, x, cu_seqlens_q=offsets)) == spoiled


@pytest.mark.usefixtures("gpu")
def test_a_bad_offset_leaves_no_gradient_unwritten(resident):
    x = ones(resident, 4).requires_grad_()
    out = resident.varlen_attention(x, x, x, cu_seqlens_q=[0, 2, 9])
    gradient = torch.autograd.grad(out, x, torch.ones_like(out))[0]
    assert gradient[:, 0].tolist() == pytest.approx([1, 1, 0, 0], abs=1e-6)


def test_a_bad_key_offset_spoils_its_queries(resident):
    x = ones(resident, 4)
    out = resident.varlen_attention(x, x, x, cu_seqlens_q=[0, 1, 4], cu_seqlens_k=[0, 2, 5])
    assert spoiled_rows(out) == [0, 1, 1, 1]


@pytest.mark.parametrize("offsets", [{"q_offset": [0, 2**60]}, {"k_offset": [0, 1]}], ids=str)
def test_a_position_that_the_host_would_refuse_spoils_its_sequence(resident, offsets):
    x = ones(resident, 2, 1, 1)
    assert spoiled_rows(resident.attention(x, x, x, **offsets)) == [0, 1]


@pytest.mark.parametrize(
    ("length", "pages"),
    [(8, [2, 3]), (-1, [2, 3]), (2**63 - 1, [2, 3]), (5, [2, 4]), (5, [-1, 3]), (4, [2, 2**33])],
    ids=str,
)
def test_a_bad_length_or_page_spoils_its_sequence_and_appends_nothing(resident, length, pages):
    memory = ones(resident, 2, 6, 1, 4)
    caches, new = memory[:, 1:5], ones(resident, 2, 1, 1)
    out = resident.cached_attention(
        new, *caches, cache_lens=[1, length], block_table=[[0, 99], pages], k_new=2 * new, v_new=new
    )
    assert spoiled_rows(out) == [0, 1]
    assert (memory != 1).any(-1).nonzero().tolist() == [[0, 1, 0, 1]]


def test_a_bad_length_spoils_a_sequence_whose_keys_are_split(resident):
    cache, q = ones(resident, 2, 1, 1024), ones(resident, 2, 1, 1)
    out, lse = resident.cached_attention(q, cache, cache, cache_lens=[1025, 9], return_lse=True)
    assert spoiled_rows(out) == lse.isnan().flatten().tolist() == [1, 0]


def test_an_index_on_the_host_still_raises_beside_one_on_the_device(resident):
    caches, q = ones(resident, 2, 1, 4), ones(resident, 1, 1, 1)
    with pytest.raises(ValueError, match="cache_lens"):
        resident.cached_attention(q, caches, caches, [9], block_table=[[0, 1]])


def test_new_contents_need_no_new_plan(resident):
    q, k, v = resident.tensor(normal(np.random.default_rng(0), 3, 1, 1, 9, 16))
    for length in 3, 9:
        out = resident.cached_attention(q[:, :, :1], k, v, cache_lens=[length])
        assert_close(out, resident.attention(q[:, :, :1], k[:, :, :length], v[:, :, :length]))
