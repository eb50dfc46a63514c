"""`InPlaceCache` holds what `DynamicCache` would, without moving it."""

import copy
import inspect
import pickle
import random

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin

from tests.spy import DEVICES
from tests.transformers.models import assert_same, generate, inputs, pair
from tilewise.transformers import InPlaceCache

_PARAMETERS = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
KEYWORD = "cache" if "cache" in _PARAMETERS else "past_key_values"  # it was renamed


@pytest.fixture
def config():
    """A sliding layer and a full one."""
    return pair("gemma3_text")[0].config


@pytest.fixture
def little_room(monkeypatch):
    monkeypatch.setattr("tilewise.transformers.cache.MIN_ROOM", 3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str
)
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deepseek_v3"])
def test_generate_gives_eagers_tokens_and_logits(name, options, device, little_room):
    ours, eager = pair(name, device)
    given = inputs(name, "left", device)
    if "prompt_lookup_num_tokens" in options:  # one sequence, in which every token has a successor
        given = {"input_ids": torch.arange(1, 64, device=device)[None]}
    cache = InPlaceCache(config=ours.config)
    got = generate(ours, given, **options, **{KEYWORD: cache})
    assert cache.get_seq_length() == got[0].shape[1] - 1
    assert_same(got, generate(eager, given, **options))


def test_it_serves_as_the_decoders_half_of_an_encoder_decoder_cache():
    (ours, eager), given = pair("t5"), inputs("t5", "right")
    cache = EncoderDecoderCache(InPlaceCache(), DynamicCache())
    assert_same(generate(ours, given, **{KEYWORD: cache}), generate(eager, given))


@torch.no_grad()
@pytest.mark.parametrize("layer", [0, 1], ids=["sliding", "full"])
def test_an_append_leaves_the_stored_tokens_where_they_are(config, layer):
    cache, token = InPlaceCache(config=config), torch.randn(2, 2, 1, 16)
    seen = [x for _ in range(200) for x in cache.update(token, token, layer)]
    assert len({x.untyped_storage().data_ptr() for x in seen}) == 2


@torch.no_grad()
def test_a_sliding_layer_stays_small(config, little_room):
    cache = InPlaceCache(config=config)
    cache.update(*torch.randn(2, 1, 1, 100, 16), 0)
    for _ in range(100):
        keys, _ = cache.update(*torch.randn(2, 1, 1, 1, 16), 0)
        assert keys.untyped_storage().nbytes() <= 2 * keys.nbytes


@torch.no_grad()
def test_a_branch_overwrites_no_token_of_another():
    cache, x = InPlaceCache(), torch.ones(1, 1, 1, 4)
    cache.update(x, x, 0)
    shallow = copy.copy(cache.layers[0])
    first, _ = cache.update(2 * x, x, 0)
    cache.crop(-1)
    branches = first, cache.update(3 * x, x, 0)[0], shallow.update(4 * x, x)[0]
    assert [keys[0, 0, :, 0].tolist() for keys in branches] == [[1, 2], [1, 3], [1, 4]]


@pytest.mark.parametrize("seed", range(5))
def test_any_run_of_operations_matches_dynamic_cache(config, seed, little_room):
    draw, batch = random.Random(seed), 2
    caches = [InPlaceCache(config=config), DynamicCache(config=config)]
    for cache in caches:
        cache.activate_past_recording()
    for _ in range(60):
        added = draw.randint(1, 4)
        new = torch.randn(batch, 2, added, 16), torch.randn(batch, 2, added, 8)
        with draw.choice([torch.no_grad, torch.no_grad, torch.inference_mode, torch.enable_grad])():
            for layer in (0, 1):
                visible, _ = caches[1].get_mask_sizes(added, layer)
                both = [[x[:, :, -visible:] for x in cache.update(*new, layer)] for cache in caches]
                assert_close(*both, rtol=0, atol=0)
        action, dropped = draw.randrange(8), draw.randrange(added)
        for cache in caches:
            if action == 0:
                cache.reorder_cache(torch.arange(batch).flip(0))
            elif action == 1:
                cache.batch_repeat_interleave(2)
                cache.batch_select_indices(torch.arange(1, batch + 1))
            elif action < 5:
                cache.crop(-dropped)
        if action == 5:
            caches = copy.deepcopy(caches)
        assert caches[0].get_seq_length() == caches[1].get_seq_length()


@torch.no_grad()
def test_narrower_tokens_do_not_round_the_stored_ones():
    cache, x = InPlaceCache(), torch.randn(1, 1, 3, 4)
    cache.update(x, x, 0)
    keys, _ = cache.update(x.bfloat16(), x.bfloat16(), 0)
    assert_close(keys, torch.cat([x, x.bfloat16()], 2), rtol=0, atol=0)


def test_gradients_flow_through_earlier_steps():
    cache, x = InPlaceCache(), torch.ones(1, 1, 1, 4, requires_grad=True)
    loss = sum(cache.update(x, x, 0)[0].square().sum() for _ in range(2))
    assert_close(torch.autograd.grad(loss, x)[0], torch.full_like(x, 6))


@torch.no_grad()
def test_tokens_of_another_batch_are_refused_and_nothing_is_lost():
    cache, x = InPlaceCache(), torch.randn(2, 1, 3, 4)
    cache.update(x, x, 0)
    with pytest.raises(ValueError, match="cannot append"):
        cache.update(x[:1], x[:1], 0)
    assert torch.equal(cache.layers[0].keys, x)


@torch.no_grad()
@pytest.mark.parametrize("layer", [0, 1], ids=["sliding", "full"])
def test_a_pickle_holds_the_tokens_and_not_the_unwritten_room(config, layer):
    cache, tokens = InPlaceCache(config=config), torch.randn(2, 2, 3, 16)
    cache.update(tokens, tokens, layer)
    loaded = pickle.loads(pickle.dumps(cache))
    for x in loaded.layers[layer].keys, loaded.layers[layer].values:
        assert x.untyped_storage().nbytes() == tokens.nbytes
    assert_close(loaded.update(tokens, tokens, layer), cache.update(tokens, tokens, layer))
