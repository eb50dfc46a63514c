"""A call's indices as the table of sequences that the kernels read."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from tilewise.gpu.chip import Chip
from tilewise.gpu.kernels.arguments import Sequence
from tilewise.gpu.kernels.describe import Bounds, describe
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.problem.call import Indices
from tilewise.problem.sequences import Integers, Sequences, check_pages, check_sequences
from tilewise.problem.shapes import Problem

_DEFAULTS = Indices(None, 0, 0, 2**31, 0, 2**31)

# A CUDA graph copies from the same host memory on every replay, and nothing tells when it is freed.
_captured: list[torch.Tensor] = []


class SequenceTable:
    """There is no table where all indices are ints, since then all sequences are alike.

    Otherwise the host checks and uploads it, unless an index lies on the device: then a kernel
    writes it.
    """

    def __init__(self, problem: Problem, indices: Indices, device: torch.device, chip: Chip):
        self._problem, self._device, self._chip = problem, device, chip
        self._rows = math.prod(problem.batch) + problem.packed
        self._on_device = any(isinstance(x, torch.Tensor) for x in indices)
        self._checked = check_sequences(problem, _host_part(indices))
        self._describe: Launch | None = None
        self._table: torch.Tensor | None = None
        self.common = Sequence(*[Long(0)] * len(Sequence._fields))
        if self._on_device:
            return
        table = _as_table(problem, self._checked)
        if problem.without_nan or any(np.ndim(x) for x in indices[:-1]):  # `append` may mark it
            self._table = self._stage(table)
        elif len(table):
            self.common = Sequence(*map(Long, table[0]))

    def __call__(self, indices: Indices) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        """(block_table, sequences) on the device."""
        if self._on_device:
            return self._described(indices)
        pages = indices.block_table
        if pages is not None:
            check_pages(self._problem, self._checked, pages)
            pages = self._upload(self._stage(pages))
        return pages, None if self._table is None else self._upload(self._table)

    def _described(self, indices: Indices) -> tuple[torch.Tensor | None, torch.Tensor]:
        arrays = Indices(*[x if type(x) is torch.Tensor else self._array(x) for x in indices])
        if arrays.cu_seqlens_k is None and self._problem.options.kind == "packed":
            arrays = arrays._replace(cu_seqlens_k=arrays.cu_seqlens_q)
        table = torch.empty(
            self._rows, len(Sequence._fields), dtype=torch.int64, device=self._device
        )
        if self._describe is None:
            self._describe = Launch(self._spec(indices, arrays), (arrays, table), self._chip)
        self._describe(arrays, table)
        return arrays.block_table, table

    def _spec(self, indices: Indices, arrays: Indices) -> LaunchSpec:
        problem = self._problem
        steps: list[Any] = []
        for name, x, array, default in zip(
            Indices._fields, indices, arrays, _DEFAULTS, strict=True
        ):
            if array is None:
                value = default if x is None else x
                steps.append(None if value is None else Long(value))
            else:
                own_axes = name.startswith("cu_") or name == "block_table"
                array = array if own_axes else array.expand(problem.batch or (1,))
                steps.append(tuple(map(Long, array.stride())))
        appended = 0
        if "k_new" in problem.specs:
            axes, shape = problem.axes["k_new"], problem.specs["k_new"].shape
            appended = 1 if problem.packed else shape[axes.index("s") - len(axes)]
        sizes = problem.batch or (1,), math.prod(problem.batch), problem.q_len, problem.k_len
        pages = (problem.specs["k"].shape[0], problem.page_size) if problem.page_size else (0, 1)
        band = Long(problem.options.left), Long(problem.options.right)
        bounds = Bounds(*sizes, appended, *pages, *band)
        fixed = Indices(*steps), bounds, problem.options.kind == "cached"
        return LaunchSpec(describe, (self._rows, 1, 1), fixed)

    def _array(self, x: Any) -> torch.Tensor | None:
        if isinstance(x, np.ndarray):
            return self._upload(self._stage(x))
        return x if isinstance(x, torch.Tensor) else None

    def _stage(self, x: Integers) -> torch.Tensor:
        """In pinned memory, from which a copy does not wait for the device."""
        staged = torch.from_numpy(x)
        return staged.pin_memory() if self._device.type == "cuda" else staged

    def _upload(self, staged: torch.Tensor) -> torch.Tensor:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _captured.append(staged)
        return staged.to(self._device, non_blocking=True, copy=True)


def _host_part(indices: Indices) -> Indices:
    """With zeros, which pass every check, for what lies on the device."""
    return Indices(
        *[np.zeros(x.shape, np.int64) if isinstance(x, torch.Tensor) else x for x in indices[:-1]]
    )


def _as_table(problem: Problem, sequences: Sequences) -> Integers:
    count = len(sequences)
    table = np.zeros((count + problem.packed, len(Sequence._fields)), np.int64)
    for field in dataclasses.fields(sequences):
        table[:count, Sequence._fields.index(field.name)] = getattr(sequences, field.name)
    if problem.packed:  # the rows past the last offset, as a sequence that sees nothing
        q_first, k_first = sequences.q_len.sum(), sequences.k_len.sum()
        table[count, :4] = q_first, k_first, problem.q_len - q_first, problem.k_len - k_first
    return table
