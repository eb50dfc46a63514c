"""A traced rule, evaluated, gives what the Python function gives on whole arrays."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

import tilewise
from tilewise.rules import graph
from tilewise.rules.evaluate import evaluate, jax_operations, numpy_operations, torch_operations
from tilewise.rules.rules import parse
from tilewise.rules.trace import Traced, trace

FRAMEWORKS = {
    "numpy": (np, np.asarray, numpy_operations("float32")),
    "torch": (torch, torch.from_numpy, torch_operations("float32", "cpu")),
    "jax": (jnp, jnp.asarray, jax_operations("float32")),
}
_rng = np.random.default_rng(0)
GRID = [x.ravel() for x in np.meshgrid(range(2), range(3), range(-4, 5), range(-4, 5))]
SCORES = (_rng.integers(-12, 12, len(GRID[0])) / 4).astype(np.float32)
TABLE = _rng.normal(size=(2, 3, 9, 9)).astype(np.float32)
ORDER = _rng.permutation(9).astype(np.int32)
INPUTS = (graph.SCORE, graph.B, graph.H, graph.Q_IDX, graph.KV_IDX)


def call(function, framework):
    """JAX would compile each operation by itself."""
    quickly = {"xla_backend_optimization_level": 0}
    return jax.jit(function, compiler_options=quickly) if framework == "jax" else function


def computed(traced, framework):
    _, put, operations = FRAMEWORKS[framework]
    inputs = [put(x) for x in (SCORES, *GRID)]
    arrays = dict(zip((array.name for array in traced.rules.arrays), traced.arrays, strict=True))
    root = traced.rules.score if traced.rules.mask is None else traced.rules.mask

    def value(inputs):
        return evaluate(
            [root], dict(zip(INPUTS, inputs, strict=True)), arrays, traced.numbers, operations
        )[0]

    return np.asarray(call(value, framework)(inputs))


def check(rule, framework, expected=None):
    put = FRAMEWORKS[framework][1]
    found = computed(trace(None, rule, put(SCORES)), framework)
    with np.errstate(all="ignore"):
        expected = call(expected or rule, framework)(*map(put, (SCORES, *GRID)))
    np.testing.assert_allclose(*np.broadcast_arrays(found, np.asarray(expected)), 3e-6, 3e-7)


def expression(text, framework, **names):
    xp, put, _ = FRAMEWORKS[framework]
    names |= {"table": put(TABLE), "order": put(ORDER), "scale": put(np.array(0.7, np.float32))}
    return eval(f"lambda s, b, h, i, j: {text}", {"xp": xp, "math": math, **names})


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    "text",
    [
        "s + i * 2 - (3 - j) / (h + 1) + -s + +b",
        "i // 3 + j % 3 + i // -2 * 10 + j % -4 * 100 + 7 // (h + 1) + 7 % (h + 1)",
        "s // 0.75 + s % 0.75 + s % -2",
        "(i & 6) + (j | 1) * 3 + (i ^ j) * 7 + ~i + (i << h) + (j >> 1) + (1 << h)",
        "xp.where((i < j) & (i >= 0) | ~(j != 2) ^ (1 > s), s, -math.inf)",
        "s * (i == j) + (i <= j) * 2 + ((i > 0) == (j > 0)) * 1.5 + ((i > 0) * (j > 0)) * 3",
        "s**2 + i**3 + abs(s) ** 0.5 + (s + 9) ** -1 + s**0 + 2**h + i**h + s**7",
        "2.0 ** (-8 * (h + 1) / 3) + abs(s) ** 1.3 + s ** (h * 1.0) + scale**s",
        "abs(i) + xp.abs(s) + xp.minimum(i, j) + xp.maximum(s, scale) + xp.sign(s) + xp.sign(j)",
        "xp.clip(i, -1, 2) + s.clip(-1.5, None) + j.clip(max=1) + xp.clip(s, min=-1, max=1)",
        "xp.exp(s) + xp.exp2(i) + xp.log(s + 4) + xp.log2(j + 5) + xp.log10(s + 4) + xp.tanh(s)",
        "xp.log1p(abs(s) * 1e-9) * 1e9 + xp.expm1(s * 1e-9) * 1e9 + xp.sqrt(h) + xp.expm1(s)",
        "9 + xp.sin(s) + xp.cos(i) + xp.tan(s / 4) + xp.sinh(s) + xp.cosh(s) + xp.square(s)",
        "xp.floor(s) + xp.ceil(s) * 10 + xp.trunc(s) * 100 + xp.round(s) * 1000",
        "xp.fmod(i, 3) + xp.fmod(s, 1.5) + xp.remainder(j, 3) + xp.logaddexp(s, scale)",
        "xp.logical_and(i, j) * 1 + xp.logical_or(i > 0, j) * 2 + xp.logical_not(s) * 4",
        "xp.isnan(xp.log(s)) * 1 + xp.isinf(1 / s) * 2 + xp.isfinite(1 / s) * 4",
        "scale * s + scale - s / scale + (scale - s) + (scale > s) + s * scale.reshape(1)",
        "xp.zeros_like(s) + xp.ones_like(i) + xp.full_like(s, 2.5)",
        "sum(s * n for n in range(4))",
        "lookup(table, b, h, i, j) + lookup(order, lookup(order, j)) + lookup(table, 1, -1, 0, j)",
    ],
)
def test_operators_and_functions_keep_their_meaning(text, framework):
    check(expression(text, framework, lookup=tilewise.lookup), framework)


@pytest.mark.parametrize(
    ("framework", "text"),
    [
        ("numpy", "s.astype(int) + i.astype(np.float32) / 2 + s.astype(bool) + j.astype(s.dtype)"),
        ("numpy", "np.float32(2) * s + np.int8(3) * i + np.clip(s, a_min=0, a_max=1)"),
        (
            "torch",
            "s.long() + i.float() / 2 + s.bool() + j.to(s.dtype).to(s.device) + i.type_as(s)",
        ),
        ("torch", "s.to(torch.int32) + s.to('cpu', torch.int64) + i.to(dtype=torch.bool)"),
        ("torch", "i.to(table) / 2 + s.type_as(order) + torch.clamp(input=s, min=0)"),
        ("torch", "s.sigmoid() + torch.erf(s) + torch.special.expit(s) + (s + 4).rsqrt()"),
        ("torch", "F.softplus(s) + F.relu(s) + F.leaky_relu(s, 0.2) + F.silu(s) + F.gelu(s)"),
        ("torch", "s.where(i > j, 1.0) + scale.where(i > 0, s) + s.masked_fill(j > 1, 5)"),
        ("torch", "i.div(3, rounding_mode='trunc') + torch.div(j, -3, rounding_mode='floor')"),
        ("torch", "torch.max(s, scale) + torch.add(s, i, alpha=2) + i.clamp_min(0) + s.detach()"),
        ("torch", "(i.new_ones((), dtype=torch.bool) & (i > j)) + s.new_full((), 2) + scale.exp()"),
        ("jax", "s.astype(int) + i.astype(float) / 2 + s.astype(bool) + jax.lax.div(j, 3)"),
        ("jax", "jax.nn.sigmoid(s) + jax.lax.erf(s) + jax.nn.relu(s) + jax.nn.softplus(s)"),
        (
            "jax",
            "jnp.take(order, i) + jnp.take(order, j * 3, mode='clip') + jnp.exp(table)[b, h, 0, j]",
        ),
    ],
)
def test_a_frameworks_own_functions_work(framework, text):
    check(
        expression(text, framework, np=np, torch=torch, F=functional, jax=jax, jnp=jnp), framework
    )


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("table[b][h][i][j]", "table[b, h, i, j]"),
        ("table[1][h, 2][j]", "table[1, h, 2, j]"),
        ("table[b][2][i][-1]", "table[b, 2, i, -1]"),
        ("table[:, h][b, i, order[j]]", "table[b, h, i, order[j]]"),
        ("table[..., j][b, h, i]", "table[b, h, i, j]"),
        ("table[:1, :1][0 * b][0][i][j]", "table[0, 0, i, j]"),
        ("s + table[b].shape[0] + 10 * table[..., j].shape[-2] + i.ndim", "s + 33"),
        ("s + len(table[b][h]) + 10 * table[:, h].ndim + table[b, h, i, j].ndim", "s + 39"),
    ],
)
def test_indices_may_come_one_after_another(text, meaning, framework):
    check(expression(text, framework), framework, expression(meaning, framework))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_changed_number_or_array_changes_no_graph(framework):
    put, found = FRAMEWORKS[framework][1], []

    def rule(b, h, i, j):
        return (tilewise.lookup(order, i) - j < width) & (i // 2 >= -1)

    for width in 0, 1, 2, 300:
        order = put(np.roll(ORDER, width))
        found.append(trace(rule, None, put(SCORES)))
        assert (computed(found[-1], framework) == np.asarray(rule(*map(put, GRID)))).all()
    assert len({traced.rules for traced in found}) == 1


def test_every_framework_gives_one_graph():
    text = "s + lookup(table, b, h, (j - i).clip(-4, 4), j % 3) * scale"
    texts = {
        trace(None, expression(text, name, lookup=tilewise.lookup), put(SCORES)).rules.text
        for name, (_, put, _) in FRAMEWORKS.items()
        if name != "jax"  # whose clip has its operands in another order
    }
    assert len(texts) == 1
    plain = trace(None, expression("table[b, h, i, j]", "jax"), jnp.asarray(SCORES))
    assert plain.rules.score is graph.read("captured0", "float", *INPUTS[1:])


def test_what_changes_nothing_is_dropped():
    def rule(score, b, h, i, j):
        tilewise.lookup(TABLE, b, h, i + 5, j)
        return score

    assert trace(lambda *_: True, rule, SCORES) == (None, (), ())


COMPILED = [
    "abs(s) + abs(i - j) + -s + ~j + 7 // (h + 1) + (1 << h) + (3 & i) + (4 != i)",
    "s * scale + scale.exp() - (scale - s) + (scale > s) + 2**s + s**2 + (3 >= i) + scale // s",
    "torch.where(i > j, s + table[b][h][:, i][j], -math.inf) + table[0, h, order[i], abs(j)]",
    "torch.clamp(i, min=1).to(s.dtype) + F.softplus(s) + s.to(s.device) + np.int64(2) * j",
    "(i.new_ones((), dtype=torch.bool) & (i // 2 == j % 3)) * s + lookup(table, b, h, 0, j)",
    "s + table[b].shape[0] + 10 * table[b][h].size(-1) + 100 * len(table[:, h]) + table[b].ndim",
]


@pytest.mark.parametrize("text", COMPILED)
def test_dynamo_traces_a_rule_as_eager_mode_does(text):
    names = {"torch": torch, "F": functional, "np": np, "lookup": tilewise.lookup}
    rule, q = expression(text, "torch", **names), torch.zeros(3)

    def program(q):
        other, traced = trace(lambda b, h, i, j: i >= j, None, q), trace(None, rule, q)
        return q + 1, other.rules.text, traced.rules.text, traced.numbers, traced.arrays

    torch.compiler.reset()
    _, other, text, numbers, arrays = torch.compile(program, fullgraph=True, backend="eager")(q)
    traced = trace(None, rule, q)
    assert other == program(q)[1]
    found = traced._replace(rules=parse(text), numbers=numbers, arrays=arrays)
    np.testing.assert_array_equal(computed(found, "torch"), computed(traced, "torch"))


def test_dynamo_refuses_abs_of_a_part_of_an_array():
    rule = expression("abs(table[b])[h, i, j]", "torch")
    torch.compiler.reset()
    with pytest.raises(Exception, match="single values"):
        torch.compile(lambda q: trace(None, rule, q), fullgraph=True, backend="eager")(
            torch.ones(3)
        )


def test_dynamo_takes_a_symbolic_number_on_either_side():
    def program(q):
        n = len(q)
        traced = trace(lambda b, h, i, j: (i == n) | (n <= j) ^ (n - i > n // (h + 1)), None, q)
        return q + 1, traced.rules.text, traced.numbers

    torch.compiler.reset()
    compiled = torch.compile(program, fullgraph=True, backend="eager", dynamic=True)
    for n in 3, 2:
        _, text, numbers = compiled(torch.zeros(n))
        _, h, i, j = GRID
        expected = (i == n) | (n <= j) ^ (n - i > n // (h + 1))
        assert (computed(Traced(parse(text), numbers, ()), "torch") == expected).all()


def test_dynamo_follows_an_augmented_assignment_and_loses_no_change_in_place():
    def augmented(s, b, h, i, j):
        s += i
        return s

    def in_place(s, b, h, i, j):
        s.add_(i)
        return s

    def program(rule, q):
        return q + 1, trace(None, rule, q).rules.text

    torch.compiler.reset()
    compiled, q = torch.compile(program, fullgraph=True, backend="eager"), torch.zeros(3)
    assert compiled(augmented, q)[1] == program(augmented, q)[1]
    with pytest.raises(Exception, match="in place"):
        compiled(in_place, q)


def test_a_users_function_may_have_the_name_of_one_of_jaxs():
    @jax.jit
    def relu(x):
        return jnp.maximum(x, 0) ** 2

    check(lambda s, *_: relu(s), "jax")

    @jax.custom_jvp
    def softplus(x):
        return 2 * x

    softplus.defjvps(lambda tangent, *_: 2 * tangent)
    with pytest.raises(TypeError, match="cannot use custom_jvp_call"):
        trace(None, lambda s, *_: softplus(s), jnp.asarray(SCORES))


@pytest.mark.parametrize(
    ("text", "message"),
    [("table[b, h, i][::2][j]", "cannot slice"), ("xp.array([s, -s])[b]", "choose with where")],
)
def test_jax_refuses_a_stride_and_an_array_of_arguments(text, message):
    with pytest.raises(TypeError, match=message):
        trace(None, expression(text, "jax"), jnp.asarray(SCORES))


@pytest.mark.parametrize("array", [ORDER[::-1], ORDER.astype(">i4")])
def test_torch_reads_a_numpy_array_in_any_form(array):
    traced = trace(None, lambda s, b, h, i, j: tilewise.lookup(array, j), torch.zeros(3))
    assert (computed(traced, "torch") == array[GRID[3]]).all()


def test_jax_keeps_a_captured_tracer_and_its_numbers():
    def program(table, scale):
        traced = trace(None, lambda s, b, h, i, j: s * scale + table[b, h, i, j] * 2, table)
        assert traced.numbers == (2.0,)
        return traced.arrays

    scale, table = jax.jit(program)(jnp.asarray(TABLE), 0.5)
    assert scale == 0.5 and (table == TABLE).all()


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("s if i > j else 0.0", r"write where\(condition"),
        ("s * (0 < i < 3)", r"\(a < b\) & \(b < c\)"),
        ("max(s, 0.0)", "minimum and maximum"),
        ("math.exp(s)", "in place of math's"),
        ("s + plain[i]", r"tilewise.lookup\(array, i, j\)"),
        ("s + [1, 2][h]", r"tilewise.lookup\(array, i, j\)"),
        ("xp.arctan(s)", "cannot use (arctan|atan)"),
        ("s + lookup(table, b, h, i)", "single values"),
        ("s + table", "single values"),
    ],
)
def test_what_cannot_be_traced_names_the_line_and_the_remedy(text, message, framework):
    rule = expression(text, framework, plain=ORDER, lookup=tilewise.lookup)
    with pytest.raises(TypeError, match=f'(?s){message}.*File "<string>", line 1'):
        trace(None, rule, FRAMEWORKS[framework][1](SCORES))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_result_of_the_wrong_type_is_refused(framework):
    q = FRAMEWORKS[framework][1](SCORES)
    with pytest.raises(TypeError, match=r"(?s)mask_mod must return a boolean, got int.*i - j"):
        trace(lambda b, h, i, j: i - j, None, q)
    with pytest.raises(TypeError, match=r"(?s)score_mod must return a number, got bool.*s > 0"):
        trace(None, lambda s, *_: s > 0, q)
    with pytest.raises(TypeError, match=r"(?s)must return a number, got None.*lambda \*_: None"):
        trace(None, lambda *_: None, q)
    with pytest.raises(TypeError, match="mask_mod must be a function, got int"):
        trace(1, None, q)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_failure_names_the_line_of_the_latest_trace(framework):
    put = FRAMEWORKS[framework][1]
    order = put(ORDER)

    def first(b, h, i, j):
        index = i // j
        return tilewise.lookup(order, index) > 0

    def second(b, h, i, j):
        return tilewise.lookup(order, i // j) > 0

    rules = trace(first, None, put(SCORES)).rules
    assert isinstance(rules.error(0), ZeroDivisionError)
    assert "index = i // j" in str(rules.error(0)) and "(order, index)" in str(rules.error(1))
    assert trace(second, None, put(SCORES)).rules is rules
    assert "(order, i // j)" in str(rules.error(1))


def test_bad_operands_are_refused():
    with pytest.raises(TypeError, match=r"(?s)cannot compute and\(float, int\).*s & 1"):
        trace(None, lambda s, *_: s & 1, SCORES)
    with pytest.raises(TypeError, match=r"cannot compute astype\(float, 'c8'\)"):
        trace(None, lambda s, *_: s.astype("c8"), SCORES)
    with pytest.raises(TypeError, match="an index must be an integer, got float"):
        trace(None, lambda s, *_: tilewise.lookup(ORDER, s), SCORES)
    with pytest.raises(TypeError, match="booleans, integers and floats, got complex"):
        trace(None, lambda s, b, *_: tilewise.lookup(ORDER * 1j, b), SCORES)
    with pytest.raises(TypeError, match=r"reads a torch\.Tensor, but q is a numpy\.ndarray"):
        trace(None, lambda s, b, *_: torch.ones(3)[b], SCORES)
    with pytest.raises(ValueError, match=r"(?s)must fit int64.*i < 2\*\*63"):
        trace(lambda b, h, i, j: i < 2**63, None, SCORES)


@pytest.mark.parametrize("terms", [600, 10**9])
def test_a_huge_rule_is_refused_at_once(terms):
    with pytest.raises(ValueError, match="at most 1000 operations"):
        trace(None, lambda s, *_: sum(s * n for n in range(terms)), SCORES)
