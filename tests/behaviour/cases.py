"""One attention problem, and the ways to hand it to the public functions.

Every case is a padded batch with ranges, which the oracles understand. Its `run` method packs or
pages that batch, so one set of checks serves all three functions.
"""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from tests.behaviour.backend import as_torch
from tests.behaviour.unfused import visible

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks", "alibi_slopes")


@dataclass(frozen=True, repr=False)
class Case:
    """A call of `attention`. Tensors are on the CPU, in the layout `bhsd`, with one batch axis."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    options: dict = field(default_factory=dict)
    layout: str = "bhsd"

    def __repr__(self):
        def brief(x):
            return f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else repr(x)

        own = {name: x for name, x in vars(self).items() if name != "options"}
        parts = (f"{name}={brief(x)}" for name, x in (own | self.options).items())
        return f"{type(self).__name__}({', '.join(parts)})"

    @property
    def arguments(self):
        return {"q": self.q, "k": self.k, "v": self.v, **self.options}

    def with_options(self, **options):
        return replace(self, options=self.options | options)

    def with_tensors(self, tensors):
        options = self.arguments | tensors
        q, k, v = (options.pop(name) for name in "qkv")
        return replace(self, q=q, k=k, v=v, options=options)

    def poisoned(self):
        """The same case with NaN in every key and value that no query sees."""
        seen = visible(self.q, self.k, self.options).any(2)
        seen = seen.unflatten(1, (self.k.shape[1], -1)).any(2)

        def poison(x):  # a sum, unlike `where`, lets a wrong gradient through to be seen
            unseen = ~(seen if len(x) > 1 else seen.any(0, keepdim=True))
            return x + torch.where(unseen, torch.nan, 0).to(x.dtype)[..., None]

        return replace(self, k=poison(self.k), v=poison(self.v))

    def run(self, backend, rng):
        """`(out, lse)` from the back end, for inputs that it has placed at random strides."""
        arrays = [backend.place(self._laid_out(x), rng) for x in (self.q, self.k, self.v)]
        options = _placed(self.options, backend, rng)
        results = backend.attention(*arrays, layout=self.layout, return_lse=True, **options)
        return [self._laid_out(as_torch(x)) for x in results]

    def select(self, x):
        """An oracle's `out` or `lse`, in the form that `run` returns."""
        return x

    def _laid_out(self, x):
        return x.transpose(1, 2) if self.layout == "bshd" else x


@dataclass(frozen=True, repr=False)
class PackedCase(Case):
    """A call of `varlen_attention`: the ranges hold the lengths."""

    default_offsets: bool = True

    def run(self, backend, rng):
        options = dict(self.options)
        (_, q_lens), (_, k_lens) = options.pop("q_range"), options.pop("k_range")
        if self.default_offsets:
            del options["q_offset"]
        options["cu_seqlens_q"] = _integers(offsets(q_lens), rng)
        options["cu_seqlens_k"] = _integers(offsets(k_lens), rng)
        arrays = pack(self.q, q_lens), pack(self.k, k_lens), pack(self.v, k_lens)
        results = backend.varlen_attention(
            *(backend.place(x, rng) for x in arrays),
            return_lse=True,
            **_placed(options, backend, rng),
        )
        return [as_torch(x) for x in results]

    def select(self, x):
        return pack(x, self.options["q_range"][1])


@dataclass(frozen=True, repr=False)
class CachedCase(Case):
    """A call of `cached_attention`: k and v are the cache after the append, up to its capacity."""

    page_size: int | None = None
    packed: bool = False
    appends: bool = False

    def run(self, backend, rng):
        options = dict(self.options)
        del options["q_offset"]
        (_, q_lens), (starts, lens) = options.pop("q_range"), options.pop("k_range")
        if starts is not None:
            options["k_range"] = (starts, None)
        options.setdefault("causal", False)
        stored = [n - new * self.appends for n, new in zip(lens, q_lens, strict=True)]
        options["cache_lens"] = _integers(stored, rng)

        def rows(x):
            return pack(x, q_lens) if self.packed else self._laid_out(x)

        if self.packed:
            options["cu_seqlens_q"] = _integers(offsets(q_lens), rng)
        if self.packed and "key_indices" in options:
            lists = options["key_indices"][(None,) * (4 - options["key_indices"].ndim)]
            options["key_indices"] = rows(lists.expand(len(lens), -1, self.q.shape[2], -1))
        if self.appends:
            slots = torch.tensor(stored)[:, None] + torch.arange(self.q.shape[2])
            slots = slots.clamp(max=self.k.shape[2] - 1)[:, None, :, None]
            options["k_new"] = rows(self.k.take_along_dim(slots, dim=2))
            options["v_new"] = rows(self.v.take_along_dim(slots, dim=2))

        table = None
        if self.page_size:
            pages = self.k.shape[2] // self.page_size
            table = rng.permutation(len(lens) * pages).reshape(len(lens), pages)
            used = np.arange(pages) * self.page_size < np.array(lens)[:, None]
            junk = rng.choice([-1, 0, 2**31 - 1], size=table.shape)
            options["block_table"] = _integers(np.where(used, table, junk).tolist(), rng)

        caches = [backend.place(self._cache(x, stored, table), rng) for x in (self.k, self.v)]
        results = backend.cached_attention(
            backend.place(rows(self.q), rng),
            *caches,
            layout=self.layout,
            return_lse=True,
            **_placed(options, backend, rng),
        )
        for cache, x in zip(caches, (self.k, self.v), strict=True):
            expected = self._cache(x, lens, table)
            torch.testing.assert_close(as_torch(cache), expected, rtol=0, atol=0, equal_nan=True)
        return [as_torch(x) if self.packed else self._laid_out(as_torch(x)) for x in results]

    def select(self, x):
        return pack(x, self.options["q_range"][1]) if self.packed else x

    def _cache(self, x, lens, table):
        x = torch.where(_filled(x, lens)[:, None, :, None], x, torch.nan)
        return self._laid_out(x if table is None else paged(x, table))


def offsets(lens):
    return list(itertools.accumulate(lens, initial=0))


def pack(x, lens):
    """`(B, H, S, ...)` to `(sum(lens), H, ...)`."""
    return x.transpose(1, 2)[_filled(x, lens)]


def paged(x, table):
    """`(B, H, capacity, ...)` to `(pages, H, page size, ...)`, for a table that uses every page."""
    pages = x.unflatten(2, (table.shape[1], -1)).transpose(1, 2).flatten(0, 1)
    return pages[np.argsort(table.ravel())]


def _filled(x, lens):
    return torch.arange(x.shape[2]) < torch.tensor(lens)[:, None]


def _integers(values, rng):
    """A list, or an int32 or int64 tensor."""
    dtype = (None, torch.int32, torch.int64)[rng.integers(3)]
    return values if dtype is None else torch.tensor(values, dtype=dtype)


def _placed(options, backend, rng):
    return {name: backend.place(x, rng) if torch.is_tensor(x) else x for name, x in options.items()}
