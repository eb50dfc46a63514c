"""Forward mode and derivatives of higher order, and the other calls that no kernel serves."""

import functools
import io

import onnxruntime
import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewise
from tests.arrays.samples import (
    D,
    everything,
    learned,
    qkv,
    randn,
    ruled,
    spelled_out,
    with_gradients,
)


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
    # Leaving out one tangent after another compiles a kernel for each, so only one case does it.
    how = {
        "fast_mode": True,
        "check_batched_grad": True,
        "check_undefined_grad": function is packed,
    }
    assert gradcheck(
        function, inputs, check_forward_ad=True, check_batched_forward_grad=True, **how
    )
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, **how)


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
        penalty,
        lambda function: torch.func.jacfwd(torch.func.hessian(function)),
        lambda function: torch.func.jacrev(torch.func.jacfwd(function)),
        lambda function: torch.func.jacfwd(torch.func.jacfwd(function)),
        lambda function: lambda q: torch.func.jvp(torch.vmap(function), (q,), (q,)),
    ],
    ids=["third", "fwd of hessian", "rev of fwd", "fwd of fwd", "jvp of vmap"],
)
def test_each_kind_of_derivative_equals_the_formula_s(derive):
    q, k, v = qkv(queries=2)
    ours, theirs = (
        derive(lambda q, attend=attend: attend(q, k, v).sin().sum())(q)
        for attend in (tilewise.attention, formula)
    )
    assert_close(ours, theirs)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_an_outer_derivative_reaches_a_captured_array_that_the_inner_one_holds_fixed(outer):
    (q, k, v), document = qkv(queries=3, keys=4), torch.tensor([[0, 0, 1, 1]])

    def mixed(attend):
        d_q = torch.func.grad(lambda q, table: attend(q, k, v, table, document).sin().sum())
        return outer(d_q, argnums=1)(q, table)

    table = randn(2, 4)
    assert_close(mixed(ruled), mixed(lambda q, *others: spelled_out(q[None], *others)))


@pytest.mark.parametrize("backend", [None, "composite"])
@pytest.mark.parametrize("hooks", ["save_on_cpu", "checkpoint", "penalty in a checkpoint"])
def test_higher_derivatives_work_under_saved_tensor_hooks(hooks, backend):
    q, k, v = qkv(grad=True)

    def loss(q):
        return tilewise.attention(q, k, v, backend=backend).sin().sum()

    def gradient(q):
        return torch.autograd.grad(loss(q), q, create_graph=True)[0].square().sum()

    def checkpointed(function):
        return functools.partial(checkpoint, function, use_reentrant=False)

    function = gradient if hooks == "penalty in a checkpoint" else loss
    if hooks == "save_on_cpu":
        with torch.autograd.graph.save_on_cpu():
            results = penalty(function)(q)
    else:
        results = penalty(checkpointed(function))(q)
    assert_close(results, penalty(function)(q))


def test_forward_mode_still_checks_the_indices():
    x = randn(4, 1, D)
    with forward_ad.dual_level(), pytest.raises(ValueError, match="cu_seqlens_q must not decrease"):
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


def gradient_of_jvp(function, q):
    return torch.func.grad(lambda q: torch.func.jvp(function, (q,), (q.cos(),))[1] ** 2)(q)


FUSED = {
    "jacfwd": lambda function, q: torch.func.jacfwd(function)(q),
    "hessian": lambda function, q: torch.func.hessian(function)(q),
    "rev of rev": lambda function, q: torch.func.jacrev(torch.func.grad(function))(q),
    "gradient of a jvp": gradient_of_jvp,
    "functional.hvp": lambda function, q: torch.autograd.functional.hvp(function, q, q.cos()),
    "functional.jvp": lambda function, q: torch.autograd.functional.jvp(function, q, q.cos()),
    "vectorize": functools.partial(torch.autograd.functional.hessian, vectorize=True),
}


@pytest.mark.parametrize("derive", FUSED.values(), ids=FUSED)
def test_tangents_and_second_derivatives_take_the_kernels_alone(derive, caplog):
    q, k, v = qkv(queries=2)
    with caplog.at_level("DEBUG", "tilewise"):
        ours = derive(lambda q: tilewise.attention(q, k, v).sin().sum(), q)
    assert_close(ours, derive(lambda q: formula(q, k, v).sin().sum(), q))
    assert "the cpu back end serves a forward-mode derivative" in caplog.text
    assert "composite" not in caplog.text


def test_the_log_names_the_back_end_of_each_order(caplog):
    q, k, v = qkv()
    with caplog.at_level("DEBUG", "tilewise"):
        penalty(lambda q: tilewise.attention(q, k, v).sin().sum())(q)
    assert "the cpu back end serves a derivative of order 2" in caplog.text
    assert "the composite back end serves a derivative of order 3" in caplog.text


def test_a_second_derivative_keeps_the_lengths_of_its_gradient():
    x, lengths = randn(1, 2, 4, D).requires_grad_(), torch.tensor([3])
    out = tilewise.attention(x, x, x, k_range=(0, lengths))
    loss = torch.autograd.grad(out.sum(), x, create_graph=True)[0].square().sum()
    expected = torch.autograd.grad(loss, x, retain_graph=True)
    lengths.fill_(1)
    assert_close(torch.autograd.grad(loss, x), expected)


class Residual(torch.nn.Module):
    """The sum has a tangent even if attention loses its own."""

    def forward(self, x):
        return x + tilewise.attention(x, x, x)


@pytest.mark.parametrize("exported", [False, True], ids=["a call", "an exported program"])
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_forward_mode_within_a_compiled_function_keeps_its_tangents(backend, exported):
    torch.compiler.reset()
    x = randn(2, 4, D)
    layer = torch.export.export(Residual(), (x,)).module() if exported else Residual()

    def tangent(layer, x):
        return torch.func.jvp(layer, (x,), (x.cos(),))[1]

    compiled = torch.compile(tangent, backend=backend, fullgraph=True)
    assert_close(compiled(layer, x), tangent(lambda x: x + formula(x, x, x), x))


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
    table = torch.arange(6.0).reshape(2, 3).sin()

    def forward(self, x, lengths):
        def rule(b, h, q_idx, kv_idx):
            return (((kv_idx - q_idx) >> 1) + (q_idx << 2)) % 3 != 1

        def relative(score, b, h, q_idx, kv_idx):
            return torch.exp2(score / 4) + self.table[h, (kv_idx - q_idx) // 2]

        options = {"causal": True, "window": 5, "sinks": 0.5, "softcap": 9.0, "mask_mod": rule}
        options |= {"alibi_slopes": [0.25, 0.5], "score_mod": relative}
        options["key_indices"] = torch.tensor([[4, 0, -1, 2, 5]])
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


@pytest.mark.filterwarnings("ignore")
def test_a_rule_with_a_constant_index_is_exported_to_onnx():
    class Model(torch.nn.Module):
        def forward(self, x):
            return tilewise.attention(x, x, x, score_mod=lambda s, b, h, i, j: s + x[b, 0, j, -1])

    file, axes = io.BytesIO(), {"x": {2: "tokens"}}
    torch.onnx.export(Model().eval(), (randn(3, 2, 6, D).float(),), file, dynamic_shapes=axes)
    x = randn(3, 2, 11, D).float()
    (out,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), Model()(x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_dynamic_size_in_a_list_of_offsets_stays_dynamic_in_onnx(dynamo):
    class Model(torch.nn.Module):
        def forward(self, x):
            return tilewise.varlen_attention(x, x, x, [0, 2, x.shape[0]])

    file, axes = io.BytesIO(), {"x": {0: "tokens"}}
    how = {"dynamic_shapes" if dynamo else "dynamic_axes": axes, "input_names": [*axes]}
    torch.onnx.export(Model().eval(), (randn(6, 2, D).float(),), file, dynamo=dynamo, **how)
    x = randn(11, 2, D).float()
    (out,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(out), Model()(x))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_nan_stays_out_of_the_composite_gradients_of_other_sequences(compiled):
    def attend(q, k, v, offsets):
        return tilewise.varlen_attention(q, k, v, offsets, backend="composite")

    torch.compiler.reset()
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend

    def second_sequence(q, k, v, d_out):
        inputs = [x.clone().requires_grad_() for x in (q, k, v)]
        out = attend(*inputs, torch.tensor([0, 4, 9]))
        return [x[4:] for x in torch.autograd.grad(out, inputs, d_out)]

    arrays = randn(4, 9, 2, D)
    for spoiled in range(4):
        with_nan = arrays.clone()
        with_nan[spoiled, 1] = torch.nan
        assert_close(second_sequence(*with_nan), second_sequence(*arrays))
