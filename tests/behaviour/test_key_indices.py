"""`key_indices` and `key_block`, against oracles that turn the lists into a mask."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.behaviour.accuracy import check_forward, check_gradients
from tests.behaviour.backend import DEPTH, Backend
from tests.behaviour.draw import (
    FEATURES,
    Sizes,
    Structure,
    cached_case,
    dense_case,
    normal,
    plain_case,
    with_lists,
)
from tests.behaviour.draw_rules import random_rules
from tests.behaviour.test_rules import attend, check_training, positioned
from tilewise.reference import dense

PLAIN = Structure(torch.bfloat16, 40, 24)
FEATURED = Structure(torch.float64, 19, 7, FEATURES)


@pytest.fixture(autouse=True)
def few_layouts(monkeypatch):
    """Each order of the axes may compile more kernels, so a quick run strides only the lists."""

    def place(backend, x, rng, strided=Backend.place):
        plain = x.is_floating_point() or x.dtype == torch.bool
        if not plain:
            return strided(backend, x, rng)
        return x.to(backend.device).clone(memory_format=torch.contiguous_format)

    if DEPTH == 1:
        monkeypatch.setattr(Backend, "place", place)


def few_queries(draw, rng, structure, backend):
    """Each list is a program of its own, which takes the interpreter many milliseconds."""
    while True:
        case = draw(rng, structure, backend)
        rows, keys = max(len(case.q), len(case.k)) * case.q[0, :, :, 0].numel(), case.k.shape[2]
        if rows * (keys + 50) <= (3000 if backend.interpreted else 200_000):
            return with_lists(case, rng)


@pytest.mark.parametrize("structure", [PLAIN, FEATURED], ids=str)
def test_any_lists_with_any_options_train(backend, structure):
    for rng in backend.generators(5, "lists", structure):
        case = few_queries(dense_case, rng, structure, backend)
        check_forward(backend, case, rng)
        check_gradients(backend, case, rng)


def test_any_lists_over_any_cache(backend):
    for rng in backend.generators(12, "cached lists"):
        check_forward(backend, few_queries(cached_case, rng, PLAIN, backend), rng)


@pytest.mark.parametrize("shape", [(1,), (1, 1), (3, 1), (1, 2, 1)], ids=str)
def test_packed_queries_may_share_a_list(backend, shape):
    rng = np.random.default_rng(0)
    q, v = backend.tensor(normal(rng, 3, 4, 16)), backend.tensor(normal(rng, 2, 2, 9, 16))
    lists = {"cu_seqlens_q": [0, 2, 3], "key_indices": np.full(shape, 5)}
    out = backend.cached_attention(q, v, v, 9, **lists)
    assert_close(out, v[[0, 0, 1], :, 5].repeat_interleave(2, 1))


def test_rules_see_the_positions_of_listed_keys(backend):
    rules = random_rules(np.random.default_rng(1))
    for rng in backend.generators(3, "ruled lists"):
        case = positioned(few_queries(dense_case, rng, Structure(torch.float64), backend))
        check_training(backend, case, rules.bind, rules.learned, rng)


def test_more_heads_share_a_list_than_fit_in_a_tile(backend):
    rng = np.random.default_rng(0)
    case = plain_case(rng, PLAIN, Sizes(1, 1, 70, 2, 300))
    entries = rng.integers(-1, 100, (2, 5 if backend.interpreted else 50))
    case = case.with_options(key_indices=torch.from_numpy(entries))
    check_gradients(backend, case.with_options(key_block=3, causal=True), rng)


def test_a_long_list_is_split_and_its_order_and_repeats_change_no_bit(backend):
    rng = np.random.default_rng(0)
    keys = 1200 if backend.interpreted else 9000
    case = plain_case(rng, PLAIN, Sizes(1, 1, 2, 1, keys))
    entries = torch.from_numpy(rng.integers(keys, size=keys // 2))
    check_forward(backend, case.with_options(key_indices=entries), rng)
    expected = attend(backend, case, key_indices=entries)
    assert attend(backend, case, key_indices=entries.flip(0)).equal(expected)
    assert attend(backend, case, key_indices=entries.sort().values.tolist()).equal(expected)


@pytest.mark.parametrize("scales", [(2,), (6, 2, 5)], ids=["per head", "per token"])
def test_a_quantised_paged_cache(backend, scales):
    rng = np.random.default_rng(0)
    q, codes = normal(rng, 1, 4, 3, 16), torch.from_numpy(rng.integers(-127, 128, (6, 2, 5, 16)))
    scale, table = normal(rng, *scales).abs().float() / 100, [3, 5, 0, 1]
    lists = {"key_indices": rng.integers(-1, 10, (2, 3, 4)), "key_block": 2}
    cache, on_device = backend.tensor(codes, torch.int8), backend.tensor(scale)
    out = backend.cached_attention(
        *(backend.tensor(q), cache, cache, 17),
        **{"block_table": [table], "k_scale": on_device, "v_scale": on_device, **lists},
    )
    stored = codes * (scale[..., None] if scale.ndim == 3 else scale[:, None, None])
    k = stored[table].transpose(0, 1).flatten(1, 2)
    expected, _ = dense(q.float(), k, k, causal=True, q_offset=14, k_range=(0, 17), **lists)
    assert_close(out.cpu().double(), torch.from_numpy(expected), atol=1e-5, rtol=0)


def test_work_and_memory_do_not_follow_the_length(backend):
    """A dense mask over these keys would not fit in memory."""
    rng = np.random.default_rng(0)
    case = plain_case(rng, PLAIN, Sizes(1, 1, 4, 2 if backend.interpreted else 4096, 1))
    k, v = (x.to(backend.device).expand(-1, -1, 2**30, -1) for x in (case.k, case.v))
    entries = [0, 2**29, 2**30 - 2**13]
    out = backend.cached_attention(case.q.to(backend.device), k, v, 2**30, key_indices=entries)
    assert_close(out.cpu(), case.v.expand_as(out))


@pytest.mark.parametrize("block", [1, 4])
def test_an_entry_past_the_keys_is_an_error_and_appends_nothing(backend, block):
    case = plain_case(np.random.default_rng(0), PLAIN, Sizes(1, 1, 1, 2, 10))
    lists = {"key_indices": torch.tensor([[0, 1], [-(-10 // block), 0]]), "key_block": block}
    if backend.name == "triton":  # which cannot raise
        assert attend(backend, case, **lists).isnan().all(-1).flatten().tolist() == [False, True]
        return
    with pytest.raises(ValueError, match=r"key_indices holds \d+.* k has 10 rows"):
        attend(backend, case, **lists)
    k, v, new = (
        case.k.clone(),
        case.v.clone(),
        {"k_new": case.k[:, :, 8:], "v_new": case.v[:, :, 8:]},
    )
    with pytest.raises(ValueError, match="the cache has room for 10 keys"):
        backend.cached_attention(case.q, k, v, 0, **new, **lists)
    assert k.equal(case.k)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "key_block=2 needs key_indices", {"key_block": 2}),
        (ValueError, "key_block must be from 1", {"key_indices": [0], "key_block": 0}),
        (TypeError, "key_block must be an int", {"key_indices": [0], "key_block": 2.0}),
        (TypeError, "key_indices must hold integers", {"key_indices": torch.zeros(3)}),
        (ValueError, r"broadcast to \(1, H, 5, n\)", {"key_indices": torch.zeros(4, 1).int()}),
        (ValueError, "where H is 1, the 2 heads", {"key_indices": torch.zeros(3, 5, 1).int()}),
    ],
)
def test_bad_arguments_are_named(backend, error, message, options):
    case = plain_case(np.random.default_rng(0), PLAIN, Sizes(1, 2, 3, 5, 9))
    with pytest.raises(error, match=message):
        attend(backend, case, **options)


def test_lists_count_rows_whatever_the_layout_and_the_offsets(backend):
    rng = np.random.default_rng(0)
    case = plain_case(rng, PLAIN, Sizes(1, 2, 1, 3, 9))
    case = case.with_options(key_indices=torch.tensor([7]), q_offset=100, k_offset=50, causal=True)
    out, _ = replace(case, layout="bshd").run(backend, rng)
    assert_close(out, case.v[:, :, 7:8].expand_as(out))
