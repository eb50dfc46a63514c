"""A call's indices as the table of sequences that the kernels read."""

import dataclasses
import math
from typing import Any, Protocol

import numpy as np
import torch

from tilewise.arrays.accept import host_index, host_indices
from tilewise.arrays.framework import Eager
from tilewise.gpu.chip import Chip
from tilewise.gpu.kernels.arguments import Indices, Sequence
from tilewise.gpu.kernels.describe import Bounds, describe
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.gpu.tiles import cdiv, next_power_of_2
from tilewise.problem import visibility
from tilewise.problem.call import Arrays, Call
from tilewise.problem.sequences import Integers, Sequences, check_pages, check_sequences
from tilewise.problem.shapes import Problem

FEWEST_PAGES = 64  # columns of a page table; copying fewer saves no time

_DEFAULTS = Indices(None, 0, 0, 2**31, 0, 2**31)
_UNUSED = Sequence(*[Long(0)] * len(Sequence._fields))

# A CUDA graph copies from the same host memory on every replay, and nothing tells when it is freed.
_captured: list[torch.Tensor] = []

Tables = tuple[torch.Tensor | None, torch.Tensor | None]


class SequenceTable(Protocol):
    common: Sequence  # every sequence, where there is no table

    def __call__(self, call: Call) -> Tables:
        """The page table and the table of sequences, on the device."""


def sequence_table(problem: Problem, call: Call, framework: Eager, chip: Chip) -> SequenceTable:
    """The table for calls that differ from `call` only in their arrays' contents."""
    arrays = {name: x for name, x in call.indices.items() if type(x) is not int}
    resident = [name for name, x in arrays.items() if _on_device(framework, x)]
    if resident:
        return _DeviceTable(problem, call, framework, chip, resident)
    if arrays or problem.without_nan:  # the append marks a sequence whose NaN it cannot store
        return _HostTable(problem, framework)
    return _NoTable(problem, call.indices)


class _NoTable:
    """Where all indices are ints, all sequences are alike."""

    def __init__(self, problem: Problem, indices: Arrays) -> None:
        self.common = _common_sequence(problem, indices)

    def __call__(self, call: Call) -> Tables:
        return None, None


class _HostTable:
    """The host checks the indices, and uploads the table and the pages in use."""

    common = _UNUSED

    def __init__(self, problem: Problem, framework: Eager) -> None:
        self._problem, self._framework = problem, framework
        self._latest: tuple[list[bytes], Sequences, torch.Tensor] | None = None

    def __call__(self, call: Call) -> Tables:
        problem, device = self._problem, call.inputs["q"].device
        indices = dict(call.indices)
        pages = indices.pop("block_table", None)
        indices = host_indices(self._framework, indices)
        # The layers of a step bring the same lengths, whose check takes longer than a launch.
        contents, latest = (
            [x.tobytes() for x in indices.values() if type(x) is not int],
            self._latest,
        )
        if latest is None or latest[0] != contents:
            sequences = check_sequences(problem, indices)
            latest = self._latest = contents, sequences, _pinned(_rows(problem, sequences), device)
        _, sequences, table = latest
        if problem.page_size is not None:
            used = cdiv(int(sequences.k_len.max(initial=0)), problem.page_size)
            pages = self._framework.numpy(pages)[:, : max(next_power_of_2(used), FEWEST_PAGES)]
            pages = host_index("block_table", pages)
            check_pages(problem, sequences, pages)
            pages = _upload(_pinned(pages, device), device)
        return pages, _upload(table, device)


class _DeviceTable:
    """A kernel checks the indices and writes the table. Those on the host are checked there too."""

    common = _UNUSED

    def __init__(
        self, problem: Problem, call: Call, framework: Eager, chip: Chip, resident: list[str]
    ) -> None:
        self._problem, self._framework, self._chip = problem, framework, chip
        self._rows = math.prod(problem.batch) + problem.packed
        self._resident = resident
        ints = {name: x for name, x in call.indices.items() if type(x) is int}
        self._on_host = [name for name in call.indices if name not in ints and name not in resident]
        self._describe: Launch | None = None
        if not problem.packed:
            _common_sequence(problem, ints | dict.fromkeys(resident + self._on_host, 0))
        elif ints:
            self._check(call, ints)

    def __call__(self, call: Call) -> Tables:
        device, given = call.inputs["q"].device, {x: call.indices[x] for x in self._resident}
        if self._on_host:
            on_host = {name: x for name, x in call.indices.items() if name not in given}
            on_host = host_indices(self._framework, on_host)
            if self._on_host != ["block_table"]:
                self._check(call, on_host)
            given |= {x: _upload(_pinned(on_host[x], device), device) for x in self._on_host}
        if self._problem.options.kind == "packed":
            given.setdefault("cu_seqlens_k", given["cu_seqlens_q"])
        arrays = Indices(**given)
        table = torch.empty(self._rows, len(Sequence._fields), dtype=torch.int64, device=device)
        if self._describe is None:
            self._describe = Launch(self._spec(call.indices, arrays), (arrays, table), self._chip)
        self._describe(arrays, table)
        return arrays.block_table, table

    def _check(self, call: Call, known: Arrays) -> None:
        """Zeros, which pass every check, stand in for the indices that are not `known`."""
        problem = self._problem
        unknown = [name for name in call.indices if name not in known and name != "block_table"]
        if any(name.startswith("cu_") for name in unknown):
            options = problem.options._replace(equal_lengths=False)
            problem = dataclasses.replace(problem, options=options)
        check_sequences(
            problem, known | {x: np.zeros(problem.specs[x].shape, int) for x in unknown}
        )

    def _spec(self, indices: Arrays, arrays: Indices) -> LaunchSpec:
        problem, options = self._problem, self._problem.options
        steps: list[Any] = []
        for name, array, default in zip(Indices._fields, arrays, _DEFAULTS, strict=True):
            if array is None:
                value = indices.get(name, default)
                steps.append(None if value is None else Long(value))
            else:
                own_axes = name.startswith("cu_") or name == "block_table"
                array = array if own_axes else array.expand(problem.batch or (1,))
                steps.append(tuple(map(Long, array.stride())))
        appended = int("k_new" in problem.specs) if problem.packed else problem.new_len
        sizes = problem.batch or (1,), math.prod(problem.batch), problem.q_len, problem.k_len
        pages = (problem.specs["k"].shape[0], problem.page_size) if problem.page_size else (0, 1)
        bounds = Bounds(*sizes, appended, *pages, Long(options.left), Long(options.right))
        fixed = Indices(*steps), bounds, options.kind == "cached", options.equal_lengths
        return LaunchSpec(describe, (self._rows, 1, 1), fixed)


def _common_sequence(problem: Problem, indices: dict[str, int]) -> Sequence:
    """`check_sequences` for ints alone, which is many times faster without NumPy."""
    options, index = problem.options, indices.get
    q_len, k_len, stored = problem.q_len, problem.k_len, index("cache_lens", 0)
    if options.kind == "cached":
        k_len = stored + problem.new_len
    q_offset, k_offset = index("q_offset", k_len - q_len), index("k_offset", 0)
    unplaced = k_offset != 0 and "q_offset" not in indices
    if (
        stored < 0
        or k_len > problem.k_len
        or unplaced
        or (options.equal_lengths and q_len != k_len)
    ):
        check_sequences(problem, indices)  # for the wording of the error
    band = visibility.band(q_offset - k_offset, options.left, options.right, q_len, k_len, min, max)
    queries = max(index("q_start", 0), 0), min(index("q_stop", q_len), q_len)
    keys = max(index("k_start", 0), 0), min(index("k_stop", k_len), k_len)
    live = visibility.live_ranges(*band, queries, keys, min, max, lambda c, x, y: x if c else y)
    fields = 0, 0, q_len, k_len, problem.new_len, q_offset, k_offset, *band, *live, 0
    return Sequence._make(map(Long, fields))


def _rows(problem: Problem, sequences: Sequences) -> Integers:
    count = len(sequences.q_len)
    table = np.zeros((count + problem.packed, len(Sequence._fields)), np.int64)
    table[:count, : len(sequences)] = np.array(sequences).T
    if problem.packed:  # the rows past the last offset, as a sequence that sees nothing
        q_first, k_first = sequences.q_len.sum(), sequences.k_len.sum()
        table[count, :4] = q_first, k_first, problem.q_len - q_first, problem.k_len - k_first
    return table


def _on_device(framework: Eager, x: Any) -> bool:
    return framework.owns(x) and framework.device(x) != "cpu"


def _pinned(x: Integers, device: torch.device) -> torch.Tensor:
    """A copy from pinned memory does not wait for the device."""
    return torch.from_numpy(x).pin_memory() if device.type == "cuda" else torch.from_numpy(x)


def _upload(pinned: torch.Tensor, device: torch.device) -> torch.Tensor:
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured.append(pinned)
    return pinned.to(device, non_blocking=True, copy=True)
