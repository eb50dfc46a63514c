"""The hardware's limits, measured: the yardsticks of the benchmark."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tilewise.cpu.kernels.matmul import word
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.units.vector import multiply_add
from tilewise.cpu.simd.control import Variable, loop, repeat_while, return_if
from tilewise.cpu.simd.jit import compile_kernel
from tilewise.cpu.simd.matrix import (
    SIDE,
    TILE_REGISTERS,
    configured_tiles,
    multiply_2x2,
    tile_registers,
)
from tilewise.cpu.simd.memory import CACHE_LINE, Pointer
from tilewise.cpu.simd.targets import current_target
from tilewise.cpu.simd.values import U32, constant
from tilewise.cpu.threads import current_team, get_num_threads

SUMS = 12  # independent ones, to fill two pipes of latency 4 to 6
STEPS = 204_800  # of a task
READ_BYTES = 2**29  # far beyond a cache
READ_TASK = 2**22
TRIES = 3  # the first may find the threads asleep
STREAMS = 4  # a core reads faster from several places at once


def flop_rate(dtype: str) -> float:
    """FLOP/s of a loop that only multiplies and adds registers, as the kernels do for `dtype`."""
    structure, tasks = _structure(dtype), 16 * get_num_threads()
    kernel = _kernel(_multiply_tiles if structure.matrix == "amx" else _multiply, structure)
    vectors = STEPS * SUMS * (2 if structure.matrix == "mmla" else 1)  # of multiply-adds, in a task
    flops = tasks * vectors * 2 * structure.lanes * structure.per_word
    return flops / min(_time(kernel, tasks, 0) for _ in range(TRIES))


def read_rate() -> float:
    """Bytes a second of a loop that only reads memory."""
    kernel = _kernel(_read, _structure("float32"))
    return READ_BYTES / _time(kernel, READ_BYTES // READ_TASK, _buffer().ctypes.data)


def _multiply(structure: Structure, words: Pointer, task: Any) -> None:
    lanes, zeros = structure.lanes, words + 8
    a, b = ((zeros + 8 * i).view(word(structure)).load(lanes) for i in range(2))
    sums = [Variable((zeros + i).view(structure.real).load(lanes)) for i in range(SUMS)]
    multiply = multiply_2x2 if structure.matrix == "mmla" else multiply_add
    for _ in loop(0, STEPS):
        for total in sums:
            total.value = multiply(a, b, total.value)
    zeros.view(structure.real).store(functools.reduce(lambda x, y: x + y, [x.value for x in sums]))


def _multiply_tiles(structure: Structure, words: Pointer, task: Any) -> None:
    """As many multiply-adds as `_multiply` does."""
    tiles = tile_registers(lambda count: words + 8)
    with configured_tiles():
        for tile in range(TILE_REGISTERS):
            tiles.zero(tile)
        for _ in loop(0, STEPS * SUMS // (4 * SIDE * SIDE)):
            for tile in range(4):
                tiles.multiply_add(tile, 4 + tile // 2, 6 + tile % 2)


def _read(structure: Structure, words: Pointer, task: Any) -> None:
    lanes, each = structure.lanes, READ_TASK // STREAMS // 4
    start = Pointer.at(words[2] + task * READ_TASK, U32)
    total = Variable(constant(U32.times(lanes), 0))
    for i in loop(0, each, CACHE_LINE // 4):
        for stream in range(STREAMS):
            for lane in range(0, CACHE_LINE // 4, lanes):
                total.value |= (start + i + (stream * each + lane)).load(lanes)
    (words + 8).view(U32).store(total.value)


def _structure(dtype: str) -> Structure:
    return Structure(current_target(), dtype, 1, 1, False, False, ())


@functools.cache
def _kernel(run: Callable[[Structure, Pointer, Any], None], structure: Structure) -> Any:
    """Takes the words: next task, tasks, an address, next thread, threads; then zeros."""

    def body(words: Pointer) -> None:
        return_if((words + 3).increment() >= words[4])
        task = Variable(words.increment())
        with repeat_while(lambda: task.value < words[1]):
            run(structure, words, task.value)
            task.value = words.increment()

    return compile_kernel(body, structure.target)


@functools.cache
def _buffer() -> np.ndarray[Any, Any]:
    memory = np.ones(READ_BYTES + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :]


def _time(kernel: Any, tasks: int, address: int) -> float:
    words = np.zeros(2048, np.int64)
    team = current_team()
    words[1:3], words[4] = (tasks, address), team.size
    start = time.perf_counter()
    team.run(kernel, words.ctypes.data, team.size)
    return time.perf_counter() - start
