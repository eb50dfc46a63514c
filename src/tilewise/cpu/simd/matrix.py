"""Matrix instructions on bfloat16 pairs: Intel's AMX and Arm's BFMMLA.

Each also has a portable spelling, so that a kernel with its shapes runs on any machine.
"""

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tilewise.cpu.simd.casts import bfloat_intrinsic, dot_pairs
from tilewise.cpu.simd.control import Variable, loop
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import F32, I64, U8, U32, Value, constant, shuffle, vector

SIDE = 16  # a tile register has so many rows, of so many floats or pairs
TILE_REGISTERS = 8


def multiply_2x2(a: Value, b: Value, total: Value) -> Value:
    """BFMMLA: `total` + A B^T. Each vector holds two rows, of two pairs or of two floats."""
    if program().target.has("bf16"):
        return bfloat_intrinsic("aarch64.neon.bfmmla", total, a, b)
    for k in range(2):
        left, right = shuffle(a, a, [k, k, k + 2, k + 2]), shuffle(b, b, [k, k + 2, k, k + 2])
        total = dot_pairs(left, right, total)
    return total


class TileRegisters:
    """AMX's registers, by their numbers. Strides are in words of 32 bits."""

    def zero(self, tile: int) -> None:
        _amx("tilezero", f"i8 {tile}")

    def load(self, tile: int, start: Pointer, stride: Index) -> None:
        _amx("tileloadd64", f"i8 {tile}, ptr {start.name}, {constant(I64, stride * 4)}")

    def store(self, tile: int, start: Pointer, stride: Index) -> None:
        _amx("tilestored64", f"i8 {tile}, ptr {start.name}, {constant(I64, stride * 4)}")

    def multiply_add(self, c: int, a: int, b: int) -> None:
        """C += A B."""
        _amx("tdpbf16ps", f"i8 {c}, i8 {a}, i8 {b}")


class _PortableTileRegisters(TileRegisters):
    """The same operations on memory."""

    def __init__(self, memory: Pointer) -> None:
        self._memory = memory.view(U32)

    def zero(self, tile: int) -> None:
        for m in loop(0, SIDE):
            self._row(tile, m).store(constant(U32.times(SIDE), 0))

    def load(self, tile: int, start: Pointer, stride: Index) -> None:
        for m in loop(0, SIDE):
            self._row(tile, m).store((start + m * stride).load(SIDE))

    def store(self, tile: int, start: Pointer, stride: Index) -> None:
        for m in loop(0, SIDE):
            (start + m * stride).store(self._row(tile, m).load(SIDE))

    def multiply_add(self, c: int, a: int, b: int) -> None:
        for m in loop(0, SIDE):
            total = Variable(self._row(c, m).view(F32).load(SIDE))
            for k in loop(0, SIDE):
                left, right = self._row(a, m)[k].spread(SIDE), self._row(b, k).load(SIDE)
                total.value = dot_pairs(left, right, total.value)
            self._row(c, m).store(total.value)

    def _row(self, tile: int, row: Value) -> Pointer:
        return self._memory + (row + tile * SIDE) * SIDE


def tile_registers(allocate: Callable[[int], Pointer]) -> TileRegisters:
    """Where the target has none, `allocate` is asked for so many words to stand in for them."""
    if program().target.has("amx-tile"):
        return TileRegisters()
    return _PortableTileRegisters(allocate(TILE_REGISTERS * SIDE * SIDE))


@contextmanager
def configured_tiles() -> Iterator[None]:
    """Give every tile register its full size, and afterwards put back the thread's own sizes.

    torch runs on the same threads with other sizes, and may rely on finding them again.
    """
    if not program().target.has("amx-tile"):
        yield
        return
    before, ours = (Pointer(program().stack_slot("[64 x i8]"), U8) for _ in range(2))
    # The palette, then each register's bytes in a row, then its rows. The other bytes are reserved.
    sizes = [4 * SIDE] * TILE_REGISTERS + [SIDE] * TILE_REGISTERS
    ours.store(vector(U8, struct.pack("<B15x8H16x8B8x", 1, *sizes)))
    _amx("sttilecfg", f"ptr {before.name}")
    _amx("ldtilecfg", f"ptr {ours.name}")
    yield
    _amx("ldtilecfg", f"ptr {before.name}")  # all zeros, if there were none, release the registers


def _amx(name: str, arguments: str) -> None:
    program().emit(f"call void @llvm.x86.{name}({arguments})")
