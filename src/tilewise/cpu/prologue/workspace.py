"""The prologue's view of a call: what the host has written, and room for the tables.

A workspace is one block of memory. It holds, in this order: the `Report`, the tables, free room,
and the threads' scratch.
"""

from typing import NamedTuple

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.records import Constants, Field, Report, edit, words
from tilewise.cpu.simd.control import Variable, loop, return_if
from tilewise.cpu.simd.memory import CACHE_LINE, Index, Pointer
from tilewise.cpu.simd.values import I64, Value, constant, round_up
from tilewise.problem.signature import Sizes


class Request(NamedTuple):
    """The prologue's argument, which ends the call record."""

    workspace: Field  # its address
    workspace_bytes: Field
    record_words: Field  # before this request
    # The address of a table of (position in the record, factor). Their products are, in this order,
    # the `Constants`, the `Sizes`, the `Settings` and the tables that those point to.
    layout: Field
    layout_length: Field


class Settings(NamedTuple):
    """What only the prologue needs to know of a call."""

    left: Field
    right: Field
    check_slots: Field
    equal_lengths: Field
    threads: Field  # the most that may be used
    handover_cost: Field  # the work that repays bringing in another thread
    openmp_entry: Field  # see `Team`
    openmp_threads: Field
    bias_bytes: Field  # of the bias's gradient
    bias_entry_bytes: Field  # of the part of it that belongs to one batch entry
    # The rest is fixed by the structure.
    packed_queries: Field
    packed_keys: Field
    cached: Field
    has_q_offset: Field
    selects: Field
    shares_lists: Field
    d_bias: Field  # its place among the operands, or 0
    batch_axes: Field
    # Where these tables start, in words from the `Constants`:
    kernels: Field  # the address of each kernel's code, or 0 for one that the call cannot need
    batch: Field  # the size of each batch axis
    batch_strides: Field  # for each of those axes, each operand's stride
    # See `Structure`:
    lanes: Field
    block: Field
    panel: Field
    few_rows: Field
    decode_rows: Field
    partial_bytes: Field
    search_chunk: Field  # the keys of a lowest entry of a pyramid; 0 without a mask_mod
    pyramid_words: Field  # of an entry; 0 if the rules need no pyramid
    columns: Field  # of a key and a value together


class Workspace:
    def __init__(self, argument: Pointer) -> None:
        self._request = request = records.read(Request, argument)
        record, start = argument + -request.record_words, Pointer.at(request.workspace, I64)
        self._start, self.report = start, edit(Report, start)
        self._top = Variable((start + words(Report)).address)
        self._end = Variable((start.address + request.workspace_bytes) & -CACHE_LINE)
        self.report.first_launch = self.report.fault = self.report.bias_copies = 0

        self.tables, layout = self.reserve(request.layout_length), Pointer.at(request.layout, I64)
        for i in loop(0, request.layout_length):
            self.tables[i] = record[layout[2 * i]] * layout[2 * i + 1]
        self.constants = edit(Constants, self.tables)
        self.sizes = edit(Sizes, self.tables + words(Constants))
        self.settings = edit(Settings, self.tables + (words(Constants) + words(Sizes)))
        self.constants.report, self.constants.scratch_end = start.address, self._end.value

    def code(self, kernel: Index) -> Value:
        """The address of a kernel's code, or 0 if the call cannot need it."""
        return self.tables[self.settings.kernels + kernel]

    def at(self, offset: Value) -> Pointer:
        """The inverse of `offset`."""
        return self._start + offset

    def operand(self, index: Index) -> records.Operand:
        operand: records.Operand = edit(
            records.Operand, self.tables + self.constants.operands, index
        )
        return operand

    def sequence(self, index: Index) -> records.Sequence:
        sequence: records.Sequence = edit(records.Sequence, self.constants.sequences, index)
        return sequence

    def starts(self, sequence: Index) -> Pointer:
        """Where a sequence starts in each operand."""
        row: Value = sequence * self.constants.operand_count
        return Pointer.at(self.constants.starts, I64) + row

    def reserve(self, count: Index, fill: int | None = None) -> Pointer:
        """Room for so many words, from the start of a cache line."""
        self._top.value = round_up(self._top.value, CACHE_LINE)
        table = self.extend(count)
        if fill is not None:
            for i in loop(0, count):
                table[i] = fill
        return table

    def extend(self, count: Index) -> Pointer:
        """Room for so many words, right after the last that were reserved."""
        table = Pointer.at(self._top.value, I64)
        self._top.value += 8 * constant(I64, count)
        self._check_room()
        return table

    def reserve_scratch(self, threads: Value) -> None:
        self._end.value -= threads * self.constants.scratch_bytes
        self._check_room()

    def offset(self, pointer: Pointer) -> Value:
        """In words from the start of the workspace."""
        return (pointer.address - self._start.address) >> 3

    def refuse_if(self, bad: Value) -> None:
        """End the prologue. The host then finds the index that is wrong, and raises the error."""
        return_if(bad, records.BAD_INDEX)

    def _check_room(self) -> None:
        missing = self._top.value - self._end.value
        return_if(missing > 0, self._request.workspace_bytes + missing)
