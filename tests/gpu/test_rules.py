"""What is particular to rules on a GPU: the rendered code, the search, NaN rows and the sums."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from tests.rules import graphs
from tilewise.gpu.chip import chip_of
from tilewise.gpu.kernels import rows
from tilewise.gpu.kernels.arguments import Captured
from tilewise.gpu.kernels.render import render
from tilewise.gpu.rules import build_table, strided
from tilewise.rules import graph
from tilewise.rules.graph import KV_IDX, Q_IDX, B, H
from tilewise.rules.tables import Table, level_start


def random(backend, *shape, dtype=torch.float32):
    return backend.tensor(torch.randn(shape), dtype).requires_grad_()


def dense(q, k, v, mask_mod=None, score_mod=None, causal=False, bias=0.0, softcap=None):
    """(out, max) in float64, from the same functions on whole arrays of indices."""
    q, k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    scores = (scores if softcap is None else softcap * torch.tanh(scores / softcap)) + bias
    ranges = (torch.arange(n, device=q.device) for n in scores.shape)
    b, h, i, j = torch.meshgrid(*ranges, indexing="ij")
    i = i + k.shape[2] - q.shape[2]
    visible = (j <= i) | (not causal)
    if mask_mod is not None:
        visible = visible & mask_mod(b, h, i, j)
    if score_mod is not None:
        scores = score_mod(scores, b, h, i, j)
    scores = scores.masked_fill(~visible, -torch.inf)
    seeing = visible.any(-1, keepdim=True)
    return (scores.masked_fill(~seeing, 0).softmax(-1) * seeing) @ v, scores.amax(-1)


def check(backend, arrays, learned=(), **options):
    out, largest = backend.attention(*arrays, return_max=True, **options)
    expected, expected_largest = dense(*arrays, **options)
    d_out, leaves = torch.randn_like(out), [*arrays, *learned]
    found = out, largest, *torch.autograd.grad(out, leaves, d_out)
    wanted = expected, expected_largest, *torch.autograd.grad(expected, leaves, d_out.double())
    tolerance = 2e-5 if out.dtype == torch.float32 else 2e-2
    for x, y in zip(found, wanted, strict=True):
        size = float(y.detach().nan_to_num(0, 0, 0).abs().max())
        assert_close(x.double(), y.double(), rtol=0, atol=tolerance * size)


@triton.jit
def tabulate(out, captured, rule: tl.constexpr):
    i, j = tl.arange(0, 16)[:, None].to(tl.int64), tl.arange(0, 64)[None, :].to(tl.int64)
    one = tl.cast(1, tl.int64)
    values = rule(one, one, 7 * i - 20, 2 * j - 10, captured)
    tl.store(out + i * 64 + j, values.to(out.dtype.element_ty))


@pytest.mark.parametrize("type", ["bool", "int", "float"])
def test_rendered_graphs_mean_what_the_evaluator_says(triton_backend, type):
    arrays = [torch.as_tensor(x, device=triton_backend.device) for x in graphs.ARRAYS.values()]
    captured = Captured(tuple(map(strided, arrays)), graphs.NUMBERS)
    inputs = {Q_IDX: 7 * np.arange(16)[:, None] - 20, KV_IDX: 2 * np.arange(64) - 10}
    for rng in triton_backend.generators(100, "rendered", type):
        root = graphs.draw(rng, type, 2)
        expected = torch.as_tensor(
            np.broadcast_to(graphs.values([root], inputs)[0], (16, 64)).copy()
        )
        out = torch.empty_like(expected, device=triton_backend.device).contiguous()
        tabulate[(1,)](out, captured, render([root], (B, H, Q_IDX, KV_IDX), list(graphs.ARRAYS)))
        assert_close(out.cpu(), expected, equal_nan=True, rtol=2e-5, atol=1e-6, msg=repr(root))


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (1, torch.bool),
        (77, torch.bool),
        (1024, torch.uint8),
        (1025, torch.int32),
        (2500, torch.half),
    ],
)
@pytest.mark.parametrize("greatest", [False, True])
def test_tables_hold_what_the_host_would_build(triton_backend, length, dtype, greatest):
    array = triton_backend.tensor(
        torch.randint(2 if dtype == torch.bool else 250, (length, 2)), dtype
    )
    if dtype.is_floating_point:
        array[700, 1] = torch.nan
    table = Table("captured0", 0, greatest)
    found, expected = build_table(table, array, chip_of(array.device)), table.build(array, torch)
    for level in range(length.bit_length() + 1):
        runs = slice(start := level_start(length, level), start - (-length >> level))
        assert_close(found[runs].double(), expected[runs].double(), rtol=0, atol=0, equal_nan=True)


def test_every_operator_is_rendered():
    operands = {"bool": Q_IDX < KV_IDX, "int": Q_IDX, "float": graph.SCORE}
    for op, (count, allowed, _) in graph.OPERATORS.items():
        for type in allowed:
            first = operands["bool" if op == "where" else type]
            root = graph.apply(op, first, *[operands[type]] * (count - 1))
            assert render([root], (graph.SCORE, Q_IDX, KV_IDX)) is not None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_both_rules_combine_with_the_built_in_ones(triton_backend, dtype):
    q, k, v = (
        random(triton_backend, 1, h, n, 16, dtype=dtype) for h, n in ((2, 70), (1, 200), (1, 200))
    )
    table, gain, bias = (random(triton_backend, *shape) for shape in ((2, 9), (), (70, 200)))
    options = {
        "mask_mod": lambda b, h, i, j: (j < 3 + h) | (i - j < 130),
        "score_mod": lambda s, b, h, i, j: torch.tanh(s) * gain + table[h, (j - i).clip(-9, 8)],
    }
    learned = table, gain, bias
    check(triton_backend, (q, k, v), learned, causal=True, bias=bias, softcap=5.0, **options)


def test_runs_of_visible_tiles_are_found_for_each_head(triton_backend):
    q, k, v = (random(triton_backend, 1, h, 260, 16, dtype=torch.float16) for h in (2, 1, 1))
    document = triton_backend.tensor(np.repeat([0, 1, 0], [130, 70, 60]), torch.int32)

    def mask_mod(b, h, i, j):
        return (document[i] == document[j]) & ((h == 1) | (j < 192))

    check(triton_backend, (q, k, v), mask_mod=mask_mod)


def test_hidden_tiles_are_never_visited(triton_backend, monkeypatch):
    """Of 2^16 tiles of keys, only the first and those on the diagonal hold a visible pair."""
    if not triton_backend.interpreted:
        pytest.skip("counts calls in the interpreter")
    starts, load_keys = [], rows.load_keys
    monkeypatch.setattr(rows, "load_keys", lambda *x: starts.append(int(x[3])) or load_keys(*x))
    q, k = torch.zeros(1, 1, 130, 16), torch.ones(16).expand(1, 1, 2**22, 16)
    out, lse = triton_backend.attention(
        q, k, k, causal=True, mask_mod=lambda b, h, i, j: (j < 4) | (i - j < 2), return_lse=True
    )
    assert_close(lse, torch.full_like(lse, math.log(6)))
    assert_close(out, torch.ones_like(out))
    assert len(starts) == 3 + 3 + 2  # for the three tiles of queries


@pytest.mark.parametrize("rule", ["mask_mod", "score_mod"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_index_outside_an_array_makes_only_its_rows_nan(triton_backend, rule, dtype):
    x = triton_backend.tensor(torch.ones(1, 1, 80, 16), dtype)
    array = triton_backend.tensor(torch.ones(100))[:70]
    rules = {
        "mask_mod": lambda b, h, i, j: array[j] > 0,
        "score_mod": lambda s, b, h, i, j: s + array[j],
    }
    out, largest = triton_backend.attention(
        x, x, x, causal=True, return_max=True, **{rule: rules[rule]}
    )
    expected = [False] * 70 + [True] * 10
    assert out.isnan().any(-1).flatten().tolist() == expected
    assert largest.isnan().flatten().tolist() == expected


def test_a_division_by_zero_makes_its_row_nan(triton_backend):
    x = triton_backend.tensor(torch.ones(4, 16))
    out = triton_backend.attention(x, x, x, mask_mod=lambda b, h, i, j: j // (i - 2) < 9)
    assert out.isnan().any(-1).tolist() == [False, False, True, False]


def test_a_nan_that_a_rule_gives_a_hidden_pair_reaches_nothing(triton_backend):
    arrays = [random(triton_backend, 1, 1, 70, 16, dtype=torch.bfloat16) for _ in "qkv"]
    gain = random(triton_backend)

    def results(distance):
        def score_mod(s, b, h, i, j):
            return s * gain * torch.sqrt(distance(i - j) / 50)

        out = triton_backend.attention(*arrays, causal=True, score_mod=score_mod)
        return out, *torch.autograd.grad(out, [*arrays, gain], out)

    assert_close(results(lambda n: n), results(abs), rtol=0, atol=0)


def test_each_element_of_a_gradient_keeps_its_own_precision(triton_backend):
    arrays = [random(triton_backend, 1, 3, 20, 16) for _ in "qkv"]
    table, d_out = random(triton_backend, 3, 5), torch.randn(1, 3, 20, 16)
    sizes = triton_backend.tensor([1e-25, 1.0, 1e25])[:, None]

    def gradient(d_out):
        out = triton_backend.attention(
            *arrays, score_mod=lambda s, b, h, i, j: s + table[h, (i * j) % 5]
        )
        return torch.autograd.grad(out, table, d_out)[0]

    d_out = triton_backend.tensor(d_out)
    assert_close(gradient(d_out * sizes[:, None]) / sizes, gradient(d_out), rtol=1e-4, atol=1e-5)


def test_the_maximum_of_split_keys_leaves_out_the_sink(triton_backend):
    q, k = random(triton_backend, 1, 1, 2, 16), random(triton_backend, 1, 1, 1100, 16)
    _, largest = triton_backend.attention(q, k, k, causal=True, sinks=50.0, return_max=True)
    assert_close(largest, dense(q, k, k, causal=True)[1].float())


@pytest.mark.usefixtures("gpu")
def test_the_gradient_of_a_table_has_the_same_bits_on_every_run(triton_backend):
    x, table = (
        random(triton_backend, 4, 8, 1000, 64, dtype=torch.bfloat16),
        random(triton_backend, 33),
    )

    def gradient():
        out = triton_backend.attention(
            x, x, x, score_mod=lambda s, b, h, i, j: s + table[(i - j) % 33]
        )
        return torch.autograd.grad(out, table, out)[0]

    first = gradient()
    for _ in range(10):
        assert_close(gradient(), first, rtol=0, atol=0)
