"""The host's side of a backward pass: arrays for the kernel's sums, and the last reductions."""

from typing import Any

import numpy as np

from tilewise.cpu.kernels.backward import backward
from tilewise.cpu.kernels.records import BiasTurn
from tilewise.cpu.kernels.structure import Storage
from tilewise.cpu.operands import Operands
from tilewise.cpu.schedule import Schedule, Scheduler, table
from tilewise.cpu.summary import MaskSummary
from tilewise.problem.dtypes import accumulator
from tilewise.problem.sequences import Integers, enumerate_runs
from tilewise.problem.shapes import Strides

Arrays = dict[str, np.ndarray[Any, Any]]

PER_HEAD = ("d_sinks", "d_alibi_slopes")  # the kernel gives each row's share
# Tasks that share entries of a bias's gradient run one after another. Where that would leave
# fewer chains than this, they spread over copies of the gradient, if those are small.
BIAS_CHAINS = 32
BIAS_COPY_BYTES = 2**23


class BackwardPlan:
    def __init__(self, operands: Operands, arrays: Arrays, threads: int) -> None:
        """`operands` has the inputs, and `arrays` all else that the kernel reads or writes."""
        problem, sequences = self._problem, self._sequences = operands.problem, operands.sequences
        self._mask = list(operands.storages).index("mask") if "mask" in problem.specs else None
        self._wide = wide = accumulator(problem.dtype)
        for name, x in arrays.items():
            if name in PER_HEAD:
                operands.add(name, "lse", wide, problem.out_shape[:-1])
            else:
                like = "lse" if name in ("row_max", "row_sum", "d_lse") else "out"
                operands.add(
                    name, "bias" if name == "d_bias" else like, x.dtype.name, x.shape, x.strides
                )
        self._keys = [name for name in "kv" if f"d_{name}" in arrays]
        for name in self._keys:
            operands.add(f"{name}_total", "out", wide, arrays[f"d_{name}"].shape)

        schedule = Scheduler(problem, sequences, operands.structure()).backward(threads)
        self._shares_keys = bool(schedule.columns.next_stop.any())
        self._all_keys_seen = not (sequences.k_stop - sequences.k_start - sequences.k_len).any()
        if "d_bias" in arrays:
            self._copies, self._turns = _bias_turns(operands, schedule, arrays["d_bias"].nbytes)
            operands.place(Storage("bias_turns", "int64", True), Strides((), 0, 0, 0))
        self._summary = None if self._mask is None else MaskSummary(operands, threads)
        self._launch = operands.launch(backward, operands.structure(), schedule, threads)

    def run(self, inputs: list[int], arrays: Arrays) -> None:
        work = dict(arrays)  # in the order of the operands
        for name in PER_HEAD:
            if name in arrays:
                work[name] = np.empty(self._problem.out_shape[:-1], self._wide)
        for name in self._keys:
            gradient = work[f"{name}_total"] = arrays[f"d_{name}"]
            if self._shares_keys and gradient.dtype != self._wide:
                work[f"{name}_total"] = np.empty(gradient.shape, self._wide)
            if not self._all_keys_seen:
                gradient.view(np.uint8)[...] = 0
        if self._problem.packed:
            for name, lengths in (
                ("d_q", self._sequences.q_len),
                *((f"d_{x}", self._sequences.k_len) for x in "kv"),
            ):
                if name in arrays:
                    arrays[name][lengths.sum() :] = 0
        if "d_bias" in arrays:
            if self._copies > 1:
                work["d_bias"] = np.empty((self._copies, *arrays["d_bias"].shape), self._wide)
            work["d_bias"][...] = 0
            work["bias_turns"] = self._turns
        if self._summary is not None and self._mask is not None:
            work["summary"] = self._summary.of(inputs[self._mask])

        self._launch.run(inputs + [x.ctypes.data for x in work.values()])

        if "d_bias" in arrays and self._copies > 1:
            work["d_bias"].sum(0, out=arrays["d_bias"])
        for name in PER_HEAD:
            if name in arrays:
                arrays[name][...] = self._sum_rows(work[name]).reshape(arrays[name].shape)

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
