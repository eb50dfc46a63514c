"""One forward pass of a model over a `KVCache`."""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from tilewise.api import cached_attention
from tilewise.cache.tables import Held, Place, Tables
from tilewise.problem.call import Array, flag, integer
from tilewise.problem.sequences import enumerate_runs


class Step:
    """What `KVCache.step` yields. Its tokens are packed end to end, in the order of its sequences.

    Attributes:
        rows: for each sequence, the slice of the packed arrays that holds its new tokens.
    """

    def __init__(
        self,
        tables: Tables,
        places: Sequence[Place],
        counts: Mapping[Hashable, int],
        extended: Sequence[Held],
    ) -> None:
        self._pool, self._places = tables.pool, places
        self._windows = [group.window for group in tables.groups]
        self._counts = np.array(list(counts.values()), np.int64)
        self._stored = np.array([held.length for held in extended], np.int64) - self._counts
        offsets = np.concatenate([[0], self._counts.cumsum()])
        bounds = offsets.tolist()
        self.rows = dict(zip(counts, map(slice, bounds, bounds[1:]), strict=True))
        self._tokens, self._offsets = bounds[-1], self._pool.index(offsets)
        self._groups = [self._indices(tables, extended, i) for i in range(len(tables.groups))]
        self._pending, self._open = set(range(len(places))), True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._open = False
        if error is None and self._pending and self._tokens:
            raise RuntimeError(
                f"the step was undone, since the layers {sorted(self._pending)} had no k and v"
            )

    @functools.cached_property
    def positions(self) -> Array:
        """`(tokens,)` int64: each new token's position in its sequence, as for rotary embedding."""
        sequence, rank = enumerate_runs(self._counts)
        return self._pool.array(self._stored[sequence] + rank)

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
        group, row, slab = self._places[layer]
        declared = self._windows[group]
        window = declared if window is None else integer("window", window, "an int or None")
        if declared is not None and window is not None and window > declared:
            raise ValueError(f"window={window} is wider than the {declared} of layer {layer}")
        if window is not None and not flag("causal", causal):
            raise ValueError(f"layer {layer} has a window of {window}, so it needs causal=True")
        block_tables, before, after = self._groups[group]
        k_cache, v_cache, k_scale, v_scale = self._pool.slabs[slab]
        result = cached_attention(
            q,
            k_cache,
            v_cache,
            after if k is None else before,
            k_new=k,
            v_new=v,
            block_table=block_tables[row],
            cu_seqlens_q=self._offsets,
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
            backend=backend,
        )
        self._pending.discard(layer)
        return result

    def _indices(
        self, tables: Tables, extended: Sequence[Held], group: int
    ) -> tuple[list[Array], Array, Array]:
        """(a block table for each row, the lengths before the append, and after it).

        They count from the first page that is still held, since only distances matter to a score.
        """
        own = [held.tables[group] for held in extended]
        width = max((table.shape[1] for table in own), default=0)
        batch = np.zeros((tables.groups[group].rows, len(own), width), np.int64)
        for i, table in enumerate(own):
            batch[:, i, : table.shape[1]] = table
        released = np.array([tables.released(held, group) for held in extended], np.int64)
        before, index = self._stored - released * self._pool.page_size, self._pool.index
        return list(index(batch)), index(before), index(before + self._counts)

    def _check_layer(self, layer: Any, appending: bool) -> int:
        if not self._open:
            raise RuntimeError("this step has ended; attend only inside its `with` block")
        index = integer("layer", layer)
        if not 0 <= index < len(self._places):
            raise ValueError(f"layer must be from 0 to {len(self._places) - 1}, got {index}")
        if appending and index not in self._pending:
            raise ValueError(f"layer {index} has already had its k and v in this step")
        if not appending and index in self._pending:
            raise ValueError(f"layer {index} needs k and v, which it has not had in this step")
        return index

    def _check_queries(self, q: Array) -> None:
        framework = self._pool.framework
        if not framework.owns(q) and not (framework.namespace is np and isinstance(q, np.ndarray)):
            raise TypeError(
                f"q must be a {framework.name} array like the cache, got {type(q).__name__}"
            )
        if q.ndim != 3 or q.shape[0] != self._tokens:
            raise ValueError(
                f"q must be ({self._tokens}, heads, head size), with a row for each new token, "
                f"got shape {tuple(q.shape)}"
            )
