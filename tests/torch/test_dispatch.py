"""The patch: whom it reaches, what it counts, and that it leaves nothing behind."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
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


def test_asking_for_the_math_kernel_still_gives_second_derivatives():
    x = torch.randn(1, 1, 3, 2, dtype=torch.float64, requires_grad=True)
    with patch() as calls, attention.sdpa_kernel(attention.SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda x: imported_earlier(x, x, x), x)
    assert calls.served == 0 < calls.passed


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


@pytest.mark.parametrize("fast_path", [False, True])
def test_an_error_in_the_block_restores_torch(fast_path):
    torch.backends.mha.set_fastpath_enabled(fast_path)
    with pytest.raises(KeyError), patch():
        raise KeyError
    restored = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(True)
    assert restored == fast_path
    assert not reaches_tilewise()


def test_torchs_registry_switches_it_on_and_off():
    attention.activate_flash_attention_impl("tilewise")
    assert reaches_tilewise()
    attention.restore_flash_attention_impl()
    assert not reaches_tilewise()
