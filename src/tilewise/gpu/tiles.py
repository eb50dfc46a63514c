"""Tile sizes by chip, kernel and head size. `benchmarks/tune_gpu.py` measures candidates."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tilewise.gpu.chip import Chip

Kernel = Literal["forward", "decode", "dq", "dkv", "dbias"]


class Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


# For half precision, by the widest head that an entry serves.
HOPPER: dict[Kernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 128, 8, 3), 256: Tiles(128, 64, 8, 2)},
    "decode": {64: Tiles(16, 128, 4, 3), 128: Tiles(16, 64, 4, 3), 256: Tiles(16, 32, 4, 3)},
    "dq": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 3), 256: Tiles(128, 32, 8, 2)},
    "dkv": {64: Tiles(64, 128, 8, 3), 128: Tiles(32, 128, 8, 3), 256: Tiles(32, 32, 8, 2)},
    "dbias": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 4, 2)},
}
OTHERS: dict[Kernel, dict[int, Tiles]] = {
    "forward": {64: Tiles(128, 64, 8, 3), 128: Tiles(128, 64, 8, 2), 256: Tiles(64, 32, 8, 2)},
    "decode": HOPPER["decode"],
    "dq": {64: Tiles(128, 32, 8, 3), 128: Tiles(64, 32, 8, 2), 256: Tiles(32, 32, 8, 2)},
    "dkv": {64: Tiles(32, 128, 8, 3), 128: Tiles(32, 64, 8, 2), 256: Tiles(16, 32, 8, 2)},
    "dbias": {64: Tiles(64, 64, 8, 2), 128: Tiles(64, 64, 8, 2), 256: Tiles(32, 32, 4, 2)},
}
# A product of float32 holds each operand three times over, and a wide head is streamed.
SMALL = Tiles(32, 32, 4, 2)
INTERPRETED = Tiles(64, 64, 4, 1)

WIDEST = {2: 256, 4: 128}  # the widest head that a program holds, by the bytes of an element
SLAB = 128
SMALLEST = 16  # side of a tensor core's product


def choose(kernel: Kernel, chip: Chip, width: int, itemsize: int) -> Tiles:
    if chip.interpreted:
        return INTERPRETED
    if itemsize == 4 or width > WIDEST[itemsize]:
        return SMALL
    table = (HOPPER if chip.capability == 90 else OTHERS)[kernel]
    return next(tiles for widest, tiles in table.items() if width <= widest)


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
