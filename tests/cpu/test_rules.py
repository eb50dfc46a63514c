"""Rule graphs in the kernels, against the same graphs evaluated densely. All arrays are fenced."""

import math

import numpy as np
import pytest
import torch

import tilewise
from tests.cpu.fence import fenced
from tests.rules import graphs
from tilewise.arrays import framework, plans
from tilewise.rules import analysis, graph
from tilewise.rules.evaluate import evaluate, torch_operations
from tilewise.rules.graph import KV_IDX, Q_IDX, SCORE, B, H
from tilewise.rules.rules import captured_name, rules_of
from tilewise.rules.trace import Traced

# (queries, keys): a decode call, one tile, and several panels and chunks.
LENGTHS = [(1, 77), (2, 600), (21, 13), (70, 77), (300, 530)]


def traced(mask, score, arrays, numbers=graphs.NUMBERS):
    """Hand-made graphs, with their arrays and numbers numbered as a trace would."""
    names, places = {}, {}

    def step(node, *args):
        if node.op == "number":
            return graph.number(places.setdefault(node.key, len(places)), node.type)
        if node.op == "read":
            name = names.setdefault(node.key, captured_name(len(names)))
            return graph.read(name, node.type, *args)
        return graph.with_args(node, args)

    found = graph.fold([x for x in (mask, score) if x is not None], step)
    rules = rules_of(found.get(mask), found.get(score))
    return Traced(rules, tuple(numbers[i] for i in places), tuple(arrays[x] for x in names))


def dense(q, k, v, trace, offsets, band):
    """(out, whether an operation fails for a pair that counts)."""
    rules, group = trace.rules, q.shape[1] // k.shape[1]
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    score = q @ k.mT / math.sqrt(q.shape[-1])
    b, h, i, j = torch.meshgrid(*map(torch.arange, score.shape), indexing="ij")
    inputs = {B: b, H: h, Q_IDX: i + offsets[0], KV_IDX: j + offsets[1], SCORE: score}
    arrays = {captured_name(n): x for n, x in enumerate(trace.arrays)}

    def value(node):
        operations = torch_operations("float64", "cpu")
        return evaluate([node], inputs, arrays, trace.numbers, operations)[0]

    distance = inputs[Q_IDX] - inputs[KV_IDX]
    allowed = visible = (distance <= band[0]) & (distance >= -band[1])
    if rules.mask is not None:
        visible = allowed & value(rules.mask)
    counts = [allowed if x in graph.walk(rules.mask) else visible for x in rules.fallible]
    failed = [value(analysis.fails(x)) & y for x, y in zip(rules.fallible, counts, strict=True)]
    score = torch.where(visible, score if rules.score is None else value(rules.score), -math.inf)
    empty = (score == -math.inf).all(-1, keepdim=True)
    weights = torch.where(empty, 0.0, score.masked_fill(empty, 0.0).softmax(-1))
    return weights @ v, any(x.any() for x in failed)


def check(monkeypatch, rng, trace, lengths, offsets=None, band=(2**40, 2**40), gradients=True):
    """Returns whether the call had a result, and not an error."""
    offsets = offsets or (lengths[1] - lengths[0], 0)
    monkeypatch.setattr(framework, "trace", lambda *arguments: trace)
    q, k, v = (
        place(torch.randn(2, heads, n, 8, dtype=torch.float64), rng)
        for heads, n in zip((rng.choice([1, 3]), 1, 1), (*lengths, lengths[1]), strict=True)
    )
    leaves = [q, k, v, *(x for x in trace.arrays if x.is_floating_point())]
    for x in leaves:
        x.requires_grad_(gradients and lengths[0] > 2)
    options = {"q_offset": offsets[0], "k_offset": offsets[1], "window": band}
    expected, fails = dense(q, k, v, trace, offsets, band)
    if fails:
        with pytest.raises(IndexError):
            tilewise.attention(q, k, v, mask_mod=print, **options)
        return False
    out = tilewise.attention(q, k, v, mask_mod=print, **options)
    torch.testing.assert_close(out, expected, rtol=1e-9, atol=1e-9)
    if q.requires_grad:
        d_out = torch.randn_like(out)
        found = (torch.autograd.grad(x, leaves, d_out, allow_unused=True) for x in (out, expected))
        for actual, exact in zip(*found, strict=True):
            exact = torch.zeros_like(actual) if exact is None else exact
            defined = exact.isfinite()  # torch lets a branch that is not taken spoil a gradient
            torch.testing.assert_close(actual[defined], exact[defined], rtol=1e-7, atol=1e-8)
    return True


def place(x, rng):
    order = rng.permutation(x.ndim).tolist() if rng.random() < 0.2 else list(range(x.ndim))
    target = fenced([x.shape[axis] for axis in order], x.dtype, rng)
    return target.permute(np.argsort(order).tolist()).copy_(x)


def in_range(root):
    """The same graph with each index wrapped into its array, and no divisor of 0."""

    def step(node, *args):
        if node.op == "read":
            sizes = graphs.ARRAYS[node.key].shape
            args = [x % (2 * n) - n for x, n in zip(args, sizes, strict=True)]
        if node.op in ("floordiv", "mod"):
            args = args[0], args[1] | 1
        return graph.with_args(node, args)

    return graph.fold([root], step)[root]


def test_random_graphs_give_the_dense_result_or_the_error(monkeypatch, fenced_backend):
    answered = []
    for rng in fenced_backend.generators(3, "graphs"):
        mask, term = graphs.draw(rng, "bool", 4), graphs.draw(rng, "float", 4)
        term = graph.substitute(term, {graph.cast(Q_IDX, "float"): SCORE})
        score = SCORE + graph.where(abs(term) < 20.0, term, 0.5)
        if rng.random() < 0.7:
            mask, score = in_range(mask), in_range(score)
        arrays = {name: place(torch.from_numpy(x), rng) for name, x in graphs.ARRAYS.items()}
        trace = traced(mask, score, arrays)
        for lengths in LENGTHS:
            shift = rng.choice([0, 0, -40, 2**31 - 50, 2**45]).item()
            offsets = shift + rng.choice([0, lengths[1] - lengths[0]]).item(), shift
            band = [(2**40, 2**40), (2**40, 0), (30, 5)][rng.integers(3)]
            answered.append(check(monkeypatch, rng, trace, lengths, offsets, band))
    assert any(answered)


def read(name, *indices):
    return graph.read(name, "int" if name == "integers" else "float", *indices)


def test_each_kind_of_read_has_its_value_and_its_gradient(monkeypatch, fenced_backend):
    rng = np.random.default_rng(0)
    shapes = {"scalar": (), "query": (3, 530), "key": (2, 530), "diagonal": (3, 1060)}
    shapes |= {"dense": (530, 530), "head_key": (3, 530), "gather": (3, 9), "by_score": (4,)}
    arrays = {x: place(torch.randn(shape, dtype=torch.float64), rng) for x, shape in shapes.items()}
    arrays["integers"] = place(torch.randint(-9, 9, (530, 530), dtype=torch.int16), rng)
    level = graph.cast(graph.apply("tanh", SCORE) * 3.5, "int")
    score = SCORE * read("scalar") + read("query", H, Q_IDX) * read("key", B, KV_IDX)
    score += read("diagonal", H, KV_IDX - Q_IDX) + read("dense", Q_IDX, KV_IDX)
    score += read("head_key", H, KV_IDX) + read("gather", H, read("integers", Q_IDX, KV_IDX))
    trace = traced(None, score + read("by_score", level), arrays)
    for lengths in (1, 530), (21, 23), (300, 530), (530, 530):
        for band in (2**40, 2**40), (100, 0):
            assert check(monkeypatch, rng, trace, lengths, band=band)
    assert not check(monkeypatch, rng, trace, (21, 531))
    assert not check(monkeypatch, rng, trace, (1, 531))


def test_an_array_whose_offsets_leave_int32_is_read_in_place():
    memory = np.zeros(2**30 + 1, np.float32)  # 4 GiB, of which only five pages are touched
    table = memory[:: 2**28]
    table[:] = np.arange(5)
    q = np.random.default_rng(0).standard_normal((40, 8))

    def biased(score, b, h, q_idx, kv_idx):
        return score + tilewise.lookup(table, (q_idx ^ kv_idx) % 5)

    expected, _ = tilewise.reference.dense(q, q, q, score_mod=biased)
    np.testing.assert_allclose(tilewise.attention(q, q, q, score_mod=biased), expected, atol=1e-12)


@pytest.mark.parametrize("target", ["", "avx512_bf16"])
def test_neither_the_threads_nor_the_search_change_a_bit(monkeypatch, target):
    """The second rule is the first one, spelt so that intervals decide nothing."""
    monkeypatch.setenv("TILEWISE_TARGET", target)
    monkeypatch.setattr(plans, "_plans", {})
    document = torch.arange(1500) // 333
    pairs = (document[:, None] == document) & (torch.arange(1500) % 97 < 61)
    q, k, v = torch.randn(3, 2, 1500, 8).bfloat16()
    v[:, ~pairs.any(0)] = math.nan
    results = []
    try:
        for threads in 1, 5:
            tilewise.set_num_threads(threads)
            for rule in (
                lambda b, h, i, j: (document[i] == document[j]) & (j % 97 < 61),
                lambda b, h, i, j: pairs[i, j],
            ):
                results.append(tilewise.attention(q, k[:1], v[:1], mask_mod=rule))
    finally:
        tilewise.set_num_threads(None)
    assert all(torch.equal(x, results[0]) for x in results)
    expected, _ = tilewise.reference.dense(q, k[:1], v[:1].nan_to_num(), mask=pairs)
    np.testing.assert_allclose(results[0].float(), expected, atol=0.02)


def test_tasks_share_one_copy_of_a_large_gradient():
    q = torch.randn(3, 1100, 8)
    captured, bias = (torch.ones(1100, 1100).tril().requires_grad_() for _ in range(2))
    try:
        tilewise.set_num_threads(4)
        out = tilewise.attention(q, q, q, score_mod=lambda x, b, h, i, j: x + captured[i, j])
        first, second = (torch.autograd.grad(out, captured, q, retain_graph=True)[0] for _ in "12")
        tilewise.attention(q, q, q, bias=bias).backward(q)
    finally:
        tilewise.set_num_threads(None)
    assert torch.equal(first, second)
    torch.testing.assert_close(first, bias.grad)
