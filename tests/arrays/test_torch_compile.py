"""`torch.compile(fullgraph=True)` and `torch.export`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import tilewise
from tests.arrays.samples import D, everything, learned, loss, qkv, randn, with_gradients
from tilewise import api
from tilewise.arrays import passes


def one_graph(function, backend="aot_eager", **how):
    """By default it traces both passes and generates no code. A second graph is an error."""
    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, **how)
    return torch._dynamo.config.patch(error_on_recompile=True)(compiled)


def test_one_graph_trains_at_every_length():
    compiled = one_graph(everything, dynamic=True)
    for queries, keys in ((5, 7), (11, 13), (9, 4)):
        sizes = {"queries": queries, "keys": keys, "grad": True}
        inputs = [*qkv(3, **sizes), *learned(**sizes)]
        assert_close(with_gradients(compiled, *inputs), with_gradients(everything, *inputs))


def test_one_graph_serves_every_packing(backend):
    def packed(q, offsets):
        return backend.varlen_attention(q, q, q, offsets, causal=len(q) > 1, window=3)

    compiled = one_graph(packed, dynamic=True)
    for offsets in ([0, 2, 6], [0, 1, 1, 4, 9]):
        q = randn(offsets[-1], 2, D, dtype=torch.float32, grad=True, device=backend.device)
        inputs = q, torch.tensor(offsets, dtype=torch.int32, device=backend.device)
        assert_close(with_gradients(compiled, *inputs), with_gradients(packed, *inputs))


def test_one_graph_appends_at_every_length(backend):
    def step(q, k_cache, v_cache, stored, new):
        return backend.cached_attention(q, k_cache, v_cache, stored, k_new=new, v_new=-new)

    compiled = one_graph(step, dynamic=True)
    how = {"dtype": torch.float32, "device": backend.device}
    q, *caches = qkv(2, queries=1, **how)
    copies = [x.clone() for x in caches]
    for stored in range(2, 6):
        new = randn(2, 1, 1, D, **how)
        assert_close(compiled(q, *caches, stored, new), step(q, *copies, stored, new))
        assert_close(caches, copies)


@torch.compiler.config.patch(force_disable_caches=True)
@pytest.mark.filterwarnings("ignore")  # Inductor's own, on loading and on going without caches
def test_inductor_appends_to_views_of_one_tensor_at_dynamic_offsets():
    def step(q, kv, new):
        return tilewise.cached_attention(q, kv[1, 0], kv[1, 1], 2, k_new=new, v_new=q[:, :1])

    compiled = one_graph(step, backend="inductor", dynamic=True)
    for batch in (3, 5):
        q, kv, new = randn(batch, 2, 1, D), randn(2, 2, batch, 1, 9, D), randn(batch, 1, 1, D)
        copy = kv.clone()
        assert_close((compiled(q, kv, new), kv), (step(q, copy, new), copy))


def test_an_append_fills_the_scales_of_a_paged_int8_cache():
    def step(q, new, k_cache, v_cache, k_scale, v_scale):
        return tilewise.cached_attention(
            *(q, k_cache, v_cache, [0]),
            k_new=new,
            v_new=-new,
            k_scale=k_scale,
            v_scale=v_scale,
            block_table=[[2, 0]],
        )

    def state():
        caches = torch.zeros(2, 3, 1, 4, D, dtype=torch.int8)
        return [x.clone() for x in (*caches, *torch.ones(2, 3, 1, 4))]

    q, new, _ = qkv(1, keys=5, dtype=torch.float32)
    ours, theirs = state(), state()
    compiled = one_graph(step)
    assert_close(compiled(q, new, *ours), step(q, new, *theirs))
    assert_close(ours, theirs)


def test_numbers_lists_and_numpy_arrays_compile():
    bias, starts = np.random.default_rng(0).normal(size=(5, 7)), np.array([0, 1])

    def function(q, k, v):
        return everything(
            *(q, k, v, bias, 0.1, [0.3, 0.7]),
            scale=q.shape[-1] ** -0.3,
            q_offset=k.shape[-2] - 6,
            q_range=(starts, 2**70),
            k_range=(None, [7, 4]),
            lse_base=2,
        )

    inputs = qkv(2)
    compiled = one_graph(function, dynamic=True)
    assert_close(compiled(*inputs), function(*inputs), rtol=1e-14, atol=1e-14)


def test_compiled_dropout_draws_anew_and_replays_under_checkpointing():
    def layer(q, k, v):
        return checkpoint(tilewise.attention, q, k, v, dropout=0.3, use_reentrant=False)

    q, k, v = qkv(grad=True)
    compiled = one_graph(layer)
    out = compiled(q, k, v)
    assert not torch.equal(out, compiled(q, k, v))
    # The output is linear in v, so this holds only if both passes drop the same weights.
    assert_close((torch.autograd.grad(out.sum(), v)[0] * v).sum(), out.sum())


def test_autocast_a_seed_and_merge_compile():
    def halves(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            parts = [
                tilewise.attention(q, k, v, k_range=keys, return_lse=True)
                for keys in ((0, 3), (3, None))
            ]
        dropped = tilewise.attention(q.double(), k.double(), v.double(), dropout=0.3, seed=-5)
        return *tilewise.merge([x[0] for x in parts], [x[1] for x in parts]), dropped

    inputs = qkv(dtype=torch.float32, grad=True)
    compiled = one_graph(halves)
    assert_close(with_gradients(compiled, *inputs), with_gradients(halves, *inputs))


def test_per_example_gradients_compile():
    gradients = torch.vmap(torch.func.grad(lambda *x: loss(tilewise.attention(*x))))
    inputs = qkv(3)
    compiled = one_graph(gradients)
    assert_close(compiled(*inputs), gradients(*inputs))


def test_contents_are_checked_when_the_graph_runs():
    compiled = one_graph(tilewise.varlen_attention)
    q = randn(6, D)
    compiled(q, q, q, torch.tensor([0, 2, 6]), check_finite=True)
    with pytest.raises(ValueError, match="must not decrease"):
        compiled(q, q, q, torch.tensor([0, 5, 3]), check_finite=True)
    with pytest.raises(ValueError, match="check_finite"):
        compiled(*[q / 0] * 3, torch.tensor([0, 2, 6]), check_finite=True)


def test_export_keeps_the_lengths_dynamic():
    class Layer(torch.nn.Module):
        def forward(self, q, k, v):
            return tilewise.attention(
                q, k, v, causal=q.shape[1] > 1, q_offset=k.shape[1] - q.shape[1]
            )

    queries, keys = ({1: torch.export.Dim(name, min=2)} for name in ("queries", "keys"))
    program = torch.export.export(Layer(), tuple(qkv()), dynamic_shapes=(queries, keys, keys))
    inputs = qkv(queries=9, keys=20)
    assert_close(program.module()(*inputs), Layer()(*inputs))


def test_a_changed_scale_is_not_taken_for_the_old_one():
    torch.compiler.reset()
    compiled = torch.compile(tilewise.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    inputs = qkv()
    for scale in (0.5, 0.25):
        assert_close(compiled(*inputs, scale=scale), tilewise.attention(*inputs, scale=scale))


def test_a_compiler_that_gives_up_on_the_caller_stays_out_of_the_passes(monkeypatch):
    def forward(*arguments, original=passes.forward):
        traced.append(torch.compiler.is_dynamo_compiling())
        return torch.compiler.disable(original)(*arguments)

    def record(graph, _):
        graphs.append(graph.code)
        return graph

    traced, graphs = [], []
    monkeypatch.setattr(passes, "forward", forward)
    monkeypatch.setattr(api, "run_call", torch.compiler.disable(api.run_call, recursive=False))
    torch.compiler.reset()
    torch.compile(tilewise.attention, backend=record)(*qkv())
    assert traced == [False]
    assert not any("tilewise" in code for code in graphs)


def test_an_append_with_a_list_of_scales_compiles():
    def step(x, k_cache, v_cache):
        scales = {"k_scale": [0.5], "v_scale": [0.25]}
        return tilewise.cached_attention(x, k_cache, v_cache, 0, k_new=x, v_new=2 * x, **scales)

    caches = [torch.zeros(4, 8, dtype=torch.int8) for _ in "kv"]
    out = torch.compile(step, fullgraph=True, backend="aot_eager")(torch.ones(1, 8), *caches)
    assert out.tolist() == [[2.0] * 8]
    assert [cache[0, 0].item() for cache in caches] == [2, 8]


def test_export_keeps_a_length_dynamic_within_a_list_of_offsets():
    class Packed(torch.nn.Module):
        def forward(self, x):
            return tilewise.varlen_attention(x, x, x, [0, 2, x.shape[0]])

    short, long = (torch.randn(rows, 2, 8, dtype=torch.float64) for rows in (5, 9))
    program = torch.export.export(
        Packed(), (short,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert torch.equal(program.module()(long), Packed()(long))


def test_a_scale_that_numpy_has_computed_compiles_and_may_change():
    def attend(x, scale):
        return tilewise.attention(x, x, x, scale=scale, softcap=np.sqrt(x.shape[-1]))

    compiled, x = torch.compile(attend, fullgraph=True, backend="aot_eager"), torch.randn(2, 5, 16)
    for scale in 1 / np.sqrt([8, 2, 3]):
        assert_close(compiled(x, scale), attend(x, scale))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_changing_numpy_arguments_before_the_backward_pass_changes_no_gradient(compiler):
    def packed(q, offsets, sinks):
        return tilewise.varlen_attention(q, q, q, offsets, sinks=sinks)

    def with_mask(q, mask, stop):
        return tilewise.attention(q, q, q, mask=mask, k_range=(0, stop))

    q = randn(6, 2, D, grad=True)
    for function, arrays in (
        (packed, [np.array([0, 2, 6]), np.array([1.0, 2.0])]),
        (with_mask, [np.tri(2, dtype=bool), np.array(2)]),
    ):
        _, expected = with_gradients(function, q, *arrays)
        out = one_graph(function, compiler)(q, *arrays)
        arrays[0][1], arrays[1][...] = 0, 1
        assert_close(torch.autograd.grad(loss(out), q), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_offsets_made_in_inference_mode_serve_in_training(compiled):
    def packed(q, offsets):
        return tilewise.varlen_attention(q, q, q, offsets)

    with torch.inference_mode():
        offsets = torch.tensor([0, 2, 6])
    q = randn(6, 2, D, grad=True)
    got = with_gradients(one_graph(packed) if compiled else packed, q, offsets)
    assert_close(got, with_gradients(packed, q, [0, 2, 6]))


def test_compiled_autograd_takes_an_eager_forward_pass():
    inputs = qkv(grad=True)
    _, expected = with_gradients(tilewise.attention, *inputs)
    total = loss(tilewise.attention(*inputs))
    torch.compiler.reset()
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda: total.backward(), backend="aot_eager")()
    assert_close(tuple(x.grad for x in inputs), expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export_takes_lengths_that_depend_on_a_tensor_s_contents(strict):
    class Selected(torch.nn.Module):
        def forward(self, x, keep):
            y = x[keep]
            offsets = torch.stack([keep.sum() * 0, keep.sum()])
            return (
                tilewise.attention(y, y, y, layout="bshd", causal=True, mask=y[:, 0, 0] > -1),
                tilewise.attention(x, y, y, layout="bshd", return_lse=True),
                tilewise.attention(*[y[:, None]] * 3),
                tilewise.varlen_attention(y, y, y, offsets),
                tilewise.cached_attention(x, y, y, y.shape[0], layout="bshd"),
            )

    x = randn(6, 2, D)
    program = torch.export.export(Selected(), (x, torch.arange(6) < 4), strict=strict).module()
    for kept in (0, 1, 6):
        assert_close(program(x, torch.arange(6) < kept), Selected()(x, torch.arange(6) < kept))


@pytest.mark.parametrize("strict", [False, True])
def test_a_window_may_follow_a_dynamic_length(strict):
    class Layer(torch.nn.Module):
        def forward(self, x):
            return tilewise.attention(x, x, x, window=(x.shape[0] // 2, 0))

    shapes = [{0: torch.export.Dim("rows", min=2, max=64)}]
    program = torch.export.export(Layer(), (randn(6, D),), dynamic_shapes=shapes, strict=strict)
    assert_close(program.module()(x := randn(11, D)), Layer()(x))
