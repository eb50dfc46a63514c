import copy
import pickle
import tracemalloc
import weakref

import numpy as np
import pytest
import torch

from tests.cache.model import TOKEN_BYTES, draw, make, run, with_prompt
from tilewise import CacheFullError, KVCache
from tilewise.cache.pool import Pool

PAGE_BYTES = 2 * 4 * TOKEN_BYTES  # in the cache that `make` gives


def test_sixteen_forks_hold_a_prompt_once():
    cache = with_prompt(402)
    page, prompt = 2 * 4 * TOKEN_BYTES, cache.bytes_used
    assert prompt == 101 * page
    for i in range(16):
        cache.fork("a", i)
    assert cache.bytes_used == prompt
    run(cache, dict.fromkeys(range(16), 1))
    assert cache.bytes_used == prompt + 16 * page  # each has copied the half-filled last page


def test_a_window_keeps_an_endless_sequence_within_a_small_cap():
    cache = with_prompt(1, window=6, max_bytes=2 * 12 * TOKEN_BYTES)
    for _ in range(100):
        run(cache, {"a": 1})
    assert cache.length("a") == 101


def test_pages_that_local_layers_release_serve_global_ones():
    cache = with_prompt(32, window=[1, None], max_bytes=64 * TOKEN_BYTES)
    for _ in range(7):
        run(cache, {"a": 4})
    assert cache.bytes_used == 60 * TOKEN_BYTES


def test_growth_doubles_and_reserve_spares_it():
    cache, sizes = with_prompt(4), set()
    for _ in range(63):
        run(cache, {"a": 4})
        sizes.add(cache.bytes_allocated // (8 * TOKEN_BYTES))
    assert sizes == {2, 4, 8, 16, 32, 64}
    cache.reserve(1000 * TOKEN_BYTES + 1)
    cache.reserve(0)
    run(cache, {"a": 244})
    assert cache.bytes_used == cache.bytes_allocated == 1000 * TOKEN_BYTES


@pytest.mark.parametrize("length", [1, 2])
@pytest.mark.parametrize("order", ["ab", "ba"])
def test_the_last_owner_of_a_forked_page_needs_no_copy(order, length):
    cache, control = with_prompt(2, max_bytes=2 * PAGE_BYTES), with_prompt(2)
    cache.fork("a", "b", length), control.fork("a", "b", length)
    counts = dict.fromkeys(order, 1)
    with pytest.raises(RuntimeError, match="undone"):  # which must have overwritten no token
        run(cache, counts, draw(2, seed=2), layers=1)
    for seed in (3, 4):
        out = run(cache, counts, draw(2, seed))[1]
        for i, name in enumerate(order):
            alone = run(control, {name: 1}, [x[i : i + 1] for x in draw(2, seed)])[1]
            torch.testing.assert_close(out[i : i + 1], alone)
    assert cache.bytes_used == 2 * PAGE_BYTES


def test_a_fork_that_sits_out_a_step_keeps_the_shared_page():
    cache = with_prompt(2, max_bytes=2 * PAGE_BYTES)
    cache.fork("a", "b"), cache.fork("a", "c")
    with pytest.raises(CacheFullError):
        run(cache, {"a": 1, "b": 1, "c": 0})


class Memory:
    """Stands between a pool and its allocator, to measure the peak and to run out at a limit."""

    def __init__(self, monkeypatch):
        self.live, self.peak, self.limit, self.calls_left = 0, 0, np.inf, np.inf
        allocate = Pool._allocate

        def counted(pool, shape, dtype):
            size = np.prod(shape, dtype=float) * dtype.itemsize
            self.calls_left -= 1
            if self.live + size > self.limit or self.calls_left < 0:
                raise torch.OutOfMemoryError
            x = allocate(pool, shape, dtype)
            self.add(size)
            weakref.finalize(x, self.add, -size)
            return x

        monkeypatch.setattr(Pool, "_allocate", counted)

    def add(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)


@pytest.fixture
def memory(monkeypatch):
    return Memory(monkeypatch)


def test_the_peak_stays_within_the_cap(memory):
    cache = with_prompt(1, max_bytes=33 * PAGE_BYTES)
    cache.reserve(8 * PAGE_BYTES)
    while cache.fits({"a": 12}):
        run(cache, {"a": 12})
    assert cache.length("a") == 121 and memory.peak == cache.bytes_allocated == 33 * PAGE_BYTES


@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
@pytest.mark.parametrize("max_bytes", [2**60, 2**100])
def test_a_cap_beyond_the_machine_only_limits(max_bytes, dtype):
    cache = make(max_bytes=max_bytes, dtype=dtype, device=None)
    cache.reserve(3 * PAGE_BYTES)
    assert cache.bytes_allocated == 3 * PAGE_BYTES


def test_a_step_runs_when_doubling_cannot_be_allocated(memory):
    cache, control = with_prompt(400), with_prompt(400)
    expected = run(control, {"a": 4})
    others = memory.live - cache.bytes_allocated
    memory.limit = others + 127 * PAGE_BYTES  # the 101 pages, and one of four arrays while it moves
    torch.testing.assert_close(run(cache, {"a": 4}), expected, rtol=0, atol=0)
    assert cache.bytes_allocated == memory.live - others < 127 * PAGE_BYTES


@pytest.mark.parametrize("calls", range(3))
def test_a_failed_allocation_loses_and_hides_nothing(memory, calls):
    cache = with_prompt(6)
    memory.calls_left = calls
    with pytest.raises(torch.OutOfMemoryError):
        run(cache, {"a": 194})
    assert cache.bytes_allocated == memory.live and cache.bytes_used == 2 * PAGE_BYTES
    memory.calls_left = np.inf
    control = with_prompt(6)
    for count in (1, 9, 300):
        torch.testing.assert_close(*(run(c, {"a": count}) for c in (cache, control)))


def test_one_long_sequence_does_not_widen_the_cost_of_short_ones():
    cache = KVCache(layers=1, kv_heads=1, head_size=1, dtype="float32", page_size=1)
    for name in range(2000):
        cache.add(name)
    with cache.step({0: 5000}) as step:
        step.attend(0, *np.ones((3, 5000, 1, 1), np.float32), window=1)
    tracemalloc.start()
    with cache.step(dict.fromkeys(range(2000), 1)) as step:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        values = np.arange(2000, dtype=np.float32).reshape(-1, 1, 1)
        assert (step.attend(0, 0 * values, values, values)[1:] == values[1:]).all()
    assert peak < 2**21  # where a full table has 80 MB


COPIES = [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_a_copy_goes_its_own_way_and_keeps_the_sharing(duplicate, dtype):
    cache = with_prompt(14, window=[None, 5], rollback=2, dtype=dtype)
    cache.add("empty"), cache.fork("a", "b", 13)
    with cache.step({"a": 7}) as step:  # a copy leaves out a step that is still open
        step.attend(0, *draw(7, seed=5))
        twin = duplicate(cache)
        step.attend(1, *draw(7, seed=5))
    control = with_prompt(14, window=[None, 5], rollback=2, dtype=dtype)
    control.add("empty"), control.fork("a", "b", 13)
    assert twin.bytes_allocated == twin.bytes_used == control.bytes_used
    counts = {"a": 1, "empty": 2, "b": 6}
    torch.testing.assert_close(run(twin, counts), run(control, counts), rtol=0, atol=0)
    assert (cache.length("a"), twin.length("a")) == (21, 15)


@pytest.mark.parametrize("dtype", [np.float32, torch.float32])
def test_a_pickle_holds_only_live_tokens(dtype):
    def write(counts, value, layers=2):
        x = np.full((sum(counts.values()), 2, 16), value, np.float32)
        run(cache, counts, [x if dtype is np.float32 else torch.from_numpy(x)] * 3, layers)

    live, secret = np.float32(1.25), np.float32(12345.678)
    cache = make(dtype=dtype, device=None)
    cache.reserve(1000 * PAGE_BYTES)
    for name in ("freed", "truncated", "undone", "source"):
        cache.add(name)
    write({"freed": 40}, secret)
    cache.free("freed")
    write({"truncated": 1, "undone": 1, "source": 1}, live)  # on the pages that were freed
    write({"truncated": 2, "source": 2}, secret)
    cache.truncate("truncated", 1), cache.fork("source", "fork", 1), cache.free("source")
    with pytest.raises(RuntimeError, match="undone"):
        write({"undone": 2}, secret, layers=1)
    data = pickle.dumps(cache, protocol=5)
    assert live.tobytes() in data and secret.tobytes() not in data and len(data) < 6 * PAGE_BYTES
