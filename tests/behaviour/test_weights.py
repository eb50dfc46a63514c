"""`attention_weights` and `key_mass` on each back end."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.behaviour.accuracy import FEW
from tests.behaviour.cases import DIFFERENTIABLE
from tests.behaviour.draw import FEATURES, Sizes, Structure, dense_case, normal, plain_case
from tests.behaviour.unfused import unfused_weights

EVERYTHING = Structure(torch.float64, 19, 7, FEATURES)
PLAIN, HALF = Structure(torch.float32, 64), Structure(torch.bfloat16, 33)


def drawn(backend, structure, count):
    """Cases with NaN in every key that no query sees, and the generator of each."""
    for rng in backend.generators(count, "weights", structure):
        case = dense_case(rng, structure, backend)
        options = {name: x for name, x in case.options.items() if name != "lse_base"}
        if "sinks" in options and structure != EVERYTHING:  # each would be one more compile
            del options["sinks"]
        yield replace(case, options=options), rng


def run(function, case, backend, rng=None):
    """With `rng`, at random strides."""

    def place(x):
        if not torch.is_tensor(x):
            return x
        return x.to(backend.device) if rng is None else backend.place(x, rng)

    q, k = (x.transpose(1, 2) if case.layout == "bshd" else x for x in (case.q, case.poisoned().k))
    options = {name: place(x) for name, x in case.options.items()}
    return function(place(q), place(k), layout=case.layout, backend=backend.name, **options).cpu()


def formula(case):
    return unfused_weights(case.q, case.k, **case.options)[0]


def widened(case):
    return case.with_tensors(
        {name: x.double() for name, x in case.arguments.items() if name in DIFFERENTIABLE}
    )


def assert_accurate(actual, exact, rough, dtype, case):
    """Within three times the error of unfused PyTorch, and a few units in the last place."""
    size = max(exact.abs().max().item(), 1) if exact.numel() else 0
    error = (rough - exact).abs().max().item() if exact.numel() else 0
    tolerance = 3 * error + size * (1e-12 + FEW * torch.finfo(dtype).eps)
    assert_close(actual.double(), exact, rtol=0, atol=tolerance, msg=lambda x: f"{x}\n{case}")


@pytest.mark.parametrize("structure", [EVERYTHING, PLAIN, HALF], ids=str)
def test_the_weights_for_any_mix_of_options_and_sizes(backend, structure):
    for case, _ in drawn(backend, structure, 8):
        weights, exact = run(tilewise.attention_weights, case, backend), formula(widened(case))
        assert weights.dtype == case.q.dtype
        assert not weights[exact == 0].any()
        assert_accurate(weights, exact, formula(case), case.q.dtype, case)


@pytest.mark.parametrize("structure", [EVERYTHING, HALF], ids=str)
def test_the_mass_for_any_mix_of_options_and_sizes(backend, structure, monkeypatch):
    for n, (case, _) in enumerate(drawn(backend, structure, 6)):
        if n == 3:  # the rest take the way of long sequences
            monkeypatch.setattr("tilewise.arrays.mass.FEW_QUERIES", -1)
        mass, exact = run(tilewise.key_mass, case, backend), formula(widened(case)).sum(2)
        assert mass.dtype == torch.promote_types(case.q.dtype, torch.float32)
        assert_accurate(mass, exact, formula(case).double().sum(2), case.q.dtype, case)


@pytest.mark.parametrize("structure", [EVERYTHING, HALF], ids=str)
def test_the_gradients_of_the_weights(backend, structure):
    def gradients(function, case, upstream):
        tensors = {n: x for n, x in case.arguments.items() if n in DIFFERENTIABLE and n != "v"}
        leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
        weights = function(case.with_tensors(leaves))
        return torch.autograd.grad(
            weights, [*leaves.values()], upstream.to(weights.dtype), materialize_grads=True
        )

    for case, rng in drawn(backend, structure, 4):
        upstream = normal(rng, *formula(case).shape, dtype=case.q.dtype)
        actual = gradients(lambda x: run(tilewise.attention_weights, x, backend), case, upstream)
        exact, rough = (gradients(formula, x, upstream) for x in (widened(case), case))
        for compared in zip(actual, exact, rough, strict=True):
            assert_accurate(*compared, case.q.dtype, case)


def test_rules_shape_the_weights_and_get_their_gradients(backend):
    rng = np.random.default_rng(0)
    sizes = Sizes(1, 1, 2, 40, 40) if backend.interpreted else Sizes(2, 2, 2, 300, 300)
    case = plain_case(rng, Structure(backend.widest), sizes)
    document, table = torch.arange(300) // 70, normal(rng, 4, 9, dtype=backend.widest)
    upstream = normal(rng, *formula(case).shape, dtype=backend.widest)

    def ruled(device):
        documents, leaf = document.to(device), table.to(device, copy=True).requires_grad_()
        return leaf, case.with_options(
            mask_mod=lambda b, h, i, j: documents[i] == documents[j],
            score_mod=lambda s, b, h, i, j: s + leaf[h, (j - i).clip(-4, 4) + 4],
        )

    def weigh(function):
        q, k = (x.to(backend.device) for x in (case.q, case.k))
        return function(q, k, backend=backend.name, **ours.options).cpu()

    (leaf, ours), (exact_leaf, theirs) = ruled(backend.device), ruled("cpu")
    weights, exact = weigh(tilewise.attention_weights), formula(theirs)
    assert_close(weights, exact)
    assert_close(weigh(tilewise.key_mass), exact.sum(2))
    weights.backward(upstream)
    exact.backward(upstream)
    assert_close(leaf.grad.cpu(), exact_leaf.grad)


@pytest.mark.parametrize("name", ["cpu", "composite"])
def test_only_listed_keys_have_weights(name):
    rng = np.random.default_rng(0)
    # Few and many heads to a list, a list for each head, and a list that is split over tasks.
    for sizes, lists, count in (
        (Sizes(2, 2, 2, 9, 50), 2, 5),
        (Sizes(1, 1, 20, 7, 350), 1, 60),
        (Sizes(2, 2, 2, 9, 50), 4, 5),
        (Sizes(1, 1, 2, 2, 5002), 1, 1100),
    ):
        case = plain_case(rng, Structure(torch.float64), sizes)
        blocks = torch.arange(sizes.keys) // 4  # the last has two keys
        entries = torch.randint(-1, blocks[-1] + 1, (sizes.batch, lists, sizes.queries, count))
        listed = (entries[..., None] == blocks).any(-2)
        listed = listed.repeat_interleave(case.q.shape[1] // lists, 1)
        leaves = case.q.requires_grad_(), case.k.requires_grad_()
        options = {"key_indices": entries, "key_block": 4, "causal": True, "backend": name}

        exact = formula(case.with_options(mask=listed, causal=True))
        assert_close(tilewise.key_mass(*leaves, **options), exact.sum(2))
        with torch.no_grad():
            assert_close(tilewise.attention_weights(*leaves, **options), exact)
        dropout = {"dropout": 0.2, "seed": 1}
        exact = formula(case.with_options(mask=listed, causal=True, **dropout))
        weights = tilewise.attention_weights(*leaves, **options, **dropout)
        assert_close(weights, exact)
        upstream = torch.randn_like(exact)
        assert_close(*(torch.autograd.grad(x, leaves, upstream) for x in (weights, exact)))


def test_the_weights_times_the_values_are_attention_with_the_same_dropout(backend):
    q, k, v = (backend.tensor(torch.randn(2, 2, 20, 16)) for _ in range(3))
    options = {"dropout": 0.3, "seed": 5, "backend": backend.name}
    weights = tilewise.attention_weights(q, k, **options)
    assert_close(weights @ v, tilewise.attention(q, k, v, **options))


@pytest.mark.parametrize("name", ["cpu", "composite"])
def test_an_infinite_gradient_at_a_hidden_pair_reaches_nothing(name):
    """As from an entropy, whose derivative at 0 is infinite."""
    q, k = torch.randn(2, 1, 2, 30, 64)
    q.requires_grad_()
    weights = tilewise.attention_weights(q, k, causal=True, backend=name)
    upstream = torch.randn_like(weights)
    spoiled = upstream.masked_fill(weights == 0, math.inf)
    assert_close(*(torch.autograd.grad(weights, q, x, True) for x in (spoiled, upstream)))


@pytest.mark.parametrize("name", ["cpu", "composite"])
def test_a_nan_spoils_only_the_visible_weights_of_its_row(name):
    q, k = torch.randn(2, 1, 2, 30, 64)
    q[0, 1, 11, 3] = math.nan
    weights = tilewise.attention_weights(q, k, causal=True, backend=name)
    spoiled = torch.zeros_like(weights, dtype=torch.bool)
    spoiled[0, 1, 11, :12] = True
    assert torch.equal(weights.isnan(), spoiled)
    with pytest.raises(ValueError, match="q holds a NaN"):
        tilewise.attention_weights(q, k, check_finite=True, backend=name)
    with pytest.raises(ValueError, match="q holds a NaN"):
        tilewise.key_mass(q, k, check_finite=True, backend=name)


def test_a_nan_in_a_query_stays_out_of_the_mass_of_other_heads(backend, monkeypatch):
    monkeypatch.setattr("tilewise.arrays.mass.FEW_QUERIES", -1)
    case = plain_case(np.random.default_rng(0), PLAIN, Sizes(2, 1, 2, 20, 30))
    expected = run(tilewise.key_mass, case, backend)
    case.q[0, 1, 11, 3] = expected[0, 1] = math.nan
    assert_close(run(tilewise.key_mass, case, backend), expected, equal_nan=True)


@pytest.mark.parametrize("name", ["cpu", "composite"])
@pytest.mark.parametrize(
    ("q_shape", "k_shape", "expected"),
    [
        ((5, 64), (7, 64), (5, 7)),
        ((3, 5, 64), (7, 64), (3, 5, 7)),
        ((2, 1, 4, 5, 64), (3, 2, 7, 64), (2, 3, 4, 5, 7)),
        ((1, 2, 0, 64), (1, 2, 7, 64), (1, 2, 0, 7)),
        ((1, 2, 5, 64), (1, 2, 0, 64), (1, 2, 5, 0)),
        ((0, 2, 5, 64), (0, 2, 7, 64), (0, 2, 5, 7)),
    ],
)
def test_the_shapes_of_the_results(name, q_shape, k_shape, expected):
    q, k = np.zeros(q_shape, np.float32), np.zeros(k_shape, np.float32)
    uniform = np.ones(expected, np.float32) / max(expected[-1], 1)
    assert_close(tilewise.attention_weights(q, k, backend=name), uniform)
    assert_close(tilewise.key_mass(q, k, backend=name), uniform.sum(-2))


def test_a_slice_of_q_with_its_offset_gives_those_rows():
    q, k = torch.randn(2, 1, 2, 90, 64)
    options = {"causal": True, "window": 40}
    rows = tilewise.attention_weights(q[..., 50:53, :], k, q_offset=50, **options)
    assert_close(rows, tilewise.attention_weights(q, k, **options)[..., 50:53, :])


@pytest.mark.parametrize("function", [tilewise.attention_weights, tilewise.key_mass])
def test_bad_arguments_are_named(function):
    q = np.zeros((2, 2, 5, 8))
    with pytest.raises(TypeError, match=f"{function.__name__}.*'return_lse'"):
        function(q, q, return_lse=True)
    with pytest.raises(ValueError, match=r"the leading axes of k \(3, 2, 5, 8\) must"):
        function(q, np.zeros((3, 2, 5, 8)))
    with pytest.raises(ValueError, match="mask must broadcast"):
        function(q, q, mask=np.ones((4, 4), bool))
