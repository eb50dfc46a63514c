"""Lists, numbers and arrays in other forms, turned into what a back end takes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewise.arrays.framework import Framework
from tilewise.problem.call import Array, Inputs, integer
from tilewise.problem.dtypes import FLOATS, QUANTISED
from tilewise.problem.shapes import argument
from tilewise.problem.visibility import MAX_OFFSET

_PYTHON = (list, tuple, int, float)
_HOST = (*_PYTHON, np.ndarray, np.generic)


def accept_inputs(framework: Framework, inputs: Inputs, kind: str) -> Inputs:
    """`inputs` with every one an array of `framework`."""
    owns = framework.owns
    for x in inputs:
        if x is not None and not owns(x):
            break
    else:
        if inputs.q is not None and inputs.k is not None and inputs.v is not None:
            return inputs
    q = (
        inputs.q
        if owns(inputs.q) and framework.namespace is not np
        else _as_numpy("q", inputs.q, "float64")
    )
    accepted = [q]
    for name, x in zip(Inputs._fields[1:], inputs[1:], strict=True):
        if name in ("k", "v") if x is None else not owns(x):
            x = _adopt(framework, name, x, accepted, kind, inputs.k_new is not None)
        accepted.append(x)
    return Inputs(*accepted)


def check_shared(inputs: Inputs, name: str) -> None:
    """Refuse to append different keys and values where "k" or "k_scale" also serves the values."""
    paired = inputs.k_new is not None and inputs.v_new is not None
    if paired and _is_written(name, getattr(inputs, name), inputs):
        shown = argument(name, "cached")
        raise ValueError(
            f"{shown} and v{shown[1:]} are one array, so v_new would overwrite what k_new stores; "
            "give each its own array, or pass one array as both k_new and v_new"
        )


def accept_parts(framework: Framework, name: str, parts: Sequence[Any]) -> list[Array]:
    """An argument of `merge`."""
    for x in parts:
        if not framework.owns(x) and not (framework.namespace is np and isinstance(x, _HOST)):
            raise TypeError(f"{name} must hold {framework.name} arrays, got {type(x).__name__}")
    return [x if framework.owns(x) else _as_numpy(name, x, "float64") for x in parts]


def accept_range(name: str, bounds: Any) -> tuple[Any, Any]:
    if bounds is None:
        return None, None
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        error = ValueError if isinstance(bounds, (tuple, list)) else TypeError
        raise error(f"{name} must be a pair (start, stop), got {bounds!r}")
    return bounds[0], bounds[1]


def host_index(name: str, x: Any) -> Any:
    """An index that lies on the host, as an int or a private int64 NumPy array."""
    if type(x) is not int:
        values = _as_numpy(argument(name), x, None)
        if values.dtype.kind not in "iu" and values.size:
            raise TypeError(f"{argument(name)} must hold integers of 64 bits at most, got {x!r}")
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


def seed_bits(seed: Any) -> int:
    """The low 64 bits of a user's seed, as an int64."""
    return (integer("seed", seed, "an int or None") + 2**63) % 2**64 - 2**63


def _clip(x: Any) -> Any:
    if type(x) is int:
        return max(-MAX_OFFSET, min(x, MAX_OFFSET))
    return np.array(x.clip(-MAX_OFFSET, MAX_OFFSET), np.int64, order="C")


def _is_written(name: str, x: Array, inputs: Sequence[Array]) -> bool:
    """Whether an append writes to this input: a cache, or scales that are per token."""
    if not name.endswith("_scale") or not x.ndim:
        return name in ("k", "v")
    return tuple(x.shape) == tuple(inputs[Inputs._fields.index(name[0])].shape[:-1])


def _adopt(
    framework: Framework, name: str, x: Any, earlier: Sequence[Array], kind: str, appends: bool
) -> Array:
    """`earlier` has the inputs that come before this one, accepted."""
    q, shown = earlier[0], argument(name, kind)
    like_q = name in ("k", "v", "k_new", "v_new")
    foreign_rows = like_q and framework.namespace is not np and not isinstance(x, _PYTHON)
    if foreign_rows or not isinstance(x, _HOST):
        raise TypeError(f"{shown} must be a {framework.name} array like q, got {type(x).__name__}")
    dtype = None if name == "mask" else "float64"
    traced = framework.adopt_traced(x, dtype if isinstance(x, _PYTHON) else None, q)
    values = _as_numpy(shown, x, dtype) if traced is None else traced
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
