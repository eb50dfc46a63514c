from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilewise
from tests.behaviour.accuracy import check_forward, check_results
from tests.behaviour.backend import NumPyBackend
from tests.behaviour.cases import Case, paged
from tests.behaviour.draw import STRUCTURES, Sizes, Structure, cached_case, normal, plain_case

FLOAT8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127, FLOAT8: 448}


@pytest.mark.parametrize("structure", STRUCTURES, ids=str)
def test_any_mix_of_pages_appends_packing_and_options(backend, structure):
    for rng in backend.generators(16, "cached", structure):
        check_forward(backend, cached_case(rng, structure, backend), rng)


@pytest.mark.parametrize("structure", [STRUCTURES[0], STRUCTURES[4]], ids=str)
def test_any_mix_on_numpy_arrays(structure):
    backend = NumPyBackend()
    for rng in backend.generators(12, "cached numpy", structure):
        check_forward(backend, cached_case(rng, structure, backend), rng)


@pytest.mark.parametrize(
    ("options", "page_size"),
    [
        ({}, None),
        ({}, 3),
        ({"window": 4, "sinks": 0.5}, 2),
        ({"softcap": 1.5}, None),
        ({"alibi_slopes": 0.125, "lse_base": 2}, 1),
    ],
    ids=str,
)
def test_token_by_token_equals_one_causal_call(backend, options, page_size):
    rng = np.random.default_rng(0)
    length, prompt = (6, 4) if backend.interpreted else (120, 40)
    case = plain_case(rng, Structure(backend.widest), Sizes(2, 1, 2, length, length))
    q, k, v = (backend.tensor(x, x.dtype) for x in (case.q, case.k, case.v))
    cache, table = torch.full_like(k, torch.nan), None
    if page_size:
        table = rng.permutation(2 * length // page_size).reshape(2, -1)
        cache = paged(cache, table)
    caches = cache, cache.clone()

    steps = [
        backend.cached_attention(
            q[:, :, start:stop],
            *caches,
            start,
            k_new=k[:, :, start:stop],
            v_new=v[:, :, start:stop],
            block_table=table,
            return_lse=True,
            **options,
        )
        for start, stop in [(0, prompt), *((i, i + 1) for i in range(prompt, length))]
    ]
    results = [torch.cat(parts, dim=2).cpu() for parts in zip(*steps, strict=True)]
    check_results(case.with_options(causal=True, **options), results)


def test_an_append_may_be_longer_than_the_queries(backend):
    case = plain_case(np.random.default_rng(0), Structure(backend.widest), Sizes(1, 2, 1, 2, 9))
    q, k, v = (backend.tensor(x, x.dtype) for x in (case.q, case.k, case.v))
    caches, lens = (torch.zeros_like(k), torch.zeros_like(v)), backend.tensor([0], torch.int32)
    results = backend.cached_attention(q, *caches, lens, k_new=k, v_new=v, return_lse=True)
    check_results(case.with_options(causal=True), [x.cpu() for x in results])
    assert lens.tolist() == [0]


def test_sequences_may_share_pages(backend):
    case = plain_case(np.random.default_rng(0), Structure(backend.widest), Sizes(2, 1, 2, 1, 8))
    case = replace(case, k=case.k[:1], v=case.v[:1])
    k, v = (backend.tensor(paged(x, np.array([[1, 0]])), x.dtype) for x in (case.k, case.v))
    results = backend.cached_attention(
        backend.tensor(case.q, k.dtype), k, v, 8, block_table=[[1, 0], [1, 0]], return_lse=True
    )
    check_results(case, [x.cpu() for x in results])


@pytest.mark.parametrize("scales", ["tensor", "head", "token"])
@pytest.mark.parametrize(
    ("storage", "dtype", "layout", "page_size"),
    [(torch.int8, torch.float32, "bhsd", None), (FLOAT8, torch.bfloat16, "bshd", 8)],
    ids=["int8", "float8"],
)
def test_a_quantised_cache_is_filled_and_read(backend, storage, dtype, layout, page_size, scales):
    """A prompt and then one token are appended; each result is held to what the cache stores."""
    rng = np.random.default_rng(0)
    prompt, capacity = (20, 24) if backend.interpreted else (1100, 1104)
    case = plain_case(rng, Structure(dtype, 64, 64), Sizes(2, 2, 2, 20, capacity))
    table = rng.permutation(2 * capacity // page_size).reshape(2, -1) if page_size else None

    def laid_out(x):
        return x.transpose(1, 2) if layout == "bshd" else x

    def unused(shape, storage):
        x = torch.full(shape, torch.nan if storage.is_floating_point else -128)
        return backend.tensor(laid_out(x if table is None else paged(x, table)), storage)

    def by_sequence(x):
        x = laid_out(x.cpu().double())
        return x if table is None else x[table].transpose(1, 2).flatten(2, 3)

    caches = [unused(case.k.shape, storage) for _ in "kv"]
    k_scale, v_scale = {
        "tensor": [3 / LARGEST[storage], 2 / LARGEST[storage]],  # small enough to saturate
        "head": backend.tensor([[3, 5], [4, 2]]) / LARGEST[storage],
        "token": [unused(case.k.shape[:-1], torch.float32) for _ in "kv"],
    }[scales]

    for start, stop, queries in (0, prompt, 20), (prompt, prompt + 1, 1):
        q = case.q[:, :, :queries]
        new = [backend.tensor(laid_out(x[:, :, start:stop]), dtype) for x in (case.k, case.v)]
        results = backend.cached_attention(
            backend.tensor(laid_out(q), dtype),
            *caches,
            start,
            k_new=new[0],
            v_new=new[1],
            k_scale=k_scale,
            v_scale=v_scale,
            block_table=table,
            layout=layout,
            return_lse=True,
        )
        stored = []
        for x, cache, scale in zip((case.k, case.v), caches, (k_scale, v_scale), strict=True):
            x, codes = x[:, :, :stop].double(), by_sequence(cache)[:, :, :stop]
            if scales == "token":
                scale = by_sequence(scale)[:, :, :stop, None]
                assert_close(scale, x.abs().amax(-1, True) / LARGEST[storage], rtol=1e-6, atol=0)
            else:
                scale = torch.as_tensor(scale, dtype=torch.float64).cpu().reshape(-1, 1, 1)
            assert_nearest(codes, x / scale, storage)
            stored.append(codes * scale)
        check_results(Case(q, *stored, {"causal": True}), [laid_out(x.cpu()) for x in results])


def assert_nearest(codes, exact, storage):
    """No code lies closer than the stored one, but for float32's rounding of the quotient."""
    limit = LARGEST[storage]  # int8 may saturate at -127 or at -128
    codes, exact = codes.clamp(min=-limit), exact.clamp(-limit, limit)
    nearest = (exact.round() if storage == torch.int8 else exact.to(storage)).double()
    assert ((codes - exact).abs() <= (nearest - exact).abs() + 1e-6 * exact.abs()).all()


@pytest.mark.parametrize("storage", LARGEST, ids=str)
def test_every_code_of_a_quantised_cache_is_read_exactly(backend, storage):
    codes = torch.arange(-128, 128, dtype=torch.int8).view(storage)
    codes = codes.float().nan_to_num(0).to(storage).reshape(4, 1, 1, 64)
    v = backend.tensor(codes, storage)
    q = backend.tensor(torch.zeros(4, 1, 1, 64))
    out = backend.cached_attention(q, v, v, 1, k_scale=1.0, v_scale=0.5)
    assert_close(out.cpu(), codes.float() / 2, rtol=2e-7, atol=0)


@pytest.mark.parametrize("name", ["k_new", "v_new"])
@pytest.mark.parametrize("scales", ["tensor", "head", "token"])
@pytest.mark.parametrize("storage", LARGEST, ids=str)
def test_a_nan_does_not_vanish_into_a_quantised_cache(backend, storage, scales, name):
    caches = [backend.tensor(torch.zeros(2, 2, 4, 16), storage) for _ in "kv"]
    shape = {"tensor": (), "head": (2,), "token": (2, 2, 4)}[scales]
    q, *new = backend.tensor(torch.ones(3, 2, 2, 1, 16), torch.bfloat16)
    given = dict(zip(("k_new", "v_new"), new, strict=True))
    given |= {f"{x}_scale": backend.tensor(torch.ones(shape)) for x in "kv"}
    given[name][1, 0, 0, 5] = torch.nan
    if backend.name != "triton" and storage == torch.int8 and scales != "token":
        with pytest.raises(ValueError, match=f"{name} holds a NaN"):
            backend.cached_attention(q, *caches, 0, **given)
        assert not any(cache.any() for cache in caches)
    else:
        out = backend.cached_attention(q, *caches, 0, **given)
        assert out[1, 0].isnan().any()
        assert_close(out[0], q[0])
    given[name][1, 0, 0, 5] = 1.0
    assert_close(backend.cached_attention(q, *caches, 0, **given), q)


@pytest.mark.parametrize("k_range", [([1, 0], 3), (0, [3, 2])], ids=["left", "right"])
def test_padding_that_is_appended_to_an_int8_cache_may_hold_nan(backend, k_range):
    caches = [backend.tensor(torch.zeros(2, 4, 2, 16), torch.int8) for _ in "kv"]
    q, new = backend.tensor(torch.ones(2, 1, 2, 16)), backend.tensor(torch.ones(2, 3, 2, 16))
    new[(0, 0) if k_range[0] else (1, 2)] = torch.nan
    given = {"k_new": new, "v_new": new, "k_scale": 1.0, "v_scale": 1.0, "k_range": k_range}
    assert_close(backend.cached_attention(q, *caches, 0, layout="bshd", **given), q)


def test_a_nan_past_the_last_offset_of_a_pack_is_not_appended(backend):
    caches = [backend.tensor(torch.zeros(1, 1, 4, 16), torch.int8) for _ in "kv"]
    x = backend.tensor(torch.ones(2, 1, 16))
    x[1] = torch.nan
    given = {"k_new": x, "v_new": x, "k_scale": 1.0, "v_scale": 1.0, "cu_seqlens_q": [0, 1]}
    assert_close(backend.cached_attention(x, *caches, 0, **given), x.nan_to_num(0))


@pytest.mark.parametrize("swapped", [False, True])
def test_new_tokens_may_be_views_of_the_slots_that_they_overwrite(backend, swapped):
    caches = backend.tensor(normal(np.random.default_rng(0), 2, 1, 1, 8, 16))
    q, expected = backend.tensor(torch.ones(1, 1, 1, 16)), caches.clone()
    k_new, v_new = (caches[i, :, :, :4] for i in ((1, 0) if swapped else (0, 1)))
    wanted = backend.cached_attention(q, *expected, 2, k_new=k_new.clone(), v_new=v_new.clone())
    assert_close(backend.cached_attention(q, *caches, 2, k_new=k_new, v_new=v_new), wanted)
    assert torch.equal(caches, expected)


def test_a_token_of_zeros_survives_its_own_scale(backend):
    zeros = backend.tensor(torch.zeros(1, 1, 1, 64))
    caches = [backend.tensor(torch.ones(1, 1, 4, 64), torch.int8) for _ in "kv"]
    k_scale, v_scale = backend.tensor(torch.full((2, 1, 1, 4), torch.nan))
    out = backend.cached_attention(
        zeros + 1, *caches, 0, k_new=zeros, v_new=zeros, k_scale=k_scale, v_scale=v_scale
    )
    assert_close(out, zeros)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"block_table": [[0, 1], [2, 4]]}, "block_table"),
        ({"block_table": [[0, 1], [-1, 3]]}, "block_table"),
        ({"block_table": [[0, 1]]}, "block_table"),
        ({"cache_lens": [3, 8]}, "cache_lens"),
        ({"cache_lens": [3, 9], "k_new": None, "v_new": None}, "cache_lens"),
        ({"cache_lens": [3, -1]}, "cache_lens"),
        ({"cache_lens": [3, 3, 3]}, "cache_lens"),
        ({"v_new": None}, "v_new"),
        ({"window": 0}, "window"),
        ({"sinks": [1.0, 2.0, 3.0]}, "sinks"),
        ({"lse_base": -1}, "lse_base"),
    ],
    ids=str,
)
def test_bad_input_is_refused_and_leaves_the_cache_as_it_was(backend, change, named):
    """Two sequences with two pages of four each. The first sequence's append alone is legal."""
    before = normal(np.random.default_rng(0), 2, 4, 1, 4, 16, dtype=torch.float32)
    caches, new = backend.tensor(before), backend.tensor(torch.ones(2, 1, 1, 16))
    good = {"cache_lens": [3, 7], "block_table": [[0, 1], [2, 3]], "k_new": new, "v_new": new}
    with pytest.raises(ValueError, match=named):
        backend.cached_attention(new, *caches, **good | change)
    assert torch.equal(caches.cpu(), before)


def test_a_failed_finite_check_leaves_the_cache_as_it_was(backend):
    caches, new = (
        backend.tensor(torch.zeros(2, 1, 1, 4, 16)),
        backend.tensor(torch.ones(1, 1, 1, 16)),
    )
    with pytest.raises(ValueError, match="finite"):
        backend.cached_attention(new, *caches, 1, k_new=new, v_new=new / 0, check_finite=True)
    assert not caches.any()


def test_the_finite_check_passes_over_unused_slots(backend):
    cache = backend.tensor(torch.ones(1, 1, 4, 16))
    cache[:, :, 2:] = torch.nan
    out = backend.cached_attention(cache[:, :, :1], cache, cache, 2, check_finite=True)
    assert_close(out, torch.ones_like(out))


def test_a_read_only_cache_can_be_read_but_not_appended_to():
    k_cache, v_cache, new = np.ones((1, 1, 4, 16)), np.ones((1, 1, 4, 16)), np.zeros((1, 1, 1, 16))
    v_cache.flags.writeable = False
    assert_close(tilewise.cached_attention(new, k_cache, v_cache, 2), new + 1)
    with pytest.raises(ValueError, match="v_cache"):
        tilewise.cached_attention(new, k_cache, v_cache, 2, k_new=new, v_new=new)
    assert (k_cache == 1).all()
