"""The CPU back end: the host's side of the forward and the backward pass."""

import ctypes
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from tilewise.arrays.accept import host_indices
from tilewise.cpu.captured import allocate_copies, sum_copies
from tilewise.cpu.huge_pages import LARGE, advise_huge_pages
from tilewise.cpu.kernels import records
from tilewise.cpu.kernels.append import append
from tilewise.cpu.kernels.backward import backward
from tilewise.cpu.kernels.decode import decode
from tilewise.cpu.kernels.forward import forward
from tilewise.cpu.kernels.mask_summary import summarise
from tilewise.cpu.kernels.structure import Storage, Structure
from tilewise.cpu.kernels.task import Kernel
from tilewise.cpu.launch import Launcher, Workspace
from tilewise.cpu.layout import storage
from tilewise.cpu.simd.targets import current_target
from tilewise.cpu.simd.values import round_up
from tilewise.cpu.summary import allocate_summary
from tilewise.problem.call import INDICES, OUTPUTS, Arrays, Call, is_captured
from tilewise.problem.dtypes import accumulator
from tilewise.problem.record import Entry, Memory, Record, locate
from tilewise.problem.sequences import Sequences, check_pages, check_sequences, refuse_nan
from tilewise.problem.signature import Signature

PER_HEAD = ("sinks", "alibi_slopes")  # the kernel gives each row's share of their gradients


class CpuBackend:
    def __init__(self, signature: Signature, call: Call, memory: Memory) -> None:
        self._signature, self._memory = signature, memory
        self._wide = accumulator(signature.first.dtype)
        self._launchers: dict[Hashable, Launcher] = {}  # by the structure of what a pass adds

    def forward(self, call: Call, record: Record, outputs: Arrays) -> None:
        if self._signature.first.without_nan:
            self._refuse_nan(call, record)
        arrays = self._with_summary(outputs, record) if "mask" in call.inputs else outputs
        launcher = self._find_launcher(call, record, arrays)
        if outputs["out"].nbytes >= LARGE // 2:
            self._advise_huge_pages(outputs)
        workspace = launcher.start(call.options, record) or self._refuse(call, record)
        if workspace.unfinished:
            self._finish_forward(call, launcher, workspace, outputs)
        launcher.release(workspace)

    def _finish_forward(
        self, call: Call, launcher: Launcher, workspace: Workspace, outputs: Arrays
    ) -> None:
        launcher.finish(workspace)
        report = workspace.report
        self._raise_fault(call, report)
        if report.spare_rows:
            for name, x in outputs.items():
                empty = -math.inf if name in ("lse", "row_max", "max") else 0.0
                self._memory.numpy(x)[-report.spare_rows :] = empty

    def backward(self, call: Call, record: Record, upstream: Arrays, gradients: Arrays) -> None:
        arrays = self._with_summary(self._backward_arrays(call, upstream, gradients), record)
        launcher, bias_bytes = self._find_launcher(call, record, arrays), (0, 0)
        if (d_bias := gradients.get("bias")) is not None:
            bias_bytes = d_bias.nbytes, math.prod(d_bias.shape[-3:]) * d_bias.itemsize
        workspace = launcher.start(call.options, record, bias_bytes) or self._refuse(call, record)
        self._advise_huge_pages(gradients)
        report = workspace.report
        self._clear_unwritten(gradients, record, report)
        launcher.finish(workspace)
        self._raise_fault(call, workspace.report)
        if report.bias_copies:
            self._add_bias_copies(self._memory.numpy(d_bias), workspace)
        for name in filter(is_captured, gradients):
            sum_copies(arrays[f"d_{name}"], self._memory.numpy(gradients[name]))
        for name in PER_HEAD:
            if name in gradients:
                self._sum_rows(arrays[f"d_{name}"], self._memory.numpy(gradients[name]), workspace)
        launcher.release(workspace)

    def _find_launcher(self, call: Call, record: Record, arrays: Arrays) -> Launcher:
        """Append the arrays that a pass adds to the record, and compile for them if need be."""
        key = self._memory.write(record, arrays)
        launcher = self._launchers.get(key)
        if launcher is None:
            entries = self._signature.entries | locate(record, self._memory, arrays)
            structure = self._structure(call, entries, record)
            kernels = self._kernels(structure, training="row_max" in arrays)
            launcher = Launcher(self._signature, structure, kernels, entries, record)
            self._launchers[key] = launcher
        return launcher

    def _structure(self, call: Call, entries: dict[str, Entry], record: Record) -> Structure:
        first = self._signature.first
        # The kernel that summarises a mask takes the first two arrays, and so suits any structure.
        names = [name for name in ("mask", "summary") if name in entries]
        names += sorted(entries.keys() - {*names, *INDICES, *OUTPUTS})
        arrays = [storage(first, name, entries[name], record) for name in names]
        # One kernel serves whichever of the outputs a call wants.
        arrays += [Storage(x, first.dtype if x == "out" else self._wide, True) for x in OUTPUTS]
        sizes = first.head_size, first.value_size
        features = call.options.softcap is not None, first.page_size is not None
        return Structure(
            current_target(), first.dtype, *sizes, *features, tuple(arrays), call.options.rules
        )

    def _kernels(self, structure: Structure, training: bool) -> dict[int, tuple[Kernel, Structure]]:
        kernels: dict[int, tuple[Kernel, Structure]] = {}
        if structure.has("k_new"):
            kernels[records.APPEND] = (
                append,
                replace(structure, written=self._signature.first.written),
            )
        if structure.has("mask"):
            bare = Structure(structure.target, "float32", 1, 1, False, False, structure.arrays[:2])
            kernels[records.SUMMARISE] = summarise, bare
        if structure.has("d_out"):
            kernels[records.BACKWARD] = backward, structure
            return kernels
        kernels[records.FORWARD] = forward, structure
        # The backward pass must rebuild the very scores that `row_max` was taken from.
        if not training and not structure.has("seed"):
            kernels[records.DECODE] = decode, structure
        return kernels

    def _with_summary(self, arrays: Arrays, record: Record) -> Arrays:
        mask = self._signature.entries.get("mask")
        if mask is None:
            return arrays
        k_len = record[self._signature.sizes.k_len]
        return arrays | {"summary": allocate_summary(mask, record, k_len)}

    def _backward_arrays(self, call: Call, upstream: Arrays, gradients: Arrays) -> Arrays:
        arrays = dict(upstream)
        for name, x in gradients.items():
            rows = name in PER_HEAD
            arrays[f"d_{name}"] = np.empty(upstream["row_max"].shape, self._wide) if rows else x
            if is_captured(name):
                arrays[f"d_{name}"] = allocate_copies(call, name, self._memory.numpy(x))
            if name in ("k", "v"):  # panels add to a total in the accumulator type
                wide = x.itemsize == upstream["row_max"].itemsize
                arrays[f"{name}_total"] = x if wide else np.empty(x.shape, self._wide)
        return arrays

    def _clear_unwritten(self, gradients: Arrays, record: Record, report: records.Report) -> None:
        """Fill with zeros what the backward kernel skips or adds to."""
        signature = self._signature
        first_rows = {name: 0 for name in gradients if name == "bias" or is_captured(name)}
        if signature.first.packed:
            first_rows |= {"q": report.q_rows, "k": report.k_rows, "v": report.k_rows}
        if report.unseen_keys or not record[signature.sizes.q_heads]:
            first_rows |= {"k": 0, "v": 0}
        for name, x in gradients.items():
            if (row := first_rows.get(name)) is not None and x.nbytes:
                start = row and row * x.nbytes // len(x)
                if start < x.nbytes:
                    ctypes.memset(self._memory.address(x) + start, 0, x.nbytes - start)

    def _add_bias_copies(self, d_bias: np.ndarray[Any, Any], workspace: Workspace) -> None:
        report, padded = workspace.report, round_up(d_bias.nbytes, 8) // d_bias.itemsize
        copies = workspace.table(report.bias_copy, (report.bias_copies, padded), d_bias.dtype)
        d_bias += copies[:, : d_bias.size].sum(0).reshape(d_bias.shape)

    def _sum_rows(self, rows: Any, total: np.ndarray[Any, Any], workspace: Workspace) -> None:
        """Sum a number for each row over each sequence's queries, into `total`."""
        first, report = self._signature.first, workspace.report
        if not first.packed:
            axis = first.axes["lse"].index("s") - len(first.axes["lse"])
            total[...] = rows.sum(axis, np.float64).reshape(total.shape)
            return
        shape = len(total), records.words(records.Sequence)
        sequences = records.Sequence(*workspace.table(report.sequences, shape, np.int64).T)
        total[...], some = 0, sequences.q_len > 0
        if some.any():
            sums = np.add.reduceat(rows[: report.q_rows], sequences.q_first[some], dtype=np.float64)
            total[some] = sums.reshape(len(sums), -1)

    def _advise_huge_pages(self, arrays: Arrays) -> None:
        for x in arrays.values():
            if x.nbytes >= LARGE:
                advise_huge_pages(self._memory.address(x), x.nbytes)

    def _raise_fault(self, call: Call, report: records.Report) -> None:
        if report.fault:
            assert call.options.rules is not None
            raise call.options.rules.error(report.fault - 1)

    def _check_indices(self, call: Call, record: Record) -> Sequences:
        problem = self._signature.problem(call.options, record)
        indices = host_indices(self._memory, call.indices)
        sequences = check_sequences(problem, indices)
        if "block_table" in indices:
            check_pages(problem, sequences, indices["block_table"])
        return sequences

    def _refuse_nan(self, call: Call, record: Record) -> None:
        for name in self._signature.first.without_nan:
            if np.isnan(new := self._memory.numpy(call.inputs[name])).any():
                problem = self._signature.problem(call.options, record)
                refuse_nan(problem, self._check_indices(call, record), name, new)

    def _refuse(self, call: Call, record: Record) -> NoReturn:
        """Say which index the prologue has refused."""
        self._check_indices(call, record)
        raise ValueError(
            f"one of {', '.join(call.indices)} was changed while the call was reading it"
        )
