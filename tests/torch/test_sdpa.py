"""The drop-in, by name and through the patch, against torch's own function."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close
from torch.testing._internal.logging_tensor import LoggingTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tilewise.torch
from tests.spy import DEVICES, spy
from tilewise.torch import scaled_dot_product_attention as sdpa


def patched(*args, **kwargs):
    with tilewise.torch.patch():
        return torch_sdpa(*args, **kwargs)


@pytest.fixture(params=[sdpa, patched], ids=["by name", "patched"])
def ours(request):
    torch.manual_seed(0)
    return request.param


def tensors(*shapes, device="cpu"):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def results(function, *args, **kwargs):
    out = function(*args, **kwargs)
    leaves = [x for x in args if x.requires_grad]
    d_out = torch.arange(out.numel(), device=out.device).view(out.shape).cos()
    return out, *torch.autograd.grad(out, leaves, d_out)


Q, KV = (2, 4, 9, 16), (2, 4, 13, 16)
SERVED = {
    "plain": ((Q, KV, KV), {}),
    "scale": ((Q, KV, KV), {"scale": 0.7}),
    "causal": ((Q, Q, Q), {"is_causal": True}),
    "causal with more keys": ((Q, KV, KV), {"is_causal": True}),
    "causal with more queries": ((KV, Q, Q), {"is_causal": True}),
    "grouped": ((Q, (2, 2, 13, 16), (2, 2, 13, 16)), {"enable_gqa": True}),
    "one key head": ((Q, (2, 1, 13, 16), (2, 1, 13, 16)), {}),
    "one key sequence": ((Q, (1, 4, 13, 16), (1, 4, 13, 16)), {}),
    "two axes": ((Q[2:], KV[2:], KV[2:]), {}),
    "three axes": ((Q[1:], KV[1:], KV[1:]), {"is_causal": True}),
    "five axes": (((3, *Q), (3, *KV), (3, *KV)), {}),
    "narrow values": ((Q, KV, (2, 4, 13, 8)), {}),
    "trainable bias": ((Q, KV, KV, (4, 9, 13)), {}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", SERVED)
def test_results_and_gradients_are_torchs(ours, case, device):
    shapes, options = SERVED[case]
    inputs = tensors(*shapes, device=device)
    with spy() as calls:
        got = results(ours, *inputs, **options)
    assert len(calls) == 1
    assert_close(got, results(torch_sdpa, *inputs, **options), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fill", [None, -torch.inf, torch.finfo(torch.float32).min])
def test_a_mask_that_hides_a_whole_row_gives_what_torch_gives(ours, fill, device):
    mask = torch.rand(2, 1, 9, 13) < 0.7
    mask[:, :, 3] = False
    if fill is not None:
        mask = torch.where(mask, 0.0, fill)
    inputs = (*tensors(Q, KV, KV), mask)
    with spy() as calls:
        got = ours(*(x.to(device) for x in inputs))
    assert len(calls) == 1
    assert_close(got.cpu(), torch_sdpa(*inputs))


@pytest.mark.parametrize("bias", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_keeps_its_alignment(ours, bias):
    inputs = (*tensors(Q, KV, KV), bias(9, 13))
    with spy() as calls:
        assert_close(ours(*inputs), torch_sdpa(*inputs))
    assert calls[0]["causal"] or ours is patched  # there, torch may have made it a mask first


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)], ids=str)
@pytest.mark.parametrize("fused_projection", [False, True])
def test_the_result_lies_in_memory_as_torchs_does(ours, order, fused_projection):
    stored = torch.randn(*(Q[axis] for axis in order), 48 if fused_projection else 16)
    x = stored[..., :16].movedim((0, 1, 2), order)
    got, expected = ours(x, x, x), torch_sdpa(x, x, x)
    assert_close(got, expected, check_stride=True)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: {"dropout_p": 0.1},
        lambda x: {"attn_mask": torch.zeros(4, 9, 9)},
        lambda x: {"attn_mask": torch.zeros(9, 9, requires_grad=True)},
        lambda x: {"key": x[:, :1], "value": x[:, :1]},
        lambda x: {"key": x.mT.contiguous().mT},
        lambda x: {"query": x[:, :1].expand(Q)},
    ],
)
def test_the_result_is_contiguous_where_torch_leaves_its_fused_kernel(ours, change):
    x = torch.randn(2, 9, 4, 16).transpose(1, 2)
    arguments = {"query": x, "key": x, "value": x} | change(x)
    assert ours(**arguments).stride() == torch_sdpa(**arguments).stride()


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_sets_the_dtype(ours, device):
    q, k, v = tensors(Q, KV, KV, device=device)
    with torch.autocast(device, torch.bfloat16), spy() as calls:
        assert_close(ours(q, k, v.bfloat16()), torch_sdpa(q, k, v), atol=2e-2, rtol=2e-2)
    assert len(calls) == 1


@pytest.mark.parametrize("device", DEVICES)
def test_dropout_drops_its_share_and_follows_the_seed(ours, device):
    q, v = torch.zeros(8, 64, 16, device=device), torch.eye(16, device=device).expand(8, 16, 16)

    def weights(seed):
        torch.manual_seed(seed)
        return ours(q, v, v, dropout_p=0.25)

    assert abs((weights(1) == 0).float().mean() - 0.25) < 0.02
    assert_close(weights(1).max().item(), 1 / 16 / 0.75)
    assert torch.equal(weights(1), weights(1))
    assert not torch.equal(weights(1), weights(2))


PASSED = {
    "all dropped": ((Q, KV, KV), {"dropout_p": 1.0}),
    "one query head": (((2, 1, 9, 16), KV, KV), {}),
    "keys and values grouped differently": ((Q, KV, (2, 2, 13, 16)), {"enable_gqa": True}),
    "one value head": ((Q, KV, (2, 1, 13, 16)), {}),
    "a query without a head axis": ((Q[2:], KV, KV), {}),
    "a very wide head": (((2, 2048),) * 3, {}),
    "very wide values": (((2, 16), (2, 16), (2, 2048)), {}),
}


@pytest.mark.parametrize("case", PASSED)
def test_what_tilewise_cannot_serve_goes_to_torch(ours, case):
    shapes, options = PASSED[case]
    inputs = tensors(*shapes)
    assert_close(results(ours, *inputs, **options), results(torch_sdpa, *inputs, **options))


@pytest.mark.parametrize("case", PASSED)
def test_it_goes_to_torch_in_a_compiled_graph_too(case):
    shapes, options = PASSED[case]
    inputs = tensors(*shapes)
    torch.compiler.reset()
    compiled = torch.compile(sdpa, backend="eager", fullgraph=True)
    assert_close(compiled(*inputs, **options), torch_sdpa(*inputs, **options))


def test_another_device_goes_to_torch(ours):
    assert ours(*tensors(Q, KV, KV, device="meta")).shape == Q


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors_go_to_torch(ours, layout):
    parts = [torch.randn(length, 4, 16) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=layout).transpose(1, 2)
    x = x.contiguous() if layout is torch.strided else x
    assert_close(ours(x, x, x).unbind(), torch_sdpa(x, x, x).unbind())


def test_what_torch_rejects_is_rejected_in_torchs_words(ours):
    q, k = tensors(Q, (2, 2, 13, 16))
    with pytest.raises(RuntimeError, match="must match the size"):
        ours(q, k, k)  # without enable_gqa
    with pytest.raises(RuntimeError, match="same dtype"):
        ours(q, q.double(), q)
    with pytest.raises(TypeError, match="must be Tensor"):
        ours(q.detach().numpy(), q, q)


def test_it_compiles_into_one_graph():
    inputs = [x.transpose(1, 2) for x in tensors((2, 9, 4, 16), (2, 13, 4, 16), (2, 13, 4, 16))]
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True)
    expected = results(torch_sdpa, *inputs, is_causal=True)
    assert_close(results(compiled, *inputs, is_causal=True), expected)


def test_per_sample_gradients_are_torchs(ours):
    def gradients(function):
        return torch.vmap(torch.func.grad(lambda x: function(x, x, x).square().sum()))(q)

    q = torch.randn(Q)
    assert_close(gradients(ours), gradients(torch_sdpa), atol=2e-5, rtol=1e-4)


def test_vmap_over_keys_alone_with_the_batch_inside_the_rows(ours):
    q, keys = torch.randn(9, 2, 4, 16).permute(1, 2, 0, 3), torch.randn(3, *KV)
    expected = torch.stack([torch_sdpa(q, k, k) for k in keys])
    assert_close(torch.vmap(lambda k: ours(q, k, k))(keys), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("inference", [False, True])
def test_a_boolean_mask_may_be_refilled_before_the_backward_pass(ours, inference, compiled):
    inputs, mask = tensors(Q, KV, KV), torch.rand(9, 13) < 0.7
    expected = torch.autograd.grad(torch_sdpa(*inputs, mask).sum(), inputs)
    with torch.inference_mode(inference):
        mask = mask.clone()
    torch.compiler.reset()
    with tilewise.torch.patch() if ours is patched else contextlib.nullcontext(), spy() as calls:
        function = torch_sdpa if ours is patched else sdpa
        out = (torch.compile(function, backend="aot_eager") if compiled else function)(
            *inputs, mask
        )
    with torch.inference_mode(inference):
        mask.fill_(True)
    assert calls
    assert_close(torch.autograd.grad(out.sum(), inputs), expected)


@pytest.mark.parametrize("edited", range(5), ids=["q", "k", "v", "bias", "out"])
def test_with_dropout_anything_may_be_edited_before_the_backward_pass(ours, edited):
    def gradients(edit):
        torch.manual_seed(1)
        inputs = [x * 1 for x in leaves]
        out = ours(*inputs, dropout_p=0.5)
        if edit:
            (*inputs, out)[edited].add_(3)
        return torch.autograd.grad(out.sum(), leaves)

    leaves = tensors(Q, KV, KV, (9, 13))
    assert_close(gradients(edit=True), gradients(edit=False), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [contextlib.nullcontext(), torch.device("cpu")], ids=["", "mode"])
def test_a_result_from_no_grad_may_be_edited_with_gradients_on(ours, mode):
    x, shift = torch.randn(2, 9, 4, 16).transpose(1, 2), torch.zeros((), requires_grad=True)
    with mode, torch.no_grad():
        out = ours(x, x, x)
    out += shift
    assert torch.autograd.grad(out.sum(), shift)[0] == out.numel()


def test_autocast_rounds_the_mask_as_torchs_does(ours):
    inputs = (*tensors(Q, KV, KV), torch.full((9, 13), torch.finfo(torch.float32).min))
    with torch.autocast("cpu"):
        assert_close(ours(*inputs), torch_sdpa(*inputs))


@pytest.mark.parametrize("shape", [(2, 16, 8), Q])
def test_a_flop_counter_counts_what_it_counts_for_torch(ours, shape):
    def count(function):
        with FlopCounterMode(display=False) as counter:
            function(*tensors(shape, shape, shape)).sum().backward()
        return counter.get_total_flops()

    assert count(ours) == count(torch_sdpa)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_mode_derivative_works_where_torch_s_fused_kernel_has_none(ours):
    def tangent(function):
        with torch.no_grad():
            return torch.func.jvp(lambda x: function(x, x, x), (x,), (x.cos(),))

    x = torch.randn(Q).transpose(1, 2)
    with sdpa_kernel(SDPBackend.MATH):
        expected = tangent(torch_sdpa)
    with spy() as calls:
        assert_close(tangent(ours), expected, rtol=1e-4, atol=1e-5)
    assert len(calls) == 1


def test_a_flop_counter_may_cover_only_the_replay_of_a_checkpoint(ours):
    (x,) = tensors(Q)
    out = checkpoint(lambda x: ours(x, x, x).sin(), x, use_reentrant=False)
    with FlopCounterMode(display=False) as counter:
        out.sum().backward()
    assert counter.get_total_flops() > 0


def test_asking_for_the_math_kernel_gives_second_derivatives(ours):
    x = torch.randn(1, 1, 3, 2, dtype=torch.float64, requires_grad=True)
    with sdpa_kernel(SDPBackend.MATH):
        assert torch.autograd.gradgradcheck(lambda x: ours(x, x, x), x)


def test_a_subclass_keeps_its_own_handlers(ours):
    class Own(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch_sdpa:
                return "its own"
            return super().__torch_function__(function, types, args, kwargs)

    x = torch.randn(Q)
    assert ours(x.as_subclass(Own), x, x) == "its own"
    with spy() as calls:
        assert_close(ours(LoggingTensor(x), x, x).elem, torch_sdpa(x, x, x))
    assert not calls


@pytest.mark.parametrize("case", PASSED)
def test_it_goes_to_torch_with_dynamic_sizes_too(case):
    shapes, options = PASSED[case]
    inputs = [x.detach() for x in tensors(*shapes)]
    torch.compiler.reset()
    compiled = torch.compile(sdpa, backend="eager", fullgraph=True, dynamic=True)
    assert_close(compiled(*inputs, **options), torch_sdpa(*inputs, **options))
