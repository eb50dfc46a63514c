"""The patch: whom it reaches, what it counts, and that it leaves nothing behind."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import attention
from torch.nn.functional import scaled_dot_product_attention as imported_earlier
from torch.testing import assert_close

from tests.spy import DEVICES, spy
from tilewise.torch import patch

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def call(device="cpu", **options):
    x = torch.ones(2, 4, 9, 16, device=device)
    return imported_earlier(x, x, x, **options)


def reaches_tilewise():
    with spy() as calls:
        call()
    return bool(calls)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_reaches_every_layer_of_a_transformer(mode, device):
    torch.manual_seed(0)
    model = nn.Transformer(32, 2, 1, 1, 32, dropout=0.0, batch_first=True, device=device)
    model.train(mode is torch.enable_grad)
    source, target = torch.randn(2, 13, 32, device=device), torch.randn(2, 9, 32, device=device)
    padding = (torch.arange(13) >= torch.tensor([[13], [8]])).to(device)
    masks = {
        "tgt_mask": model.generate_square_subsequent_mask(9, device=device),
        "src_key_padding_mask": padding,
        "memory_key_padding_mask": padding,
    }

    def run():
        with mode():
            out = model(source, target, **masks)
            if not out.requires_grad:
                return out
            return out, *torch.autograd.grad((out * target).mean(), list(model.parameters()))

    with patch() as calls:
        got = run()
    assert (calls.served, calls.passed) == (3, 0)
    assert_close(got, run())


@pytest.mark.parametrize("batch_first", [False, True])
def test_it_reaches_multihead_attention_in_inference(batch_first):
    layer, x = nn.MultiheadAttention(32, 2, batch_first=batch_first).eval(), torch.randn(9, 9, 32)
    with torch.no_grad():
        with patch() as calls:
            got, _ = layer(x, x, x, need_weights=False)
        assert_close(got, layer(x, x, x)[0])
    assert calls.served == 1


def test_it_reaches_other_threads():
    with patch() as calls, ThreadPoolExecutor(1) as pool:
        pool.submit(call).result()
    assert calls.served == 1


@pytest.mark.parametrize("training", [True, False])
def test_it_reaches_code_compiled_under_it_whatever_was_compiled_before(training):
    x = torch.randn(2, 4, 9, 16, requires_grad=training)
    expected = imported_earlier(x, x, x)

    def compiles_to_tilewise():
        torch.compiler.reset()
        compiled = torch.compile(lambda x: imported_earlier(x, x, x), backend="aot_eager")
        compiled(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            assert_close(compiled(x), expected)
        return any(event.name.startswith("tilewise::") for event in profile.events())

    assert not compiles_to_tilewise()
    with patch():
        assert compiles_to_tilewise()
    assert not compiles_to_tilewise()


def test_it_counts_what_it_serves_and_what_it_passes_on():
    nested = torch.nested.nested_tensor([torch.ones(4, 3, 16), torch.ones(4, 5, 16)])
    with patch() as calls:
        call()
        call(dropout_p=1.0)
        assert "dropout" in calls.reason
        call("meta")
        assert "meta" in calls.reason
        imported_earlier(nested, nested, nested)
        assert "nested" in calls.reason
    call()
    assert (calls.served, calls.passed) == (1, 3)


def test_a_block_that_leaves_out_flash_attention_goes_to_torch():
    with patch() as calls, attention.sdpa_kernel(attention.SDPBackend.MATH):
        call()
    assert (calls.served, calls.passed) == (0, 1)


def test_a_plain_call_lasts_until_it_is_removed():
    calls = patch()
    gc.collect()
    assert reaches_tilewise()
    calls.remove()
    calls.remove()
    assert not reaches_tilewise()


def test_overlapping_patches_end_in_any_order():
    first = patch()
    call()
    second = patch()
    first.remove()
    assert reaches_tilewise()
    second.remove()
    assert not reaches_tilewise()
    assert (first.served, second.served) == (1, 1)


def test_an_error_in_the_block_restores_torch():
    def state():
        operators = ("aten::scaled_dot_product_attention", "aten::_native_multi_head_attention")
        tables = [torch._C._dispatch_dump(name) for name in operators]
        return (
            tables,
            torch.compiler.config.cache_key_tag,
            torch.backends.mha.get_fastpath_enabled(),
        )

    before = state()
    with pytest.raises(KeyError), patch():
        assert state() != before
        raise KeyError
    assert state() == before
    assert not reaches_tilewise()


def test_torchs_registry_switches_it_on_and_off():
    attention.activate_flash_attention_impl("tilewise")
    assert reaches_tilewise()
    attention.restore_flash_attention_impl()
    assert not reaches_tilewise()


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    return nn.TransformerEncoder(layer, 2).eval().requires_grad_(False)


@pytest.mark.parametrize("lengths", [[9, 4], [7, 0, 3]])
def test_an_encoder_in_eval_is_served_and_keeps_its_zeros_at_padding(lengths):
    model, x = encoder(), torch.randn(len(lengths), 9, 32)
    padding = torch.arange(9) >= torch.tensor(lengths)[:, None]
    with patch() as calls:
        got = model(x, src_key_padding_mask=padding)
    assert (calls.served, calls.passed) == (2, 0)
    assert not got[padding].any()
    assert_close(got, model(x, src_key_padding_mask=padding))


def test_an_encoder_takes_a_nested_tensor():
    model, x = encoder(), torch.nested.nested_tensor([torch.randn(3, 32), torch.randn(5, 32)])
    with patch() as calls:
        got = model(x)
    assert (calls.served, calls.passed) == (2, 0)
    assert_close(got.unbind(), model(x).unbind())


def test_a_layer_that_returns_its_weights_goes_to_torch():
    layer, x = nn.MultiheadAttention(32, 2, batch_first=True).eval(), torch.randn(2, 9, 32)
    with torch.no_grad():
        with patch() as calls:
            got = layer(x, x, x)
        assert_close(got, layer(x, x, x), rtol=0, atol=0)
    assert "need_weights=False" in calls.reason


@pytest.mark.filterwarnings("ignore")  # Inductor's own
def test_the_compilers_disk_cache_keeps_patched_graphs_apart(monkeypatch, tmp_path):
    def attend(x):
        return imported_earlier(x, x, x)

    def operators():
        torch.compiler.reset()  # as a new process, which has only the disk
        compiled, x = torch.compile(attend), torch.ones(2, 4, 9, 16)
        compiled(x)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            compiled(x)
        return {event.name for event in profile.events()}

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with ThreadPoolExecutor(1) as other_thread:  # torch's settings belong to a thread
        calls = other_thread.submit(patch).result()
    with calls:
        assert "tilewise::attention" in operators()
    assert "tilewise::attention" not in operators()
    with patch() as calls:
        assert "tilewise::attention" in operators()


def test_it_keeps_a_users_own_cache_tag():
    with torch.compiler.config.patch(cache_key_tag="mine"):
        with patch():
            assert torch.compiler.config.cache_key_tag.startswith("mine+")
        assert torch.compiler.config.cache_key_tag == "mine"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_a_program_exported_under_it_holds_no_operator_of_tilewise(strict):
    layer, x = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0), torch.randn(9, 2, 32)
    with patch() as calls:
        program = torch.export.export(layer, (x,), strict=strict)
        graphs = program.graph, program.run_decompositions().graph
        assert calls.served == 0
        got = program.module()(x)
        assert calls.served == 1
    assert not any("tilewise" in str(node.target) for graph in graphs for node in graph.nodes)
    assert_close(got, layer(x))


@pytest.mark.filterwarnings("ignore")
def test_a_trace_made_under_it_holds_no_operator_of_tilewise():
    with patch():
        traced = torch.jit.trace(lambda x: imported_earlier(x, x, x), torch.ones(2, 4, 9, 16))
    assert "tilewise::" not in str(traced.graph)


def test_a_compiled_function_may_begin_a_patch():
    def attend(x):
        with patch() as calls:
            return imported_earlier(x, x, x), calls

    x = torch.randn(2, 4, 9, 16)
    torch.compiler.reset()
    out, calls = torch.compile(attend, backend="eager")(x)
    assert calls.served > 0
    assert_close(out, imported_earlier(x, x, x))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_forward_mode_derivative_keeps_its_tangent(backend):
    def tangent(x):
        with forward_ad.dual_level():
            x = forward_ad.make_dual(x, x.cos())
            return forward_ad.unpack_dual(x + imported_earlier(x, x, x)).tangent

    x = torch.randn(1, 2, 4, 9, 16)
    torch.compiler.reset()
    with patch() as calls:
        got = torch.compile(tangent, backend=backend, fullgraph=True)(x)
    assert calls.passed == (backend == "eager")
    assert_close(got, tangent(x))


def test_it_may_end_while_other_threads_are_in_a_call():
    program = """
import sys, threading, torch, tilewise.torch
from concurrent.futures import ThreadPoolExecutor
x, done = torch.ones(1, 1, 4, 16), threading.Event()
def attend():
    while not done.is_set():
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
tilewise.attention = lambda q, *_, **__: q  # so that a thread mostly waits to enter the kernel
sys.setswitchinterval(1)  # so the GIL changes hands only where torch releases it
with ThreadPoolExecutor(2) as pool:
    threads = [pool.submit(attend) for _ in range(2)]
    for _ in range(40):
        with tilewise.torch.patch():
            done.wait(2e-3)
    done.set()
    [thread.result() for thread in threads]
"""
    spoil_freed_memory = {"MALLOC_PERTURB_": "165", "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"}
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | spoil_freed_memory)
