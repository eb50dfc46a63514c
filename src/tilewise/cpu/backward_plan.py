"""The host's side of a backward pass: arrays for the kernel's sums, and the last reductions."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tilewise.cpu.kernels.backward import backward
from tilewise.cpu.kernels.records import BiasTurn
from tilewise.cpu.kernels.structure import Storage
from tilewise.cpu.operands import Operands
from tilewise.cpu.pages import LARGE, advise_huge_pages
from tilewise.cpu.schedule import Schedule, Scheduler, table
from tilewise.cpu.summary import MaskSummary
from tilewise.problem.backend import Memory
from tilewise.problem.call import Array, Gradients
from tilewise.problem.dtypes import accumulator
from tilewise.problem.sequences import Integers, Sequences, enumerate_runs
from tilewise.problem.shapes import Problem, Strides

NAMES = (
    "row_max",
    "row_sum",
    "unrounded",
    "d_out",
    "d_lse",
    *(f"d_{x}" for x in Gradients._fields),
)
AXES = {"row_max": "lse", "row_sum": "lse", "d_lse": "lse", "d_bias": "bias"}  # the rest are out's
PER_HEAD = {"d_sinks", "d_alibi_slopes"}  # the kernel gives each row's share
# Tasks that share entries of a bias's gradient pass each chunk one after another. Where that would
# leave fewer chains than this, they spread over copies of the gradient, if those are small.
BIAS_CHAINS = 32
BIAS_COPY_BYTES = 2**23


class BackwardPlan:
    def __init__(
        self, operands: Operands, arrays: Sequence[Array], memory: Memory, threads: int
    ) -> None:
        """`operands` has the inputs, and `arrays` one entry for each of `NAMES`."""
        problem, sequences = self._problem, self._sequences = operands.problem, operands.sequences
        self._memory, self._wide = memory, accumulator(problem.dtype)
        self._mask = list(operands.storages).index("mask") if "mask" in problem.specs else 0
        given = {name: x for name, x in zip(NAMES, arrays, strict=True) if x is not None}
        specs = {name: memory.spec(x) for name, x in given.items()}
        # The gradient of `out.sum()` is a broadcast view, whose rows would have to be gathered.
        self._copies_d_out = memory.byte_strides(given["d_out"])[-1] != given["d_out"].itemsize
        for name, (shape, dtype) in specs.items():
            if name in PER_HEAD:
                operands.add(name, "lse", dtype, problem.out_shape[:-1])
            else:
                copied = name == "d_out" and self._copies_d_out
                strides = None if copied else memory.byte_strides(given[name])
                operands.add(name, AXES.get(name, "out"), dtype, shape, strides)
        self._keys = {name: specs[f"d_{name}"] for name in "kv" if f"d_{name}" in specs}
        for name, spec in self._keys.items():
            operands.add(f"{name}_total", "out", self._wide, spec.shape)

        schedule = Scheduler(problem, sequences, operands.structure()).backward(threads)
        self._shares_keys = bool(schedule.columns.next_stop.any())
        self._unwritten = _unwritten(problem, sequences, given)
        self._large = [name for name in NAMES[5:] if name in given and given[name].nbytes >= LARGE]
        self._turns = None
        if "d_bias" in given:
            self._copies, self._turns = _bias_turns(operands, schedule, given["d_bias"].nbytes)
            operands.place(Storage("bias_turns", "int64", True), Strides((), 0, 0, 0))
        self._summary = MaskSummary(operands, threads) if "mask" in problem.specs else None
        self._launch = operands.launch(backward, operands.structure(), schedule, threads)

    def run(self, inputs: list[int], arrays: Sequence[Array]) -> None:
        numpy = self._memory.numpy
        given = {name: x for name, x in zip(NAMES, arrays, strict=True) if x is not None}
        addresses = {name: self._memory.address(x) for name, x in given.items()}
        for name in self._large:
            advise_huge_pages(addresses[name], given[name].nbytes)
        for name, rows in self._unwritten:
            numpy(given[name])[rows] = 0

        own = {}  # arrays that the kernel takes in place of the caller's, or after them
        if self._copies_d_out:
            own["d_out"] = numpy(given["d_out"]).copy()
        for name in PER_HEAD & given.keys():
            own[name] = np.empty(self._problem.out_shape[:-1], self._wide)
        for name, (shape, dtype) in self._keys.items():
            addresses[f"{name}_total"] = addresses[f"d_{name}"]
            if self._shares_keys and dtype != self._wide:
                own[f"{name}_total"] = np.empty(shape, self._wide)
        if self._turns is not None:
            own["bias_turns"] = self._turns
            if self._copies > 1:
                own["d_bias"] = np.zeros((self._copies, *given["d_bias"].shape), self._wide)
        if self._summary is not None:
            own["summary"] = self._summary.of(inputs[self._mask])

        addresses |= {name: x.ctypes.data for name, x in own.items()}
        self._launch.run([*inputs, *addresses.values()])

        if "d_bias" in own:
            own["d_bias"].sum(0, out=numpy(given["d_bias"]))
        for name in PER_HEAD & given.keys():
            numpy(given[name])[...] = self._sum_rows(own[name]).reshape(given[name].shape)

    def _sum_rows(self, rows: np.ndarray[Any, Any]) -> Any:
        """Over each sequence's queries."""
        problem, sequences = self._problem, self._sequences
        if not problem.packed:
            axes = problem.axes["lse"]
            return rows.sum(axes.index("s") - len(axes), np.float64)
        sums, some = np.zeros((len(sequences), *rows.shape[1:])), sequences.q_len > 0
        if some.any():
            used = rows[: sequences.q_len.sum()]
            sums[some] = np.add.reduceat(used, sequences.q_first[some], dtype=np.float64)
        return sums


def _unwritten(
    problem: Problem, sequences: Sequences, wanted: Collection[str]
) -> list[tuple[str, Any]]:
    """(gradient, index) of what has to start as zeros, since the kernel skips it or adds to it."""
    parts: list[tuple[str, Any]] = [("d_bias", ...)]
    if (sequences.k_stop - sequences.k_start < sequences.k_len).any() or not problem.q_heads:
        parts += [("d_k", ...), ("d_v", ...)]
    if problem.packed:
        q_rows, k_rows = int(sequences.q_len.sum()), int(sequences.k_len.sum())
        parts += [("d_q", slice(q_rows, None))] * (q_rows < problem.q_len)
        parts += [(name, slice(k_rows, None)) for name in ("d_k", "d_v") if k_rows < problem.k_len]
    return [(name, index) for name, index in parts if name in wanted]


def _bias_turns(operands: Operands, schedule: Schedule, size: int) -> tuple[int, Integers]:
    """(the copies of a gradient of `size` bytes, each task's `BiasTurn`)."""
    problem, sequences, item = operands.problem, operands.sequences, schedule.columns
    offsets, strides = operands.placements["d_bias"]
    # Name each task's entries by a number. Its rows are part of that only if the panels of all
    # sequences are cut alike, and no two of them meet in a query's row.
    working = item.key_start < item.key_stop
    starts, stops = item.row_start[working], item.row_stop[working]
    cuts = np.unique(np.concatenate([starts, stops]))
    alike = (np.searchsorted(cuts, stops) - np.searchsorted(cuts, starts) == 1).all()
    apart = alike and (strides.head != 0 or not (cuts % problem.group).any())
    first = np.broadcast_to(offsets, len(sequences))[item.sequence]
    first = first + (item.row_start if apart and strides.row else 0) * size
    entries = (first[:, None] + np.arange(problem.kv_heads) * strides.head).ravel()

    tasks = np.flatnonzero(working.repeat(problem.kv_heads))
    tasks = tasks[np.argsort(entries[tasks], kind="stable")]
    sharing = np.unique(entries[tasks], return_counts=True)[1]
    copies = min(BIAS_CHAINS // max(len(sharing), 1), BIAS_COPY_BYTES // max(size, 1))
    copies = max(min(copies, int(sharing.max(initial=1)) // 2), 1)
    _, rank = enumerate_runs(sharing)
    turns = table(BiasTurn(0, -1), len(entries))
    after = np.where(rank >= copies, np.roll(tasks, copies), -1)
    turns[tasks] = table(BiasTurn(rank % copies * size, after), len(tasks))
    return copies, turns
