"""The shapes and dtypes of a call, checked, as a `Problem`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewise.problem.call import Options
from tilewise.problem.dtypes import FLOATS, INTEGERS, QUANTISED

MAX_HEAD_SIZE = 1024
MAX_LENGTH = 2**30  # indices within a sequence, and the sum of two, fit int32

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
    value_size: int
    page_size: int | None
    scale: float

    @property
    def dtype(self) -> str:
        return self.specs["q"].dtype

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.q_heads // self.kv_heads

    @property
    def packed(self) -> bool:
        """Whether the sequences' queries follow each other along one axis."""
        return "cu_seqlens_q" in self.specs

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
        return self._shape(self.q_heads, self.q_len, self.value_size)

    def gradient_shape(self, name: str) -> Shape:
        """The shape in which a back end writes a gradient, before broadcast axes are summed.

        Those of q, k and v have the axes of "out", and the others those of their input.
        """
        if name == "q":
            return self._shape(self.q_heads, self.q_len, self.head_size)
        if name in ("k", "v"):
            return self._shape(self.kv_heads, self.k_len, self.specs[name].shape[-1])
        return self.specs["bias"].shape if name == "bias" else (*self.batch, self.q_heads)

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


def check_shapes(options: Options, specs: Mapping[str, Spec]) -> Problem:
    """Check all that does not depend on an array's contents."""
    _check_dtypes(options, specs)
    packed = "cu_seqlens_q" in specs
    q = _rows(options, specs, "q", packed)
    k, v = (_rows(options, specs, name, options.kind == "packed") for name in "kv")
    _check_heads(q, k, v)
    batch = _batch(specs, q, k, v)

    matrices = q.axes == k.axes == v.axes == "sd"
    out_axes = q.axes if matrices or packed else options.layout[1:]
    axes = {"q": q.axes, "k": k.axes, "v": v.axes, "out": out_axes, "lse": out_axes[:-1]}
    axes |= {"mask": "hsd", "bias": "hsd", "sinks": "h", "alibi_slopes": "h", "seed": ""}

    page_size, k_len = None, k.length
    if "block_table" in specs:
        page_size, k_len = k.length, k.length * specs["block_table"].shape[1]
    if options.kind == "cached":
        axes |= _check_scales(specs, k, v) | _check_append(options, specs, batch, q, k, v)
    if any(type(n) is int and n > MAX_LENGTH for n in (q.length, k_len)):  # not if symbolic
        raise ValueError(f"q and k may have 2**30 rows at most, got {q.length} and {k_len}")

    for name in ("mask", "bias"):
        _check_broadcast(specs, name, (*batch, q.heads, 1 if packed else q.length, k_len))
    for name in ("sinks", "alibi_slopes"):
        _check_broadcast(specs, name, (*batch, q.heads))
    for name in ("q_offset", "k_offset", "q_start", "q_stop", "k_start", "k_stop", "cache_lens"):
        _check_broadcast(specs, name, batch)

    scale = 1 / math.sqrt(q.size) if options.scale is None else options.scale
    sizes = (q.heads, k.heads, q.length, k_len, q.size, v.size)
    return Problem(options, specs, axes, batch, *sizes, page_size, scale)


def argument(name: str, kind: str = "dense") -> str:
    """The argument by which a user knows an input or index."""
    if kind == "cached" and name in ("k", "v"):
        return f"{name}_cache"
    return f"{name[0]}_range" if name.endswith(("_start", "_stop")) else name


def _check_dtypes(options: Options, specs: Mapping[str, Spec]) -> None:
    like_q = (specs["q"].dtype,)
    stored = like_q + tuple(QUANTISED) if options.kind == "cached" else like_q
    allowed = {"k": stored, "v": stored, "k_new": like_q, "v_new": like_q, "mask": ("bool",)}
    allowed |= dict.fromkeys(("q", "bias", "sinks", "alibi_slopes", "k_scale", "v_scale"), FLOATS)
    for name, spec in specs.items():
        expected = allowed.get(name, INTEGERS)
        if spec.dtype not in expected:
            choice = "integers" if expected is INTEGERS else " or ".join(expected)
            hint = {"mask": "; an additive mask goes in bias"}.get(name, "")
            hint = " (the dtype of q)" if expected == like_q else hint
            raise TypeError(
                f"{argument(name, options.kind)} must hold {choice}{hint}, got {spec.dtype}"
            )


def _rows(options: Options, specs: Mapping[str, Spec], name: str, packed: bool) -> _Rows:
    shape, shown = specs[name].shape, argument(name, options.kind)
    if len(shape) < 2 or (packed and len(shape) > 3):
        expected = "(total, heads, size) or (total, size)" if packed else "2 or more axes"
        raise ValueError(f"{shown} must have {expected}, got shape {shape}")
    axes = "sd" if len(shape) == 2 else "shd" if packed else options.layout[1:]
    heads = shape[axes.index("h") - 3] if "h" in axes else 1
    length = shape[axes.index("s") - len(axes)]
    rows = _Rows(f"{shown} {shape}", axes, shape[: -len(axes)], heads, length, shape[-1])
    if not 1 <= rows.size <= MAX_HEAD_SIZE:
        raise ValueError(f"the head size of {rows.label} must be from 1 to {MAX_HEAD_SIZE}")
    return rows


def _check_heads(q: _Rows, k: _Rows, v: _Rows) -> None:
    if q.size != k.size:
        raise ValueError(f"{q.label} and {k.label} must have the same head size")
    if k.length != v.length or k.heads != v.heads:
        raise ValueError(f"{k.label} and {v.label} must have the same length and heads")
    if k.heads == 0 or q.heads % k.heads != 0:
        raise ValueError(
            f"the {q.heads} heads of {q.label} must be a multiple of the {k.heads} of {k.label}"
        )


def _batch(specs: Mapping[str, Spec], q: _Rows, k: _Rows, v: _Rows) -> Shape:
    batch = q.batch
    if "cu_seqlens_q" in specs:
        offsets = specs["cu_seqlens_q"].shape
        if len(offsets) != 1 or offsets[0] < 1:
            raise ValueError(f"cu_seqlens_q must list n + 1 offsets, got shape {offsets}")
        if "cu_seqlens_k" in specs and specs["cu_seqlens_k"].shape != offsets:
            raise ValueError(
                f"cu_seqlens_k must have the shape {offsets} of cu_seqlens_q, "
                f"got {specs['cu_seqlens_k'].shape}"
            )
        batch = (offsets[0] - 1,)
    if "block_table" in specs:
        table = specs["block_table"].shape
        if len(k.batch) != 1 or k.batch != v.batch or k.length < 1:
            raise ValueError(
                f"with block_table, {k.label} and {v.label} must have 4 axes "
                "and as many pages, each of 1 token or more"
            )
        if len(table) != 2 or table[:1] != batch:
            raise ValueError(
                f"block_table must be (sequences, max_pages), got shape {table} "
                f"where the sequences of {q.label} are {batch}"
            )
        return batch
    together = _broadcast(batch, k.batch, v.batch)
    if together is None or ("cu_seqlens_q" in specs and together != batch):
        raise ValueError(
            f"the leading axes of {k.label} and {v.label} must broadcast with "
            f"the sequences of {q.label}, which are {batch}"
        )
    return together


def _check_scales(specs: Mapping[str, Spec], k: _Rows, v: _Rows) -> dict[str, str]:
    """The axes of the caches' scales."""
    axes = {}
    for cache, rows in (("k", k), ("v", v)):
        name, (shape, dtype) = f"{cache}_scale", specs[cache]
        if name not in specs:
            if dtype == "int8":
                raise ValueError(f"an int8 {cache}_cache needs {name}")
        elif dtype not in QUANTISED:
            raise ValueError(f"{name} needs an int8 or float8 {cache}_cache, got {dtype}")
        elif specs[name].shape == shape[:-1]:
            axes[name] = rows.axes[:-1]
        elif specs[name].shape in ((), (1,), (rows.heads,)):
            axes[name] = "h"
        else:
            raise ValueError(
                f"{name} must be a number, or have shape {(rows.heads,)} or {shape[:-1]}, "
                f"got {specs[name].shape}"
            )
    return axes


def _check_append(
    options: Options, specs: Mapping[str, Spec], batch: Shape, q: _Rows, k: _Rows, v: _Rows
) -> dict[str, str]:
    """The axes of the new keys and values."""
    if "k_new" not in specs and "v_new" not in specs:
        return {}
    if "k_new" not in specs or "v_new" not in specs:
        raise ValueError("k_new and v_new must be given together")
    packed = "cu_seqlens_q" in specs
    k_new, v_new = (_rows(options, specs, name, packed) for name in ("k_new", "v_new"))
    length = q.length if packed else k_new.length
    for new, cache in ((k_new, k), (v_new, v)):
        if (new.heads, new.size) != (cache.heads, cache.size):
            raise ValueError(f"{new.label} must have the heads and head size of {cache.label}")
        if new.length != length or (not packed and new.batch != batch):
            raise ValueError(
                f"{new.label} must hold {length} tokens for the sequences {batch} of {q.label}"
            )
        if "block_table" not in specs and math.prod(cache.batch) != math.prod(batch):
            raise ValueError(f"to be appended to, {cache.label} must have the sequences {batch}")
    return {"k_new": k_new.axes, "v_new": v_new.axes}


def _check_broadcast(specs: Mapping[str, Spec], name: str, target: Shape) -> None:
    if name in specs and _broadcast(specs[name].shape, target) != target:
        raise ValueError(f"{argument(name)} must broadcast to {target}, got {specs[name].shape}")


def _broadcast(*shapes: Shape) -> Shape | None:
    """NumPy's rule, spelled out so that it also takes the symbolic sizes of a compiler."""
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != 1 and size != result[axis]:
                return None
    return tuple(result)
