"""A tile of weights, or of their gradients, as an operand of the products that follow."""

from collections.abc import Iterator, Sequence

from tilewise.cpu.kernels.matmul import SLACK, Matrix, word
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.sweep import Tile
from tilewise.cpu.simd.casts import narrow, round_to_pairs
from tilewise.cpu.simd.control import loop
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import U16, Value, round_up


class Factors:
    """It has a row for each key and a lane for each row of the block, as the scores have.

    `WeightedSums` takes it `along_keys`, and `KeyGradient` takes it `along_rows`. The two differ
    only where a word is a pair of bfloat16, which holds neighbours along the axis that is summed.
    """

    def __init__(
        self,
        panel: Panel,
        place: Matrix,
        largest: int,
        along_keys: bool = False,
        along_rows: bool = False,
    ) -> None:
        """It may overwrite the tile at `place`, up to the last key that has been stored."""
        structure = self._structure = panel.structure
        self.along_keys = self.along_rows = place.view(word(structure))
        self._stores_keys = along_keys or structure.per_word == 1
        self._stores_rows = along_rows and structure.per_word == 2
        if self._stores_rows:
            shape = largest + SLACK, structure.words(structure.block)
            self.along_rows = Matrix.allocate(panel.task, word(structure), *shape)

    def store(self, rank: Value, lane: Value, vectors: Sequence[Value]) -> None:
        """A strip's vectors for one list of `word_ranks`, which starts with `rank`."""
        if self._stores_rows:
            for i, x in enumerate(vectors):
                (self.along_rows.at(rank + i).view(U16) + lane).store(narrow(x, "bfloat16"))
        if self._stores_keys:
            store_along_keys(self._structure, self.along_keys[0, lane], rank, vectors)


def word_ranks(
    structure: Structure, tile: Tile, start: Index = 0, stop: Value | None = None
) -> Iterator[list[Value]]:
    """A loop over the ranks of the tile's keys, or of a part of them, a word's at a time.

    It runs on to the end of a register tile, and the factors of those further keys must be zeros.
    """
    stop = round_up(tile.keys.count, structure.unit.height) if stop is None else stop
    for rank in loop(start, stop, structure.per_word):
        yield [rank + i for i in range(structure.per_word)]


def store_along_keys(
    structure: Structure, column: Matrix, rank: Index, vectors: Sequence[Value]
) -> None:
    """A strip's vectors for the keys from `rank` on, which must make whole words."""
    if structure.per_word == 2:
        vectors = list(map(round_to_pairs, vectors[::2], vectors[1::2]))
    for i, x in enumerate(vectors):
        column.at(rank // structure.per_word + i).store(x)
