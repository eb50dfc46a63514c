"""A problem's arrays as a kernel sees them."""

import copy
import math
from collections.abc import Sequence

import numpy as np

from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.structure import Storage, Structure
from tilewise.cpu.launch import Kernel, Launch, Placement
from tilewise.cpu.schedule import Schedule, table
from tilewise.cpu.simd.casts import STORAGE
from tilewise.cpu.simd.targets import current_target
from tilewise.problem import dropout
from tilewise.problem.sequences import Integers, Sequences
from tilewise.problem.shapes import Problem, Shape, Strides

KEY_ROWS = ("k", "v", "k_scale", "v_scale", "d_k", "d_v", "k_total", "v_total")


class Operands:
    """Arrays by name. A launch takes their addresses in the order in which they were added."""

    def __init__(self, problem: Problem, sequences: Sequences) -> None:
        self.problem, self.sequences = problem, sequences
        self.storages: dict[str, Storage] = {}
        self.placements: dict[str, Placement] = {}
        self.strides: dict[str, Strides] = {}
        # (sequence, batch axis)
        self._positions = np.indices(problem.batch).reshape(len(problem.batch), len(sequences)).T

    def copy(self) -> "Operands":
        other = copy.copy(self)
        other.storages, other.placements = dict(self.storages), dict(self.placements)
        other.strides = dict(self.strides)
        return other

    def add(
        self, name: str, like: str, dtype: str, shape: Shape, strides: Sequence[int] | None = None
    ) -> None:
        """An array with the axes of `like`; contiguous unless it has `strides`, in bytes."""
        size = STORAGE[dtype].bits // 8
        if strides is None:
            strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        by_role = self.problem.strides(like, shape, strides)
        key_rows = name in KEY_ROWS
        first = self.sequences.k_first if key_rows else self.sequences.q_first
        if name.endswith("_scale"):  # its vectors run along the keys
            by_role = by_role._replace(column=by_role.row)
        # A single column of a mask or a scale serves every key, whereas a head of 1 is just short.
        if like in ("mask", "bias", "k_scale", "v_scale"):
            short = self.problem.k_len <= 1
        else:
            short = "d" not in self.problem.axes[like] or shape[-1] == 1
        storage = Storage(name, dtype, short or by_role.column == size)
        self.place(storage, by_role, first, paged=key_rows and self.problem.page_size is not None)

    def place(
        self, storage: Storage, strides: Strides, first: Integers | int = 0, paged: bool = False
    ) -> None:
        offsets: Integers | int = 0
        if not paged and any(strides.batch):
            offsets = self._positions @ np.array(strides.batch)
        if self.problem.packed:
            offsets = offsets + first * strides.row
        page = strides.batch[0] if paged else 0
        self.storages[storage.name], self.strides[storage.name] = storage, strides
        self.placements[storage.name] = Placement(offsets, records.Strides(page, *strides[1:]))

    def structure(self) -> Structure:
        problem = self.problem
        return Structure(
            current_target(),
            problem.dtype,
            problem.head_size,
            problem.value_size,
            problem.options.softcap is not None,
            problem.page_size is not None,
            tuple(self.storages.values()),
        )

    def launch(
        self, kernel: Kernel, structure: Structure, schedule: Schedule, threads: int, heads: int = 0
    ) -> Launch:
        problem, sequences, rate = self.problem, self.sequences, self.problem.options.dropout
        constants = records.Constants(
            threads=threads,
            kv_heads=heads or problem.kv_heads,
            group=problem.group,
            page_size=problem.page_size or 0,
            dropout_threshold=dropout.threshold(rate),
            scale=problem.scale,
            softcap=problem.options.softcap or 0.0,
            dropout_gain=1 / (1 - rate),
        )
        columns = tuple(getattr(sequences, name) for name in records.Sequence._fields)
        return Launch(
            kernel, structure, constants, self.placements, table(columns, len(sequences)), schedule
        )
