"""The order in which a panel meets its keys, forward and backward: by chunk, block and tile.

Chunks lie at fixed positions, and a block cuts its tiles by its own rows alone. So a row's result
does not depend on the panel that it is in, nor then on the batch or the threads.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tilewise.cpu.kernels import masks
from tilewise.cpu.kernels.panel import Panel, Range
from tilewise.cpu.kernels.structure import TILE_HEIGHT
from tilewise.cpu.simd.control import loop, when
from tilewise.cpu.simd.values import Value, ceil_div, minimum, round_up


@dataclass(frozen=True)
class Chunk:
    origin: Value  # the key that has slot 0 of the packed buffers
    keys: Range  # those that some row of the panel may see; perhaps none
    slots: Range  # the same from the origin, widened to whole words


@dataclass(frozen=True)
class Tile:
    block: Range
    keys: Range
    slot: Value
    masked: Value | bool  # whether a mask or bias must be read


def chunks(panel: Panel, size: int) -> Iterator[Chunk]:
    per_word = panel.structure.per_word
    for origin in loop(panel.keys.start // size * size, panel.keys.stop, size):
        keys = _trim(panel, panel.rows, Range(origin, origin + size).clip(panel.keys))
        start, stop = keys.start - origin, keys.stop - origin
        yield Chunk(origin, keys, Range(start // per_word * per_word, round_up(stop, per_word)))


def tiles(panel: Panel, chunk: Chunk, largest: int) -> Iterator[Tile]:
    """The tiles of a chunk in which some row sees some key."""
    structure = panel.structure
    for block in panel.blocks():
        keys = _trim(panel, block, panel.seen_by_any(block).clip(chunk.keys))
        with when(keys.some):
            keys = _whole_words(panel, keys)
            size = round_up(ceil_div(keys.count, ceil_div(keys.count, largest)), TILE_HEIGHT)
            for start in loop(*keys, size):
                tile = Range(start, minimum(start + size, keys.stop))
                masked: Value | bool = structure.has("bias")
                if structure.has("mask"):
                    tile, hides = masks.scan(panel, block, tile)
                    masked = masked or hides
                with when(tile.some):
                    tile = _whole_words(panel, tile)
                    yield Tile(block, tile, tile.start - chunk.origin, masked)


def _trim(panel: Panel, rows: Range, keys: Range) -> Range:
    return masks.scan(panel, rows, keys)[0] if panel.structure.has("mask") else keys


def _whole_words(panel: Panel, keys: Range) -> Range:
    return Range(keys.start & -panel.structure.per_word, keys.stop)
