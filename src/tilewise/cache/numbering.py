"""Translates the slots that the kernels count into the positions that the user means.

The two differ after a window has released pages, which the block table leaves out, and in a tree,
whose nodes take one slot each but stand at their depth. A user's rules are given positions. Where
the kernels' own window and ALiBi would measure a wrong distance, rules take their place.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise.cache.pool import Pool
from tilewise.cache.tables import Integers, Tables
from tilewise.cache.tree import Forest
from tilewise.problem.call import Array
from tilewise.problem.visibility import UNBOUNDED
from tilewise.rules.trace import lookup

Rule = Callable[..., Any]


class Scoring(NamedTuple):
    """The options of `cached_attention` that depend on positions."""

    window: int | None
    alibi_slopes: Array
    mask_mod: Rule | None
    score_mod: Rule | None


class Numbering:
    """The translation for one group of layers in one step."""

    def __init__(
        self, pool: Pool, tables: Tables, group: int, counts: Integers, forest: Forest | None
    ) -> None:
        layout, self._pool, self._sequences = tables.layout, pool, len(counts)
        gaps = tables.released[:, group] * layout.page_size
        self._keep_first, self._gap_start = layout.keep_first, layout.kept_pages * layout.page_size
        self._gaps = pool.array(gaps) if layout.has_window(group) else None
        self._tree = forest is not None
        if forest is not None:
            self._stored = pool.array(tables.lengths - counts - gaps)  # the first new token's slot
            self._rows = pool.array(counts.cumsum() - counts)  # and its row among the new tokens
            self._depth, self._first, self._last = map(
                pool.array, (forest.depth, forest.first, forest.last)
            )

    def translate(self, scoring: Scoring, q: Array) -> Scoring:
        """The options to give `cached_attention` in place of the user's."""
        window, slopes, mask_mod, score_mod = scoring
        for name, rule in (("mask_mod", mask_mod), ("score_mod", score_mod)):
            if rule is not None and not callable(rule):
                raise TypeError(f"{name} must be a function, got {type(rule).__name__}")
        if not self._tree and (window is None or not self._keep_first):
            return Scoring(window, slopes, self._mask(None, mask_mod), self._score(None, score_mod))
        slopes = None if slopes is None else self._by_sequence_and_head(slopes, q)
        return Scoring(None, None, self._mask(window, mask_mod), self._score(slopes, score_mod))

    def _mask(self, window: int | None, mask_mod: Rule | None) -> Rule | None:
        if window is None and mask_mod is None and not self._tree:
            return None

        def visible(b: Any, h: Any, q_slot: Any, kv_slot: Any) -> Any:
            p, t = self._position(b, q_slot), self._position(b, kv_slot)
            conditions = [self._descends(b, q_slot, kv_slot)] if self._tree else []
            if window is not None:
                conditions.append((t < self._keep_first) | (p - t < min(window, UNBOUNDED)))
            if mask_mod is None:
                return functools.reduce(operator.and_, conditions)
            if not conditions:
                return mask_mod(b, h, p, t)
            # The user's rule may read outside an array for a pair that is hidden anyway. So for
            # such a pair it is asked about the query's own key, which is never hidden here.
            allowed, where = functools.reduce(operator.and_, conditions), self._pool.xp.where
            return allowed & mask_mod(b, h, p, where(allowed, t, p))

        return visible

    def _score(self, slopes: Array, score_mod: Rule | None) -> Rule | None:
        if slopes is None and score_mod is None:
            return None

        def modify(score: Any, b: Any, h: Any, q_slot: Any, kv_slot: Any) -> Any:
            p, t = self._position(b, q_slot), self._position(b, kv_slot)
            if slopes is not None:  # the call is causal, so no key is ahead
                score = score - lookup(slopes, b, h) * (p - t)
            return score if score_mod is None else score_mod(score, b, h, p, t)

        return modify

    def _position(self, b: Any, slot: Any) -> Any:
        where, position = self._pool.xp.where, slot
        if self._tree:
            stored = lookup(self._stored, b)
            position = where(slot < stored, slot, stored + lookup(self._depth, self._row(b, slot)))
        if self._gaps is None:
            return position
        if not self._gap_start:
            return position + lookup(self._gaps, b)
        return position + where(slot < self._gap_start, 0, lookup(self._gaps, b))

    def _descends(self, b: Any, q_slot: Any, kv_slot: Any) -> Any:
        """Whether the key was stored before this step, or is the query or one of its ancestors."""
        key, query = self._row(b, kv_slot), lookup(self._first, self._row(b, q_slot))
        ancestor = (lookup(self._first, key) <= query) & (query <= lookup(self._last, key))
        return (kv_slot < lookup(self._stored, b)) | ancestor

    def _row(self, b: Any, slot: Any) -> Any:
        """A new token's row in the step. An older token gets its sequence's first row."""
        return lookup(self._rows, b) + (slot - lookup(self._stored, b)).clip(0, None)

    def _by_sequence_and_head(self, slopes: Any, q: Array) -> Array:
        xp, shape = self._pool.xp, (self._sequences, q.shape[1])
        if not isinstance(slopes, self._pool.array_type):
            dtype = np.float64 if q.itemsize == 8 else np.float32
            slopes = self._pool.array(np.array(slopes, dtype))
        try:
            return xp.broadcast_to(slopes, shape)
        except (ValueError, RuntimeError):
            raise ValueError(
                f"alibi_slopes must broadcast to {shape}, got {tuple(slopes.shape)}"
            ) from None
