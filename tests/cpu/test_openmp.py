"""Kernels run on torch's own threads. `make emulated-windows` runs this file under Wine."""

import ctypes
import threading

import pytest
import torch

import tilewise
from tilewise.cpu import openmp, threads
from tilewise.cpu.simd.cpython import address_of

Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p)


@pytest.fixture(autouse=True)
def without_a_pool(monkeypatch):
    monkeypatch.setattr(threads, "_run_on_pool", lambda *_: pytest.fail("it used its own threads"))
    monkeypatch.setattr(threads, "_chosen", None)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def step(attend, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    out = attend(*leaves)
    return out, *torch.autograd.grad(out.square().sum(), leaves)


def test_each_thread_of_torchs_team_enters_a_kernel_once():
    visitors = []
    kernel = Kernel(lambda argument: visitors.append((threading.get_native_id(), argument)))
    for size in 3, 3, 2:
        torch.set_num_threads(size)
        torch.ones(2**20).exp()
        visitors.clear()
        threads.current_team().run(kernel, 2**40 + 7, size)
        assert len(set(visitors)) == len(visitors) == size
        assert (threading.get_native_id(), 2**40 + 7) in visitors


def test_short_and_long_calls_start_no_thread_of_their_own():
    """The prologue starts the team for a short call, and Python for each slice of a long one."""
    generator = torch.Generator().manual_seed(0)
    for length in 300, 2000:
        inputs = torch.randn(3, 1, 4, length, 64, generator=generator)
        torch.set_num_threads(1)
        alone = step(tilewise.attention, *inputs)
        torch.set_num_threads(2)
        together = step(tilewise.attention, *inputs)
        torch.testing.assert_close(together, alone, rtol=0, atol=0)
        expected = step(torch.nn.functional.scaled_dot_product_attention, *inputs)
        torch.testing.assert_close(together, expected)


def test_a_runtime_with_only_a_fork_call_gets_the_kernel_as_a_microtask():
    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, *[ctypes.c_void_p] * 3)
    def fork_call(location, count, microtask, *shared):
        for number in map(ctypes.c_int32, range(3)):
            run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * (2 + count))(microtask)
            run(ctypes.byref(number), ctypes.byref(number), *shared)

    arguments, entry = [], openmp.entry_through(address_of(fork_call))
    threads.Team(3, 1, entry, 3).run(Kernel(arguments.append), 2**40 + 7, 2)
    assert arguments == [2**40 + 7] * 3
