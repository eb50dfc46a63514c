"""The shapes and dtypes of a call, checked, as a `Problem`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tilewise.problem.call import PER_SEQUENCE, Options, is_captured
from tilewise.problem.dtypes import FLOATS, INTEGERS, QUANTISED, accumulator, cache_dtypes

MAX_HEAD_SIZE = 1024
MAX_LENGTH = 2**30  # indices within a sequence, and the sum of two, fit int32

CAPTURED = ("bool", *INTEGERS, *FLOATS)  # the dtypes that a rule can read

Shape = tuple[int, ...]


class Spec(NamedTuple):
    """An array without its contents."""

    shape: Shape
    dtype: str


class Strides(NamedTuple):
    """An array's strides by role; 0 where it has no such axis or broadcasts along it."""

    batch: tuple[int, ...]  # one for each axis of `Problem.batch`; in a paged cache, the page's
    head: int
    row: int
    column: int


@dataclass(frozen=True)
class Problem:
    options: Options
    specs: Mapping[str, Spec]  # each input and index that is present
    # The roles of an array's last axes: h(ead), s(equence position: row), d (column). The axes
    # before them are batch axes. "out" also serves dq, "lse" all that has one number a row.
    axes: Mapping[str, str]
    batch: Shape  # the sequences: the broadcast leading axes, or (n,) for a packed q
    q_heads: int
    kv_heads: int
    q_len: int  # the rows of a sequence, or of all of them when packed
    k_len: int  # likewise; for a cache, a sequence's capacity
    head_size: int
    value_size: int  # 0 in a call without v
    page_size: int | None

    @property
    def scale(self) -> float:
        return default_scale(self.head_size) if self.options.scale is None else self.options.scale

    @property
    def dtype(self) -> str:
        return self.specs["q"].dtype

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.q_heads // max(self.kv_heads, 1)

    @property
    def shares_lists(self) -> bool:
        """Whether the query heads of a group have the same lists in `key_indices`."""
        heads = _named_sizes(self.specs["key_indices"].shape, self.axes["key_indices"])["h"]
        return bool(heads == 1 or heads == self.kv_heads)

    @property
    def heads_per_list(self) -> int:
        """The query heads that can meet the keys of a list together."""
        return self.group if self.shares_lists else 1

    @property
    def packed(self) -> bool:
        """Whether the sequences' queries follow each other along one axis."""
        return "cu_seqlens_q" in self.specs

    @property
    def new_len(self) -> int:
        """The rows of `k_new`: of one sequence, or of all of them when packed."""
        if "k_new" not in self.specs:
            return 0
        axes = self.axes["k_new"]
        return self.specs["k_new"].shape[axes.index("s") - len(axes)]

    @cached_property
    def written(self) -> tuple[str, ...]:
        """The inputs that an append writes to: the caches, and scales that are per token."""
        names = ("k", "v", "k_scale", "v_scale")
        return tuple(name for name in names if "s" in self.axes.get(name, ""))

    @cached_property
    def without_nan(self) -> tuple[str, ...]:
        """The new tokens that go to a cache which has no way to store a NaN, in code or scale."""
        return tuple(
            f"{name}_new"
            for name in "kv"
            if f"{name}_new" in self.specs
            and self.specs[name].dtype == "int8"
            and f"{name}_scale" not in self.written
        )

    @cached_property
    def out_shape(self) -> Shape:
        if "v" in self.specs:
            return self._shape(self.q_heads, self.q_len, self.value_size)
        weights = self._shape(self.q_heads, self.q_len, self.k_len)
        return (*weights[:-2], self.k_len) if self.options.kind == "mass" else weights

    @property
    def out_dtype(self) -> str:
        return accumulator(self.dtype) if self.options.kind == "mass" else self.dtype

    def gradient_shape(self, name: str) -> Shape:
        """The shape in which a back end writes a gradient, before broadcast axes are summed.

        Those of q, k and v have the axes of "out", and the others those of their input.
        """
        if name == "q":
            return self._shape(self.q_heads, self.q_len, self.head_size)
        if name in ("k", "v"):
            return self._shape(self.kv_heads, self.k_len, self.specs[name].shape[-1])
        per_head = name in ("sinks", "alibi_slopes")
        return (*self.batch, self.q_heads) if per_head else self.specs[name].shape

    def strides(self, name: str, shape: Sequence[int], strides: Sequence[int]) -> Strides:
        """Sort by role the strides of an array whose axes are those of `name`."""
        axes = self.axes[name]
        steps = [0] * (len(self.batch) + len(axes))
        steps += [0 if size == 1 else step for size, step in zip(shape, strides, strict=True)]
        split = len(steps) - len(axes)
        role = dict(zip(axes, steps[split:], strict=True))
        batch = tuple(steps[split - len(self.batch) : split])
        return Strides(batch, role.get("h", 0), role.get("s", 0), role.get("d", 0))

    def _shape(self, heads: int, rows: int, columns: int) -> Shape:
        sizes = {"h": heads, "s": rows, "d": columns}
        return (*(() if self.packed else self.batch), *(sizes[axis] for axis in self.axes["out"]))


class _Rows(NamedTuple):
    """q, k, v or their like, with the axes named."""

    label: str  # as the user knows it, with its shape
    axes: str
    batch: Shape
    heads: int
    length: int
    size: int


def check_shapes(
    options: Options, specs: Mapping[str, Spec], known: Callable[[Any], bool] = bool
) -> Problem:
    """Check all that does not depend on an array's contents.

    Sizes may be a compiler's symbols. `known` then says whether a comparison of them is certainly
    true. Only such comparisons raise, since the check runs again on the real sizes.
    """
    return _Checker(options, specs, known).problem()


def _named_sizes(shape: Shape, axes: str) -> dict[str, int]:
    """The sizes of an array's last axes by their roles, with 1 for those that it lacks."""
    return dict.fromkeys("hsd", 1) | dict(zip(axes[::-1], shape[::-1], strict=False))


def default_scale(head_size: int) -> float:
    return 1 / math.sqrt(head_size)


def argument(name: str, kind: str = "dense") -> str:
    """The argument by which a user knows an input or index."""
    if is_captured(name):
        return "an array that mask_mod or score_mod reads"
    if kind == "cached" and name in ("k", "v"):
        return f"{name}_cache"
    return f"{name[0]}_range" if name.endswith(("_start", "_stop")) else name


@dataclass(frozen=True)
class _Checker:
    options: Options
    specs: Mapping[str, Spec]
    known: Callable[[Any], bool]

    def problem(self) -> Problem:
        options, specs = self.options, self.specs
        self._check_dtypes()
        packed = "cu_seqlens_q" in specs
        q = self._rows("q", packed)
        k = self._rows("k", options.kind == "packed")
        v = self._rows("v", options.kind == "packed") if "v" in specs else k._replace(size=0)
        self._check_heads(q, k, v)
        batch = self._batch(q, k, v)

        matrices = q.axes == k.axes == v.axes == "sd"
        out_axes = q.axes if matrices or packed else options.layout[1:]
        axes = {"q": q.axes, "k": k.axes, "v": v.axes, "out": out_axes, "lse": out_axes[:-1]}
        axes |= {"mask": "hsd", "bias": "hsd", "sinks": "h", "alibi_slopes": "h", "seed": ""}

        page_size, k_len = None, k.length
        if "block_table" in specs:
            page_size, k_len = k.length, k.length * specs["block_table"].shape[1]
        if options.kind == "cached":
            axes |= self._scale_axes(k, v) | self._append_axes(batch, q, k, v)
        # A symbol of `jax.export` raises when it is compared with a number that it may exceed.
        lengths = (n for n in (q.length, k_len) if not hasattr(n, "dimension_as_value"))
        if any(self.known(n > MAX_LENGTH) for n in lengths):
            raise ValueError(f"q and k may have 2**30 rows at most, got {q.length} and {k_len}")

        for name in ("mask", "bias"):
            self._check_broadcast(name, (*batch, q.heads, 1 if packed else q.length, k_len))
        for name in ("sinks", "alibi_slopes"):
            self._check_broadcast(name, (*batch, q.heads))
        for name in PER_SEQUENCE:
            self._check_broadcast(name, batch)
        if "key_indices" in specs:
            axes["key_indices"] = self._list_axes(batch, q, k)

        sizes = (q.heads, k.heads, q.length, k_len, q.size, v.size)
        return Problem(options, specs, axes, batch, *sizes, page_size)

    def _check_dtypes(self) -> None:
        kind, like_q = self.options.kind, (self.specs["q"].dtype,)
        stored = cache_dtypes(*like_q) if kind == "cached" else like_q
        allowed = {"k": stored, "v": stored, "k_new": like_q, "v_new": like_q, "mask": ("bool",)}
        floating = ("q", "bias", "sinks", "alibi_slopes", "k_scale", "v_scale")
        allowed |= dict.fromkeys(floating, FLOATS)
        for name, (_, dtype) in self.specs.items():
            expected = allowed.get(name, CAPTURED if is_captured(name) else INTEGERS)
            if dtype not in expected:
                choice = "integers" if expected is INTEGERS else " or ".join(expected)
                choice += " (the dtype of q)" * (expected == like_q)
                advice = ""
                if name == "mask" and dtype in INTEGERS:
                    advice = "; make a mask of 0 and 1 boolean with mask != 0"
                elif name == "mask":
                    advice = "; an additive mask goes in bias"
                raise TypeError(f"{argument(name, kind)} must hold {choice}, got {dtype}{advice}")

    def _rows(self, name: str, packed: bool) -> _Rows:
        shape, shown = self.specs[name].shape, argument(name, self.options.kind)
        if len(shape) < 2 or (packed and len(shape) > 3):
            expected = "(total, heads, size) or (total, size)" if packed else "2 or more axes"
            raise ValueError(f"{shown} must have {expected}, got shape {shape}")
        axes = "sd" if len(shape) == 2 else "shd" if packed else self.options.layout[1:]
        heads = shape[axes.index("h") - 3] if "h" in axes else 1
        length = shape[axes.index("s") - len(axes)]
        rows = _Rows(f"{shown} {shape}", axes, shape[: -len(axes)], heads, length, shape[-1])
        if self.known(rows.size < 1) or self.known(rows.size > MAX_HEAD_SIZE):
            raise ValueError(f"the head size of {rows.label} must be from 1 to {MAX_HEAD_SIZE}")
        return rows

    def _check_heads(self, q: _Rows, k: _Rows, v: _Rows) -> None:
        if self.known(q.size != k.size):
            raise ValueError(f"{q.label} and {k.label} must have the same head size")
        if self._differ((k.length, k.heads), (v.length, v.heads)):
            raise ValueError(f"{k.label} and {v.label} must have the same length and heads")
        spare = q.heads if self.known(k.heads == 0) else q.heads % k.heads
        if self.known(spare != 0):
            raise ValueError(
                f"the {q.heads} heads of {q.label} must be a multiple of the {k.heads} of {k.label}"
            )

    def _batch(self, q: _Rows, k: _Rows, v: _Rows) -> Shape:
        specs, batch = self.specs, q.batch
        if "cu_seqlens_q" in specs:
            offsets = specs["cu_seqlens_q"].shape
            if len(offsets) != 1 or self.known(offsets[0] < 1):
                raise ValueError(f"cu_seqlens_q must list n + 1 offsets, got shape {offsets}")
            if "cu_seqlens_k" in specs and self._differ(specs["cu_seqlens_k"].shape, offsets):
                raise ValueError(
                    f"cu_seqlens_k must have the shape {offsets} of cu_seqlens_q, "
                    f"got {specs['cu_seqlens_k'].shape}"
                )
            batch = (offsets[0] - 1,)
        if "block_table" in specs:
            table = specs["block_table"].shape
            if len(k.batch) != 1 or self._differ(k.batch, v.batch) or self.known(k.length < 1):
                raise ValueError(
                    f"with block_table, {k.label} and {v.label} must have 4 axes "
                    "and as many pages, each of 1 token or more"
                )
            if len(table) != 2 or self._differ(table[:1], batch):
                raise ValueError(
                    f"block_table must be (sequences, max_pages), got shape {table} "
                    f"where the sequences of {q.label} are {batch}"
                )
            return batch
        together = self._broadcast(batch, k.batch, v.batch)
        if together is None or ("cu_seqlens_q" in specs and self._differ(together, batch)):
            keys = f"{k.label} and {v.label}" if "v" in specs else k.label
            raise ValueError(
                f"the leading axes of {keys} must broadcast with "
                f"the sequences of {q.label}, which are {batch}"
            )
        return together

    def _scale_axes(self, k: _Rows, v: _Rows) -> dict[str, str]:
        """Check the caches' scales, and return their axes."""
        specs, axes = self.specs, {}
        for cache, rows in (("k", k), ("v", v)):
            name, (shape, dtype) = f"{cache}_scale", specs[cache]
            if name not in specs:
                if dtype == "int8":
                    raise ValueError(f"an int8 {cache}_cache needs {name}")
            elif dtype not in QUANTISED:
                raise ValueError(f"{name} needs an int8 or float8 {cache}_cache, got {dtype}")
            elif not self._differ(specs[name].shape, shape[:-1]):
                axes[name] = rows.axes[:-1]
            elif self._broadcasts(specs[name].shape, (rows.heads,)):
                axes[name] = "h"
            else:
                raise ValueError(
                    f"{name} must be a number, or have shape {(rows.heads,)} or {shape[:-1]}, "
                    f"got {specs[name].shape}"
                )
        return axes

    def _append_axes(self, batch: Shape, q: _Rows, k: _Rows, v: _Rows) -> dict[str, str]:
        """Check the new keys and values, and return their axes."""
        specs = self.specs
        if "k_new" not in specs and "v_new" not in specs:
            return {}
        if "k_new" not in specs:
            raise ValueError("v_new must be given together with k_new")
        packed = "cu_seqlens_q" in specs
        news = {name: self._rows(name, packed) for name in ("k_new", "v_new") if name in specs}
        length = q.length if packed else news["k_new"].length
        for new, cache in zip(news.values(), (k, v), strict=False):
            if self._differ((new.heads, new.size), (cache.heads, cache.size)):
                raise ValueError(f"{new.label} must have the heads and head size of {cache.label}")
            if self.known(new.length != length) or (not packed and self._differ(new.batch, batch)):
                raise ValueError(
                    f"{new.label} must hold {length} tokens for the sequences {batch} of {q.label}"
                )
            padded = (1,) * (len(batch) - len(cache.batch)) + cache.batch
            if "block_table" not in specs and self._differ(padded, batch):
                raise ValueError(
                    f"to be appended to, {cache.label} must have the sequences {batch}"
                )
        return {name: new.axes for name, new in news.items()}

    def _list_axes(self, batch: Shape, q: _Rows, k: _Rows) -> str:
        """Check `key_indices`, and return its axes."""
        shape, packed = self.specs["key_indices"].shape, "cu_seqlens_q" in self.specs
        axes = "hsd" if not packed else "sd" if len(shape) <= 2 else "shd"
        sizes = _named_sizes(shape, axes)
        if (
            not shape
            or not self._broadcasts((*shape[:-3], sizes["s"]), (*batch * (not packed), q.length))
            or all(self.known(sizes["h"] != heads) for heads in (1, k.heads, q.heads))
        ):
            target = (q.length, "H", "n") if packed else (*batch, "H", q.length, "n")
            raise ValueError(
                f"key_indices must broadcast to ({', '.join(map(str, target))}), where H is 1, "
                f"the {k.heads} heads of the keys or the {q.heads} of q, got {shape}"
            )
        return axes

    def _check_broadcast(self, name: str, target: Shape) -> None:
        if name in self.specs and not self._broadcasts(shape := self.specs[name].shape, target):
            raise ValueError(f"{argument(name)} must broadcast to {target}, got {shape}")

    def _differ(self, a: Shape, b: Shape) -> bool:
        return len(a) != len(b) or any(self.known(m != n) for m, n in zip(a, b, strict=True))

    def _broadcasts(self, shape: Shape, target: Shape) -> bool:
        together = self._broadcast(target, shape)
        return together is not None and not self._differ(together, target)

    def _broadcast(self, *shapes: Shape) -> Shape | None:
        """NumPy's rule, spelled out so that it also takes symbols."""
        result = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                if self.known(result[axis] == 1):
                    result[axis] = size
                elif self.known(size != 1) and self.known(size != result[axis]):
                    return None
        return tuple(result)
