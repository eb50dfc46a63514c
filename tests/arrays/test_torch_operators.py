"""The custom operators, and the tensors and modes that need them."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import flop_counter

import tilewise
from tests.arrays.samples import D, everything, learned, qkv, randn, with_gradients
from tilewise.arrays.derivatives import Derivative
from tilewise.arrays.torch import operators, schema
from tilewise.arrays.torch.snapshots import SNAPSHOT, snapshot
from tilewise.problem.call import Call, check_options


def make_call(backend, kind, inputs, **indices):
    layout = "bshd" if kind == "packed" else "bhsd"
    options = check_options(kind, layout, True, None, None, None, 0.0, False, backend.name, False)
    return Call(
        options, dict(zip(["q", "k", "v", "k_new", "v_new"], inputs, strict=False)), indices
    )


@pytest.mark.parametrize(("dtype", "keep"), [(torch.float32, "out"), (torch.bfloat16, "lse")])
def test_opcheck_of_attention(backend, dtype, keep):
    inputs = qkv(2, dtype=dtype, grad=True, device=backend.device)
    call = make_call(backend, "dense", inputs, q_offset=1, k_stop=[7, 3])
    torch.library.opcheck(operators.ATTENTION, schema.flatten(call, keep))


def test_opcheck_of_the_backward_pass(backend):
    q, k, v = (randn(6, 2, D, dtype=torch.float32, device=backend.device) for _ in "qkv")
    call = make_call(backend, "packed", (q, k, v), cu_seqlens_q=[0, 2, 6])
    out, lse, row_max, row_sum = operators.ATTENTION(*schema.flatten(call, "all"))
    torch.library.opcheck(
        operators.BACKWARD, schema.flatten(call, row_max, row_sum, out, q, lse, "q v")
    )


def test_opcheck_of_a_tangent(backend):
    """Only the CPU has a kernel for it. The other back ends must reach the composite one."""
    q, k, v = qkv(dtype=torch.float32, grad=True, device=backend.device)
    call = make_call(backend, "dense", (q, k, v))
    with torch.no_grad():
        out, row_max, row_sum = operators.ATTENTION(*schema.flatten(call, "saved"))
    saved = {"row_max": row_max, "row_sum": row_sum, "unrounded": out}
    tangent = Derivative(({"q": q.detach().cos()},), ("out", "lse"), saved)
    arguments = operators.flatten_derivative(operators.DERIVATIVE, call, tangent)
    torch.library.opcheck(operators.DERIVATIVE, arguments)


def test_opcheck_of_the_append(backend):
    how = {"dtype": torch.float32, "device": backend.device}
    inputs = *qkv(2, **how), randn(2, 1, 5, D, **how), randn(2, 1, 5, D, **how)
    torch.library.opcheck(
        operators.APPEND, schema.flatten(make_call(backend, "cached", inputs, cache_lens=[0, 2]))
    )


def test_meta_tensors_give_shapes_and_gradients():
    inputs = [*qkv(3, grad=True, device="meta"), *learned(grad=True, device="meta")]
    (out, lse), gradients = with_gradients(everything, *inputs)
    assert (out.shape, lse.shape, out.is_meta) == ((3, 2, 5, D), (3, 2, 5), True)
    assert [x.shape for x in gradients] == [x.shape for x in inputs]


@pytest.mark.parametrize("name", ["mask", "q_offset"])
def test_one_meta_tensor_among_real_ones_is_an_error(name):
    stray = torch.ones((), dtype=torch.bool if name == "mask" else torch.int64, device="meta")
    with pytest.raises(ValueError, match=f"{name} must be on cpu"):
        tilewise.attention(*qkv(), **{name: stray})


def test_fake_tensors_give_shapes_and_the_usual_errors():
    with FakeTensorMode():
        q, k, v = (torch.empty(2, 5, size, dtype=torch.bfloat16) for size in (8, 8, 3))
        out, lse = tilewise.attention(q, k, v, sinks=[0.0, 1.0], dropout=0.1, return_lse=True)
        with pytest.raises(ValueError, match="same head size"):
            tilewise.attention(q, v, v)
    assert (out.shape, out.dtype, lse.dtype) == ((2, 5, 3), torch.bfloat16, torch.float32)
    assert tilewise.attention(q, k, v).shape == (2, 5, 3)  # they stay fake outside the mode


@pytest.mark.filterwarnings("ignore:.*(prototype|beta|Sparse).*")
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
        lambda x: torch.nested.as_nested_tensor([x, x[:2]]),
        lambda x: torch.nested.as_nested_tensor([x, x[:2]], layout=torch.jagged),
    ],
    ids=["coo", "csr", "mkldnn", "nested", "jagged"],
)
def test_tensors_that_are_not_dense_are_refused(convert):
    x = torch.ones(4, D)
    with pytest.raises(TypeError, match="k must be a dense tensor"):
        tilewise.attention(x, convert(x), x)


@pytest.mark.parametrize("start", [0, 2])
def test_a_freed_tensor_is_refused(start):
    q, k, v = qkv()
    k, v = k[:, start:], v[:, start:]
    v.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="v has no contents"):
        tilewise.attention(q, k, v)


def test_a_negative_bit_counts_in_inputs_and_in_gradients():
    q, k, v = qkv(grad=True)
    lazy = torch.complex(v, v).conj().imag
    assert lazy.is_neg()
    out = tilewise.attention(q, k, lazy)
    assert_close(out, -tilewise.attention(q, k, v))
    ones = torch.ones_like(out)
    lazily = torch.autograd.grad(tilewise.attention(q, k, v), k, torch._neg_view(ones))
    assert_close(lazily, torch.autograd.grad(out, k, ones))


def test_a_zero_tensor_without_storage_is_zeros():
    q, k, v = qkv()
    zeros = torch._efficientzerotensor(q.shape, dtype=q.dtype)
    assert_close(tilewise.attention(zeros, k, v), tilewise.attention(q * 0, k, v))


def test_subclasses_give_the_right_values_in_their_own_class():
    class Tagged(torch.Tensor):
        pass

    (q, k, v), other = qkv(), qkv()[0]
    tagged = tilewise.attention(q.as_subclass(Tagged), k, v)
    assert type(tagged) is Tagged
    assert torch.equal(tagged, tilewise.attention(q, k, v))
    both = tilewise.attention(TwoTensor(q, other), k, v)
    assert_close((both.a, both.b), (tilewise.attention(q, k, v), tilewise.attention(other, k, v)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, inputs: make_fx(function)(*inputs),
        lambda function, inputs: make_fx(torch.func.functionalize(function))(*inputs),
        torch.jit.trace,
    ],
    ids=["make_fx", "functionalize", "jit"],
)
def test_a_tracer_records_the_call_and_not_its_result(trace):
    def function(q, k, v):
        return tilewise.attention(q, k, v, causal=True)

    traced, inputs = trace(function, qkv()), qkv()
    assert_close(traced(*inputs), function(*inputs))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_trace_freezes_no_size_in_an_index():
    def function(x):
        packed = tilewise.varlen_attention(x, x, x, [0, 2, x.shape[0]], causal=True)
        return packed, tilewise.attention(x, x, x, layout="bshd", k_range=(1, x.shape[0] - 1))

    traced, longer = torch.jit.trace(function, randn(5, 2, D, grad=True)), randn(9, 2, D)
    assert_close(traced(longer), function(longer))


def test_opcheck_of_a_snapshot():
    for x in (randn(3, 4, grad=True).T, torch.ones(4, dtype=torch.bool).expand(3, 4)):
        torch.library.opcheck(SNAPSHOT, (x,))


def test_a_snapshot_of_a_broadcast_mask_stays_small():
    mask = torch.tensor([True, False]).expand(1000, 2)
    copy = snapshot(mask)
    assert torch.equal(copy, mask)
    assert copy.untyped_storage().nbytes() == 2
    assert copy.data_ptr() != mask.data_ptr()


def test_flops_are_counted_as_torch_counts_its_fused_kernels():
    q, k, v = qkv(3, grad=True)
    shapes = q.shape, (3, 2, 7, D), (3, 2, 7, D)
    with flop_counter.FlopCounterMode(display=False) as counter:
        out = tilewise.attention(q, k, v, causal=True)
    assert counter.get_total_flops() == flop_counter.sdpa_flop_count(*shapes)
    with flop_counter.FlopCounterMode(display=False) as counter:
        out.sum().backward()
    assert counter.get_total_flops() == flop_counter.sdpa_backward_flop_count(out.shape, *shapes)


def test_flops_of_packed_sequences_leave_out_the_pairs_between_them():
    x = randn(6, 3, D)
    with flop_counter.FlopCounterMode(display=False) as counter:
        tilewise.varlen_attention(x, x, x, [0, 2, 6])
    assert counter.get_total_flops() == 4 * 3 * D * (2 * 2 + 4 * 4)
