"""One sequence as a flat dict of arrays. docs/serving.md describes this stored format."""

import zlib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tilewise.cache.manager import PageManager
from tilewise.cache.pool import dtype_name
from tilewise.cache.tables import Integers, Tables
from tilewise.problem.call import Array

VERSION = 1
_MAX_LENGTH = 2**59  # so that sums of lengths and windows fit int64


class _Entry(NamedTuple):
    """An array of a state, in a form that is the same for NumPy and torch."""

    dtype: str
    bits: np.ndarray[Any, Any]  # contiguous integers of the same width


def export_sequence(manager: PageManager, name: Hashable) -> dict[str, Array]:
    layout, pool, record = manager.layout, manager.pool, manager.record(name)
    header = {
        "version": VERSION,
        "length": record[0],
        "floor": record[1],
        "keep_first": layout.keep_first,
        "windows": layout.layer_windows,
    }
    state = {key: pool.xp.asarray(np.array(x, np.int64), device="cpu") for key, x in header.items()}
    for layer, slab, slots in _slots(Tables.of(layout, [record])):
        for part, rows in zip(pool.parts, pool.gather(slab, *slots), strict=True):
            host = pool.xp.asarray(_entry(part.name, rows).bits, device="cpu")
            state[_key(layer, part.name)] = host.view(part.dtype)
    checksum = _checksum({key: _entry(key, x) for key, x in state.items()})
    return state | {"checksum": pool.xp.asarray(np.array(checksum, np.int64), device="cpu")}


def load_sequence(manager: PageManager, name: Hashable, state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a dict from KVCache.export, got {type(state).__name__}")
    entries, pool = {key: _entry(key, x) for key, x in state.items()}, manager.pool
    length, floor = _check_header(manager, entries)
    _check_arrays(manager, entries, length, floor)
    if _number(entries, "checksum") != _checksum(entries):
        raise ValueError("the state is damaged: its contents do not match its checksum")

    def fill(tables: Tables) -> None:
        pool.clear(tables.pages)  # the state may not fill a page that holds another's old tokens
        for layer, slab, slots in _slots(tables):
            rows = [pool.array(entries[_key(layer, part.name)].bits) for part in pool.parts]
            pool.scatter(slab, *slots, rows)

    manager.create(name, length, floor, fill)


def _check_header(manager: PageManager, entries: Mapping[str, _Entry]) -> tuple[int, int]:
    """Checks that the state comes from a cache like this one. Returns its length and its floor."""
    layout, version = manager.layout, _number(entries, "version")
    if version != VERSION:
        raise ValueError(f"the state has version {version}, but this tilewise reads only {VERSION}")
    length, floor = _number(entries, "length"), _number(entries, "floor")
    if not 0 <= floor <= length <= _MAX_LENGTH:
        raise ValueError(f"the state is damaged: its length is {length} and its floor {floor}")
    windows = _find(entries, "windows", "int64").ravel().tolist()
    latent = not any(_key(layer, "v") in entries for layer in range(len(windows)))
    for what, found, own in (
        ("layers", len(windows), len(layout.places)),
        ("window", [size or None for size in windows], [x or None for x in layout.layer_windows]),
        ("keep_first", _number(entries, "keep_first"), layout.keep_first),
        ("latent", latent, manager.pool.shape.latent),
    ):
        if found != own:
            raise ValueError(f"the state has {what}={found}, but this cache has {what}={own}")
    return length, floor


def _check_arrays(
    manager: PageManager, entries: Mapping[str, _Entry], length: int, floor: int
) -> None:
    known = {"version", "length", "floor", "keep_first", "windows", "checksum"}
    for layer, place in enumerate(manager.layout.places):
        tokens = sum(map(len, manager.layout.live_ranges(place.group, length, floor)))
        for part in manager.pool.parts:
            key = _key(layer, part.name)
            found, shape = _find(entries, key, dtype_name(part.dtype)).shape, (tokens, *part.shape)
            if found != shape:
                raise ValueError(
                    f"state[{key!r}] must have shape {shape} for its length of {length} and this "
                    f"cache's heads and sizes, got {found}"
                )
            known.add(key)
    for key in entries:
        if key not in known:
            raise ValueError(f"the state has an entry {key!r}, for which this cache has no place")


def _slots(tables: Tables) -> Iterator[tuple[int, int, tuple[Integers, Integers]]]:
    """For each layer: its number, its slab, and the pages and rows of the sequence's tokens."""
    length, floor = int(tables.lengths[0]), int(tables.floors[0])
    for layer, (group, slab, _) in enumerate(tables.layout.places):
        ranges = tables.layout.live_ranges(group, length, floor)
        positions = np.concatenate([np.arange(run.start, run.stop) for run in ranges])
        yield layer, slab, tables.slots(group, np.zeros_like(positions), positions)


def _key(layer: int, part: str) -> str:
    return f"layers.{layer}.{part}"


def _entry(key: str, x: Any) -> _Entry:
    if hasattr(x, "detach") and x.itemsize <= 8:
        import torch

        bits = x.detach().cpu().contiguous().view(getattr(torch, f"int{8 * x.itemsize}"))
        return _Entry(dtype_name(x.dtype), np.from_dlpack(bits))
    values = np.asarray(x, order="C")
    if values.dtype.hasobject or values.itemsize not in (1, 2, 4, 8):
        raise TypeError(f"state[{key!r}] must be an array of numbers, got {type(x).__name__}")
    values = np.require(values, values.dtype.newbyteorder("="), "W")  # as torch needs it
    return _Entry(dtype_name(values.dtype), values.view(f"i{values.itemsize}"))


def _find(entries: Mapping[str, _Entry], key: str, dtype: str) -> np.ndarray[Any, Any]:
    if key not in entries:
        raise ValueError(f"the state has no entry {key!r}, which this cache needs")
    if entries[key].dtype != dtype:
        raise ValueError(
            f"state[{key!r}] must hold {dtype} for this cache, got {entries[key].dtype}"
        )
    return entries[key].bits


def _number(entries: Mapping[str, _Entry], key: str) -> int:
    values = _find(entries, key, "int64")
    if values.size != 1:
        raise ValueError(f"state[{key!r}] must be one number, got shape {values.shape}")
    return int(values.item())


def _checksum(entries: Mapping[str, _Entry]) -> int:
    checksum = 0
    for key in sorted(entries.keys() - {"checksum"}):
        checksum = zlib.crc32(entries[key].bits.ravel().data, checksum)
    return checksum
