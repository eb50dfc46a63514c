"""Streams, CUDA graphs, and what is compiled when."""

from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

from tilewise.gpu import launch, plan


def random(*shape):
    return torch.randn(*shape, 64, device="cuda", dtype=torch.bfloat16)


def captured(step):
    """A graph of `step`, and the result that its replays write."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_float64_is_refused(triton_backend):
    x = triton_backend.tensor(torch.ones(2, 16), torch.float64)
    with pytest.raises(TypeError, match="float64"):
        triton_backend.attention(x, x, x)


@pytest.fixture
def launched(monkeypatch):
    """The arrays of each launch, none of which runs."""
    arrays = []
    monkeypatch.setattr(launch.Launch, "__call__", lambda self, *given: arrays.append(given))
    return arrays


@pytest.mark.usefixtures("launched")
def test_ever_new_lengths_share_one_back_end_whose_memory_is_bounded(triton_backend, monkeypatch):
    monkeypatch.setattr("tilewise.arrays.plans._plans", plans := {})
    x = triton_backend.tensor(torch.ones(1, 1, 400, 16))
    for length in range(100, 400):
        triton_backend.attention(x[:, :, :1], x[:, :, :length], x[:, :, :length], scale=1 / length)
    (only,) = plans.values()
    assert len(only.backend._bindings) <= plan.MAX_BINDINGS


def test_only_the_columns_in_use_of_a_page_table_are_uploaded(triton_backend, launched):
    q, cache = (triton_backend.tensor(torch.ones(2, 1, n, 16)) for n in (1, 4))
    table, widths = torch.zeros(2, 8192, dtype=torch.int32), []
    for length in 5, 1000:
        launched.clear()
        triton_backend.cached_attention(q, cache, cache, [1, length], block_table=table)
        widths.append(launched[0][0].block_table.shape[1])
    assert widths == [64, 256]


def test_a_graph_of_a_decoding_step_follows_the_lengths(gpu):
    q, new, caches = random(2, 4, 1), random(2, 2, 1), random(2, 128, 2, 16)
    table = torch.randperm(128, device="cuda").view(2, 64)
    lens, eager_caches = torch.tensor([5, 700], device="cuda"), caches.clone()

    def step(caches=caches):
        return gpu.cached_attention(q, *caches, lens, k_new=new, v_new=new, block_table=table)

    graph, out = captured(step)
    for _ in range(3):
        graph.replay()
        assert_close((out, caches), (step(eager_caches), eager_caches), rtol=0, atol=0)
        lens += 37
        new.normal_()


@pytest.mark.parametrize("on_device", [True, False])
def test_a_graph_of_a_training_step_follows_its_inputs(gpu, on_device):
    x, offsets = random(600, 2), [0, 250, 600]
    offsets = torch.tensor(offsets, device="cuda") if on_device else offsets

    def step():
        leaf = x.detach().requires_grad_()
        out = gpu.varlen_attention(leaf, leaf, leaf, offsets, causal=True)
        return out, torch.autograd.grad(out, leaf, out)[0]

    step()
    graph, results = captured(step)
    x.normal_()
    graph.replay()
    assert_close(results, step(), rtol=0, atol=0)


def test_a_graph_outlives_the_plan_that_uploaded_its_lengths(gpu, monkeypatch):
    q, cache = random(2, 4, 1), random(2, 2, 64)
    graph, out = captured(lambda: gpu.cached_attention(q, cache, cache, [3, 41]))
    monkeypatch.setattr("tilewise.gpu.plan.MAX_BINDINGS", 1)
    for length in range(10):
        gpu.cached_attention(q, cache, cache, [length, length])
    graph.replay()
    assert_close(out, gpu.cached_attention(q, cache, cache, [3, 41]), rtol=0, atol=0)


def test_launches_go_to_the_current_stream(gpu):
    x, late = random(2, 2, 300), torch.zeros(2, 2, 300, 64, device="cuda", dtype=torch.bfloat16)
    expected = gpu.attention(x, x, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        late.copy_(x)
        out = gpu.attention(late, late, late)
    torch.cuda.synchronize()
    assert_close(out, expected, rtol=0, atol=0)


def test_no_call_waits_for_the_device(gpu):
    x, cache = random(600, 2).requires_grad_(), random(128, 2, 16)
    offsets, q = torch.tensor([0, 250, 600], device="cuda"), random(1, 2, 1)
    with no_waiting():
        gpu.varlen_attention(x, x, x, offsets, causal=True).backward(x.detach())
        gpu.varlen_attention(x, x, x, [0, 7, 600], causal=True)
        gpu.cached_attention(q, cache, cache, [20], block_table=[[5, 3]])


def test_a_new_length_batch_window_or_scale_compiles_nothing(gpu):
    def run(batch, length, window, scale):
        x = random(batch, 2, length).requires_grad_()
        gpu.attention(x, x, x, causal=True, window=window, scale=scale).backward(x.detach())
        gpu.attention(x[:, :, :1].detach(), x.detach(), x.detach(), scale=scale)

    run(2, 100, 7, 0.3)
    compiled = launch._compile.cache_info().misses
    for arguments in (1, 128, 1, 1.0), (16, 65, 16, 0.1), (1, 4097, 2**40, 0.5):
        run(*arguments)
    assert launch._compile.cache_info().misses == compiled


def test_a_misaligned_view_after_an_aligned_one(gpu):
    memory = random(201).flatten()
    for start in 0, 1:
        x = memory[start : start + 200 * 64].view(1, 1, 200, 64)
        assert_close(gpu.attention(x, x, x), gpu.attention(*[x.clone()] * 3), atol=0.02, rtol=0.02)
