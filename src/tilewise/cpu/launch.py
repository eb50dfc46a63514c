"""A compiled kernel with its tables: all of a call but the arrays' addresses."""

import os
import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Worker
from tilewise.cpu.schedule import TASKS_PER_THREAD, Schedule, slices, table
from tilewise.cpu.simd.jit import compile_kernel
from tilewise.cpu.simd.memory import CACHE_LINE, Pointer
from tilewise.cpu.simd.values import ceil_div
from tilewise.cpu.threads import handover_cost, run_on_threads, yield_function
from tilewise.problem.sequences import Integers

Kernel = Callable[[Worker], None]
FRAME_BYTES = 512
MAX_RUN = 8
BRIEF_COST = 200_000  # about 25 µs, and a few hundred KiB of arrays


class Placement(NamedTuple):
    """Where an array's elements lie, in bytes from its address."""

    offsets: Integers | int  # of each sequence
    strides: records.Strides


class Compiled(NamedTuple):
    function: Any
    scratch_bytes: int


_compiled: dict[tuple[Kernel, Structure], Compiled] = {}
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compile that is half done
    release = _compiling.release
    os.register_at_fork(before=_compiling.acquire, after_in_parent=release, after_in_child=release)


def compiled(kernel: Kernel, structure: Structure) -> Compiled:
    if (kernel, structure) not in _compiled:
        with _compiling:
            if (kernel, structure) not in _compiled:
                workers = []

                def body(argument: Pointer) -> None:
                    workers.append(Worker(structure, argument))
                    kernel(workers[0])

                function = compile_kernel(body, structure.target)
                _compiled[kernel, structure] = Compiled(function, workers[0].scratch_bytes)
    return _compiled[kernel, structure]


class _Workspace:
    """A frame, then each thread's scratch. Kept between calls, since fresh pages are slow."""

    def __init__(self, size: int) -> None:
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        memory = memory[-memory.ctypes.data % CACHE_LINE :]
        self.size, self.buffer, self.address = size, memory.data, memory.ctypes.data


_idle: list[_Workspace] = []  # as many as there have been calls at once


class Launch:
    def __init__(
        self,
        kernel: Kernel,
        structure: Structure,
        constants: records.Constants,
        placements: Mapping[str, Placement],
        sequences: Integers,
        schedule: Schedule,
    ) -> None:
        """`constants` has the most threads to use; its addresses of tables are filled in here."""
        self._function, self._scratch_bytes = compiled(kernel, structure)
        heads = constants.kv_heads
        self._tasks = len(schedule.items) * heads
        cost = int(schedule.costs.sum()) * heads
        self._threads = max(min(constants.threads, self._tasks, cost // handover_cost()), 1)
        self._stops = slices(schedule.costs, heads, self._threads)
        self._size = FRAME_BYTES + self._threads * self._scratch_bytes
        self._partial_words = (
            schedule.partials * heads * structure.partial_size * structure.real.bits // 64
        )
        waits = structure.has("d_out")  # backward tasks wait for each other
        self._tickets = self._tasks * (2 if waits else schedule.partials > 0)

        brief = cost <= BRIEF_COST and not waits
        if waits:
            run = 1
        elif brief:
            run = ceil_div(self._tasks, self._threads)
        else:  # neighbouring heads often share pages of memory, so a thread takes several
            largest = int(schedule.costs.max()) * TASKS_PER_THREAD * self._threads
            run = max(min(cost // largest, heads, MAX_RUN), 1)

        arrays = [placements[array.name] for array in structure.arrays]
        offsets = table(tuple(array.offsets for array in arrays), len(sequences))
        tables = {"sequences": sequences, "offsets": offsets, "items": schedule.items}
        addresses = {name: x.ctypes.data for name, x in tables.items()}
        constants = constants._replace(
            threads=self._threads, run=run, brief=brief, give_way=yield_function(), **addresses
        )
        strides = [stride for array in arrays for stride in array.strides]
        words = np.array([0, 0, 0, *constants[3:], *strides], np.int64)
        words[:3].view(np.float64)[:] = constants[:3]
        self._constants, self._memory = words.ctypes.data, (words, tables)
        fields = len(records.Frame._fields) + len(arrays)
        self._write_frame = struct.Struct(f"2q{8 * records.COUNTERS - 16}x{fields}Q").pack_into

    def run(self, addresses: Sequence[int]) -> None:
        """`addresses` are those of the structure's arrays; 0 for an output that is not wanted."""
        tickets = partials = 0
        if self._tickets:
            shared = np.empty(self._tickets + self._partial_words, np.int64)
            shared[: self._tickets] = 0
            tickets = shared.ctypes.data
            partials = tickets + 8 * self._tickets
        try:
            workspace = _idle.pop()
        except IndexError:
            workspace = _Workspace(self._size)
        if workspace.size < self._size:
            workspace = _Workspace(self._size)
        frame, start = workspace.address, 0
        for stop in self._stops:
            self._write_frame(
                workspace.buffer, 0, start, 0, stop, frame + FRAME_BYTES, self._scratch_bytes,
                self._constants, partials, tickets, *addresses,
            )  # fmt: skip
            if self._threads == 1:
                self._function(frame)
            else:
                run_on_threads(self._function, frame, self._threads)
            start = stop
        _idle.append(workspace)
