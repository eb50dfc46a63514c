"""`KVCache` against plain lists of arrays."""

import contextlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tilewise
from tests.behaviour.backend import DEPTH

GPU = ["cuda"] if torch.cuda.is_available() else []
SIZE = 16
WINDOWS = [[None], [None, None], [1], [3, 3], [4, None], [2, None, 2, 2, 7], [5, None, 5, None]]
has_sequences = precondition(lambda machine: machine.stored)


class Interrupted(Exception):
    pass


class Machine(RuleBasedStateMachine):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.rng = kind, np.random.default_rng(0)
        self.stored = {}  # name -> a (layers, 2, heads, SIZE) array for each token
        self.longest = {}  # name -> the length that it or its source has reached

    @initialize(
        windows=st.sampled_from(WINDOWS),
        page_size=st.sampled_from([3, 8, 2, 1]),
        rollback=st.sampled_from([0, 3]),
        cap=st.sampled_from([None, 40]),
        keep_first=st.sampled_from([0, 0, 2, 3]),
        latent=st.sampled_from([False, False, True]),
    )
    def start(self, windows, page_size, rollback, cap, keep_first, latent):
        self.keep_first, self.latent = keep_first, latent
        self.windows, self.page_size, self.rollback = windows, page_size, rollback
        self.token_bytes = (1 if latent else 2) * 2 * SIZE * 4
        self.max_bytes = cap and cap * len(windows) * self.token_bytes
        self.cache = self.make(page_size=page_size, max_bytes=self.max_bytes)
        self.add(0)
        self.step({0: 7})

    def make(self, **settings):
        return tilewise.KVCache(
            layers=len(self.windows),
            kv_heads=2,
            head_size=SIZE,
            dtype=np.float32 if self.kind == "numpy" else torch.float32,
            device=None if self.kind == "numpy" else self.kind,
            window=self.windows,
            latent=self.latent,
            keep_first=self.keep_first,
            rollback=self.rollback,
            **settings,
        )

    @rule(name=st.integers(0, 4))
    def add(self, name):
        with self.refused_if(name in self.stored, ValueError):
            self.cache.add(name)
            self.stored[name], self.longest[name] = [], 0

    @rule(name=st.integers(0, 9))
    def free(self, name):
        with self.refused_if(name not in self.stored, ValueError):
            self.cache.free(name)
            del self.stored[name]

    @has_sequences
    @rule(
        data=st.data(),
        back=st.sampled_from([0, 0, 1, 2, 3, 4, 9, 99]),
        fork=st.sampled_from([True, False]),
    )
    def fork_or_truncate(self, data, back, fork):
        source = data.draw(st.sampled_from(sorted(self.stored)))
        name = min(set(range(99)) - set(self.stored)) if fork else source
        length = max(len(self.stored[source]) - back, 0)
        promised = self.longest[source] - self.rollback
        narrowest = min(window or np.inf for window in self.windows)
        lost = self.keep_first < length < promised and promised >= narrowest + self.keep_first
        with self.refused_if(lost, ValueError):
            if fork:
                self.cache.fork(source, name, length)
            else:
                self.cache.truncate(name, length)
            self.stored[name] = self.stored[source][:length]
            self.longest[name] = self.longest[source] if length > self.keep_first else 0

    @has_sequences
    @rule(data=st.data())
    def step_some(self, data):
        self.step(self.draw_counts(data))

    @has_sequences
    @rule()
    def decode_each_in_turn(self):
        """Shows at once what one sequence has written over another's tokens."""
        for name in self.stored:
            self.step({name: 1})
        self.step(dict.fromkeys(self.stored, 1))

    @has_sequences
    @rule(data=st.data())
    def step_with_trees(self, data):
        counts = self.draw_counts(data)
        names = data.draw(st.sets(st.sampled_from(sorted(counts)), min_size=1))
        parents = {name: self.rng.integers(-1, range(counts[name])) for name in sorted(names)}
        self.step(counts, parents, {name: self.rng.integers(-1, counts[name]) for name in parents})

    def step(self, counts, parents=None, accepted=None):
        with self.refused_if(not self.cache.fits(counts), tilewise.CacheFullError):
            with self.cache.step(counts, parents=parents) as step:
                paths = self.attend(step, counts, range(len(self.windows)), parents or {})
                for name, node in (accepted or {}).items():
                    if node >= 0:
                        step.accept(name, node)
            for name, count in counts.items():
                self.stored[name] = paths[name][(accepted or {}).get(name, count - 1)]
                self.longest[name] = max(self.longest[name], len(self.stored[name]))

    @has_sequences
    @rule(data=st.data(), layers=st.integers(0, 5))
    def fail_within_a_step(self, data, layers):
        counts = self.draw_counts(data)
        error = Interrupted if self.cache.fits(counts) else tilewise.CacheFullError
        with self.refused_if(True, error), self.cache.step(counts) as step:
            self.attend(step, counts, range(len(self.windows))[:layers], {})
            raise Interrupted

    @has_sequences
    @rule(data=st.data())
    def export_and_load(self, data):
        """By way of a cache with another page size."""
        source = data.draw(st.sampled_from(sorted(self.stored)))
        name = min(set(range(99)) - set(self.stored))
        other = self.make(page_size=5)
        other.load(name, self.cache.export(source))
        before = self.tables()
        try:
            self.cache.load(name, other.export(name))
        except tilewise.CacheFullError:
            assert self.max_bytes and self.tables() == before
        else:
            self.stored[name], self.longest[name] = self.stored[source], self.longest[source]

    @rule()
    def go_on_with_a_pickle(self):
        self.cache = pickle.loads(pickle.dumps(self.cache))

    @invariant()
    def lengths_agree(self):
        lengths = {name: self.cache.length(name) for name in self.cache.sequences}
        assert lengths == {name: len(tokens) for name, tokens in self.stored.items()}

    @invariant()
    def every_page_is_held_or_free(self):
        manager = self.cache._manager
        held = np.frombuffer(b"".join(tables for *_, tables in self.tables().values()), np.int64)
        references = manager._recover()
        counts = np.bincount(held, minlength=len(references.holders))
        assert counts.tolist() == references.holders.tolist()
        assert references.any_shared == (counts > 1).any()
        assert sorted(references._free) == np.flatnonzero(counts == 0).tolist()
        for x in manager.pool._arrays():  # so that reading a free page shows
            x[references._free] = x[len(counts) :] = np.nan

    @invariant()
    def memory_follows_the_windows_and_the_cap(self):
        tokens = sum(
            min(len(stored), (window or np.inf) - 1 + self.rollback + self.keep_first)
            + (3 if self.keep_first else 2) * (self.page_size - 1)
            for stored in self.stored.values()
            for window in self.windows
        )
        assert self.cache.bytes_used <= tokens * self.token_bytes
        assert self.cache.bytes_used <= self.cache.bytes_allocated <= (self.max_bytes or np.inf)

    def teardown(self):
        for name in self.stored:
            self.cache.free(name)
        assert not self.stored or self.cache.bytes_used == 0

    def draw_counts(self, data):
        names, counts = st.sampled_from(sorted(self.stored)), st.sampled_from([1, 1, 0, 2, 5, 17])
        return data.draw(st.dictionaries(names, counts, min_size=1))

    def attend(self, step, counts, layers, parents):
        """Checks each layer's result. Returns, by name and node, the sequence that ends there."""
        total, depth = sum(counts.values()), len(self.windows)
        q = self.rng.standard_normal((total, 4, SIZE), np.float32)
        new = self.rng.standard_normal((total, depth, 2, 2, SIZE), np.float32)
        if self.latent:
            new[:, :, 1] = new[:, :, 0]
        paths = {name: {-1: self.stored[name]} for name in counts}
        for name, count in counts.items():
            for node, parent in enumerate(parents.get(name, range(-1, count - 1))):
                paths[name][node] = [*paths[name][parent], new[step.rows[name]][node]]
        seen = [paths[name][node] for name in counts for node in range(counts[name])]
        assert step.positions.tolist() == [len(tokens) - 1 for tokens in seen]
        for layer in layers:
            arrays = (q, new[:, layer, 0], new[:, layer, 1])[: 2 if self.latent else 3]
            if self.kind != "numpy":
                arrays = [torch.from_numpy(x).to(self.kind) for x in arrays]
            lists, listed = self.draw_lists(seen, trees=bool(parents))
            out = step.attend(layer, *arrays, alibi_slopes=0.25, **lists)
            out = torch.as_tensor(out).cpu().numpy()
            expected = [self.formula(*x, layer) for x in zip(q, seen, listed, strict=True)]
            np.testing.assert_allclose(out, np.reshape(expected, out.shape), atol=2e-5)
        return paths

    def draw_lists(self, seen, trees):
        """Perhaps `key_indices`, some past the end; and for each token, what its heads list."""
        if trees or self.latent or self.rng.random() < 0.7:  # a latent cache has the same tables
            return {}, [True] * len(seen)
        block, heads = int(self.rng.choice([1, 2, 3, 8, 50])), self.rng.choice([1, 2, 4])
        ends = np.array([len(tokens) // block + 3 for tokens in seen], int)[:, None, None]
        entries = ends - self.rng.geometric(0.2, (len(seen), heads, 6))
        entries[..., 0] = self.rng.choice([0, 2**40])
        listed = [
            (np.arange(len(tokens))[:, None] // block == own[:, None]).any(2).repeat(4 // heads, 0)
            for tokens, own in zip(seen, entries, strict=True)
        ]
        return {"key_indices": entries, "key_block": block}, listed

    def formula(self, q, tokens, listed, layer):
        """The last token's result."""
        k, v = np.array(tokens, np.float64)[:, layer].repeat(2, 2).swapaxes(0, 1)
        t = np.arange(len(tokens))
        visible = listed & ((t < self.keep_first) | (t[::-1] < (self.windows[layer] or np.inf)))
        weights = np.exp(np.einsum("hd,thd->ht", q, k) / SIZE**0.5 - 0.25 * t[::-1]) * visible
        return np.einsum("ht,thd->hd", weights / weights.sum(1, keepdims=True).clip(1e-300), v)

    @contextlib.contextmanager
    def refused_if(self, condition, error):
        before = self.tables()
        with pytest.raises(error) if condition else contextlib.nullcontext():
            yield
        assert not condition or self.tables() == before

    def tables(self):
        return {name: self.cache._manager.record(name) for name in self.cache.sequences}


@pytest.mark.parametrize("kind", ["numpy", "cpu", *GPU])
def test_any_history_matches_plain_lists_and_leaks_no_page(kind):
    examples = (40 if kind == "numpy" else 12) * DEPTH
    run_state_machine_as_test(
        lambda: Machine(kind),
        settings=settings(
            max_examples=examples,
            stateful_step_count=40,
            deadline=None,
            derandomize=True,
            database=None,
        ),
    )
