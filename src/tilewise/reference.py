"""Attention in plain float64 NumPy: `dense` to check against, and `tiled` to learn from.

Neither shares its masking or its softmax with the kernels, so a fault there cannot hide here.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewise.problem.dropout import keep_mask
from tilewise.rules.pairwise import call_on_pairs

__all__ = ["dense", "tiled"]

Floats = NDArray[np.float64]


def dense(q: Any, k: Any, v: Any, **options: Any) -> tuple[Floats, ...]:
    """Attention by its definition, with the whole score matrix in memory.

    Takes the arrays and options of `tilewise.attention`, in any dtype: q `(..., Hq, Sq, D)`,
    k `(..., Hkv, Sk, D)` and v `(..., Hkv, Sk, Dv)`. The offsets may also be one per batch entry.
    Returns `out` `(..., Hq, Sq, Dv)` and `lse` `(..., Hq, Sq)` as float64 NumPy arrays, and with
    `return_max` each row's largest score. `mask_mod` and `score_mod` are called in q's framework.

    >>> out, lse = dense(np.zeros((3, 8)), np.zeros((3, 8)), [[1], [2], [3]], causal=True)
    >>> out.ravel(), np.exp(lse).round()
    (array([1. , 1.5, 2. ]), array([1., 2., 3.]))
    """
    given = _Options(q, **options)
    arrays = [_floats(x) for x in (q, k, v)]
    q, k, v = (given.heads_first(x) for x in arrays)
    formula = _Formula(given, q, k, v)
    queries, keys = np.arange(q.shape[-2]), np.arange(k.shape[-2])

    with np.errstate(all="ignore"):  # a NaN that a row sees is meant to reach its output
        scores, visible = formula.scores(queries, keys)
        largest = scores.max(-1, initial=-np.inf)
        row_max = np.maximum(largest, formula.sink)
        empty = ~visible.any(-1) & (formula.sink == -np.inf)
        shift = np.where(empty, 0, row_max)
        weights = np.exp(scores - shift[..., None])
        row_sum = weights.sum(-1) + np.exp(formula.sink - shift)
        weights = formula.drop(weights, queries, keys) / np.where(empty, 1, row_sum)[..., None]
        lse = (shift + np.log(row_sum)) / math.log(given.lse_base)

        # A hidden value has the weight 0, and 0 * NaN must not reach the sum.
        finite = np.isfinite(formula.v)
        out = weights @ np.where(finite, formula.v, 0)
        out[np.isnan(row_sum)] = np.nan  # also with no keys at all, where only a sink can spoil it
        if not finite.all():
            out[visible.astype(float) @ ~finite > 0] = np.nan

    by_row = (lse, largest) if given.return_max else (lse,)
    if all(x.ndim == 2 for x in arrays):
        return tuple(x[0] for x in (out, *by_row))
    if given.layout == "bshd":
        return out.swapaxes(-2, -3), *(x.swapaxes(-1, -2) for x in by_row)
    return out, *by_row


def tiled(
    q: Any,
    k: Any,
    v: Any,
    *,
    block_q: int,
    block_k: int,
    key_order: Sequence[int] | None = None,
    **options: Any,
) -> tuple[Floats, Floats, Floats]:
    """FlashAttention's Algorithm 1 (arXiv 2205.14135), normalised once at the end.

    Takes one head, q `(Sq, D)`, k `(Sk, D)` and v `(Sk, Dv)`, with the options of
    `tilewise.attention`, and never holds more than `block_q` by `block_k` scores. `key_order`
    permutes the key tiles. Returns `out` `(Sq, Dv)`, `row_max` and `row_sum` `(Sq,)`, where
    `lse = row_max + log(row_sum)`. A row that sees nothing has `-inf` and `0`.

    >>> q, k, v = np.random.default_rng(0).normal(size=(3, 10, 4))
    >>> out, row_max, row_sum = tiled(q, k, v, block_q=4, block_k=3, key_order=[2, 0, 3, 1])
    >>> np.allclose(out, dense(q, k, v)[0])
    True
    """
    options["check_finite"] = True
    given = _Options(q, **options)
    q, k, v = _matrix("q", q), _matrix("k", k), _matrix("v", v)
    formula = _Formula(given, q[None], k[None], v[None])
    query_tiles = _tiles("block_q", block_q, len(q))
    key_tiles = _permuted(_tiles("block_k", block_k, len(k)), key_order)

    # A sink is a key that has been seen already, with a score and no value.
    row_max = np.full(len(q), formula.sink.item())
    row_sum = np.where(row_max == -np.inf, 0.0, 1.0)
    out = np.zeros((len(q), v.shape[1]))

    for keys in key_tiles:
        for queries in query_tiles:
            (scores,), visible = formula.scores(queries, keys)
            if not visible.any():
                continue
            new_max = np.maximum(row_max[queries], scores.max(axis=1))
            # The empty-row guard: -inf - -inf is NaN. The state keeps its true -inf.
            shift = np.where(new_max == -np.inf, 0, new_max)
            weights = np.exp(scores - shift[:, None])
            rescale = np.exp(row_max[queries] - shift)
            (kept,) = formula.drop(weights[None], queries, keys)

            row_max[queries] = new_max
            row_sum[queries] = rescale * row_sum[queries] + weights.sum(axis=1)
            out[queries] = rescale[:, None] * out[queries] + kept @ v[keys]

    return out / np.where(row_sum == 0, 1, row_sum)[:, None], row_max, row_sum


@dataclass(frozen=True)
class _Options:
    """The options of `tilewise.attention`, as they were given."""

    like: Any  # q, whose framework the rules are written in
    causal: bool = False
    window: Any = None
    mask: Any = None
    key_indices: Any = None
    key_block: int = 1
    q_range: Any = None
    k_range: Any = None
    q_offset: Any = None
    k_offset: Any = 0
    scale: float | None = None
    softcap: float | None = None
    alibi_slopes: Any = None
    bias: Any = None
    sinks: Any = None
    dropout: float = 0.0
    seed: Any = None
    broadcast_dropout: bool = False
    mask_mod: Any = None
    score_mod: Any = None
    layout: str = "bhsd"
    return_max: bool = False
    lse_base: float = math.e
    check_finite: bool = False
    return_lse: bool = True  # these two change nothing here
    backend: str | None = None

    def __post_init__(self) -> None:
        if self.layout not in ("bhsd", "bshd"):
            raise ValueError(f"layout must be 'bhsd' or 'bshd', got {self.layout!r}")
        if isinstance(self.window, int | np.integer) and (self.window < 1 or not self.causal):
            raise ValueError(
                f"window={self.window} must be at least 1 and needs causal=True; "
                "for keys on both sides, write window=(left, right)"
            )
        if self.q_offset is None and _per_sequence(self.k_offset).any():
            raise ValueError("k_offset changes nothing without q_offset; give both")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must lie in [0, 1), got {self.dropout}")
        if self.mask is not None and not str(_dtype(self.mask)).endswith("bool"):
            raise TypeError(
                f"mask must hold bool; an additive mask goes in bias, got {_dtype(self.mask)}"
            )
        if self.key_indices is not None and not _holds_integers(self.key_indices):
            raise TypeError(f"key_indices must hold integers, got {_dtype(self.key_indices)}")
        if not isinstance(self.key_block, int | np.integer) or self.key_block < 1:
            raise ValueError(f"key_block must be an int of at least 1, got {self.key_block!r}")
        if self.dropout and self.seed is None:
            raise ValueError("dropout needs a seed here, got seed=None")

    def heads_first(self, x: Floats) -> Floats:
        """q, k or v as `(..., H, S, D)`."""
        if x.ndim == 2:
            return x[None]
        return x.swapaxes(-2, -3) if self.layout == "bshd" else x


class _Formula:
    """One call's scores and dropout, for any queries and keys, as `(..., Hq, queries, keys)`."""

    def __init__(self, options: _Options, q: Floats, k: Floats, v: Floats) -> None:
        if q.shape[-1] != k.shape[-1] or k.shape[-3:-1] != v.shape[-3:-1]:
            raise ValueError(f"q, k and v do not fit together: {q.shape}, {k.shape}, {v.shape}")
        if q.shape[-3] % max(k.shape[-3], 1):
            raise ValueError(f"the heads of q {q.shape} must be a multiple of k's {k.shape}")
        for name, x in {"q": q, "k": k, "v": v}.items():
            if options.check_finite and not np.isfinite(x).all():
                raise ValueError(f"{name} must be finite, but holds NaN or infinity")
        ruled = options.mask_mod is not None or options.score_mod is not None
        if ruled and q.shape[-2] != k.shape[-2] and not options.causal and options.q_offset is None:
            raise ValueError("with q and k of different lengths, a rule needs causal or q_offset")

        self.options = options
        self.batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        self.q = np.broadcast_to(q, self.batch + q.shape[-3:])
        self.k, self.v = (x.repeat(q.shape[-3] // max(x.shape[-3], 1), axis=-3) for x in (k, v))
        self.sink = self._per_head(-np.inf if options.sinks is None else options.sinks)[..., 0]

        shape = (*self.q.shape[:-1], k.shape[-2])
        self.mask = np.broadcast_to(_floats(1 if options.mask is None else options.mask), shape)
        self.bias = np.broadcast_to(_floats(0 if options.bias is None else options.bias), shape)
        if options.key_indices is not None:
            self.mask = self.mask * _listed(options, shape, k.shape[-3])

    def scores(self, queries: Any, keys: Any) -> tuple[Floats, NDArray[np.bool_]]:
        """The scores, with `-inf` where the key is hidden, and where it is visible."""
        options, q, k = self.options, self.q[..., queries, :], self.k[..., keys, :]
        p, t = self._positions(queries, keys)
        scale = q.shape[-1] ** -0.5 if options.scale is None else float(options.scale)

        with np.errstate(all="ignore"):
            scores = scale * (q @ k.swapaxes(-1, -2))
            overflows = ~np.isfinite(scores)
            if options.softcap:
                scores = options.softcap * np.tanh(scores / options.softcap)
            if options.alibi_slopes is not None:
                scores = scores - self._per_head(options.alibi_slopes) * np.abs(p - t)
            scores = scores + self.bias[..., queries[:, None], keys]

        visible = self._visible(queries, keys)
        if options.mask_mod is not None:
            visible[visible] = self._call("mask_mod", visible, p, t)
        if options.score_mod is not None:
            scores[visible] = self._call("score_mod", visible, p, t, scores[visible])
            visible &= scores != -np.inf
        if options.check_finite and (visible & (overflows | ~np.isfinite(scores))).any():
            raise ValueError("the scores overflow: q, k, scale or bias is too large")
        return np.where(visible, scores, -np.inf), visible

    def drop(self, weights: Floats, queries: Any, keys: Any) -> Floats:
        """The weights after dropout."""
        rate, seed = float(self.options.dropout), self.options.seed
        if not rate:
            return weights
        sequence, head = (0, 0) if self.options.broadcast_dropout else self._numbering()
        keep = keep_mask(rate, int(seed), sequence, head, *self._positions(queries, keys))
        return weights * np.where(keep, 1 / (1 - rate), 0)

    def _call(self, name: str, pairs: Any, p: Any, t: Any, *scores: Floats) -> NDArray[Any]:
        """A rule's result for each of these pairs. It never meets the others."""
        indices = [np.broadcast_to(x, pairs.shape)[pairs] for x in (*self._numbering(), p, t)]
        result = call_on_pairs(getattr(self.options, name), [*scores, *indices], self.options.like)
        if (result.dtype == bool) != (name == "mask_mod"):
            expected = "a boolean" if name == "mask_mod" else "a number"
            raise TypeError(f"{name} must return {expected}, got {result.dtype}")
        return result

    def _numbering(self) -> tuple[Any, Any]:
        """Each pair's sequence and head."""
        sequence = _per_sequence(np.arange(math.prod(self.batch)).reshape(self.batch))
        return sequence, np.arange(self.q.shape[-3])[:, None, None]

    def _visible(self, queries: Any, keys: Any) -> NDArray[np.bool_]:
        options, i, j = self.options, queries[:, None], keys
        p, t = self._positions(queries, keys)
        visible: NDArray[np.bool_] = (self.mask[..., i, j] != 0) & (self.bias[..., i, j] != -np.inf)
        if options.causal:
            visible &= t <= p
        if options.window is not None:
            left, right = options.window if np.ndim(options.window) else (options.window - 1, 0)
            if left is not None:
                visible &= p - t <= left
            if right is not None:
                visible &= t - p <= right
        for index, bounds in (i, options.q_range), (j, options.k_range):
            start, stop = (None, None) if bounds is None else bounds
            if start is not None:
                visible &= index >= _per_sequence(start)
            if stop is not None:
                visible &= index < _per_sequence(stop)
        return visible

    def _positions(self, queries: Any, keys: Any) -> tuple[Any, Any]:
        q_offset, k_offset = self.options.q_offset, self.options.k_offset
        if q_offset is None:
            q_offset = self.k.shape[-2] - self.q.shape[-2]
        p = _per_sequence(q_offset) + queries[:, None]
        return p, _per_sequence(0 if k_offset is None else k_offset) + keys

    def _per_head(self, x: Any) -> Floats:
        return np.broadcast_to(_floats(x), self.q.shape[:-2])[..., None, None]


def _listed(options: _Options, shape: tuple[int, ...], kv_heads: int) -> NDArray[np.bool_]:
    """Whether `key_indices` lists each key for each row. `shape` is `(..., Hq, Sq, Sk)`."""
    entries, (*rows, keys) = _floats(options.key_indices), shape
    if (entries * options.key_block >= keys).any():
        raise ValueError(f"key_indices holds {entries.max():.0f}, which lies past the {keys} keys")
    if entries.ndim > 2 and entries.shape[-3] == kv_heads:
        entries = entries.repeat(shape[-3] // max(kv_heads, 1), axis=-3)
    lists = np.broadcast_to(entries.clip(-1).astype(int), (*rows, entries.shape[-1]))
    blocks = np.zeros((*rows, keys + 1), bool)  # the last column takes the unused entries
    np.put_along_axis(blocks, lists, True, axis=-1)
    return blocks[..., np.arange(keys) // options.key_block]


def _per_sequence(x: Any) -> NDArray[Any]:
    """An integer, or one for each batch entry, lined up with `(..., Hq, queries, keys)`."""
    return np.asarray(x.tolist() if hasattr(x, "tolist") else x)[..., None, None, None]


def _dtype(x: Any) -> Any:
    return x.dtype if hasattr(x, "dtype") else np.asarray(x).dtype


def _holds_integers(x: Any) -> bool:
    dtype = _dtype(x)
    return "int" in getattr(dtype, "name", str(dtype)) or 0 in np.shape(x)


def _floats(x: Any) -> Floats:
    if hasattr(x, "detach"):  # a torch tensor, whose bfloat16 NumPy cannot read
        x = x.detach().cpu().double().numpy()
    return np.asarray(x, dtype=np.float64)


def _matrix(name: str, x: Any) -> Floats:
    matrix = _floats(x)
    if matrix.ndim != 2:
        raise ValueError(f"{name} must be a matrix (length, head size), got shape {matrix.shape}")
    return matrix


def _tiles(name: str, size: int, length: int) -> list[NDArray[np.intp]]:
    if not isinstance(size, int | np.integer):
        raise TypeError(f"{name} must be an int, got {size!r}")
    if size < 1:
        raise ValueError(f"{name} must be at least 1, got {size}")
    return [np.arange(start, min(start + size, length)) for start in range(0, length, size)]


def _permuted(tiles: list[NDArray[np.intp]], order: Sequence[int] | None) -> list[NDArray[np.intp]]:
    if order is None:
        return tiles
    order = list(order)
    if sorted(order) != list(range(len(tiles))):
        raise ValueError(f"key_order must be a permutation of range({len(tiles)}), got {order}")
    return [tiles[index] for index in order]
