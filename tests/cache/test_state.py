import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.cache.model import TOKEN_BYTES, draw, make, run, with_prompt
from tilewise import CacheFullError, KVCache

numpy_files = pytest.importorskip("safetensors.numpy")
torch_files = pytest.importorskip("safetensors.torch")
SAMPLE = Path(__file__).with_name("sequence_v1.safetensors")
WINDOWED = {"window": [None, 5], "rollback": 2}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "float8_e4m3fn"])
def test_a_saved_sequence_goes_on_in_another_cache(dtype):
    settings = WINDOWED | {"dtype": getattr(torch, dtype), "value_size": 8}
    source, target = make(**settings), make(**settings, page_size=3)
    source.add("a")

    def arrays(count):
        q, k, v = draw(count, count, torch.bfloat16 if dtype == "bfloat16" else torch.float32)
        return q, k, v[..., :8]

    run(source, {"a": 14}, arrays(14))
    state = source.export("a")
    assert all(x.is_cpu and x.is_contiguous() for x in state.values())
    target.load("b", torch_files.load(torch_files.save(state)))
    assert torch_files.save(target.export("b")) == torch_files.save(state)
    source.truncate("a", 12), target.truncate("b", 12)
    torch.testing.assert_close(run(target, {"b": 3}, arrays(3)), run(source, {"a": 3}, arrays(3)))
    with pytest.raises(ValueError, match="at least 13"):
        target.truncate("b", 12)


def test_a_state_holds_its_own_tokens_and_shares_no_memory():
    cache, (_, k, v) = with_prompt(14, **WINDOWED), draw(14)
    cache.fork("a", "b", 13)
    state = cache.export("b")
    assert int(state["length"]) == 13
    assert state["layers.0.k"].equal(k[:13].cpu()) and state["layers.1.v"].equal(v[8:13].cpu())
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in state.values())
    cache.load("c", state)
    for x in state.values():
        x.zero_()
    torch.testing.assert_close(run(cache, {"c": 1}), run(cache, {"b": 1}))


def test_a_loaded_page_keeps_nothing_of_its_last_owner():
    state, cache = with_prompt(14, **WINDOWED).export("a"), make(**WINDOWED, page_size=16)
    cache.add("old")
    run(cache, {"old": 16}, [torch.full_like(x, 77) for x in draw(16)])
    cache.free("old")
    cache.load("new", state)
    assert np.float32(77).tobytes() not in pickle.dumps(cache, protocol=5)


@pytest.mark.parametrize("form", ["numpy", "read-only", "strided", "big-endian"])
def test_a_state_may_come_in_another_form(form):
    cache = with_prompt(6)
    state = {key: x.numpy() for key, x in cache.export("a").items()}
    for key, x in state.items():
        if form == "read-only":
            x.flags.writeable = False
        elif form != "numpy":
            state[key] = (
                np.array(x, order="F") if form == "strided" else x.astype(x.dtype.newbyteorder())
            )
    cache.load("b", state)
    torch.testing.assert_close(run(cache, {"b": 1}), run(cache, {"a": 1}))


def test_an_empty_sequence_can_be_saved():
    cache = make()
    cache.add("a")
    cache.load("b", cache.export("a"))
    assert (cache.length("b"), cache.bytes_used) == (0, 0)


def sample_cache():
    return KVCache(layers=2, kv_heads=1, head_size=2, dtype="float32", window=[None, 3])


def test_the_sample_of_version_1_still_loads_and_is_still_written():
    """It has 5 tokens. In layer N, token t has zero keys and the values t + 10 N."""
    cache = sample_cache()
    cache.load("a", numpy_files.load_file(SAMPLE))
    assert numpy_files.save(cache.export("a")) == SAMPLE.read_bytes()
    zero = np.zeros((1, 1, 2), np.float32)
    with cache.step({"a": 1}) as step:
        outs = [step.attend(layer, zero, zero, zero + 5 + 10 * layer) for layer in range(2)]
    np.testing.assert_allclose(np.ravel(outs), [2.5, 2.5, 14, 14], rtol=1e-6)


def changed(key, change):
    return lambda state: state | {key: change(state[key])}


@pytest.mark.parametrize(
    ("error", "message", "damage"),
    [
        (TypeError, "must be a dict", list),
        (TypeError, "array of numbers", changed("layers.0.k", lambda x: None)),
        (ValueError, "no entry 'version'", lambda state: {}),
        (ValueError, "no entry 'layers.1.v'", lambda s: {k: s[k] for k in s if k != "layers.1.v"}),
        (ValueError, "an entry 'extra'", lambda state: state | {"extra": state["length"]}),
        (ValueError, "version 2", changed("version", lambda x: x + 1)),
        (ValueError, "one number", changed("length", lambda x: x.repeat(2))),
        (ValueError, "must hold int64", changed("length", lambda x: x.float())),
        (ValueError, "length is -14", changed("length", lambda x: -x)),
        (ValueError, "must have shape", changed("length", lambda x: x + 2**58)),
        (ValueError, "must have shape", changed("floor", lambda x: x - 1)),
        (ValueError, "must have shape", changed("layers.1.k", lambda x: x[1:])),
        (ValueError, "checksum", changed("layers.1.k", lambda x: x.flip(0))),
        (ValueError, "checksum", lambda state: state | {"layers.0.k": state["layers.0.v"]}),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(error, message, damage):
    cache = with_prompt(14, **WINDOWED)
    before = repr(cache)
    with pytest.raises(error, match=message):
        cache.load("b", damage(cache.export("a")))
    assert repr(cache) == before


@pytest.mark.parametrize(
    ("error", "message", "settings"),
    [
        (ValueError, "layers=2, but this cache has layers=3", {"layers": 3, "window": 5}),
        (ValueError, r"window=\[None, 5\], but .* window=\[None, 6\]", {"window": [None, 6]}),
        (ValueError, r"shape \(14, 1, 16\)", {"kv_heads": 1}),
        (ValueError, r"shape \(14, 2, 8\)", {"value_size": 8}),
        (ValueError, "must hold float16 for this cache, got float32", {"dtype": torch.float16}),
        (ValueError, "latent=False, but this cache has latent=True", {"latent": True}),
        (CacheFullError, "max_bytes", {"max_bytes": 20 * TOKEN_BYTES}),
    ],
)
def test_a_state_that_does_not_fit_is_refused(error, message, settings):
    cache = make(**WINDOWED | settings)
    with pytest.raises(error, match=message):
        cache.load("b", with_prompt(14, **WINDOWED).export("a"))
    assert not cache.sequences and cache.bytes_allocated == 0


def test_the_names_are_checked():
    cache = with_prompt(3)
    with pytest.raises(ValueError, match="no sequence 'b'"):
        cache.export("b")
    with pytest.raises(ValueError, match="already has"):
        cache.load("a", cache.export("a"))
