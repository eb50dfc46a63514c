"""`mask_mod` and `score_mod` against the same Python functions, evaluated pair by pair."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward
from tests.behaviour.backend import DEPTH
from tests.behaviour.cases import DIFFERENTIABLE
from tests.behaviour.draw import (
    FEATURES,
    Sizes,
    Structure,
    cached_case,
    dense_case,
    normal,
    packed_case,
    plain_case,
)
from tests.behaviour.draw_rules import random_rules
from tests.behaviour.unfused import unfused
from tilewise.cli.bench.rules import NAMED_RULES
from tilewise.reference import dense

SMALL = Sizes(2, 1, 2, 20, 20)


def case_of(backend, sizes=SMALL):
    return plain_case(np.random.default_rng(0), Structure(backend.widest), sizes)


def attend(backend, case, **options):
    arguments = {
        name: x.to(backend.device) if torch.is_tensor(x) else x
        for name, x in (case.arguments | options).items()
    }
    return backend.attention(**arguments)


def assert_near(actual, expected, name=""):
    """Within some hundred units in the last place of the largest entry."""
    expected = torch.as_tensor(expected).double()
    largest = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    tolerance = (1e-12 if actual.dtype == torch.float64 else 2e-5) * max(largest, 1)
    assert_close(
        actual.double().cpu(), expected, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format
    )


def check_training(backend, case, bind, learned, rng):
    """Compares the results and every gradient. `bind` makes the rules from the learned tensors."""
    tensors = {name: x for name, x in case.arguments.items() if name in DIFFERENTIABLE} | learned
    upstream = {}

    def run(function, dtype):
        leaves = {
            n: x.to(case.q.dtype).to(dtype).detach().requires_grad_() for n, x in tensors.items()
        }
        rules = bind({name: leaves[name] for name in learned})
        own = {name: x for name, x in leaves.items() if name not in learned}
        out, lse = function(case.with_tensors(own).with_options(**rules))
        seeds = [
            upstream.setdefault(name, normal(rng, *x.shape)).to(dtype)
            for name, x in (("out", out), ("lse", lse))
        ]
        found = torch.autograd.grad((out, lse), [*leaves.values()], seeds, materialize_grads=True)
        return {"out": out, "lse": lse} | dict(zip(leaves, found, strict=True))

    actual = run(lambda case: case.poisoned().run(backend, rng), case.q.dtype)
    exact = run(lambda case: map(case.select, unfused(**case.arguments)), torch.float64)
    for name, x in exact.items():
        assert_near(actual[name], x.detach(), f"{name} of {case}")


def positioned(case):
    """Rules need to be told where the queries stand."""
    return case.with_options(**{"q_offset": case.k.shape[2] - case.q.shape[2]} | case.options)


@pytest.mark.parametrize("seed", range(3 * DEPTH))
def test_any_rule_with_any_options_trains(backend, seed):
    rules = random_rules(np.random.default_rng(seed))
    structure = Structure(torch.float64, features=FEATURES if seed % 3 == 2 else ())
    for rng in backend.generators(4, "rules", seed):
        if seed % 3 == 1:
            case = packed_case(rng, structure, backend)
            case = type(case)(case.q, case.k, case.v, case.options, default_offsets=False)
        else:
            case = positioned(dense_case(rng, structure, backend))
        try:
            check_training(backend, case, rules.bind, rules.learned, rng)
        except Exception as error:
            error.add_note(f"{rules.mask}\n{rules.score}")
            raise


@pytest.mark.parametrize("seed", range(4 * DEPTH))
def test_any_rule_serves_a_cache_in_any_dtype(backend, seed):
    rules = random_rules(np.random.default_rng(100 + seed))
    dtype = (torch.float64, torch.float32, torch.bfloat16, torch.float16)[seed % 4]
    learned = {name: x.to(Structure(dtype).on(backend).dtype) for name, x in rules.learned.items()}
    for rng in backend.generators(2, "cached rules", seed):
        case = cached_case(rng, Structure(dtype), backend)
        check_forward(backend, case.with_options(**rules.bind(learned)), rng)


@pytest.mark.parametrize("name", NAMED_RULES)
def test_each_well_known_rule_trains(backend, name):
    tokens = 100 if backend.interpreted else 601
    learned = NAMED_RULES[name](tokens, 2, torch.as_tensor).learned

    def bind(leaves):
        def put(x):
            same = (n for n, y in learned.items() if x.dtype.kind == "f" and y.shape == x.shape)
            return leaves.get(next(same, None), torch.as_tensor(x))

        rule = vars(NAMED_RULES[name](tokens, 2, put))
        return {option: rule[option] for option in ("mask_mod", "score_mod") if rule[option]}

    case = case_of(backend, Sizes(1, 1, 2, tokens, tokens))
    check_training(backend, case, bind, learned, np.random.default_rng(0))


def test_rules_that_spell_the_built_in_options_agree_with_them(backend):
    case, rng = case_of(backend), np.random.default_rng(1)
    slopes, bias = (normal(rng, *shape, dtype=backend.widest) for shape in ((2,), (2, 2, 20, 20)))
    options = {"causal": True, "window": 7, "softcap": 2.0, "alibi_slopes": slopes, "bias": bias}

    def score_mod(score, b, h, i, j):
        return 2 * torch.tanh(score / 2) - slopes[h] * abs(i - j) + bias[b][h][i][j]

    rules = {"mask_mod": lambda b, h, i, j: (j <= i) & (i - j < 7), "score_mod": score_mod}
    assert_near(attend(backend, case, **rules), attend(backend, case, **options).cpu())


def test_a_hidden_key_stays_hidden_and_its_nan_reaches_nothing(backend):
    bias = torch.zeros(20, dtype=backend.widest).index_fill(0, torch.tensor([0, 7]), -math.inf)
    case = case_of(backend).with_options(causal=True, bias=bias)

    def bind(learned):
        def score_mod(score, b, h, i, j):  # NaN or infinite for each kind of hidden pair
            weight = learned["weight"] * torch.sqrt(i - j) / (j % 3)
            return torch.where(j == 4, -math.inf, torch.tanh(score) * weight)

        return {"mask_mod": lambda b, h, i, j: j % 3 > 0, "score_mod": score_mod}

    check_training(backend, case, bind, {"weight": torch.tensor(0.3)}, np.random.default_rng(0))


@pytest.mark.parametrize("queries", [1, 40])
def test_positions_are_int64_and_division_rounds_down(backend, queries):
    case = case_of(backend, Sizes(1, 1, 2, queries, 70))
    rules = {
        "mask_mod": lambda b, h, i, j: (i * j) % 5 != j // 3 % -4 + 3,
        "score_mod": lambda s, b, h, i, j: s + (j // 7 % 3) + ((i >> 31) & 3) * (j & 1),
    }
    for first in -30, 2**31 - 30, 46_000, -(2**40), 2**58:
        offsets = {"q_offset": first + 20, "k_offset": first}
        expected = dense(**case.arguments, **offsets, **rules)[0]
        assert_near(attend(backend, case, **offsets, **rules), expected, first)


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int16, torch.bfloat16, torch.float16, torch.float64]
)
def test_a_captured_array_may_have_any_dtype_and_strides(backend, dtype):
    case, table = case_of(backend), torch.randint(3, (45, 4)).to(dtype).T[::2, 1::2]

    def score_mod(score, b, h, i, j):
        return score + table[h, j] + table[b, i - j]  # a negative index counts from the end

    expected = dense(**case.arguments, score_mod=score_mod)[0]
    assert_near(attend(backend, case, score_mod=score_mod), expected)


def test_each_call_uses_the_present_values_and_its_backward_pass_keeps_them(backend):
    case, found = case_of(backend), []
    q = case.q.clone().requires_grad_()
    rules = {
        "mask_mod": lambda b, h, i, j: abs(i - j) < width,
        "score_mod": lambda s, b, h, i, j: s * factor + table[j],
    }
    for width, factor in (3, 0.5), (9, -2.0):  # noqa: B007
        table = torch.randn(20, dtype=backend.widest)
        expected = unfused(q, case.k, case.v, **rules)[0]
        found.append((attend(backend, case, q=q, **rules), expected))
    for actual, expected in found:
        assert_near(actual, expected.detach())
        assert_near(*(torch.autograd.grad(x.square().sum(), q)[0] for x in (actual, expected)))


def test_a_captured_arrays_gradient_has_the_same_bits_on_every_run(backend):
    tokens = 70 if backend.interpreted else 1100
    case, rule = case_of(backend, Sizes(2, 1, 2, tokens, tokens)), NAMED_RULES["t5"]
    rule = rule(tokens, 2, lambda x: torch.as_tensor(x).to(backend.widest if x.ndim == 2 else None))
    table = rule.learned["table"].requires_grad_()
    outs = (attend(backend, case, score_mod=rule.score_mod) for _ in range(3))
    first, *others = (torch.autograd.grad(out.square().sum(), table)[0] for out in outs)
    assert all(torch.equal(first, other) for other in others)


def test_different_lengths_need_causal_or_an_offset(backend):
    case = case_of(backend, Sizes(1, 1, 1, 3, 5))
    for rule in {"mask_mod": lambda b, h, i, j: i != j}, {"score_mod": lambda s, *_: s * 2}:
        with pytest.raises(ValueError, match="q_offset"):
            attend(backend, case, **rule)


@pytest.mark.parametrize("queries", [1, 20])
def test_the_largest_score_is_taken_after_the_rules(backend, queries):
    case = case_of(backend, Sizes(2, 1, 2, queries, 20)).with_options(
        causal=True,
        sinks=50.0,
        lse_base=2,
        return_max=True,
        mask_mod=lambda b, h, i, j: (j % 2 == 1) & (b + h > 0),
        score_mod=lambda s, b, h, i, j: s * 3 - j,
    )
    actual = attend(backend, case, q=case.q.clone().requires_grad_(), return_lse=True)
    for x, expected in zip(actual, dense(**case.arguments), strict=True):
        assert_near(x, expected)
    assert not actual[2].requires_grad


def expect_failure(backend, case, error, line, rows, **rules):
    """The CPU raises. A GPU cannot, so it fills `rows` with NaN."""
    if backend.name != "triton":
        with pytest.raises(error, match=line):
            attend(backend, case, **rules)
    else:
        spoilt = attend(backend, case, **rules).isnan().any(-1).cpu()
        assert torch.equal(spoilt, torch.as_tensor(rows).expand_as(spoilt))


@pytest.mark.parametrize("queries", [1, 70])
def test_an_index_outside_an_array_fails_only_for_a_pair_that_counts(backend, queries):
    case = case_of(backend, Sizes(1, 1, 1, queries, 70)).with_options(causal=True)
    short, last = torch.arange(69), torch.arange(queries) == queries - 1

    def mask_mod(b, h, i, j):
        return (j < 69) & (short[j] >= 0)

    def score_mod(score, b, h, i, j):
        return torch.where(i - j < 69, score + short[i - j] / 70, score)

    expect_failure(backend, case, IndexError, r"short\[j\] >= 0", last, mask_mod=mask_mod)
    expect_failure(backend, case, IndexError, r"short\[i - j\] / 70", last, score_mod=score_mod)
    for harmless in (
        {"mask_mod": mask_mod, "k_range": (None, 69)},
        {"mask_mod": mask_mod, "mask": torch.arange(70) < 69},
        {"score_mod": score_mod, "window": 69},
        {"score_mod": score_mod, "mask_mod": lambda b, h, i, j: j > 0},
    ):
        assert_near(attend(backend, case, **harmless), dense(**case.arguments | harmless)[0])


def test_a_division_by_zero_is_reported_and_never_traps(backend):
    case, rows = case_of(backend), torch.arange(20) == 5
    rule = {"mask_mod": lambda b, h, i, j: j // (i - 5) < 2}
    expect_failure(backend, case, ZeroDivisionError, r"j // \(i - 5\)", rows, **rule)
    least = {"mask_mod": lambda b, h, i, j: (j - 2**62 - 2**62) // (i - i - 1) < 0}  # wraps at 0
    assert_near(attend(backend, case, **least), case.v[:, :, :1].expand_as(case.q))


def numbered(score, b, h, q_idx, kv_idx):
    """Gives another result for any other numbering."""
    return score + (3 * b + 5 * h + 7 * q_idx + q_idx * kv_idx + 2 * kv_idx) % 11 / 2


def test_b_is_the_place_in_the_flattened_leading_axes(backend):
    q, k = torch.randn(2, 3, 4, 5, 16), torch.randn(3, 2, 5, 16)
    q, k = (backend.tensor(x, backend.widest) for x in (q, k))
    expected = dense(q.flatten(0, 1), *[k.repeat(2, 1, 1, 1)] * 2, score_mod=numbered)[0]
    assert_near(backend.attention(q, k, k, score_mod=numbered).flatten(0, 1), expected)


def test_in_a_pack_b_is_the_sequence_and_positions_restart(backend):
    x, per_token = backend.tensor(torch.randn(30, 2, 16), backend.widest), torch.randn(30)
    starts = torch.tensor([0, 9, 9, 30])

    def score_mod(score, b, h, i, j):
        return numbered(score, b, h, i, j) + per_token[starts[b] + j]

    out = backend.varlen_attention(x, x, x, starts, score_mod=score_mod)
    for b, rows in (0, slice(0, 9)), (2, slice(9, 30)):
        alone = {"score_mod": lambda s, _, *rest, b=b: score_mod(s, _ + b, *rest)}
        assert_near(out[rows], dense(*[x[rows]] * 3, layout="bshd", **alone)[0])


@pytest.mark.parametrize("mapped", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_leaves_its_axis_out_of_b_and_may_map_a_captured_array(backend, mapped):
    shapes = (3, 2, 2, 6, 16), (3, 2, 6)
    whole = [backend.tensor(torch.randn(shape), backend.widest) for shape in shapes]

    def loss(x, table):
        out = backend.attention(
            x, x, x, score_mod=lambda s, b, h, i, j: numbered(s, b, h, i, j) * table[b, j]
        )
        return out.square().sum()

    def at(n):
        return [x[0 if axis is None else n] for x, axis in zip(whole, mapped, strict=True)]

    function = torch.func.grad_and_value(loss, (0, 1))
    gradients, values = torch.vmap(function, mapped)(
        *(x[0] if axis is None else x for x, axis in zip(whole, mapped, strict=True))
    )
    for n in range(3):
        expected, value = function(*at(n))
        for actual, x in zip((*gradients, values), (*expected, value), strict=True):
            assert_near(actual[n], x.cpu())
