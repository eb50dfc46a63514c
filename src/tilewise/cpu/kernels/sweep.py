"""The order in which a panel meets its keys, forward and backward: by chunk, block and tile.

Chunks lie at fixed positions, and a block cuts its tiles by its own rows alone. So a row's result
does not depend on the panel that it is in, nor then on the batch or the threads.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tilewise.cpu.kernels.block_mask import BlockMask
from tilewise.cpu.kernels.panel import Range
from tilewise.cpu.simd.control import Variable, loop, repeat_while, when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, ceil_div, minimum, round_up, where

HIDDEN_PAIRS = 32  # that cost about as much as a visible one, if each has to be evaluated
# From the next chunk's origin and the next candidate's, to an origin between the two.
Visit = Callable[[Value, Value], Value]


@dataclass(frozen=True)
class Chunk:
    origin: Value  # the key that has slot 0 of the packed buffers
    following: Value  # the origin of the next chunk that may have a visible pair
    keys: Range  # those that some row of the panel may see; perhaps none
    slots: Range  # the same from the origin, widened to whole words
    seen: Pointer | None  # see `BlockMask.seen`
    vectors: Value  # of scores, roughly


@dataclass(frozen=True)
class Tile:
    block: Range
    keys: Range
    slot: Value
    masked: Value | bool  # whether `BlockMask.visible` has to be asked, in place of the band


def chunks(mask: BlockMask, visit: Visit = lambda place, candidate: candidate) -> Iterator[Chunk]:
    """The chunks that may have a visible pair, and any empty ones that the caller must `visit`."""
    panel, size, per_word = mask.panel, mask.chunk_size, mask.panel.structure.per_word
    first = panel.keys.start // size * size
    # The search runs a chunk ahead, for the prefetches. So a first round only searches.
    place, following = Variable(first - size), Variable(first - size)
    with repeat_while(lambda: place.value < panel.keys.stop):
        origin, is_candidate = place.value, place.value == following.value
        with when(is_candidate):
            following.value = mask.next_chunk(origin + size)
        place.value = visit(origin + size, following.value)
        with when(origin >= first):
            start, stop = Variable(origin), Variable(origin)
            with when(is_candidate):
                band = Range(origin, origin + size).clip(panel.keys)
                start.value, stop.value = mask.enter(origin, band)
            keys = Range(start.value, stop.value)
            slots = Range((keys.start - origin) & -per_word, round_up(keys.stop - origin, per_word))
            vectors = mask.score_vectors(keys)
            if panel.structure.searches:
                searched = where(is_candidate, panel.strip_count(panel.rows) * size, 0)
                panel.task.worker.spend(vectors + searched // HIDDEN_PAIRS)
            yield Chunk(origin, following.value, keys, slots, mask.seen, vectors)


def tiles(mask: BlockMask, chunk: Chunk, largest: int) -> Iterator[Tile]:
    """The tiles of a chunk in which some row sees some key. Each starts at a whole word."""
    structure = mask.panel.structure
    for block in mask.panel.blocks():
        for run, masked in mask.runs(block, chunk.origin, chunk.keys):
            keys = Range(run.start & -structure.per_word, run.stop)
            size = round_up(
                ceil_div(keys.count, ceil_div(keys.count, largest)), structure.unit.step
            )
            for start in loop(*keys, size):
                tile = Range(start, minimum(start + size, keys.stop))
                yield Tile(block, tile, start - chunk.origin, masked)
