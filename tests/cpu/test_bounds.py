"""The property tests, with every input and output against an unreadable page."""

import ctypes
import mmap
import os

import numpy as np
import pytest
import torch

from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.draw import STRUCTURES, cached_case, dense_case, normal, packed_case
from tests.cpu.fence import fenced

# Head sizes that fill no vector have the ragged edges.
RAGGED = [x for x in STRUCTURES if x.head_size % 16 or x.value_size % 16]


def test_the_fence_touches_one_end_and_cannot_be_read():
    """The system refuses to copy from an unreadable address, where a load would crash."""
    rng, ends, pipe = np.random.default_rng(0), set(), os.pipe()
    write = ctypes.CDLL(None).write
    for x in (fenced([5, 3], torch.float16, rng) for _ in range(10)):
        addresses = x.data_ptr() - 1, x.data_ptr(), x.data_ptr() + x.nbytes
        ends.add(tuple(write(pipe[1], ctypes.c_void_p(a), ctypes.c_size_t(1)) for a in addresses))
    for descriptor in pipe:
        os.close(descriptor)
    assert ends == {(-1, 1, 1), (1, 1, -1)}


def test_results_and_gradients_are_fenced_too(fenced_backend):
    x = torch.ones(3, 5, requires_grad=True)
    out = fenced_backend.attention(x, x.detach(), x.detach())
    results = out, *torch.autograd.grad(out, x, out), fenced_backend.attention(*[x.detach()] * 3)
    for result in results:
        ends = result.data_ptr(), result.data_ptr() + result.nbytes
        assert any(end % mmap.PAGESIZE == 0 for end in ends)


@pytest.mark.parametrize("structure", RAGGED, ids=str)
@pytest.mark.parametrize("draw", [dense_case, packed_case, cached_case])
def test_the_forward_pass_stays_inside_its_arrays(fenced_backend, draw, structure):
    for rng in fenced_backend.generators(8, "bounds", draw.__name__, structure):
        check_forward(fenced_backend, draw(rng, structure, fenced_backend), rng)


@pytest.mark.parametrize("structure", RAGGED, ids=str)
def test_the_backward_pass_stays_inside_its_arrays(fenced_backend, structure):
    for rng in fenced_backend.generators(6, "gradient bounds", structure):
        check_gradients(fenced_backend, dense_case(rng, structure, fenced_backend), rng)


@pytest.mark.parametrize("storage", [torch.int8, torch.float8_e4m3fn], ids=str)
def test_a_quantised_append_to_the_last_slot_stays_inside_the_cache(fenced_backend, storage):
    for rng in fenced_backend.generators(8, "quantised bounds"):
        new = fenced_backend.place(normal(rng, 1, 1, 5, 19, dtype=torch.float32), rng)
        caches = [fenced(new.shape, storage, rng) for _ in "kv"]
        k_scale, v_scale = (fenced(new.shape[:-1], torch.float32, rng) for _ in "kv")
        out = fenced_backend.cached_attention(
            new, *caches, 0, k_new=new, v_new=new, k_scale=k_scale, v_scale=v_scale, window=1
        )
        torch.testing.assert_close(out, caches[1].float() * v_scale[..., None])
        torch.testing.assert_close(out, new, rtol=1 / 16, atol=0.02)
