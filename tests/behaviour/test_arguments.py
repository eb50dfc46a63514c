import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise

GOOD = {"q": torch.ones(2, 4, 3, 8), "k": torch.ones(2, 2, 5, 8), "v": torch.ones(2, 2, 5, 8)}


def call(backend, change):
    arguments = GOOD | change
    moved = {name: x.to(backend.device) for name, x in arguments.items() if torch.is_tensor(x)}
    return backend.attention(**arguments | moved)


def brief(x):
    if not isinstance(x, dict):
        return ""
    return ",".join(f"{name}={getattr(y, 'shape', y)}" for name, y in x.items())


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q": torch.ones(8)}, "q"),
        ({"q": torch.ones(2, 3, 3, 8)}, "q"),
        ({"q": torch.ones(3, 4, 3, 8)}, "q"),
        ({"k": torch.ones(2, 2, 5, 7)}, "k"),
        ({"v": torch.ones(2, 2, 4, 8)}, "v"),
        ({"v": torch.ones(2, 4, 5, 8)}, "v"),
        ({"v": torch.ones(2, 2, 5, 0)}, "v"),
        ({"v": torch.ones(2, 2, 5, 1025)}, "v"),
        ({"k": torch.ones(2, 0, 5, 8), "v": torch.ones(2, 0, 5, 8)}, "k"),
        ({"window": 3}, r"causal=True.*window=\(|window=\(.*causal=True"),
        ({"window": 0, "causal": True}, "window"),
        ({"window": (1, 2, 3)}, "window"),
        ({"mask": torch.ones(3, 4, dtype=torch.bool)}, "mask"),
        ({"mask": torch.ones(2, 3, 5, dtype=torch.bool)}, "mask"),
        ({"bias": torch.ones(3, 2, 4, 3, 5)}, "bias"),
        ({"q_range": (0, 1, 2)}, "q_range"),
        ({"k_range": (0, [1, 2, 3])}, "k_range"),
        ({"k_offset": 2}, "k_offset"),
        ({"scale": math.nan}, "scale"),
        ({"softcap": -1.0}, "softcap"),
        ({"softcap": math.inf}, "softcap"),
        ({"sinks": torch.ones(3)}, "sinks"),
        ({"alibi_slopes": torch.ones(4, 2)}, "alibi_slopes"),
        ({"dropout": 1.0}, "dropout"),
        ({"dropout": -0.1}, "dropout"),
        ({"dropout": math.nan}, "dropout"),
        ({"layout": "sbhd"}, "layout"),
        ({"lse_base": 1, "return_lse": True}, "lse_base"),
    ],
    ids=brief,
)
def test_a_wrong_shape_or_value_is_named(backend, change, named):
    with pytest.raises(ValueError, match=rf"\b({named})"):
        call(backend, change)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"q": None}, "q"),
        ({"k": GOOD["k"].numpy()}, "k"),
        ({"v": GOOD["v"].half()}, "v"),
        ({name: x.int() for name, x in GOOD.items()}, "q"),
        ({"mask": torch.zeros(3, 5)}, "mask"),
        ({"bias": torch.ones(3, 5, dtype=torch.bool)}, "bias"),
        ({"window": 2.5, "causal": True}, "window"),
        ({"window": (1.5, 0)}, "window"),
        ({"k_range": (0, 2.5)}, "k_range"),
        ({"q_offset": 0.5}, "q_offset"),
        ({"scale": "1"}, "scale"),
        ({"sinks": "none"}, "sinks"),
        ({"dropout": 0.5, "seed": 1.5}, "seed"),
    ],
    ids=brief,
)
def test_a_wrong_type_is_named(backend, change, named):
    with pytest.raises(TypeError, match=rf"\b{named}\b"):
        call(backend, change)


def test_an_unknown_back_end_is_refused():
    with pytest.raises(ValueError, match="backend"):
        tilewise.attention(**GOOD, backend="tpu")


@pytest.mark.parametrize("name", ["mask", "bias", "q_range", "k_range", "layout", "max_seqlen"])
def test_varlen_refuses_the_options_that_it_lacks(name):
    x = torch.ones(4, 8)
    with pytest.raises(TypeError, match=name):
        tilewise.varlen_attention(x, x, x, [0, 4], **{name: 1})


@pytest.mark.parametrize("name", ["dropout", "q_offset", "k_offset", "q_range"])
def test_cached_refuses_the_options_that_it_lacks(name):
    with pytest.raises(TypeError, match=name):
        tilewise.cached_attention(*GOOD.values(), 5, **{name: 1})


def test_offsets_must_be_integers(backend):
    x = backend.tensor(torch.ones(4, 8))
    with pytest.raises(TypeError, match="cu_seqlens_q"):
        backend.varlen_attention(x, x, x, backend.tensor([0, 1.5, 4]))


@pytest.mark.parametrize("junk", [math.nan, -math.inf])
@pytest.mark.parametrize("name", "qkv")
def test_the_finite_check_names_the_array(backend, name, junk):
    spoiled = GOOD[name].clone()
    spoiled[1, 1, 2, 7] = junk
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        call(backend, {name: spoiled, "check_finite": True})


@pytest.mark.parametrize("sign", [1, -1])
def test_the_finite_check_finds_scores_that_overflow(backend, sign):
    with pytest.raises(ValueError, match="overflow"):
        call(backend, {"q": GOOD["q"] * 1e30, "k": GOOD["k"] * sign * 1e30, "check_finite": True})


def test_the_finite_check_passes_empty_rows(backend):
    out = call(backend, {"causal": True, "q_offset": -1, "check_finite": True})
    assert_close(out[0, 0, :, 0].cpu(), torch.tensor([0.0, 1.0, 1.0]))


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        ({"causal": True, "window": 2}, {"causal": np.True_, "window": np.int64(2)}),
        ({"window": (2, 1)}, {"window": [2, np.int32(1)]}),
        ({"k_range": (1, [3, 4])}, {"k_range": [np.array([1, 1], np.uint8), torch.tensor([3, 4])]}),
        ({"causal": True, "q_offset": 1}, {"causal": True, "q_offset": np.int16(1)}),
        ({"scale": 2.0}, {"scale": 2}),
        ({"scale": 0.5}, {"scale": np.float32(0.5)}),
        ({"sinks": torch.arange(4.0)}, {"sinks": [0, 1, 2, 3]}),
        ({"sinks": 0.5}, {"sinks": torch.tensor(0.5, dtype=torch.bfloat16)}),
        ({}, {"softcap": 0.0, "dropout": 0, "k_offset": 0, "q_range": (None, None)}),
        ({}, {"window": (None, None), "seed": 3}),
    ],
    ids=brief,
)
def test_an_option_in_another_form_gives_the_same_bits(backend, usual, other):
    generator = torch.Generator().manual_seed(0)
    arrays = {name: torch.randn(x.shape, generator=generator) for name, x in GOOD.items()}
    assert_close(call(backend, arrays | other), call(backend, arrays | usual), rtol=0, atol=0)


def test_a_read_only_memory_map_gives_the_same_bits(tmp_path):
    x = np.random.default_rng(0).standard_normal((2, 30, 8), np.float32)
    np.save(tmp_path / "x.npy", x)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = tilewise.attention(mapped, mapped, mapped)
    assert type(out) is np.ndarray
    assert_close(out, tilewise.attention(x, x, x), rtol=0, atol=0)


def test_an_array_changed_in_place_is_read_again():
    """Checked plans are cached, and contents must be no part of what is kept."""
    x, offsets = np.arange(32, dtype=np.float32).reshape(4, 8), np.array([0, 4, 4])
    tilewise.varlen_attention(x, x, x, offsets, scale=0)
    offsets[1] = 2
    assert_close(
        tilewise.varlen_attention(x, x, x, offsets, scale=0)[:, 0], np.float32([4, 4, 20, 20])
    )
    offsets[1] = 5
    with pytest.raises(ValueError, match="cu_seqlens_q"):
        tilewise.varlen_attention(x, x, x, offsets, scale=0)


def test_a_numpy_call_imports_no_framework():
    script = """
import sys, numpy, tilewise
x = numpy.ones((2, 8))
tilewise.attention(x, x, x)
assert not {"torch", "jax", "triton", "transformers"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_wider_bias_that_is_finite_hides_no_key():
    q, v = np.zeros((2, 8), np.float32), np.array([[1.0], [3.0]], np.float32)
    out = tilewise.attention(q, q, v, bias=np.full(2, np.finfo(np.float64).min))
    assert out.tolist() == [[2.0], [2.0]]


def test_scales_that_an_append_fills_cannot_be_a_list():
    x, cache = np.ones((1, 8), np.float32), np.zeros((4, 8), np.int8)
    with pytest.raises(TypeError, match="k_scale"):
        tilewise.cached_attention(
            x, cache, cache, 0, k_new=x, v_new=x, k_scale=[1.0] * 4, v_scale=1
        )


@pytest.mark.parametrize("stop", [2**64, np.uint64(2**64 - 1), [2**63], np.array([2**63], ">u8")])
def test_a_bound_beyond_int64_hides_no_key(stop):
    q, v = np.zeros((1, 1, 2, 8), np.float32), np.array([[1.0], [3.0]], np.float32)
    assert tilewise.attention(q, q, v, k_range=(0, stop)).ravel().tolist() == [2.0, 2.0]


@pytest.mark.parametrize(
    "convert",
    [np.asarray, torch.from_numpy, lambda x: x.view(np.recarray)],
    ids=["numpy", "torch", "subclass"],
)
def test_an_append_refuses_one_array_for_different_keys_and_values(convert):
    x, cache, scales = (convert(np.ones(shape, np.float32)) for shape in ((1, 8), (4, 8), 4))
    codes = convert(np.zeros((2, 4, 8), np.int8))
    new = {"k_new": 2 * x, "v_new": 3 * x}
    with pytest.raises(ValueError, match="k_cache and v_cache"):
        tilewise.cached_attention(x, cache, cache, 0, **new)
    with pytest.raises(ValueError, match="k_scale and v_scale"):
        tilewise.cached_attention(x, *codes, 0, **new, k_scale=scales, v_scale=scales)
    assert (cache == 1).all() and (scales == 1).all() and not codes.any()

    fixed, both = scales[:1], 2 * x
    assert (tilewise.cached_attention(x, *codes, 0, **new, k_scale=fixed, v_scale=fixed) == 3).all()
    assert (tilewise.cached_attention(x, cache, cache, 0, k_new=both, v_new=both) == 2).all()


def test_a_broadcast_numpy_mask_is_not_expanded_for_torch(monkeypatch):
    q, v = torch.zeros(3, 8), torch.tensor([[1.0], [3.0], [8.0]])
    mask = np.broadcast_to([True, True, False], (3, 3))
    copied, from_numpy = [], torch.from_numpy
    monkeypatch.setattr(torch, "from_numpy", lambda x: copied.append(x.size) or from_numpy(x))
    assert tilewise.attention(q, q, v, mask=mask).tolist() == [[2.0]] * 3
    assert copied == [3]


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
def test_an_append_refuses_caches_that_share_memory_and_only_those(convert):
    x, kv = convert(np.ones((1, 8), np.float32)), convert(np.zeros((6, 2, 8), np.float32))
    new = {"k_new": 2 * x, "v_new": 3 * x}
    for k_cache, v_cache in (kv[:, 0], kv[:, 0]), (kv[:5, 0], kv[1:, 0]):
        with pytest.raises(ValueError, match="k_cache and v_cache share memory"):
            tilewise.cached_attention(x, k_cache, v_cache, 0, **new)
    assert not kv.any()
    assert (tilewise.cached_attention(x, kv[:, 0], kv[:, 1], 0, **new) == 3).all()  # interleaved

    latent = {"k_new": new["k_new"], "v_new": new["k_new"][:, 2:6]}
    assert (tilewise.cached_attention(x, kv[:, 0], kv[:, 0, 2:6], 0, **latent) == 2).all()


@pytest.mark.parametrize("name", ["q_range", "k_range"])
def test_a_list_of_two_ints_is_ambiguous_for_a_batch_of_two(name):
    with pytest.raises(ValueError, match=rf"ambiguous.*{name}=\(0, \[1, 3\]\).*{name}=\(1, 3\)"):
        tilewise.attention(**GOOD, **{name: [1, 3]})
    single = {name: x[:1] for name, x in GOOD.items()}
    expected = tilewise.attention(**single, **{name: (1, 3)})
    assert_close(tilewise.attention(**single, **{name: [1, 3]}), expected)


def test_a_mask_of_integers_gets_the_advice_to_make_it_boolean():
    with pytest.raises(TypeError, match="mask != 0") as error:
        tilewise.attention(**GOOD, mask=torch.ones(3, 5, dtype=torch.int64))
    assert "bias" not in str(error.value)


def test_two_tokens_may_go_to_one_slot_only_without_the_check(backend):
    x, cache = (backend.tensor(torch.ones(shape)) for shape in [(3, 1, 1, 16), (2, 2, 1, 16, 16)])
    options = {"k_new": 2 * x, "v_new": 2 * x, "block_table": [[0], [1], [0]]}
    with pytest.raises(ValueError, match="same slot"):
        backend.cached_attention(x, *cache, 0, **options)
    assert (cache == 1).all()
    assert (backend.cached_attention(x, *cache, 0, check_slots=False, **options) == 2).all()
