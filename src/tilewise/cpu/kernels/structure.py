"""All that a kernel is compiled for, and the tile sizes that follow from it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, TypeVar, cast

from tilewise.cpu.simd.casts import STORAGE
from tilewise.cpu.simd.targets import Target
from tilewise.cpu.simd.values import Type, Value, ceil_div, round_up
from tilewise.problem.dtypes import QUANTISED, accumulator
from tilewise.rules.builtin import Composed, compose
from tilewise.rules.graph import all_of
from tilewise.rules.rules import Rules

Count = TypeVar("Count", int, Value)

TILE_BYTES = 24 * 1024  # a tile's scores, in L1 beside a block's queries or outputs
WIDE_TILE_BYTES = 33 * 1024  # for heads too wide for that, where fewer passes matter more
MAX_CHUNK = 256  # words of keys; prefetching further ahead than this loses lines again
CHUNK_BYTES = 256 * 1024  # a chunk's packed keys and values, in an L2 of 1 MiB ...
PANEL_BYTES = 512 * 1024  # ... beside a panel's queries and outputs
AVX2_TILE = 132  # keys; the scores of more are pushed out of a 32 KiB L1 by the keys themselves
AVX2_CHUNK_BYTES = 128 * 1024  # those chips have an L2 of 512 KiB or less
LISTED_CHUNK = 32  # words of keys; unpacked rows share so few sets of L1 that no more stay there
LATENT_WIDTH = 256  # columns; a latent cache's keys are wider, and other models' are not
MAX_PANEL = 512  # rows; more would save under 1% of packing


class Unit(NamedTuple):
    """The sizes that a unit of `units` sets for the code around its products."""

    height: int  # the rows of a full register tile
    step: int  # a tile's keys are a multiple of this, except at the end of a run
    trip: int  # it can prefetch one cache line in the time of this many vector multiply-adds


VECTOR = Unit(height=6, step=6, trip=24)  # 6 x 4 sums + 4 + 1 operands fit 32 registers
# Zen 3 stalls for 30 cycles when it stores 12 sums in a row, and hardly at all for 8. Those just
# fill its two FMA pipes of 4 cycles. Zen 2 and Haswell take 5 cycles, and so need more sums.
SHORT_VECTOR = Unit(height=4, step=4, trip=32)
MATRIX_UNITS = {
    "mmla": Unit(height=6, step=12, trip=48),  # a step of the inner loop takes four keys
    "amx": Unit(height=16, step=32, trip=256),
}


class Storage(NamedTuple):
    """How an array that a kernel touches is stored."""

    name: str
    dtype: str
    contiguous: bool  # along its last axis


@dataclass(frozen=True)
class Structure:
    """No length, stride or value is in here, so none of them causes a compile."""

    target: Target
    dtype: str
    head_size: int
    value_size: int
    softcap: bool
    paged: bool
    arrays: tuple[Storage, ...]
    rules: Rules | None = None  # the user's `mask_mod` and `score_mod`
    written: tuple[str, ...] = ()  # by an append

    def has(self, name: str) -> bool:
        return any(array.name == name for array in self.arrays)

    @property
    def number_types(self) -> tuple[str, ...]:
        """Of the numbers that the rules captured: "int" or "float"."""
        return () if self.rules is None else self.rules.numbers

    def size_of(self, name: str) -> int:
        """The columns of an array of rows."""
        name = name.removeprefix("t_")
        if name in ("q", "k", "d_q"):
            return self.head_size
        assert name in ("v", "out", "unrounded", "d_out")
        return self.value_size

    def unpaired(self) -> "Structure":
        return replace(self, target=replace(self.target, pairs=False, matrix=None))

    def on_vectors(self) -> "Structure":
        """For a kernel that has no `Product`, and so no use for matrix instructions."""
        return replace(self, target=replace(self.target, matrix=None))

    @cached_property
    def composed(self) -> Composed:
        """The built-in rules and the user's, in their order."""
        rules = compose(self.rules, self.softcap, [array.name for array in self.arrays])
        if self.selects and rules.mask is not None:  # scattered keys have no tiles to skip
            return rules._replace(mask=None, unhidden=all_of(rules.mask, rules.unhidden))
        return rules

    @property
    def selects(self) -> bool:
        """Whether the kernels count keys by their rank in a list; see `key_list`."""
        return self.has("key_indices")

    def reads_in_place(self, name: str) -> bool:
        """Whether the products read these keys or values unpacked, since few rows share them."""
        few_rows = self.selects or self._decodes_latent
        return few_rows and Storage(name, accumulator(self.dtype), True) in self.arrays

    @property
    def _decodes_latent(self) -> bool:
        """Whether this looks like inference on a latent cache. Only AVX2 is tuned for that."""
        shaped = self.has("v") and self.head_size > self.value_size >= LATENT_WIDTH
        plain = not (self.has("d_out") or self.has_tangents or self.hides_pairs)
        return shaped and plain and self.target.name == "avx2"

    @property
    def searches(self) -> bool:
        """Whether the kernels have to find the tiles that a `mask_mod` shows."""
        return self.rules is not None and self.rules.mask is not None and not self.selects

    @cached_property
    def has_tangents(self) -> bool:
        """Whether the kernel is to give the tangents of its pass's results; see `dual`."""
        return self.has("t_lse")

    @property
    def columns(self) -> int:
        """Of a key and its value, and as many again for their tangents."""
        return (self.head_size + self.value_size) * (2 if self.has_tangents else 1)

    @property
    def hides_pairs(self) -> bool:
        """Whether anything but the band may hide a key from a query."""
        return self.has("mask") or self.has("bias") or self.rules is not None

    @cached_property
    def real(self) -> Type:
        """The type of scores and sums."""
        return STORAGE[accumulator(self.dtype)]

    @cached_property
    def lanes(self) -> int:
        return self.target.vector_bytes * 8 // self.real.bits

    @property
    def vector(self) -> Type:
        return self.real.times(self.lanes)

    @cached_property
    def per_word(self) -> int:
        """The elements in a lane of a matmul's operands: 2 for bfloat16 pairs, else 1."""
        return 2 if self.dtype == "bfloat16" and (self.target.pairs or self.matrix) else 1

    def words(self, count: Count) -> Count:
        """The words that hold so many elements."""
        return cast(Count, ceil_div(count, self.per_word))

    @property
    def matrix(self) -> str | None:
        """The matrix instructions that compute the products, if any do."""
        return self.target.matrix if self.dtype == "bfloat16" else None

    @property
    def unit(self) -> Unit:
        return MATRIX_UNITS[self.matrix] if self.matrix else self.vector_unit

    @property
    def vector_unit(self) -> Unit:
        return SHORT_VECTOR if self.target.short_tiles else VECTOR

    @property
    def longest_depth(self) -> int:
        """The most words that a product sums over, where it sums over keys or rows."""
        return self.words(max(self.tile, self.block))

    def trips(self, vectors: Value, depth: int) -> Value:
        """The cache lines that a product can prefetch, by its vectors of C and its elements."""
        return vectors * self.words(depth) // self.unit.trip

    @property
    def block_strips(self) -> int:
        return self.target.registers // 8

    @property
    def block(self) -> int:
        return self.block_strips * self.lanes

    @property
    def tile(self) -> int:
        size = WIDE_TILE_BYTES if self._row_bytes * self.block >= 2**16 else TILE_BYTES
        step = self.unit.step
        keys = min(size // (self.block_strips * self.target.vector_bytes), self.chunk + step - 1)
        if self.target.name == "avx2":
            keys = min(keys, AVX2_TILE)
        return keys // step * step

    @cached_property
    def chunk(self) -> int:
        """A power of 2."""
        if self.selects or self.reads_in_place("k"):
            return LISTED_CHUNK * self.per_word
        size = AVX2_CHUNK_BYTES if self.target.name == "avx2" else CHUNK_BYTES
        keys = min(size // self._row_bytes, MAX_CHUNK) * self.per_word
        return max(1 << keys.bit_length() - 1, 64)

    @property
    def backward_tile(self) -> int:
        """Two tiles share L1: the scores and their gradient."""
        halved = int(round_up(self.tile // 2, self.unit.step))
        return self.tile if self.target.name == "avx2" else halved  # `AVX2_TILE` is small enough

    @property
    def backward_chunk(self) -> int:
        """The chunk's gradients lie beside it, and are never in pairs."""
        room = 2 if self.target.name == "avx2" else self.per_word  # see `AVX2_CHUNK_BYTES`
        return max(self.chunk // room, 64)

    @cached_property
    def panel(self) -> int:
        rows = min(max(PANEL_BYTES // self._row_bytes, 256), MAX_PANEL)
        return int(round_up(rows, self.block))

    @property
    def few_rows(self) -> int:
        """With no more rows than this, so many lanes would idle that `decode` is faster."""
        return max(3 * self.lanes // 4, min(self.lanes, 4))

    @property
    def decode_rows(self) -> int:
        """With far more keys than rows it is faster up to here, because it packs no key.

        But each score costs it a sum across lanes, and it takes a quantised cache without pairs.
        Nor can it use matrix instructions.
        """
        short = self.head_size < 2 * self.lanes * self.per_word
        unpaired = self.per_word == 2 and any(x.dtype in QUANTISED for x in self.arrays)
        if short or unpaired or self.matrix:
            return self.few_rows
        return max(3 * self.lanes // 2, self.few_rows)

    @property
    def partial_columns(self) -> int:
        """Of the result that split keys sum to: dq in the backward pass, and else the output."""
        return self.head_size if self.has("d_out") else self.value_size

    @property
    def partial_size(self) -> int:
        """The numbers in a strip's `Partial`."""
        return self.lanes * (2 + int(round_up(self.partial_columns, self.lanes)))

    @property
    def _row_bytes(self) -> int:
        return self.columns * self.real.bits // 8
