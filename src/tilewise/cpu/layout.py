"""Where the prologue finds each number that it and the kernels need, for one structure.

Each number is an entry of the call record times a fixed factor. The factor is 1 for an address, a
size or a stride, and a constant is a multiple of the record's 1.
"""

from typing import Any, NamedTuple

import numpy as np

from tilewise.cpu.kernels.records import Constants, Operand, words
from tilewise.cpu.kernels.structure import Storage, Structure
from tilewise.cpu.kernels.tile_search import pyramid_words
from tilewise.cpu.prologue.workspace import Settings
from tilewise.cpu.threads import yield_function
from tilewise.problem.call import INDICES, is_captured
from tilewise.problem.record import ONE, Entry, Record, positions
from tilewise.problem.shapes import MAX_LENGTH, Problem
from tilewise.problem.signature import Signature, Sizes

# The arrays that have a row for each key, and those whose vectors run along the keys.
KEY_ROWS = ("k", "v", "k_scale", "v_scale", "d_k", "d_v", "k_total", "v_total")
ALONG_KEYS = ("mask", "bias", "d_bias", "k_scale", "v_scale")
# An array that a pass adds has the axes of this name in `Problem.axes`. A tangent `t_x` has
# the axes of `x`.
LIKE = {
    **dict.fromkeys(("unrounded", "d_out", "d_q", "d_k", "d_v", "k_total", "v_total"), "out"),
    **dict.fromkeys(("row_max", "row_sum", "max", "d_lse", "d_sinks", "d_alibi_slopes"), "lse"),
    **dict.fromkeys(("summary", "d_bias"), "bias"),
}
ABSENT_INDICES = {"q_stop": MAX_LENGTH, "k_stop": MAX_LENGTH}  # the others count as 0


class Scalars(NamedTuple):
    """The numbers that follow the arrays in a record. The rules' numbers follow these."""

    scale: Any
    softcap: Any
    dropout_gain: Any
    dropout_threshold: Any
    broadcast_dropout: Any
    key_block: Any
    left: Any
    right: Any
    check_slots: Any
    equal_lengths: Any
    threads: Any
    handover_cost: Any
    openmp_entry: Any
    openmp_threads: Any
    bias_bytes: Any
    bias_entry_bytes: Any


SCALAR_FORMAT = "3d13q"


class At(NamedTuple):
    """An entry of the record, times a factor. A plain int stands for itself."""

    position: int
    factor: int = 1


class Placement(NamedTuple):
    operand: Operand
    batch_strides: tuple[At | int, ...]
    axes: tuple[At, ...] = ()  # see `Operand.axes`


def storage(problem: Problem, name: str, entry: Entry, record: Record) -> Storage:
    """What a kernel is compiled to expect of an array."""
    assert entry.dtype is not None
    primal = name.removeprefix("t_")
    axes, shape = problem.axes.get(LIKE.get(primal, primal), ""), record[entry.sizes]
    if primal in ALONG_KEYS:  # a last axis of size 1 is broadcast, unless there is only one key
        is_last = axes[-1] in ("s" if name.endswith("_scale") else "d")
        along = is_last and entry.unit_stride and shape[-1] > 1
        return Storage(name, entry.dtype, along or problem.k_len <= 1)
    if name == "key_indices":  # which is read an entry at a time
        return Storage(name, entry.dtype, False)
    if is_captured(name):
        return Storage(name, entry.dtype, entry.unit_stride)
    return Storage(name, entry.dtype, "d" not in axes or entry.unit_stride or shape[-1] <= 1)


def build_layout(
    signature: Signature,
    structure: Structure,
    entries: dict[str, Entry],
    record: Record,
    kernels: list[int],
    scratch_bytes: int,
) -> np.ndarray[Any, Any]:
    """The table for `Request.layout`. `record` ends where the `Scalars` will start.

    `kernels` has the address of each kernel's code, or 0 for one that the call cannot need.
    """
    problem, sizes = signature.first, signature.sizes
    scalars = Scalars(*map(At, range(len(record), len(record) + words(Scalars))))
    first_number = len(record) + words(Scalars)
    numbers = [At(first_number + i) for i in range(len(structure.number_types))]

    names = [array.name for array in structure.arrays]
    placements = [_place_index(problem, name, entries, record) for name in INDICES]
    placements += [_place_array(problem, name, entries.get(name), record) for name in names]

    tables: list[At | int] = []

    def add(table: Any) -> int:
        start = words(Constants) + words(Sizes) + words(Settings) + len(tables)
        tables.extend(table)
        return start

    operands = [x.operand._replace(axes=add(x.axes)) for x in placements]
    constants = Constants(
        *scalars[:6],
        list_entries=At(entries["key_indices"].sizes.stop - 1) if structure.selects else 0,
        page_size=At(sizes.page_size),
        operand_count=len(operands),
        scratch_bytes=scratch_bytes,
        yield_function=yield_function(),
        operands=add(field for operand in operands for field in operand),
        numbers=add(numbers),
    )
    chunk = structure.backward_chunk if structure.has("d_out") else structure.chunk
    settings = Settings(
        *scalars[6:],
        kernels=add(kernels),
        packed_queries=problem.packed,
        packed_keys=problem.options.kind == "packed",
        cached=problem.options.kind == "cached",
        has_q_offset="q_offset" in entries,
        selects=structure.selects,
        shares_lists=structure.selects and problem.shares_lists,
        d_bias=len(INDICES) + names.index("d_bias") if "d_bias" in names else 0,
        batch_axes=len(signature.batch),
        batch=add(map(At, signature.batch)),
        batch_strides=add(
            x.batch_strides[i] for i in range(len(problem.batch)) for x in placements
        ),
        lanes=structure.lanes,
        block=structure.block,
        panel=structure.panel,
        few_rows=structure.few_rows,
        decode_rows=structure.decode_rows,
        partial_bytes=structure.partial_size * structure.real.bits // 8,
        search_chunk=chunk if structure.searches else 0,
        pyramid_words=pyramid_words(structure.rules),
        columns=structure.columns,
    )
    fields = (*constants, *map(At, sizes), *settings, *tables)
    return np.array([x if isinstance(x, At) else At(ONE, x) for x in fields], np.int64)


def _place_array(problem: Problem, name: str, entry: Entry | None, record: Record) -> Placement:
    nowhere = (0,) * len(problem.batch)
    if entry is None:
        return Placement(Operand(), nowhere)
    address, name = At(entry.address), name.removeprefix("t_")
    if is_captured(name):
        pairs = zip(positions(entry.sizes), positions(entry.strides), strict=True)
        axes = tuple(x for size, stride in pairs for x in (At(size), At(stride)))
        return Placement(Operand(address), nowhere, axes)

    # An axis that broadcasts gets the position 0, at which the record holds a stride of 0.
    by_role = problem.strides(LIKE.get(name, name), record[entry.sizes], positions(entry.strides))
    batch = tuple(map(At, by_role.batch))
    head, row, column = map(At, by_role[1:])
    key_rows = name in KEY_ROWS
    column = row if name.endswith("_scale") else column
    if key_rows and problem.page_size is not None:
        return Placement(Operand(address, batch[0], head, row, column), nowhere)
    return Placement(Operand(address, 0, head, row, column, not key_rows, key_rows), batch)


def _place_index(
    problem: Problem, name: str, entries: dict[str, Entry], record: Record
) -> Placement:
    nowhere = (0,) * len(problem.batch)
    if name == "cu_seqlens_k" and name not in entries and problem.options.kind == "packed":
        name = "cu_seqlens_q"
    if name not in entries:
        return Placement(Operand(ABSENT_INDICES.get(name, 0)), nowhere)
    entry = entries[name]
    if entry.dtype is None:
        return Placement(Operand(At(entry.address)), nowhere)
    pairs = zip(record[entry.sizes], positions(entry.strides), strict=True)
    strides = [0 if size == 1 else At(position) for size, position in pairs]
    column = strides.pop() if name == "block_table" else strides[0] if "cu_" in name else 0
    integer = -entry.itemsize if entry.dtype.startswith("u") else entry.itemsize
    operand = Operand(At(entry.address), column=column, integer=integer)
    return Placement(operand, (*nowhere[len(strides) :], *strides))
