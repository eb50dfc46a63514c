"""One forward pass of a model over a `KVCache`."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from tilewise.api import cached_attention
from tilewise.cache.manager import Lease, PageManager
from tilewise.cache.tables import Integers, enumerate_runs
from tilewise.problem.call import Array, flag, integer, within
from tilewise.problem.shapes import MAX_LENGTH


class Step:
    """What `KVCache.step` yields. Its sequences' new tokens are packed end to end, in order."""

    def __init__(self, manager: PageManager, lease: Lease, counts: Integers) -> None:
        self._manager, self._lease, self._counts = manager, lease, counts
        self._pool, self._places = manager.pool, manager.layout.places
        self._array_type = np.ndarray if self._pool.xp is np else self._pool.xp.Tensor
        self._pending = set(range(len(self._places)))  # the layers that have had no k and v

        tables, index = lease.tables, self._pool.index
        self._offsets = np.zeros(len(counts) + 1, np.int64)
        counts.cumsum(out=self._offsets[1:])
        self._tokens, self._cu_seqlens = int(self._offsets[-1]), index(self._offsets)
        self._starts = tables.lengths - counts
        # The kernels count from the first page that is still held. Only distances matter to them.
        self._cache_lens = index(self._starts - tables.released.T * manager.layout.page_size)
        self._block_tables = index(tables.block_tables())

    @functools.cached_property
    def rows(self) -> dict[Hashable, slice]:
        """For each sequence, the slice of the packed arrays that holds its new tokens."""
        bounds = self._offsets.tolist()
        return dict(zip(self._lease.names, map(slice, bounds, bounds[1:]), strict=True))

    @functools.cached_property
    def positions(self) -> Array:
        """`(tokens,)` int64: each new token's position in its sequence, as for rotary embedding."""
        sequence, rank = enumerate_runs(self._counts)
        return self._pool.array(self._starts[sequence] + rank)

    def attend(
        self,
        layer: int,
        q: Array,
        k: Array = None,
        v: Array = None,
        *,
        causal: bool = True,
        window: int | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Array = None,
        sinks: Array = None,
        return_lse: bool = False,
        lse_base: float = math.e,
        check_finite: bool = False,
        backend: str | None = None,
    ) -> Any:
        """Append `k` and `v` to a layer, and attend to all that its sequences hold there.

        Args:
            layer: from 0. Each layer must be given its keys and values once in a step.
            q: `(tokens, Hq, D)`.
            k, v: `(tokens, Hkv, D or Dv)`. Leave them out to read again a layer that has had them.
            window: by default the layer's own, which it may not exceed.

        The other options, and the result, are those of `varlen_attention`.

        >>> from tilewise import KVCache
        >>> cache = KVCache(layers=1, kv_heads=1, head_size=8, dtype="float32")
        >>> cache.add("a")
        >>> x = np.ones((3, 1, 8), "float32")
        >>> with cache.step({"a": 3}) as step:
        ...     step.attend(0, x, x, x).shape
        (3, 1, 8)
        """
        layer = self._check_layer(layer, appending=k is not None or v is not None)
        self._check_queries(q)
        group, slab, widest = self._places[layer]
        if window is None:
            window = widest
        elif integer("window", window, "an int or None") > (widest or math.inf):
            raise ValueError(f"window={window} is wider than the {widest} of layer {layer}")
        if window is not None and not flag("causal", causal):
            raise ValueError(f"layer {layer} has a window of {window}, so it needs causal=True")
        k_cache, v_cache, *scales = self._pool.slab(slab)
        k_scale, v_scale = scales or (None, None)
        cache_lens = self._cache_lens[group]
        if k is None:
            cache_lens = cache_lens + self._cu_seqlens[1:] - self._cu_seqlens[:-1]
        result = cached_attention(
            q,
            k_cache,
            v_cache,
            cache_lens,
            k_new=k,
            v_new=v,
            block_table=self._block_tables[group],
            cu_seqlens_q=self._cu_seqlens,
            k_scale=k_scale,
            v_scale=v_scale,
            causal=causal,
            window=window,
            scale=scale,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            sinks=sinks,
            return_lse=return_lse,
            lse_base=lse_base,
            check_finite=check_finite,
            check_slots=False,  # a page that is written to has one holder
            backend=backend,
        )
        self._pending.discard(layer)
        return result

    def _commit(self) -> None:
        self._check_open()
        if self._pending and self._tokens:
            raise RuntimeError(
                f"the step was undone, since the layers {sorted(self._pending)} had no k and v"
            )
        self._manager.commit(self._lease)

    def _check_open(self) -> None:
        if not self._lease.is_open():
            raise RuntimeError("this step has ended; use it only inside its `with` block")

    def _check_layer(self, layer: Any, appending: bool) -> int:
        self._check_open()
        index = layer if type(layer) is int else integer("layer", layer)
        if not 0 <= index < len(self._places):
            raise ValueError(f"layer must be from 0 to {len(self._places) - 1}, got {index}")
        if appending and index not in self._pending:
            raise ValueError(f"layer {index} has already had its k and v in this step")
        if not appending and index in self._pending:
            raise ValueError(f"layer {index} needs k and v, which it has not had in this step")
        return index

    def _check_queries(self, q: Array) -> None:
        if not isinstance(q, self._array_type):
            raise TypeError(
                f"q must be a {self._pool.xp.__name__} array like the cache, got {type(q).__name__}"
            )
        if q.ndim != 3 or q.shape[0] != self._tokens:
            raise ValueError(
                f"q must be ({self._tokens}, heads, head size), with a row for each new token, "
                f"got shape {tuple(q.shape)}"
            )


class _WatchedExit:
    """An `__exit__` method that shows whether its `with` statement is still running.

    An interrupt can strike before the first line of `__exit__`, and its traceback then keeps the
    context manager alive. But the statement holds the only reference to the bound method, which it
    looks up before it calls `__enter__`. So that object dies exactly when the statement ends.
    """

    def __init__(self, method: Callable[..., None]) -> None:
        self._method = method

    def __get__(self, block: "StepBlock | None", owner: object = None) -> Callable[..., None]:
        if block is None:
            return self._method
        bound = functools.partial(self._method, block)
        block.statement = weakref.ref(bound)
        return bound


class StepBlock:
    """The context manager that `KVCache.step` returns."""

    def __init__(self, manager: PageManager, tokens: Mapping[Hashable, int]) -> None:
        self._manager, self._tokens = manager, tokens
        self._step: Step | None = None
        self.statement: Callable[[], object] | None = None

    def __enter__(self) -> Step:
        if self._step is not None:
            raise RuntimeError("a step can be entered only once; call cache.step again")
        counts = check_counts(self._tokens)
        # Without a `with` statement, as in an ExitStack, the step lasts as long as this object.
        owner = self.statement if self.statement and self.statement() else weakref.ref(self)
        lease = Lease(owner, dict(self._tokens))
        try:
            self._manager.begin(lease, counts)
            self._step = Step(self._manager, lease, counts)
            return self._step
        except BaseException:
            lease.ended = True
            raise

    @_WatchedExit
    def __exit__(self, error: object, *_: object) -> None:
        assert self._step is not None
        try:
            if error is None:
                self._step._commit()
        finally:
            self._step._lease.ended = True


def check_counts(tokens: Any) -> Integers:
    """The values of the argument `tokens`."""
    if not isinstance(tokens, Mapping):
        raise TypeError(
            f"tokens must map each sequence to a number of new tokens, got {type(tokens).__name__}"
        )
    counts = list(tokens.values())
    if set(map(type, counts)) != {int} or min(counts) < 0 or max(counts) > MAX_LENGTH:
        counts = [within(f"tokens[{name!r}]", n, 0, MAX_LENGTH) for name, n in tokens.items()]
    return np.array(counts, np.int64)
