import ml_dtypes
import numpy as np
import pytest
import torch

from tests.behaviour.backend import as_numpy
from tests.cache.model import SIZE, TOKEN_BYTES, assert_near, dense, draw, make, run, with_prompt
from tilewise import CacheFullError


def test_token_by_token_equals_one_causal_call_with_every_option():
    options = {"scale": 0.4, "softcap": 2.0, "window": 5, "sinks": [0.5, -1, 2, 0]}
    options["alibi_slopes"] = [0.5, 0.25, 0.125, 0]
    cache, arrays = make(layers=1, window=6), draw(19)
    cache.add("a")
    results = [
        run(
            cache,
            {"a": 1},
            [x[i : i + 1] for x in arrays],
            1,
            return_lse=True,
            lse_base=2,
            **options,
        )
        for i in range(19)
    ]
    out, lse = dense(*arrays, **options)
    assert_near(torch.cat([result[0][0] for result in results]), out)
    assert_near(torch.cat([result[0][1] for result in results]), lse / np.log(2))


def test_each_back_end_serves_a_mixed_step_after_a_window_has_moved(backend):
    cache, arrays = make(layers=1, window=5, device=backend.device), draw(20)
    cache.add("a"), cache.add("b")

    def step(counts, rows):
        return run(
            cache, counts, [x[rows].to(backend.device) for x in arrays], 1, backend=backend.name
        )[0]

    step({"a": 14}, slice(14))
    out = step({"a": 1, "b": 5}, slice(14, 20))
    assert_near(out[:1], dense(*(x[:15] for x in arrays), window=5)[0][14:])
    assert_near(out[1:], dense(*(x[15:] for x in arrays), window=5)[0])


def test_a_prompt_may_attend_both_ways():
    cache, arrays = make(), draw(9)
    cache.add("a")
    assert_near(run(cache, {"a": 9}, arrays, causal=False)[1], dense(*arrays, causal=False)[0])


def test_a_layer_can_be_read_again_with_other_queries():
    cache, (q, k, v) = make(layers=1, window=3), draw(11)
    cache.add("a")
    run(cache, {"a": 9}, (q[:9], k[:9], v[:9]), layers=1)
    with cache.step({"a": 2}) as step:
        step.attend(0, -q[9:], k[9:], v[9:])
        assert_near(step.attend(0, q[9:]), dense(q[9:], k, v, window=3)[0])


def test_values_may_have_their_own_size():
    cache, (q, k, v) = make(value_size=8), draw(6)
    cache.add("a")
    assert_near(run(cache, {"a": 6}, (q, k, v[..., :8]))[0], dense(q, k, v[..., :8])[0])
    assert cache.bytes_used == 2 * 8 * TOKEN_BYTES * 3 // 4


@pytest.mark.parametrize("kind", ["numpy", "torch"])
@pytest.mark.parametrize("dtype", ["int8", "float8_e4m3fn", "bfloat16"])
def test_narrow_caches_survive_growth_and_copies(kind, dtype):
    arrays = draw(14, dtype=torch.bfloat16 if dtype == "bfloat16" else torch.float32)
    q, k, v = arrays
    if dtype != "bfloat16":
        k, v = (quantised(x, dtype) for x in (k, v))
    if kind == "numpy":
        cache, arrays = make(dtype=dtype, device=None), [as_numpy(x.cpu()) for x in arrays]
    else:
        cache = make(dtype=getattr(torch, dtype))
    cache.add("a")
    run(cache, {"a": 6}, [x[:6] for x in arrays])
    cache.fork("a", "b")
    out = run(cache, {"b": 8}, [x[6:] for x in arrays])[1]
    assert out.dtype == arrays[0].dtype
    out = torch.from_numpy(out.astype(np.float32)) if kind == "numpy" else out
    assert_near(out, dense(q[6:], k, v)[0], atol=2**-6 if dtype == "bfloat16" else 2e-5)
    row_bytes = 2 * SIZE if dtype == "bfloat16" else SIZE + 4
    assert cache.bytes_used == 5 * (2 * 2 * 2 * 4 * row_bytes)


@pytest.mark.parametrize("dtype", ["float32", "int8", "float8_e4m3fn"])
def test_a_latent_cache_stores_one_row_as_key_and_value(dtype, backend):
    cache = make(latent=True, value_size=8, dtype=getattr(torch, dtype), device=backend.device)
    q, k, _ = (x.to(backend.device) for x in draw(14))
    k[:, :, -1] *= 4  # so that a scale from the values alone would be another
    cache.add("a")
    run(cache, {"a": 13}, (q[:13], k[:13]), backend=backend.name)
    cache.load("b", cache.export("a"))
    cache.free("a")
    stored = k if dtype == "float32" else quantised(k, dtype)
    out = run(cache, {"b": 1}, (q[13:], k[13:]), backend=backend.name)[1]
    assert_near(out, dense(q[13:], stored, stored[..., :8])[0])
    assert cache.bytes_used == 16 * 2 * 2 * (4 * SIZE if dtype == "float32" else SIZE + 4)
    with pytest.raises(ValueError, match="takes k alone"):
        run(cache, {"b": 1}, draw(1))
    with pytest.raises(ValueError, match="at most head_size=16"):
        make(latent=True, value_size=17)


def quantised(x, dtype):
    scale = x.abs().amax(-1, keepdim=True) / (127 if dtype == "int8" else 448)
    stored = (x / scale).round() if dtype == "int8" else (x / scale).to(torch.float8_e4m3fn)
    return stored.float() * scale


@pytest.mark.parametrize("length", [4, 5, 7])
def test_a_fork_and_its_source_do_not_see_each_other(length):
    cache, control = with_prompt(7), with_prompt(7)
    cache.fork("a", "b", length)
    run(cache, {"b": 2}, draw(2, seed=1))
    torch.testing.assert_close(run(cache, {"a": 1}), run(control, {"a": 1}))
    control.truncate("a", length)
    run(control, {"a": 2}, draw(2, seed=1))
    torch.testing.assert_close(run(cache, {"b": 1}), run(control, {"a": 1}))


def test_a_cache_that_grew_in_inference_mode_works_outside_it():
    with torch.inference_mode():
        cache = with_prompt(6)
        cache.reserve(100 * TOKEN_BYTES)
    cache.fork("a", "b")
    torch.testing.assert_close(run(cache, {"b": 1}), run(cache, {"a": 1}))


@pytest.mark.parametrize("whole", [False, True])
def test_torch_compile_takes_the_model_and_leaves_the_bookkeeping(whole):
    graphs = []

    def compiled(function, **options):
        backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
        return torch.compile(function, backend=backend, **options)

    def model(step, q, k, v):
        return [step.attend(layer, q.sin(), k, v) for layer in range(2)]

    def forward(cache, arrays, model=model):
        with cache.step({"a": 3}) as step:
            return model(step, *arrays)

    torch.compiler.reset()
    cache, control = with_prompt(6, window=[3, None]), with_prompt(6, window=[3, None])
    for arrays in draw(3, 1), draw(3, 2):
        if whole:
            outs = compiled(forward)(cache, arrays)
        else:
            outs = forward(cache, arrays, compiled(model, fullgraph=True))
        torch.testing.assert_close(outs, forward(control, arrays))
    assert cache.length("a") == 12 and graphs and all("sin" in code for code in graphs)


def test_steps_over_different_sequences_may_overlap():
    cache, first, second = make(layers=1), draw(3, 1), draw(30, 2)
    cache.add("a"), cache.add("b")
    with cache.step({"a": 3}) as outer:
        assert_near(run(cache, {"b": 30}, second, layers=1)[0], dense(*second)[0])
        assert_near(outer.attend(0, *first), dense(*first)[0])


@pytest.mark.parametrize("counts", [{}, {"a": 0}])
def test_a_step_may_have_no_tokens(counts):
    cache = make()
    cache.add("a")
    assert run(cache, counts)[0].shape == (0, 4, SIZE)
    with cache.step(counts) as step:
        assert len(step.positions) == 0


def test_a_step_cannot_be_used_after_its_block():
    cache = with_prompt(3)
    with cache.step({"a": 0}) as step:
        pass
    with pytest.raises(RuntimeError, match="has ended"):
        step.attend(0, *draw(0))


def within(action, count=3):
    """`action(cache, step, q, k, v)`, in a step that has appended to layer 0."""

    def misuse(cache):
        with cache.step({"b": count}) as step:
            step.attend(0, *draw(count))
            action(cache, step, *draw(count))

    return misuse


MISUSES = [
    (CacheFullError, "max_bytes=", lambda c: run(c, {"a": 1, "b": 99})),
    (ValueError, "size must be from 0 to", lambda c: c.reserve(10**9)),
    (ValueError, "no sequence 'c'", lambda c: run(c, {"a": 1, "c": 1})),
    (ValueError, "no sequence 'c'", lambda c: c.fork("c", "d")),
    (ValueError, "no sequence 'c'", lambda c: c.truncate("c", 0)),
    (ValueError, "already has", lambda c: c.fork("a", "b")),
    (TypeError, "must be a name", lambda c: c.add(torch.tensor(1))),
    (TypeError, "must be a name", lambda c: c.add([])),
    (TypeError, "tokens must map", lambda c: c.fits(["a"])),
    (ValueError, r"tokens\['a'\]", lambda c: c.fits({"a": -1})),
    (TypeError, r"tokens\['a'\]", lambda c: c.fits({"a": [1, 2]})),
    (ValueError, "from 0 to 14", lambda c: c.truncate("a", 15)),
    (ValueError, "from 0 to 14", lambda c: c.truncate("a", -1)),
    (ValueError, "at least 12", lambda c: c.truncate("a", 11)),
    (ValueError, "at least 12", lambda c: c.fork("a", "c", 11)),
    (RuntimeError, r"layers \[1\] had no", within(lambda *_: None)),
    (RuntimeError, "not ended", within(lambda c, *_: c.free("b"))),
    (RuntimeError, "not ended", within(lambda c, *_: c.fork("b", "c"))),
    (RuntimeError, "not ended", within(lambda c, *_: c.truncate("b", 0))),
    (RuntimeError, "not ended", within(lambda c, *_: run(c, {"b": 1}))),
    (ValueError, "already had", within(lambda _, s, *x: s.attend(0, *x))),
    (ValueError, "from 0 to 1", within(lambda _, s, *x: s.attend(-1, *x))),
    (ValueError, "needs k and v", within(lambda _, s, q, k, v: s.attend(1, q))),
    (ValueError, "together", within(lambda _, s, q, k, v: s.attend(1, q, k))),
    (ValueError, "wider than the 5", within(lambda _, s, *x: s.attend(1, *x, window=6))),
    (TypeError, "window", within(lambda _, s, *x: s.attend(1, *x, window=(9, 0)))),
    (ValueError, "causal=True$", within(lambda _, s, *x: s.attend(1, *x, causal=False))),
    (ValueError, r"q must be \(3,", within(lambda _, s, *x: s.attend(1, *draw(4)))),
    (ValueError, "3 tokens", within(lambda _, s, q, k, v: s.attend(1, q, k[:2], v[:2]))),
    (
        ValueError,
        r"^k \(3, 4, 16\) .* the cache \(2 heads of size 16\)",
        within(lambda _, s, q, k, v: s.attend(1, q, q, q)),
    ),
    (
        TypeError,
        "^q holds float16, which a float32 cache",
        within(lambda _, s, *x: s.attend(1, *draw(3, 0, torch.float16))),
    ),
    (
        ValueError,
        r"^attend has no gradient, but k requires one; .*no_grad\(\)$",
        within(lambda _, s, q, k, v: s.attend(1, q, k.requires_grad_(), v)),
    ),
    (TypeError, "like the cache", within(lambda _, s, *x: s.attend(1, *np.ones((3, 3, 2, SIZE))))),
]


@pytest.mark.parametrize(("error", "message", "misuse"), MISUSES)
def test_misuse_is_refused_and_changes_nothing(error, message, misuse):
    settings = {"window": [None, 5], "rollback": 2, "max_bytes": 80 * TOKEN_BYTES}
    cache, control = with_prompt(14, **settings), with_prompt(14, **settings)
    cache.fork("a", "b"), control.fork("a", "b")
    with pytest.raises(error, match=message):
        misuse(cache)
    assert (list(cache.sequences), cache.bytes_used) == (["a", "b"], control.bytes_used)
    results = (run(c, {"a": 1, "b": 2}, draw(3, seed=1)) for c in (cache, control))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("error", "argument", "value"),
    [
        (ValueError, "layers", 0),
        (TypeError, "kv_heads", 2.0),
        (ValueError, "head_size", 1025),
        (ValueError, "value_size", 0),
        (ValueError, "page_size", 0),
        (ValueError, "window", 0),
        (ValueError, "window", [4]),
        (TypeError, "window", [(4, 0), None]),
        (ValueError, "rollback", -1),
        (ValueError, "keep_first", -1),
        (TypeError, "latent", "yes"),
        (TypeError, "max_bytes", 1e9),
        (TypeError, "dtype", None),
        (TypeError, "dtype", "nonsense"),
        (TypeError, "dtype", ">f4"),
        (TypeError, "dtype", torch.int32),
        (TypeError, "dtype", ml_dtypes.float8_e5m2),
        (ValueError, "device", "cuda"),
    ],
)
def test_a_bad_setting_is_named(error, argument, value):
    with pytest.raises(error, match=argument):
        make(**{"dtype": np.float32, "device": None, argument: value})
