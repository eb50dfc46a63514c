"""Calls on hardware that tilewise cannot use, with fake CUDA tensors in place of a GPU."""

import sys
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from tests.spy import spy
from tilewise.arrays.torch import devices
from tilewise.arrays.torch.devices import why_unserved
from tilewise.torch import patch, scaled_dot_product_attention


@pytest.fixture
def gpu(monkeypatch):
    """An A100 with a working Triton, for a test to spoil."""
    triton = pytest.importorskip("triton")
    from tilewise.gpu import chip

    card = SimpleNamespace(name="A100", major=8, minor=0, multi_processor_count=108)
    card.shared_memory_per_block_optin = card.L2_cache_size = 2**17
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: None))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(triton.runtime, "driver", driver)
    monkeypatch.setattr(triton.knobs.runtime, "interpret", False)
    monkeypatch.setattr(chip, "chip_of", chip.chip_of.__wrapped__)
    monkeypatch.setattr(devices, "_probe_gpu", devices._probe_gpu.__wrapped__)
    monkeypatch.setenv("CC", sys.executable)
    return card


def on_gpu(dtype=torch.float16):
    with FakeTensorMode():
        return torch.empty(2, 4, 16, 8, dtype=dtype, device="cuda:0")


def test_a_recent_gpu_is_served_except_in_float64(gpu):
    assert why_unserved(on_gpu()) is None
    assert "float64" in why_unserved(on_gpu(torch.float64))


def test_an_old_gpu_is_not_served(gpu):
    gpu.name, gpu.major = "T4", 7
    assert "T4" in why_unserved(on_gpu())


def test_rocm_is_not_served(gpu, monkeypatch):
    x = on_gpu()
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert "NVIDIA" in why_unserved(x)


def test_a_gpu_is_not_served_without_triton(gpu, monkeypatch):
    x = on_gpu()
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "triton" in why_unserved(x)


def test_a_gpu_is_not_served_without_a_c_compiler(gpu, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "C compiler" in why_unserved(on_gpu())


def test_the_answer_is_a_constant_under_compile(gpu):
    gpu.major = 7

    @torch.compile(backend="eager", fullgraph=True)
    def branch(x):
        return x + (1 if devices._why_gpu_unserved(torch.device("cuda:0")) else 2)

    @torch.compile(backend="eager", fullgraph=True)
    def served(x):
        return x + (why_unserved(x) is None)

    assert branch(torch.zeros(())) == 1
    assert served(torch.zeros(())) == 1
    assert served(torch.zeros((), dtype=torch.int64)) == 0


@pytest.mark.parametrize("major", [7, 8])
def test_the_drop_in_asks_before_it_enters_a_graph(gpu, monkeypatch, major):
    gpu.major, x = major, on_gpu()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", lambda q, *_, **__: q)
    with x.fake_mode, spy() as calls:
        assert scaled_dot_product_attention(x, x, x).shape == x.shape
    assert len(calls) == (major == 8)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_an_unserved_device_goes_to_torch_under_the_patch_and_compile(monkeypatch, backend):
    def attend(x):
        return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.randn(2, 4, 16, 8)
    monkeypatch.setattr(devices, "_CPU_DTYPES", ())
    torch.compiler.reset()
    with patch() as calls:
        assert torch.equal(torch.compile(attend, backend=backend, fullgraph=True)(x), attend(x))
    assert calls.served == 0 < calls.passed
