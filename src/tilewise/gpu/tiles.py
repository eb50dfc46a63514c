"""Tile sizes by chip, kernel and head size. `benchmarks/tune_gpu.py` measures candidates.

Those for Hopper were timed on an H100. The others have only been compiled.
"""

import functools
from collections.abc import Iterator
from typing import Literal, NamedTuple

from tilewise.gpu.chip import Chip

Kernel = Literal["forward", "decode", "quantised", "dq", "dkv", "dbias", "captured"]
ScoreCost = Literal["plain", "bias", "costly"]  # "costly" has a softcap, ALiBi or dropout


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


Table = dict[Kernel, dict[int, Tiles]]  # by the widest head that an entry serves

WIDEST = {2: 256, 4: 128}  # the widest head that a program holds, by the bytes of an element
SLAB = 128  # the columns that it holds of a wider one
SMALLEST = 16  # side of a tensor core's product
DECODE_ROWS = 64  # up to this many for a KV head, memory is the limit and tiles are short

_DECODE: Table = {
    "decode": {64: Tiles(16, 128, 4, 3), 128: Tiles(16, 64, 4, 4), 256: Tiles(16, 32, 4, 3)},
    "quantised": {64: Tiles(16, 64, 1, 3), 128: Tiles(16, 64, 2, 3), 256: Tiles(16, 32, 2, 3)},
}
HOPPER: Table = _DECODE | {
    "forward": {64: Tiles(64, 128, 4, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 64, 8, 2)},
    "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 2)},
    "dkv": {64: Tiles(64, 64, 4, 3), 128: Tiles(32, 64, 4, 3), 256: Tiles(32, 128, 8, 2)},
    "dbias": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 4, 2)},
}
BLACKWELL: Table = HOPPER | {
    "forward": {128: Tiles(128, 64, 8, 3), 256: Tiles(64, 32, 8, 2)},
    "dq": {128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 2)},
    "dkv": {64: Tiles(64, 128, 8, 3), 128: Tiles(32, 128, 8, 3), 256: Tiles(32, 128, 8, 2)},
}
OTHERS: Table = _DECODE | {
    "forward": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(32, 32, 4, 2)},
    "dq": {64: Tiles(128, 32, 8, 3), 128: Tiles(128, 32, 8, 2), 256: Tiles(32, 32, 4, 2)},
    "dkv": {64: Tiles(32, 128, 8, 3), 128: Tiles(16, 128, 8, 2), 256: Tiles(32, 32, 4, 2)},
    "dbias": {128: Tiles(64, 64, 8, 2), 256: Tiles(32, 32, 4, 2)},
}
# A product of float32 holds each operand three times over.
FLOAT32: Table = {
    "forward": {64: Tiles(64, 64, 4, 2), 128: Tiles(128, 32, 8, 2)},
    "dq": {128: Tiles(64, 32, 4, 2)},
    "dkv": {64: Tiles(32, 64, 4, 2)},
}
SMALL = Tiles(32, 32, 4, 2)  # for whatever the tables leave out
INTERPRETED = Tiles(64, 64, 4, 1)

# The Hopper kernels, as (rows streamed at a time, stages). Each job owns `JOB_ROWS` of the others.
JOB_ROWS = 128
WARP_SPECIALISED: dict[Kernel, dict[int, dict[ScoreCost, tuple[int, int]]]] = {
    "forward": {
        64: {"plain": (128, 4), "bias": (128, 3), "costly": (64, 4)},
        128: {"plain": (128, 2), "bias": (64, 3), "costly": (64, 4)},
        256: {"plain": (64, 2), "costly": (64, 2)},
    },
    "dq": {
        64: {"plain": (128, 4), "bias": (128, 3), "costly": (64, 4)},
        128: {"plain": (64, 4), "bias": (64, 2), "costly": (64, 3)},
    },
    "dkv": {
        64: {"plain": (64, 4), "bias": (64, 4), "costly": (64, 4)},
        128: {"plain": (64, 4), "bias": (64, 2), "costly": (32, 4)},
    },
    "dbias": {64: {"bias": (128, 3)}, 128: {"bias": (128, 2)}},
}


def cdiv(n: int, size: int) -> int:
    """Triton has this and the next function too, but they take microseconds on the host."""
    return -(-n // size)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def choose(kernel: Kernel, chip: Chip, width: int, itemsize: int) -> Tiles:
    if chip.interpreted:
        return INTERPRETED
    table = (
        FLOAT32 if itemsize == 4 else {9: HOPPER, 10: BLACKWELL}.get(chip.capability // 10, OTHERS)
    )
    return next(
        (tiles for widest, tiles in table.get(kernel, {}).items() if width <= widest), SMALL
    )


@functools.cache
def choose_hopper(kernel: Kernel, width: int, cost: ScoreCost) -> Tiles | None:
    entries = next((x for widest, x in WARP_SPECIALISED[kernel].items() if width <= widest), {})
    if cost not in entries:
        return None
    streamed, stages = entries[cost]
    sides = (streamed, JOB_ROWS) if kernel == "dkv" else (JOB_ROWS, streamed)
    return Tiles(*sides, 4, stages)


def choose_redo(kernel: Kernel, width: int) -> Tiles:
    """For a general kernel after a Hopper kernel. It seldom runs, so it should compile fast."""
    return Tiles(16, 64, 4, 1) if kernel == "dkv" else Tiles(64 if width <= 128 else 32, 32, 4, 1)


def for_rules(kernel: Kernel, chosen: Tiles, gathers: bool) -> Tiles:
    """A rule's integers take two registers for each pair, and a gather's addresses two more."""
    most = chosen.warps * 32 * (16 if gathers else 32)  # pairs in a tile
    stages = min(chosen.stages, 2) if gathers else chosen.stages
    if kernel == "dkv":
        queries = min(chosen.queries, max(most // chosen.keys, SMALLEST))
        return chosen._replace(queries=queries, stages=stages)
    keys = min(chosen.keys, max(most // chosen.queries, SMALLEST))
    return chosen._replace(keys=keys, stages=stages)


def shrinking(tiles: Tiles) -> Iterator[Tiles]:
    """`tiles`, then ever smaller ones, for when a kernel does not fit or is miscompiled."""
    while True:
        yield tiles
        if tiles.stages > 2:
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.keys > SMALLEST and 2 * tiles.keys > tiles.queries:
            tiles = tiles._replace(keys=tiles.keys // 2)
        elif tiles.queries > SMALLEST:
            tiles = tiles._replace(queries=tiles.queries // 2)
        elif tiles.stages > 1:
            tiles = tiles._replace(stages=1)
        else:
            return
