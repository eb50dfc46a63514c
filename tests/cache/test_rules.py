"""`mask_mod`, `score_mod` and `keep_first` see true positions, whatever pages are left."""

import pytest
import torch

import tilewise
from tests.cache.model import DEVICE, TOKEN_BYTES, assert_near, dense, draw, make, run, with_prompt

TABLE = torch.randn(2, 4, 64, generator=torch.Generator().manual_seed(0)).to(DEVICE)
SLOPES = [[0.5, 0.25, 0.125, 0], [0.1, 0.2, 0.3, 0.4]]


def rules(first=0):
    """They depend on every argument. `first` is the place in the step of a lone sequence."""

    def mask_mod(b, h, q_idx, kv_idx):
        return ((kv_idx + b + first) % 3 != 0) | (q_idx % 5 == h)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * (1 + q_idx / 32) + TABLE[b + first, h, kv_idx]

    return {"mask_mod": mask_mod, "score_mod": score_mod}


@pytest.mark.parametrize(("window", "keep_first"), [(None, 0), (6, 0), (6, 3), (6, 4), (None, 3)])
def test_rules_see_the_place_in_the_step_and_positions_from_the_first_token(window, keep_first):
    cache = make(layers=1, window=window, keep_first=keep_first)
    tokens, new = {"a": draw(30, 1), "b": draw(19, 2)}, {"b": 1, "a": 5}
    for name, arrays in tokens.items():
        cache.add(name)
        run(cache, {name: len(arrays[0]) - new[name]}, [x[: -new[name]] for x in arrays], 1)
    packed = [
        torch.cat([tokens[name][i][-count:] for name, count in new.items()]) for i in range(3)
    ]
    options = {"softcap": 3.0, "return_max": True}
    results = run(cache, new, packed, 1, alibi_slopes=SLOPES, return_lse=True, **options, **rules())
    for b, (name, rows) in enumerate({"b": slice(1), "a": slice(1, 6)}.items()):
        t = torch.arange(len(tokens[name][0]))
        mask = ((t < keep_first) | (t[:, None] - t < (window or 99))).to(DEVICE)
        expected = tilewise.reference.dense(
            *tokens[name],
            layout="bshd",
            causal=True,
            mask=mask,
            alibi_slopes=SLOPES[b],
            **options,
            **rules(b),
        )
        for actual, wanted in zip(results[0], expected, strict=True):
            assert_near(actual[rows], wanted[-new[name] :])


def test_the_first_tokens_stay_while_an_endless_sequence_fits_a_small_cap():
    cache = make(layers=1, window=6, keep_first=3, max_bytes=16 * TOKEN_BYTES)
    arrays, t = draw(60), torch.arange(60)
    cache.add("a")
    outs = [run(cache, {"a": 1}, [x[i : i + 1] for x in arrays], 1, window=5)[0] for i in range(60)]
    assert_near(torch.cat(outs), dense(*arrays, mask=((t < 3) | (t[:, None] - t < 5)).numpy())[0])


def test_a_sequence_can_go_back_to_its_first_tokens():
    settings = {"window": [5, None], "keep_first": 6}
    cache, control = with_prompt(30, **settings), make(**settings)
    with pytest.raises(ValueError, match="at most 6 or at least 30, got 7"):
        cache.truncate("a", 7)
    cache.truncate("a", 6), control.add("a")
    run(control, {"a": 6}, [x[:6] for x in draw(30)])
    assert cache.bytes_used == control.bytes_used
    torch.testing.assert_close(run(cache, {"a": 9}), run(control, {"a": 9}))


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (TypeError, "mask_mod must be a function", {"mask_mod": 3}),
        (TypeError, "(?s)bool.*tests.cache", {"mask_mod": lambda b, h, q, kv: q - kv}),
        (TypeError, "(?s)None.*tests.cache", {"mask_mod": lambda b, h, q, kv: None}),
        (TypeError, "(?s)None.*tests.cache", {"score_mod": lambda s, b, h, q, kv: None}),
        (ValueError, r"alibi_slopes must broadcast to \(1, 4\)", {"alibi_slopes": [1, 2, 3]}),
        (IndexError, "test_rules.py", {"score_mod": lambda s, b, h, q, kv: TABLE[b, h, q + 50]}),
    ],
)
def test_a_bad_rule_is_named_and_undoes_the_step(error, message, options):
    cache = with_prompt(30, window=5, keep_first=2)
    if error is IndexError and DEVICE != "cpu":
        pytest.skip("a GPU gives NaN")
    with pytest.raises(error, match=message):
        run(cache, {"a": 1}, **options)
    assert cache.length("a") == 30


@pytest.mark.parametrize("parents", [None, {"a": range(-1, 8)}])
def test_a_rule_may_read_outside_its_array_for_a_pair_that_the_window_hides(parents):
    shown = torch.tensor([True, False, True], device=DEVICE)  # by distance, within the window
    cache, (q, k, v) = make(layers=1, window=3, keep_first=1), draw(9)
    cache.add("a")

    def mask_mod(b, h, q_idx, kv_idx):
        return shown[torch.where(kv_idx == 0, 0, q_idx - kv_idx)]

    with cache.step({"a": 9}, parents) as step:
        got = step.attend(0, q, k, v, mask_mod=mask_mod)
    t = torch.arange(9, device=DEVICE)
    visible = (t == 0) | (t[:, None] == t) | (t[:, None] - t == 2)
    torch.testing.assert_close(got, tilewise.attention(q, k, v, mask=visible, layout="bshd"))
