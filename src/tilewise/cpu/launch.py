"""One pass of one structure, compiled: it hands a record to the prologue, and runs the kernels."""

import struct
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewise.cpu.compiler import compiled, compiled_prologue
from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.records import COUNTERS, NO_ROOM, READY, Report, words
from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Kernel
from tilewise.cpu.layout import SCALAR_FORMAT, build_layout
from tilewise.cpu.prologue.workspace import REQUEST, Request
from tilewise.cpu.simd.memory import CACHE_LINE
from tilewise.cpu.threads import Team
from tilewise.problem import dropout
from tilewise.problem.call import Options
from tilewise.problem.record import Entry, Record
from tilewise.problem.shapes import score_scale
from tilewise.problem.signature import Signature

FIRST_BYTES = 2**20  # of a workspace
KEPT_BYTES = 2**25  # of tables; a workspace with more is not kept for the next call

_read_report = struct.Struct(f"{words(Report)}q").unpack_from
_read_launch = struct.Struct("3q").unpack_from  # its kernel, threads and following launch


class Workspace:
    """The memory of a call; see `prologue.workspace`. It is reused, since fresh pages are slow."""

    def __init__(self, size: int) -> None:
        memory = np.empty(size + CACHE_LINE, np.uint8)
        self.bytes = memory[-memory.ctypes.data % CACHE_LINE :][:size]
        self.size, self.buffer, self.address = size, self.bytes.data, self.bytes.ctypes.data

    @property
    def report(self) -> Report:
        return Report._make(_read_report(self.buffer))

    def table(self, start: int, shape: tuple[int, ...], dtype: Any) -> np.ndarray[Any, Any]:
        """A view of the table that starts so many words in."""
        return np.ndarray(shape, dtype, self.buffer, 8 * start)


_idle: list[Workspace] = []  # as many as there have been calls at once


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
        self._functions = [code[n].function if n in code else None for n in records.KERNELS]
        self._prologue, self._head_size = compiled_prologue(), structure.head_size
        self._scratch_bytes = max(x.scratch_bytes for x in code.values())
        bits = sum(1 << number for number in code)
        self._layout = build_layout(
            signature, structure, entries, record, bits, self._scratch_bytes
        )

        numbers = "".join("d" if x == "float" else "q" for x in structure.number_types)
        fields = struct.Struct(f"{words(Request) + len(record)}q{SCALAR_FORMAT}{numbers}")
        self._request = (
            fields.size // 8 - words(Request),
            self._layout.ctypes.data,
            len(self._layout),
        )
        self._write = fields.pack_into

    def schedule(
        self, options: Options, record: Record, team: Team, bias_bytes: tuple[int, int] = (0, 0)
    ) -> Workspace | None:
        """Run the prologue. Returns None if it has refused an index."""
        rate = options.dropout
        scalars = (
            score_scale(options, self._head_size), options.softcap or 0.0,
            1 / (1 - rate), dropout.threshold(rate) if rate else 0,
            options.left, options.right, options.check_slots, options.equal_lengths,
            team.size, team.handover_cost, *bias_bytes, *options.numbers,
        )  # fmt: skip
        try:
            workspace = _idle.pop()
        except IndexError:
            workspace = Workspace(FIRST_BYTES)
        while True:
            buffer = workspace.buffer
            self._write(buffer, 8 * REQUEST, workspace.size, *self._request, *record, *scalars)
            self._prologue(workspace.address)
            status, needed, _ = _read_launch(buffer)
            if status != NO_ROOM:
                return workspace if status == READY else None
            workspace = Workspace(needed + needed // 2)

    def run(self, workspace: Workspace, team: Team) -> None:
        buffer, (_, _, launch) = workspace.buffer, _read_launch(workspace.buffer)
        while launch:
            address = workspace.address + 8 * launch
            kernel, threads, launch = _read_launch(buffer, 8 * (launch + COUNTERS))
            if threads == 1:
                self._functions[kernel](address)  # type: ignore[misc]
            else:
                team.run(self._functions[kernel], address, threads)

    def release(self, workspace: Workspace, team: Team) -> None:
        if workspace.size <= KEPT_BYTES + 2 * team.size * self._scratch_bytes:
            _idle.append(workspace)
