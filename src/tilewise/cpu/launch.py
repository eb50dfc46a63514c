"""One pass of one structure, compiled: it hands a record to the prologue, and runs the kernels."""

import functools
import struct
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewise.cpu.compiler import compiled, compiled_routine
from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.records import (
    BAD_INDEX,
    COUNTERS,
    NEXT_THREAD,
    PAUSED,
    Launch,
    Report,
    words,
)
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Kernel
from tilewise.cpu.layout import SCALAR_FORMAT, Scalars, build_layout
from tilewise.cpu.prologue.main import prologue
from tilewise.cpu.prologue.workspace import Request
from tilewise.cpu.simd.control import call, return_if
from tilewise.cpu.simd.cpython import METH_O, address_of, builtin, call_python
from tilewise.cpu.simd.memory import CACHE_LINE, Pointer
from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import I32, I64, constant
from tilewise.cpu.threads import current_team
from tilewise.problem import dropout
from tilewise.problem.call import Options
from tilewise.problem.record import Entry, Record
from tilewise.problem.shapes import default_scale
from tilewise.problem.signature import Signature

FIRST_BYTES = 2**20  # of a workspace
KEPT_BYTES = 2**25  # of tables; a workspace with more is not kept for the next call

_REPORT_WORDS = words(Report)
_LEFT_TO_DO = slice(Report._fields.index("spare_rows") + 1)  # the first fields of a report


class Workspace:
    """The memory of a call; see `prologue.workspace`. It is reused, since fresh pages are slow."""

    def __init__(self, size: int) -> None:
        memory = np.empty(size // 8 + CACHE_LINE // 8, np.int64)
        memory = memory[-memory.ctypes.data % CACHE_LINE // 8 :][: size // 8]
        self.size, self.words, self.address = memory.nbytes, memory.data, memory.ctypes.data
        self._left_to_do = self.words[_LEFT_TO_DO]

    @property
    def unfinished(self) -> bool:
        """Whether the report has a launch, a fault, copies or spare rows for the host."""
        return any(self._left_to_do)

    @property
    def report(self) -> Report:
        return Report._make(self.words[:_REPORT_WORDS])

    def table(self, start: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
        """A view of the table that starts so many words in."""
        return np.ndarray(shape, dtype, self.words, 8 * start)


_idle: list[Workspace] = []  # as many as there have been calls at once


@functools.cache
def _prologue() -> Callable[[Record], int]:
    """The prologue as a function of a record that ends in a `Request`. It releases the GIL."""
    code = address_of(compiled_routine(prologue, prologue))

    def start(_: Pointer, record: Pointer) -> None:
        view = Pointer(program().stack_slot("[10 x i64]"), I64)  # a `Py_buffer`
        return_if(call_python("PyObject_GetBuffer", record.address, view.address, 0).to(I32) != 0)
        thread = call_python("PyEval_SaveThread")
        result = call(constant(I64, code), view[0] + view[2] - 8 * words(Request))
        call_python("PyEval_RestoreThread", thread)
        call_python("PyBuffer_Release", view.address)
        return_if(True, call_python("PyLong_FromLongLong", result))

    return builtin(b"prologue", compiled_routine(_prologue, start, 2), METH_O)


class Launcher:
    def __init__(
        self,
        signature: Signature,
        structure: Structure,
        kernels: Mapping[int, tuple[Kernel, Structure]],
        entries: dict[str, Entry],
        record: Record,
    ) -> None:
        """`kernels` go by their numbers in `records`. `entries` has every array of `record`."""
        # All are compiled now, even if this call needs only one, so that no other length waits.
        code = {number: compiled(*kernel) for number, kernel in kernels.items()}
        self._functions: list[Any] = [
            code[n].function if n in code else None for n in records.KERNELS
        ]
        self._prologue = _prologue()
        addresses = [*map(address_of, self._functions)]
        scratch = max(x.scratch_bytes for x in code.values())
        self._layout = build_layout(signature, structure, entries, record, addresses, scratch)
        self._default_scale, self._scratch_bytes = default_scale(structure.head_size), scratch

        numbers = "".join("d" if x == "float" else "q" for x in structure.number_types)
        self._pack = struct.Struct(f"{SCALAR_FORMAT}{numbers}{words(Request)}q").pack
        record_words = len(record) + words(Scalars) + len(numbers)
        self._request = record_words, self._layout.ctypes.data, len(self._layout)

    def start(
        self, options: Options, record: Record, bias_bytes: tuple[int, int] = (0, 0)
    ) -> Workspace | None:
        """Run the prologue, which runs short launches too. None means that it refused an index."""
        try:
            workspace = _idle.pop()
        except IndexError:
            workspace = Workspace(FIRST_BYTES)
        scale, rate = options.scale, options.dropout
        record.frombytes(self._pack(
            self._default_scale if scale is None else scale, options.softcap or 0.0,
            *((1 / (1 - rate), dropout.threshold(rate)) if rate else (1.0, 0)),
            options.broadcast_dropout,
            options.key_block, options.left, options.right, options.check_slots,
            options.equal_lengths, *current_team(), *bias_bytes, *options.numbers,
            workspace.address, workspace.size, *self._request,
        ))  # fmt: skip
        while needed := self._prologue(record):
            if needed == BAD_INDEX:
                return None
            workspace = Workspace(needed * 3 // 2)
            request = len(record) - words(Request)
            record[request], record[request + 1] = workspace.address, workspace.size
        return workspace

    def finish(self, workspace: Workspace) -> None:
        """Run the launches that the prologue has left."""
        place = workspace.report.first_launch
        while place:
            launch = Launch._make(workspace.words[place + COUNTERS :][: words(Launch)])
            function, argument = self._functions[launch.kernel], workspace.address + 8 * place
            current_team().run(function, argument, launch.threads)
            if workspace.words[place + PAUSED]:
                workspace.words[place + PAUSED] = workspace.words[place + NEXT_THREAD] = 0
            else:
                place = launch.following

    def release(self, workspace: Workspace) -> None:
        size = workspace.size
        if size <= KEPT_BYTES or size <= KEPT_BYTES + 2 * current_team().size * self._scratch_bytes:
            _idle.append(workspace)
