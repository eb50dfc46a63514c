"""Lists, numbers and arrays in other forms, turned into what a back end takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.arrays.framework import Framework
from tilewise.problem.call import Array, Arrays, Call, integer
from tilewise.problem.dtypes import FLOATS, QUANTISED
from tilewise.problem.record import Memory
from tilewise.problem.shapes import MAX_LENGTH, argument
from tilewise.problem.visibility import MAX_OFFSET

_PYTHON = (list, tuple, int, float)
_HOST = (*_PYTHON, np.ndarray, np.generic)
_BOUNDS = {"q_range": ("q_start", "q_stop"), "k_range": ("k_start", "k_stop")}


def accept_inputs(framework: Framework, inputs: Arrays, kind: str) -> Arrays:
    """`inputs` with every one an array of `framework`."""
    q, owns = inputs["q"], framework.owns
    accepted = {
        "q": q if owns(q) and framework.namespace is not np else _as_numpy("q", q, "float64")
    }
    for name, x in inputs.items():
        if name != "q":
            appends = "k_new" in inputs
            accepted[name] = x if owns(x) else _adopt(framework, name, x, accepted, kind, appends)
    return accepted


def accept_indices(framework: Framework, indices: Arrays) -> Arrays:
    """Each index as an int or an array that `Memory.write` takes. Most are so already."""
    accepted = {}
    for name, x in indices.items():
        if type(x) is int:
            accepted[name] = x if -MAX_OFFSET <= x <= MAX_OFFSET else host_index(name, x)
        elif type(x) is np.ndarray:
            ready = x.dtype.kind in "iu" and x.dtype.isnative
            accepted[name] = x if ready else _integer_array(name, x)
        else:
            accepted[name] = x if framework.owns(x) else _integer_array(name, x)
    return accepted


def accept_parts(framework: Framework, name: str, parts: Sequence[Any]) -> list[Array]:
    """An argument of `merge`."""
    for x in parts:
        if not framework.owns(x) and not (framework.namespace is np and isinstance(x, _HOST)):
            raise TypeError(f"{name} must hold {framework.name} arrays, got {type(x).__name__}")
    return [x if framework.owns(x) else _as_numpy(name, x, "float64") for x in parts]


def add_ranges(call: Call, ranges: dict[str, Any]) -> None:
    """Add to the indices of `call` those that "q_range" and "k_range" stand for."""
    for name, bounds in ranges.items():
        if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
            error = ValueError if isinstance(bounds, (tuple, list)) else TypeError
            raise error(
                f"{name} must be a pair (start, stop), got {bounds!r}; "
                f"for a length for each sequence, write {name}=(0, lengths)"
            )
        if type(bounds) is list:
            _refuse_ambiguous_range(name, bounds, call)
        for index, x in zip(_BOUNDS[name], bounds, strict=True):
            if x is not None:
                call.indices[index] = x


def _refuse_ambiguous_range(name: str, bounds: list[Any], call: Call) -> None:
    """With two sequences, a list of two ints could as well be their two lengths."""
    if "cu_seqlens_q" in call.indices:
        two = np.shape(call.indices["cu_seqlens_q"]) == (3,)
    else:
        batched = "q" if "block_table" in call.indices else "qkv"
        two = any(call.inputs[x].shape[-4:-3] == (2,) for x in batched if x in call.inputs)
    if two and all(x is not None and np.ndim(x) == 0 for x in bounds):
        raise ValueError(
            f"{name}={bounds} is ambiguous for a batch of two; write {name}=(0, {bounds}) for "
            f"their two lengths, or {name}={tuple(bounds)} for the start and stop of both"
        )


def host_index(name: str, x: Any) -> Any:
    """An index that lies on the host, as an int or a private int64 NumPy array."""
    if type(x) is not int:
        values = _integer_array(name, x)
        x = values.astype(np.int64, order="C")
        if values.itemsize < 8 or name == "block_table" or not values.size:
            return x
        extreme = max(int(values.max()), -int(values.min()))
    else:
        extreme = abs(x)
    if extreme <= MAX_OFFSET:
        return x
    if name.endswith(("_start", "_stop")):  # a range's bound may lie any distance beyond the rows
        return _clip(x if type(x) is int else values)  # before int64 wraps a uint64
    raise ValueError(f"{name} must lie within +-2**59, got a magnitude of {extreme}")


def host_indices(memory: Memory, indices: Arrays) -> Arrays:
    """`host_index` of each of the indices that `accept_indices` gave. All must lie on the host."""
    return {
        name: host_index(name, x if type(x) is int else memory.numpy(x))
        for name, x in indices.items()
    }


def seed_bits(seed: Any) -> int:
    """The low 64 bits of a user's seed, as an int64."""
    return (integer("seed", seed, "an int or None") + 2**63) % 2**64 - 2**63


def _integer_array(name: str, x: Any) -> np.ndarray[Any, Any]:
    values = _as_numpy(argument(name), x, None)
    if values.dtype.kind in "iu":
        return values
    if values.size:
        raise TypeError(f"{argument(name)} must hold integers of 64 bits at most, got {x!r}")
    return values.astype(np.int64)


def _narrow_entries(entries: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Within int32, since JAX would wrap the others into entries that look valid."""
    fits = not entries.size or (entries.min() >= -MAX_LENGTH and entries.max() <= MAX_LENGTH)
    return entries if fits else np.where(entries < 0, -1, entries.clip(0, MAX_LENGTH).astype(int))


def _clip(x: Any) -> Any:
    if type(x) is int:
        return max(-MAX_OFFSET, min(x, MAX_OFFSET))
    return np.array(x.clip(-MAX_OFFSET, MAX_OFFSET), np.int64, order="C")


def _is_written(name: str, x: Array, inputs: Arrays) -> bool:
    """Whether an append writes to this input: a cache, or scales that are per token."""
    if not name.endswith("_scale") or not x.ndim:
        return name in ("k", "v")
    return tuple(x.shape) == tuple(inputs[name[0]].shape[:-1])


def _adopt(
    framework: Framework, name: str, x: Any, earlier: Arrays, kind: str, appends: bool
) -> Array:
    """`earlier` has the inputs that come before this one, accepted."""
    q, shown = earlier["q"], argument(name, kind)
    like_q = name in ("k", "v", "k_new", "v_new")
    foreign_rows = like_q and framework.namespace is not np and not isinstance(x, _PYTHON)
    if foreign_rows or not isinstance(x, _HOST):
        raise TypeError(f"{shown} must be a {framework.name} array like q, got {type(x).__name__}")
    dtype = None if name in ("mask", "key_indices") else "float64"
    traced = framework.adopt_traced(x, dtype if isinstance(x, _PYTHON) else None, q)
    values = _as_numpy(shown, x, dtype) if traced is None else traced
    if name == "key_indices" and traced is None:
        values = _narrow_entries(_integer_array(name, x))
    in_place = framework.namespace is np and isinstance(x, np.ndarray) and x.dtype.isnative
    if appends and not in_place and _is_written(name, values, earlier):
        raise TypeError(
            f"an append writes to {shown}, so it must be a {framework.name} array "
            f"in native byte order, got {type(x).__name__}"
        )
    adopted = framework.adopt(values, q) if traced is None else traced
    if like_q and isinstance(x, _PYTHON):
        return framework.cast(adopted, framework.spec(q).dtype)
    return adopted


def _as_numpy(name: str, x: Any, dtype: str | None) -> np.ndarray[Any, Any]:
    """`x` as a plain NumPy array. Python's own numbers, which have no dtype, get `dtype`."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} must not be a masked array, whose mask would be lost")
    try:
        values = np.asarray(x)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array or a regular list of numbers: {error}") from None
    if values.dtype.kind not in "biu" and values.dtype.name not in (*FLOATS, *QUANTISED):
        raise TypeError(f"{name} must hold numbers of 64 bits at most, got {values.dtype}")
    if dtype is not None and isinstance(x, (*_PYTHON, np.integer)) and values.dtype.kind in "iuf":
        return values.astype(dtype)
    return values.astype(values.dtype.newbyteorder("="), copy=False)
