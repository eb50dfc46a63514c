"""AMX's configuration of a thread, which kernels share with torch. `make emulated` runs this."""

import struct

import numpy as np
import pytest

from tests.emulated.bochs import Bochs
from tilewise.cpu.simd.matrix import TileRegisters, _amx, configured_tiles
from tilewise.cpu.simd.targets import TARGETS

# Bochs 3.0's `sttilecfg` swaps a register's rows with its bytes in a row, so here they are equal.
SIDES = 4, 8, 12, 16, 0, 0, 0, 0
OTHER_SIZES = struct.pack("<B15x8H16x8B8x", 1, *SIDES, *SIDES)


@pytest.mark.parametrize("before", [bytes(64), OTHER_SIZES], ids=["x86-released", "x86-configured"])
def test_a_kernel_puts_back_the_sizes_of_the_threads_tiles(tmp_path, before):
    def body(words):
        _amx("ldtilecfg", f"ptr {words.name}")
        with configured_tiles():
            TileRegisters().zero(7)  # which faults under the thread's own sizes
        _amx("sttilecfg", f"ptr {(words + 8).name}")

    bochs, memory = Bochs(tmp_path), np.array([*before, *[0xFF] * 64], np.uint8)
    bochs.call(bochs.compile(body, TARGETS["amx"]), memory.ctypes.data)
    assert memory[64:].tobytes() == before
