"""Forward mode and derivatives of higher order, and the other calls that no kernel serves."""

import io

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close

import tilewise
from tests.arrays.samples import D, everything, learned, qkv, randn, ruled, with_gradients


def formula(q, k, v):
    return (q @ k.mT / D**0.5).softmax(-1) @ v


def packed(q, k, v):
    rows = (x.transpose(0, 1) for x in (q, k, v))
    return tilewise.varlen_attention(*rows, [0, 1, 3], [0, 2, 3], dropout=0.3, seed=1)


def with_rules(q, k, v, table):
    return ruled(q, k, v, table, torch.tensor([[0, 0, 1, 1]]))


@pytest.mark.parametrize(
    ("function", "others"),
    [(everything, lambda: learned(3, 4)), (packed, list), (with_rules, lambda: [randn(2, 4)])],
    ids=["options", "packed", "rules"],
)
def test_forward_mode_and_second_derivatives_match_finite_differences(function, others):
    inputs = [x.requires_grad_() for x in (*qkv(queries=3, keys=4), *others())]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def penalty(function):
    def gradient(q):
        q = q.clone().requires_grad_()
        (d_q,) = torch.autograd.grad(function(q), q, create_graph=True)
        (d_d_q,) = torch.autograd.grad(d_q.square().sum(), q, create_graph=True)
        return d_d_q, torch.autograd.grad(d_d_q.square().sum(), q)

    return gradient


@pytest.mark.parametrize(
    "derive",
    [
        torch.func.jacfwd,
        torch.func.hessian,
        penalty,
        lambda function: torch.func.jacrev(torch.func.grad(function)),
        lambda function: torch.func.jacrev(torch.func.jacfwd(function)),
        lambda function: torch.func.jacfwd(torch.func.jacfwd(function)),
        lambda function: lambda q: torch.func.jvp(torch.vmap(function), (q,), (q,)),
    ],
    ids=["jacfwd", "hessian", "third", "rev of rev", "rev of fwd", "fwd of fwd", "jvp of vmap"],
)
def test_each_kind_of_derivative_equals_the_formula_s(derive):
    q, k, v = qkv(queries=2)
    ours, theirs = (
        derive(lambda q, attend=attend: attend(q, k, v).sin().sum())(q)
        for attend in (tilewise.attention, formula)
    )
    assert_close(ours, theirs)


def test_forward_mode_still_checks_the_indices():
    x = randn(4, 1, D)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="cu_seqlens_q must not fall"):
        tilewise.varlen_attention(forward_ad.make_dual(x, x), x, x, torch.tensor([0, 3, 2]))


def test_a_gradient_penalty_through_a_stock_layer_works_under_the_patch():
    layer, x = torch.nn.TransformerEncoderLayer(2 * D, 2, 8).double(), randn(5, 3, 2 * D)
    layer.self_attn.dropout = 0.0

    def run():
        torch.manual_seed(0)
        return penalty(lambda x: layer(x).sin().sum())(x)

    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = run()
    with tilewise.torch.patch() as calls:
        assert_close(run(), expected)
    assert calls.served == 1


def test_the_log_names_the_back_end(caplog):
    q, k, v = qkv(grad=True)
    with caplog.at_level("DEBUG", "tilewise"):
        (d_q,) = torch.autograd.grad(tilewise.attention(q, k, v).sum(), q, create_graph=True)
        assert "composite" not in caplog.text
        d_q.sum().backward()
    assert "the composite back end serves a derivative of a gradient" in caplog.text


def test_a_second_derivative_keeps_the_lengths_of_its_gradient():
    x, lengths = randn(1, 2, 4, D).requires_grad_(), torch.tensor([3])
    out = tilewise.attention(x, x, x, k_range=(0, lengths))
    loss = torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    lengths.fill_(1)
    assert_close(torch.autograd.grad(loss, x), expected)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_within_a_compiled_function_keeps_its_tangents(backend):
    def tangent(x):
        return torch.func.jvp(lambda x: x + tilewise.attention(x, x, x), (x,), (x.cos(),))[1]

    torch.compiler.reset()
    x = randn(2, 4, D)
    assert_close(torch.compile(tangent, backend=backend, fullgraph=True)(x), tangent(x))


@pytest.mark.parametrize("grad", [False, True])
def test_the_composite_back_end_compiles(grad):
    def attend(*inputs):
        return everything(*inputs, backend="composite")

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = [*qkv(grad=grad), *learned(grad=grad)]
    run = with_gradients if grad else lambda function, *x: function(*x)
    assert_close(run(compiled, *inputs), run(everything, *inputs))


class Layer(torch.nn.Module):
    def forward(self, x, lengths):
        def rule(b, h, q_idx, kv_idx):
            return (q_idx - kv_idx) % 3 != 1

        options = {"causal": True, "window": 5, "sinks": 0.5, "softcap": 9.0, "mask_mod": rule}
        return tilewise.attention(x, x[:, :1], x[:, :1], k_range=(0, lengths), **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_an_onnx_file_runs_at_other_sizes(dynamo):
    def inputs(batch, tokens):
        return randn(batch, 2, tokens, D).float(), torch.arange(batch) + tokens - batch

    file, axes = io.BytesIO(), {"x": {0: "batch", 2: "tokens"}, "lengths": {0: "batch"}}
    how = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": [*axes]}
    torch.onnx.export(Layer().eval(), inputs(3, 6), file, dynamo=dynamo, **how)
    x, lengths = inputs(4, 11)
    session = onnxruntime.InferenceSession(file.getvalue())
    (out,) = session.run(None, {"x": x.numpy(), "lengths": lengths.numpy()})
    assert_close(torch.from_numpy(out), Layer()(x, lengths))


@pytest.mark.parametrize("spoiled", range(4), ids=["q", "k", "v", "dout"])
def test_a_nan_stays_out_of_the_composite_gradients_of_other_sequences(spoiled):
    def second_sequence(q, k, v, dout):
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        out = tilewise.varlen_attention(*inputs, [0, 4, 9], [0, 4, 9], backend="composite")
        return [x[4:] for x in torch.autograd.grad(out, inputs, dout)]

    arrays = torch.randn(4, 9, 2, 8, generator=torch.Generator().manual_seed(0))
    expected = second_sequence(*arrays)
    arrays[spoiled, 1] = torch.nan
    assert_close(second_sequence(*arrays), expected)
