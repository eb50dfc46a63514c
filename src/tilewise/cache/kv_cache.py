"""The `KVCache` class, which checks its arguments and leaves the work to `manager`."""

from collections.abc import Hashable, KeysView, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tilewise.cache.manager import PageManager
from tilewise.cache.pool import PageShape, Pool
from tilewise.cache.state import export_sequence, load_sequence
from tilewise.cache.step import Step, StepBlock, check_counts
from tilewise.cache.tables import NO_PAGES, Integers, Layout, Tables
from tilewise.problem.call import Array, flag, within
from tilewise.problem.shapes import MAX_HEAD_SIZE, MAX_LENGTH


class KVCache:
    """The keys and values of any number of sequences, each known by a name that you choose.

    A method that raises an error leaves every sequence as it was. One that is interrupted, as by
    Ctrl-C, takes effect wholly or not at all. Use a cache from one thread at a time.

    Args:
        layers, kv_heads, head_size: those of the model. All layers have the same heads.
        dtype: a NumPy or torch dtype, which also decides the kind of array. An int8 or float8
            (e4m3) cache keeps a scale for each token and head, and serves any floating q.
        device: where a torch cache lies.
        value_size: the values' head size, if it is not `head_size`.
        latent: the values are the first `value_size` columns of the keys, and are stored only once.
        window: how many keys a query sees, its own included, or None for all of them. Give one
            value, or a list with one for each layer. Pages that leave a window are released.
        keep_first: how many of a sequence's first tokens stay visible beside a window.
            StreamingLLM calls them sinks, but they are unrelated to the option `sinks`.
        rollback: how many tokens `truncate` and `fork` may go back in spite of a window.
        page_size: the number of tokens in a page.
        max_bytes: the cap on the cache's memory. The first step reserves all of it, which on a
            CPU costs only address space until it is used.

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
        latent: bool = False,
        window: int | Sequence[int | None] | None = None,
        keep_first: int = 0,
        rollback: int = 0,
        page_size: int = 64,
        max_bytes: int | None = None,
    ) -> None:
        layout = Layout(
            _windows(window, within("layers", layers, 1)),
            within("page_size", page_size, 1, MAX_LENGTH),
            within("rollback", rollback, 0),
            within("keep_first", keep_first, 0, MAX_LENGTH),
        )
        shape = PageShape(
            layout.depth,
            within("kv_heads", kv_heads, 1),
            layout.page_size,
            within("head_size", head_size, 1, MAX_HEAD_SIZE),
            within("value_size", head_size if value_size is None else value_size, 1, MAX_HEAD_SIZE),
            flag("latent", latent),
        )
        if shape.latent and shape.value_size > shape.head_size:
            raise ValueError(
                f"a latent value_size must be at most head_size={head_size}, got {value_size}"
            )
        max_bytes = None if max_bytes is None else within("max_bytes", max_bytes, 0)
        self._manager = PageManager(layout, Pool(shape, dtype, device, max_bytes))
        self._stay_eager()

    @property
    def sequences(self) -> KeysView[Hashable]:
        """The names of the sequences, as a view that follows later changes."""
        return self._manager.names

    @property
    def bytes_used(self) -> int:
        """The size of the pages that are in use. A shared page counts once."""
        return self._manager.used * self._manager.pool.page_bytes

    @property
    def bytes_allocated(self) -> int:
        """The size of all pages, free ones included. It never falls."""
        return self._manager.pool.bytes_allocated

    def length(self, sequence: Hashable) -> int:
        """The number of tokens in a sequence, including those that a window has released."""
        return self._manager.record(sequence)[0]

    def add(self, sequence: Hashable) -> None:
        """Start an empty sequence."""
        self._check_new(sequence)
        self._manager.add(sequence)

    def fork(self, source: Hashable, sequence: Hashable, length: int | None = None) -> None:
        """Start a sequence from `source`, or from its first `length` tokens, sharing the pages."""
        self._check_new(sequence)
        prefix, _ = self._split(source, self.length(source) if length is None else length)
        self._manager.put(sequence, prefix, gained=prefix.pages, lost=NO_PAGES)

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep the first `length` tokens."""
        prefix, rest = self._split(sequence, length)
        self._manager.put(sequence, prefix, gained=NO_PAGES, lost=rest)

    def free(self, sequence: Hashable) -> None:
        """Forget a sequence. Its forks are not affected."""
        self._manager.free(sequence)

    def export(self, sequence: Hashable) -> dict[str, Array]:
        """One sequence as a flat dict of CPU arrays, which `safetensors` can save.

        Each layer's keys and values are `(tokens, Hkv, D or Dv)`, as they are stored. The arrays
        share no memory with the cache or each other.

        >>> cache = KVCache(layers=1, kv_heads=1, head_size=8, dtype="float32")
        >>> cache.add("a")
        >>> with cache.step({"a": 3}) as step:
        ...     out = step.attend(0, *np.ones((3, 3, 1, 8), "float32"))
        >>> state = cache.export("a")
        >>> cache.load("b", state)
        >>> state["layers.0.k"].shape, cache.length("b")
        ((3, 1, 8), 3)
        """
        return export_sequence(self._manager, sequence)

    def load(self, sequence: Hashable, state: Mapping[str, Array]) -> None:
        """Start a sequence from what `export` returned, in a cache of the same model and dtype.

        Raises:
            ValueError: if the state is damaged, or comes from another kind of cache.
            CacheFullError: if its pages would exceed `max_bytes`.
        """
        self._check_new(sequence)
        load_sequence(self._manager, sequence, state)

    def reserve(self, size: int) -> None:
        """Allocate `size` bytes now, rounded down to whole pages, to save growing later."""
        pool = self._manager.pool
        pages = within("size", size, 0, pool.max_bytes) // pool.page_bytes
        pool.grow(pages, pages)

    def fits(self, tokens: Mapping[Any, int]) -> bool:
        """Whether `step(tokens)` would stay within `max_bytes`."""
        return self._manager.fits(tokens, check_counts(tokens))

    def step(
        self,
        tokens: Mapping[Any, int],
        parents: Mapping[Any, Sequence[int]] | None = None,
    ) -> AbstractContextManager[Step]:
        """A forward pass that adds to each sequence the given number of tokens.

        The tokens are kept when the `with` block ends, provided that every layer has had their
        keys and values. If the block raises an error, none is kept.

        Args:
            tokens: the number of new tokens for each sequence, by name.
            parents: makes the new tokens of these sequences trees. Entry i is the index among them
                of token i's parent, which comes earlier, or -1 for a root. See `Step.accept`.

        Raises:
            CacheFullError: on entry, if the pages would exceed `max_bytes`.
            RuntimeError: on exit, if a layer was left out.
        """
        return StepBlock(self._manager, tokens, parents)

    def __repr__(self) -> str:
        return (
            f"<KVCache of {len(self.sequences)} sequences, "
            f"using {self.bytes_used} of {self.bytes_allocated} bytes>"
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle holds only the tokens that some sequence still has."""
        return vars(self) | {"_manager": self._manager.snapshot()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _manager=PageManager.restore(state["_manager"]))
        self._stay_eager()

    def _stay_eager(self) -> None:
        """Keeps `torch.compile` out of the bookkeeping, which it would compile for every size."""
        if self._manager.pool.xp is not np:
            from tilewise.arrays.torch.watchers import eager_when_reached

            methods = KVCache.fork, KVCache.truncate, KVCache.free, KVCache.fits, KVCache.reserve
            block = StepBlock.__enter__, StepBlock.__exit__
            for function in (*methods, KVCache.export, KVCache.load, *block):
                eager_when_reached(function)

    def _split(self, sequence: Hashable, length: int) -> tuple[Tables, Integers]:
        """The tables of a sequence's first `length` tokens, and its other pages."""
        tables = self._manager.idle_tables([sequence])
        stored, floor, _ = self._manager.record(sequence)
        length = within("length", length, 0, stored)
        kept = self._manager.layout.keep_first
        if kept < length < floor:
            raise ValueError(
                f"length must be {f'at most {kept}' if kept else 0} or at least {floor}, "
                f"got {length}: a window has released the earlier tokens of {sequence!r}; "
                "a larger rollback keeps more of them"
            )
        return tables.trim(np.array([length]), np.array([floor if length > kept else 0]))

    def _check_new(self, sequence: Hashable) -> None:
        # A tensor hashes by identity, so `ids[0]` would name a new sequence each time.
        if not isinstance(sequence, Hashable) or hasattr(sequence, "__dlpack__"):
            raise TypeError(
                f"sequence must be a name, such as a str or an int, got {type(sequence).__name__}"
            )
        if sequence in self.sequences:
            raise ValueError(f"the cache already has a sequence {sequence!r}")


def _windows(window: Any, layers: int) -> list[int | None]:
    windows = window if isinstance(window, (list, tuple)) or np.ndim(window) else [window] * layers
    if len(windows) != layers:
        raise ValueError(f"window must have an entry for each of {layers} layers, got {window!r}")
    return [None if size is None else within("window", size, 1) for size in windows]
