"""A trace of the drop-in is right for every length, and not only for that of its example."""

import pytest
import torch
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing import assert_close

from tilewise.torch import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*torch.jit.*deprecated", "error::torch.jit.TracerWarning"
)


class Module(torch.nn.Module):
    def __init__(self, function, attend):
        super().__init__()
        self.function, self.attend = function, attend

    def forward(self, *inputs):
        return self.function(self.attend, *inputs)


def heads_inside(attend, q, k):
    """As in BERT, with a `view` that needs torch's layout."""
    q, k = q.transpose(1, 2), k.transpose(1, 2)
    out = attend(q, k, k, is_causal=True).transpose(1, 2)
    return out.view(out.shape[0], out.shape[1], -1)


def batch_inside(attend, q, k):
    """As in `nn.MultiheadAttention`, with a mask."""
    q, k = (x.transpose(0, 1).clone(memory_format=torch.contiguous_format) for x in (q, k))
    q, k = q.permute(1, 2, 0, 3), k.permute(1, 2, 0, 3)
    return attend(q, k, k, k[:, :1, None, :, 0] > -1).permute(2, 0, 1, 3).view(-1, 16)


def three_axes(attend, q, k):
    return attend(q.flatten(2), k.flatten(2), k.flatten(2), is_causal=True)


def inputs(batch, queries, keys):
    return torch.randn(batch, queries, 2, 8, requires_grad=True), torch.randn(batch, keys, 2, 8)


def exported(module, example, strict=False):
    batch = Dim("batch", max=64)
    dims = [({0: batch, 1: Dim("q", max=512)}, {0: batch, 1: Dim("k", max=512)})]
    return torch.export.export(module, example, dynamic_shapes=dims, strict=strict).module()


def compiled(module, example):
    torch.compiler.reset()
    return torch.compile(module, backend="aot_eager", fullgraph=True, dynamic=True)


def with_gradient(module, q, k):
    out = module(q, k)
    return out, torch.autograd.grad(out.sin().sum(), q)


@pytest.mark.parametrize("function", [heads_inside, batch_inside, three_axes])
@pytest.mark.parametrize(
    "trace",
    [torch.jit.trace, exported, lambda *x: exported(*x, strict=True), compiled],
    ids=["jit", "export", "strict export", "compile"],
)
def test_a_trace_at_equal_lengths_serves_all_others(trace, function):
    traced = trace(Module(function, sdpa), inputs(3, 6, 6))
    assert trace is compiled or "tilewise" in str(traced.graph)
    for sizes in [(3, 6, 6), (5, 4, 9), (2, 7, 3)] + [(1, 1, 5), (2, 4, 1)] * (trace != compiled):
        example = inputs(*sizes)
        expected = with_gradient(Module(function, torch_sdpa), *example)
        assert_close(with_gradient(traced, *example), expected)


def test_a_trace_of_one_token_serves_many():
    traced, example = torch.jit.trace(Module(heads_inside, sdpa), inputs(1, 1, 1)), inputs(3, 4, 5)
    assert_close(traced(*example), heads_inside(torch_sdpa, *example))


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_a_length_that_depends_on_contents(strict):
    def selected(attend, x, keep):
        y = x[:, keep].transpose(1, 2)
        rows = y[0, 0]
        return attend(y, y, y, is_causal=True), attend(x.transpose(1, 2), y, y), attend(*[rows] * 3)

    x = torch.randn(3, 6, 2, 8)
    program = torch.export.export(Module(selected, sdpa), (x, torch.arange(6) < 4), strict=strict)
    assert str(program.graph).count("tilewise.attention") == 3
    for kept in (0, 1, 6):
        example = x, torch.arange(6) < kept
        assert_close(program.module()(*example), selected(torch_sdpa, *example))


@pytest.mark.parametrize("axes", [3, 4])
def test_export_takes_a_batch_that_depends_on_contents(axes):
    def selected(attend, x, keep):
        y = x[keep].transpose(-3, -2) if axes == 4 else x[keep]
        return attend(y, y, y)

    x = torch.randn(3, 6, 2, 8) if axes == 4 else torch.randn(3, 6, 8)
    program = torch.export.export(Module(selected, sdpa), (x, torch.arange(3) < 2))
    assert "tilewise.attention" in str(program.graph)
    for kept in (0, 1, 3):
        example = x, torch.arange(3) < kept
        assert_close(program.module()(*example), selected(torch_sdpa, *example))


def test_torchscript_and_symbolic_tracing_get_torchs_function():
    def attend(x: torch.Tensor):
        return sdpa(x, x, x, is_causal=True)

    x = torch.randn(2, 4, 9, 16)
    for convert in (torch.jit.script, torch.fx.symbolic_trace):
        assert_close(convert(attend)(x), torch_sdpa(x, x, x, is_causal=True))
