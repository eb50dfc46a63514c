"""One forward pass of a model over a `KVCache`."""

import functools
import math
import re
import weakref
from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import Any, Unpack, overload

import numpy as np

from tilewise.api import accept_call, run_call, select_keys
from tilewise.cache.manager import Lease, PageManager
from tilewise.cache.numbering import Numbering, Rule, Scoring
from tilewise.cache.selection import list_slots
from tilewise.cache.tables import Integers
from tilewise.cache.tree import Forest
from tilewise.problem.call import Array, check_options, flag, integer, present, within
from tilewise.problem.sequences import enumerate_runs
from tilewise.problem.shapes import MAX_LENGTH
from tilewise.typing import A, Backend, Off, On, StepOptions

_ENDED = "this step has ended; use it only inside its `with` block"


class Step:
    """One forward pass, as `KVCache.step` yields it.

    Its arrays hold the new tokens of all its sequences end to end, in the order of the step's dict.
    """

    def __init__(
        self, manager: PageManager, lease: Lease, counts: Integers, forest: Forest | None
    ) -> None:
        self._manager, self._lease, self._counts, self._forest = manager, lease, counts, forest
        self._pool, self._places = manager.pool, manager.layout.places
        self._pending = set(range(len(self._places)))  # the layers that have had no k and v
        self._irregular = forest is not None or manager.layout.keep_first > 0
        self._scalars: tuple[Any, ...] = ()  # the arguments that `_options` was built from
        self._numberings: dict[int, Numbering] = {}

        before, index = lease.before, self._pool.index
        self._offsets = [0, *accumulate(counts.tolist())]
        self._tokens, self._starts = self._offsets[-1], before.lengths
        cu_seqlens = index(np.array(self._offsets, np.int64))
        # The kernels count only the slots of pages that are still held.
        stored = self._starts[None]
        if manager.layout.windowed:
            stored = stored - before.released.T * manager.layout.page_size
        stored, tables = index(stored), index(lease.tables.block_tables())
        self._indices = [  # for each group
            {"cache_lens": stored[i], "cu_seqlens_q": cu_seqlens, "block_table": tables[i]}
            for i in range(len(stored))
        ]

    @functools.cached_property
    def rows(self) -> dict[Hashable, slice]:
        """For each sequence, the slice of the packed arrays that holds its new tokens."""
        bounds = self._offsets
        return dict(zip(self._lease.names, map(slice, bounds, bounds[1:]), strict=True))

    @functools.cached_property
    def positions(self) -> Array:
        """`(tokens,)` int64: each new token's position in its sequence, as for rotary embedding."""
        sequence, rank = enumerate_runs(self._counts)
        return self._pool.array(
            self._starts[sequence] + (self._forest.depth if self._forest else rank)
        )

    @functools.cached_property
    def windows(self) -> tuple[int | None, ...]:
        """Each layer's window, or None for a layer that has none."""
        return tuple(place.window for place in self._places)

    @overload
    def attend(
        self, layer: int, q: A, k: Any = ..., v: Any = ..., *,
        return_lse: Off = ..., return_max: Off = ..., **options: Unpack[StepOptions],
    ) -> A: ...  # fmt: skip
    @overload
    def attend(
        self, layer: int, q: A, k: Any = ..., v: Any = ..., *,
        return_lse: On, return_max: Off = ..., **options: Unpack[StepOptions],
    ) -> tuple[A, A]: ...  # fmt: skip
    @overload
    def attend(
        self, layer: int, q: A, k: Any = ..., v: Any = ..., *,
        return_lse: bool = ..., return_max: On, **options: Unpack[StepOptions],
    ) -> tuple[A, ...]: ...  # fmt: skip
    @overload
    def attend(
        self, layer: int, q: A, k: Any = ..., v: Any = ..., *,
        return_lse: bool = ..., return_max: bool = ..., **options: Unpack[StepOptions],
    ) -> A | tuple[A, ...]: ...  # fmt: skip
    def attend(
        self,
        layer: int,
        q: Array,
        k: Array = None,
        v: Array = None,
        *,
        causal: bool = True,
        window: int | None = None,
        key_indices: Array = None,
        key_block: int = 1,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Array = None,
        sinks: Array = None,
        mask_mod: Rule | None = None,
        score_mod: Rule | None = None,
        return_lse: bool = False,
        return_max: bool = False,
        lse_base: float = math.e,
        check_finite: bool = False,
        backend: Backend | None = None,
    ) -> Any:
        """Append `k` and `v` to a layer, and let each query attend to its own sequence's keys.

        Args:
            layer: counts from 0. Each layer must get its keys and values exactly once in a step.
            q: `(tokens, Hq, D)`.
            k, v: `(tokens, Hkv, D or Dv)`. A latent cache takes only `k`. Leave both out to attend
                again to a layer that already has this step's keys.
            window: defaults to the layer's own window, and may not be wider than that.
            key_indices, key_block: as in `attention`, with the shape `(tokens, H, n)`. They list
                positions in each token's own sequence. A step with a tree does not take them.
            mask_mod, score_mod: `b` is a sequence's place in the step, and `q_idx` and `kv_idx` are
                positions in the sequence, as in `positions`.

        The other options, and the result, are those of `varlen_attention`.

        >>> from tilewise import KVCache
        >>> cache = KVCache(layers=1, kv_heads=1, head_size=8, dtype="float32")
        >>> cache.add("a")
        >>> x = np.ones((3, 1, 8), "float32")
        >>> with cache.step({"a": 3}) as step:
        ...     step.attend(0, x, x, x).shape
        (3, 1, 8)
        """
        if type(layer) is not int:
            layer = integer("layer", layer)
        if not self._lease.is_open():
            raise RuntimeError(_ENDED)
        self._check(layer, q, k, v)
        group, slab, widest = self._places[layer]
        if window is not None or widest is not None:
            window = _check_window(layer, window, widest, causal)
        if self._irregular or mask_mod is not None or score_mod is not None:
            if self._forest is not None and not flag("causal", causal):
                raise ValueError("a step with a tree needs causal=True")
            scoring = Scoring(window, alibi_slopes, mask_mod, score_mod)
            window, alibi_slopes, mask_mod, score_mod = self._numbering(group).translate(scoring, q)

        # This is `cached_attention`, with the part that all layers share built once. It need not
        # check for overlapping writes, since only one sequence holds a page that is written to.
        scalars = causal, window, scale, softcap, 0.0, check_finite, backend, return_max
        if scalars != self._scalars:
            self._options = check_options("cached", "bhsd", *scalars, False)
            self._scalars = scalars
        inputs, indices = {"q": q, **self._pool.slab(slab)}, self._indices[group]
        if k is None:
            offsets = indices["cu_seqlens_q"]
            indices = indices | {"cache_lens": indices["cache_lens"] + offsets[1:] - offsets[:-1]}
        else:
            inputs["k_new"] = k
        if v is not None:
            inputs["v_new"] = v
        if sinks is not None or alibi_slopes is not None:
            inputs |= present(sinks=sinks, alibi_slopes=alibi_slopes)
        options = self._options
        if key_indices is not None or key_block != 1:
            if self._forest is not None:
                raise ValueError("a step with a tree does not take key_indices or key_block")
            options, inputs = select_keys(options, inputs, key_indices, key_block)
        try:
            framework, call = accept_call(options, inputs, indices, None)
            if key_indices is not None:
                call = list_slots(
                    framework, call, self._pool, self._lease.tables, group, self._counts
                )
            if mask_mod is not None or score_mod is not None:
                call = framework.with_rules(call, mask_mod, score_mod, aligned=True)
            result = run_call(framework, call, return_lse, lse_base)
        except (TypeError, ValueError) as error:
            error.args = tuple(_reword(x) if isinstance(x, str) else x for x in error.args)
            raise
        self._pending.discard(layer)
        return result

    def accept(self, sequence: Hashable, node: int) -> None:
        """When the block ends, keep the path from a root of the sequence's tree to `node`.

        Without this call, or with a `node` of -1, none of the tree's tokens is kept.

        >>> from tilewise import KVCache
        >>> cache = KVCache(layers=1, kv_heads=1, head_size=8, dtype="float32")
        >>> cache.add("a")
        >>> with cache.step({"a": 4}, parents={"a": [-1, 0, 0, 2]}) as step:
        ...     out = step.attend(0, *np.ones((3, 4, 1, 8), "float32"))
        ...     step.accept("a", 3)
        >>> step.positions, cache.length("a")
        (array([0, 1, 1, 2]), 3)
        """
        if not self._lease.is_open():
            raise RuntimeError(_ENDED)
        if self._forest is None or not self._forest.accept(sequence, node):
            raise ValueError(f"this step has no tree for the sequence {sequence!r}; see parents")

    def _numbering(self, group: int) -> Numbering:
        if group not in self._numberings:
            arguments = self._pool, self._lease.tables, group, self._counts, self._forest
            self._numberings[group] = Numbering(*arguments)
        return self._numberings[group]

    def _commit(self) -> None:
        if not self._lease.is_open():
            raise RuntimeError(_ENDED)
        if self._pending and self._tokens:
            raise RuntimeError(
                f"the step was undone, since the layers {sorted(self._pending)} had no k and v; "
                "call step.attend for every layer, or give a transformers model cache_step=step"
            )
        if self._forest is None:
            self._manager.commit(self._lease)
        else:
            self._gather_paths(self._forest)
            self._manager.commit(self._lease, self._starts + self._forest.kept())

    def _gather_paths(self, forest: Forest) -> None:
        """Move each accepted path's nodes next to each other.

        Only slots past the old lengths are written, so an interrupt here loses no stored token.
        """
        sequences, nodes, ranks = forest.moves()
        tables, layout, starts = self._lease.tables, self._manager.layout, self._starts[sequences]
        for group in range(len(layout.windows)) if len(nodes) else ():
            sources = tables.slots(group, sequences, starts + nodes)
            targets = tables.slots(group, sequences, starts + ranks)
            for slab in range(layout.depth):
                self._pool.scatter(slab, *targets, self._pool.gather(slab, *sources))

    def _check(self, layer: int, q: Array, k: Array, v: Array) -> None:
        pool = self._pool
        if k is None or layer not in self._pending:
            if not 0 <= layer < len(self._places):
                raise ValueError(f"layer must be from 0 to {len(self._places) - 1}, got {layer}")
            if k is not None:
                raise ValueError(f"layer {layer} has already had its k and v in this step")
            if layer in self._pending:
                raise ValueError(f"layer {layer} needs k and v, which it has not had in this step")
        if (v is None) is not (k is None or pool.shape.latent):
            raise ValueError(
                "a latent cache takes k alone, whose first columns are the values"
                if pool.shape.latent
                else "k and v must be given together, unless the cache has latent=True"
            )
        if not isinstance(q, pool.array_type):
            raise TypeError(
                f"q must be a {pool.xp.__name__} array like the cache, got {type(q).__name__}"
            )
        if len(shape := q.shape) != 3 or shape[0] != self._tokens:
            raise ValueError(
                f"q must be ({self._tokens}, heads, head size), with a row for each new token, "
                f"got shape {tuple(shape)}"
            )


def _reword(message: str) -> str:
    """An error of `cached_attention`, in terms of the arguments that `attend` was given."""
    message = re.sub(r"^cached_attention\b", "attend", message).replace(", or use attention", "")
    dtypes = r"^[kv]_cache must hold (\w+).*, got (\w+)$"
    message = re.sub(dtypes, r"q holds \1, which a \2 cache cannot serve", message)
    pages = r"\b[kv]_cache \(\d+, (\d+), \d+, (\d+)\)"
    message = re.sub(pages, r"the cache (\1 heads of size \2)", message)
    return re.sub(r"\b([kv])_new\b", r"\1", re.sub(r"\b[kv]_cache\b", "the cache", message))


def _check_window(layer: int, window: Any, widest: int | None, causal: Any) -> int | None:
    """The window to apply, given the call's `window` and the layer's, which is `widest`."""
    if causal is not True and not flag("causal", causal):
        raise ValueError(
            f"layer {layer} has a window of {window or widest}, so it needs causal=True"
        )
    if window is None:
        return widest
    size = within("window", window, 1)
    if widest is not None and size > widest:
        raise ValueError(f"window={size} is wider than the {widest} of layer {layer}")
    return size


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

    def __init__(self, manager: PageManager, tokens: Mapping[Hashable, int], parents: Any) -> None:
        self._manager, self._tokens, self._parents = manager, tokens, parents
        self._step: Step | None = None
        self.statement: Callable[[], object] | None = None

    def __enter__(self) -> Step:
        if self._step is not None:
            raise RuntimeError("a step can be entered only once; call cache.step again")
        counts = check_counts(self._tokens)
        no_trees = self._parents is None or (
            isinstance(self._parents, Mapping) and not self._parents
        )
        forest = None if no_trees else Forest(self._tokens, counts, self._parents)
        # Without a `with` statement, as in an ExitStack, the step lasts as long as this object.
        owner = self.statement if self.statement and self.statement() else weakref.ref(self)
        lease = Lease(owner, dict(self._tokens))
        try:
            self._manager.begin(lease, counts)
            self._step = Step(self._manager, lease, counts, forest)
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
    """Checks the argument `tokens`, and returns each sequence's number of new tokens."""
    if not isinstance(tokens, Mapping):
        raise TypeError(
            f"tokens must map each sequence to a number of new tokens, got {type(tokens).__name__}"
        )
    counts = list(tokens.values())
    if set(map(type, counts)) != {int} or min(counts) < 0 or max(counts) > MAX_LENGTH:
        counts = [within(f"tokens[{name!r}]", n, 0, MAX_LENGTH) for name, n in tokens.items()]
    return np.array(counts, np.int64)
