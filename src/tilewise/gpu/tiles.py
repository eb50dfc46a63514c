"""Tile sizes by chip, kernel and head size. `benchmarks/tune_gpu.py` measures candidates."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tilewise.gpu.chip import Chip

Kernel = Literal["forward", "decode", "quantised", "dq", "dkv", "dbias"]


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# For half precision, by the widest head that an entry serves.
HOPPER: dict[Kernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(64, 128, 4, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 64, 8, 2)},
    "decode": {64: Tiles(16, 128, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)},
    "quantised": {128: Tiles(16, 64, 2, 3), 256: Tiles(16, 32, 2, 3)},
    "dq": {64: Tiles(64, 64, 4, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 2)},
    "dkv": {64: Tiles(64, 64, 4, 3), 128: Tiles(32, 64, 4, 3), 256: Tiles(32, 128, 8, 2)},
    "dbias": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 4, 2)},
}
OTHERS: dict[Kernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 8, 2)},
    "decode": HOPPER["decode"],
    "quantised": HOPPER["quantised"],
    "dq": {64: Tiles(128, 32, 8, 3), 128: Tiles(64, 32, 8, 2), 256: Tiles(32, 32, 8, 2)},
    "dkv": {64: Tiles(32, 128, 8, 3), 128: Tiles(32, 64, 8, 2), 256: Tiles(16, 32, 8, 2)},
    "dbias": {64: Tiles(64, 64, 8, 2), 128: Tiles(64, 64, 8, 2), 256: Tiles(32, 32, 4, 2)},
}
# The Gluon kernels, without and with a bias. They have a warp group for each 64 rows.
QUICK: dict[Kernel, dict[tuple[int, bool], Tiles]] = {
    "forward": {
        (64, False): Tiles(128, 128, 4, 3),
        (64, True): Tiles(128, 128, 4, 3),
        (128, False): Tiles(128, 128, 4, 2),
        (128, True): Tiles(128, 64, 4, 3),
        (256, False): Tiles(128, 64, 4, 2),
        (256, True): Tiles(128, 64, 4, 2),
    },
    "dq": {
        (64, False): Tiles(128, 128, 4, 3),
        (64, True): Tiles(128, 64, 4, 3),
        (128, False): Tiles(128, 64, 4, 3),
        (128, True): Tiles(128, 64, 4, 2),
    },
    "dbias": {(64, True): Tiles(128, 128, 4, 3), (128, True): Tiles(128, 128, 4, 2)},
    "dkv": {
        (64, False): Tiles(64, 128, 4, 3),
        (64, True): Tiles(64, 128, 4, 3),
        (128, False): Tiles(64, 128, 4, 3),
        (128, True): Tiles(64, 128, 4, 2),
    },
}
# A product of float32 holds each operand three times over, and a wide head is streamed.
SMALL = Tiles(32, 32, 4, 2)
REDONE: dict[Kernel, Tiles] = dict.fromkeys(("forward", "dq"), Tiles(64, 32, 4, 1))
REDONE["dbias"] = Tiles(64, 32, 4, 1)
REDONE["dkv"] = Tiles(16, 64, 4, 1)
INTERPRETED = Tiles(64, 64, 4, 1)

WIDEST = {2: 256, 4: 128}  # the widest head that a program holds, by the bytes of an element
SLAB = 128
DECODE_ROWS = 64  # up to this many for a KV head, memory is the limit and tiles are short
SMALLEST = 16  # side of a tensor core's product


def choose(kernel: Kernel, chip: Chip, width: int, itemsize: int) -> Tiles:
    if chip.interpreted:
        return INTERPRETED
    if itemsize == 4 or width > WIDEST[itemsize]:
        return SMALL
    table = (HOPPER if chip.capability == 90 else OTHERS)[kernel]
    return next(tiles for widest, tiles in table.items() if width <= widest)


def choose_twin(kernel: Kernel, chip: Chip, width: int, bias: bool) -> Tiles | None:
    entries = QUICK[kernel].items() if chip.capability == 90 else ()
    return next((t for (widest, biased), t in entries if width <= widest and biased == bias), None)


def shrinking(tiles: Tiles) -> Iterator[Tiles]:
    """`tiles`, then ever smaller ones, for when a mask or a bias leaves them no shared memory."""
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
