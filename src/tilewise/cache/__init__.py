"""A growing, paged KV cache for all of a model's layers."""

import contextlib
from collections.abc import Hashable, Iterator, KeysView, Mapping, Sequence
from typing import Any

import numpy as np

from tilewise.cache.pool import CacheFullError, PageShape, Pool
from tilewise.cache.step import Step
from tilewise.cache.tables import Demand, Extension, Held, Tables, arrange
from tilewise.problem.call import within
from tilewise.problem.shapes import MAX_HEAD_SIZE, MAX_LENGTH

__all__ = ["CacheFullError", "KVCache", "Step"]


class KVCache:
    """The keys and values of any number of sequences, each known by a name that you choose.

    A method that raises leaves every sequence as it was. Use a cache from one thread at a time.

    Args:
        layers, kv_heads, head_size: the model's.
        dtype: a NumPy or torch dtype, which also decides the kind of array. An int8 or float8
            (e4m3) cache keeps a scale for each token and head, and serves any floating q.
        device: where a torch cache lies.
        value_size: the values' head size, if it is not `head_size`.
        window: how many keys a query sees, its own included, or None for all of them. One for the
            model or one for each layer. Pages that fall out of a window are released.
        rollback: how many tokens `truncate` and `fork` may go back in spite of a window.
        page_size: the tokens in a page.
        max_bytes: the cap on the cache's memory.

    >>> cache = KVCache(layers=2, kv_heads=1, head_size=8, dtype="float32")
    >>> cache.add("prompt")
    >>> q = k = v = np.ones((5, 1, 8), "float32")
    >>> with cache.step({"prompt": 5}) as step:
    ...     outs = [step.attend(layer, q, k, v) for layer in range(2)]
    >>> cache.fork("prompt", "sample", length=3)
    >>> cache.free("prompt")
    >>> {name: cache.length(name) for name in cache.sequences}
    {'sample': 3}
    """

    def __init__(
        self,
        *,
        layers: int,
        kv_heads: int,
        head_size: int,
        dtype: Any,
        device: Any = None,
        value_size: int | None = None,
        window: int | Sequence[int | None] | None = None,
        rollback: int = 0,
        page_size: int = 64,
        max_bytes: int | None = None,
    ) -> None:
        groups, self._places, depth = arrange(_windows(window, within("layers", layers, 1)))
        value_size = head_size if value_size is None else value_size
        shape = PageShape(
            depth,
            within("kv_heads", kv_heads, 1),
            within("page_size", page_size, 1, MAX_LENGTH),
            within("head_size", head_size, 1, MAX_HEAD_SIZE),
            within("value_size", value_size, 1, MAX_HEAD_SIZE),
        )
        self._max_bytes = None if max_bytes is None else within("max_bytes", max_bytes, 0)
        self._pool = Pool(shape, dtype, device, self._max_bytes)
        self._tables = Tables(self._pool, groups, within("rollback", rollback, 0))
        self._held: dict[Hashable, Held] = {}
        self._busy: set[Hashable] = set()  # the sequences of open steps

    @property
    def sequences(self) -> KeysView[Hashable]:
        """The names, as a live view."""
        return self._held.keys()

    @property
    def bytes_used(self) -> int:
        """The size of the pages that some sequence holds."""
        return self._pool.used * self._pool.page_bytes

    @property
    def bytes_allocated(self) -> int:
        """The size of all pages, free ones included. It never falls."""
        return self._pool.capacity * self._pool.page_bytes

    def length(self, sequence: Hashable) -> int:
        """The tokens of a sequence, counting those that a window has left behind."""
        return self._find(sequence).length

    def add(self, sequence: Hashable) -> None:
        """Start an empty sequence."""
        self._check_new(sequence)
        self._held[sequence] = self._tables.empty

    def fork(self, source: Hashable, sequence: Hashable, length: int | None = None) -> None:
        """Start a sequence from `source`, or from its first `length` tokens, sharing the pages."""
        self._check_new(sequence)
        length = self.length(source) if length is None else length
        self._held[sequence] = self._prefix(source, length)

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep the first `length` tokens."""
        old, self._held[sequence] = self._find(sequence), self._prefix(sequence, length)
        self._tables.release(old)

    def free(self, sequence: Hashable) -> None:
        """Forget a sequence. Its forks are not affected."""
        self._tables.release(self._idle(sequence))
        del self._held[sequence]

    def reserve(self, size: int) -> None:
        """Grow to `size` bytes now, in whole pages, so that no step below that has to."""
        self._pool.grow(within("size", size, 0, self._max_bytes) // self._pool.page_bytes)

    def fits(self, tokens: Mapping[Hashable, int]) -> bool:
        """Whether `step(tokens)` would stay within `max_bytes`."""
        return self._pool.has_room(self._tables.cost(self._demands(tokens)[1]))

    @contextlib.contextmanager
    def step(self, tokens: Mapping[Hashable, int]) -> Iterator[Step]:
        """A forward pass that adds to each sequence the given number of tokens.

        The tokens count once the block ends and every layer has had them. If it raises, none do.

        Raises:
            CacheFullError: on entry, if the pages would exceed `max_bytes`.
            RuntimeError: on exit, if a layer was left out.
        """
        counts, demands = self._demands(tokens)
        self._pool.make_room(self._tables.cost(demands))
        extensions: dict[Hashable, Extension] = {}
        try:
            self._busy.update(counts)
            for (name, count), demand in zip(counts.items(), demands, strict=True):
                extensions[name] = self._tables.extend(self._held[name], count, demand)
            if copies := [pair for each in extensions.values() for pair in each.replaced]:
                self._pool.copy(*np.concatenate(copies, axis=1))
            extended = [extension.held for extension in extensions.values()]
            with Step(self._tables, self._places, counts, extended) as step:
                yield step
        except BaseException:
            for extension in extensions.values():
                for pages in extension.taken:
                    self._pool.release(pages)
            raise
        else:
            for name, extension in extensions.items():
                self._held[name] = self._tables.settle(extension)
        finally:
            self._busy.difference_update(counts)

    def __repr__(self) -> str:
        return (
            f"<KVCache of {len(self._held)} sequences, "
            f"using {self.bytes_used} of {self.bytes_allocated} bytes>"
        )

    def _demands(self, tokens: Any) -> tuple[dict[Hashable, int], list[Demand]]:
        if not isinstance(tokens, Mapping):
            raise TypeError(
                f"tokens must map each sequence to its number of new tokens, "
                f"got {type(tokens).__name__}"
            )
        counts, demands = {}, []
        for name, count in tokens.items():
            held = self._idle(name)
            counts[name] = within(f"tokens[{name!r}]", count, 0, MAX_LENGTH)
            demands.append(self._tables.demand(held, counts[name]))
        return counts, demands

    def _prefix(self, sequence: Hashable, length: int) -> Held:
        held = self._idle(sequence)
        length = within("length", length, 0, held.length)
        if 0 < length < held.floor:
            raise ValueError(
                f"length must be 0 or at least {held.floor}, got {length}: a window has released "
                f"the earlier tokens of {sequence!r}; a larger rollback keeps more of them"
            )
        return self._tables.prefix(held, length)

    def _find(self, sequence: Hashable) -> Held:
        if sequence not in self._held:
            raise ValueError(f"the cache has no sequence {sequence!r}")
        return self._held[sequence]

    def _idle(self, sequence: Hashable) -> Held:
        if sequence in self._busy:
            raise RuntimeError(f"sequence {sequence!r} is part of a step that has not ended")
        return self._find(sequence)

    def _check_new(self, sequence: Hashable) -> None:
        # A tensor hashes by identity, so `ids[0]` would name a new sequence each time.
        if not isinstance(sequence, Hashable) or hasattr(sequence, "__dlpack__"):
            raise TypeError(
                f"sequence must be a name, such as a str or an int, got {type(sequence).__name__}"
            )
        if sequence in self._held:
            raise ValueError(f"the cache already has a sequence {sequence!r}")


def _windows(window: Any, layers: int) -> list[int | None]:
    windows = window if isinstance(window, (list, tuple)) or np.ndim(window) else [window] * layers
    if len(windows) != layers:
        raise ValueError(f"window must have an entry for each of {layers} layers, got {window!r}")
    return [None if size is None else within("window", size, 1) for size in windows]
