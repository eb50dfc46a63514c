"""The CPU back end: the host's side of the forward and the backward pass, and of their tangents."""

import ctypes
import math
import operator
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
from tilewise.cpu.kernels.forward_tangent import forward_tangent
from tilewise.cpu.kernels.mask_summary import summarise
from tilewise.cpu.kernels.structure import Storage, Structure
from tilewise.cpu.kernels.task import Kernel
from tilewise.cpu.kernels.weights import decode_weights, weights
from tilewise.cpu.launch import Launcher, Workspace
from tilewise.cpu.layout import storage
from tilewise.cpu.simd.targets import current_target
from tilewise.cpu.simd.values import round_up
from tilewise.cpu.summary import allocate_summary
from tilewise.problem.call import INDICES, OUTPUTS, Array, Arrays, Call
from tilewise.problem.dtypes import accumulator
from tilewise.problem.record import Entry, Memory, Record, locate
from tilewise.problem.selection import check_largest_entry
from tilewise.problem.sequences import Sequences, check_pages, check_sequences, refuse_nan
from tilewise.problem.signature import Signature

PER_HEAD = ("sinks", "alibi_slopes")  # the kernel gives each row's share of their gradients
WRITTEN_IN_PLACE = {"q", "k", "v", "bias"}  # the host sums the other gradients from their shares

# The kernel that summarises a mask takes the first two arrays, and so suits any structure. The
# arrays that most calls have come next, so that the subroutines which read them can be shared.
_PLACES = {name: i for i, name in enumerate(("mask", "summary", *OUTPUTS, "q", "k", "v"))}

_nbytes = operator.attrgetter("nbytes")


def _with_room_for_scores(arrays: Arrays) -> Arrays:
    """Weights of a half type are first written unrounded, whether or not the caller wants that."""
    if "unrounded" in arrays:
        return arrays
    return arrays | {"unrounded": np.empty(arrays["out"].shape, np.float32)}


class CpuBackend:
    def __init__(self, signature: Signature, call: Call, memory: Memory) -> None:
        self._signature, self._memory = signature, memory
        self._wide = accumulator(signature.first.dtype)
        self._selects = "key_indices" in call.inputs
        self._summarises = "mask" in call.inputs and not self._selects
        self._launchers: dict[Hashable, Launcher] = {}  # by the structure of what a pass adds

    def forward(self, call: Call, record: Record, outputs: Arrays) -> None:
        if self._signature.first.without_nan:
            self._refuse_nan(call, record)
        if self._selects:
            self._check_entries(call, record)
        arrays = self._with_summary(outputs, record) if self._summarises else outputs
        if call.options.kind == "weights" and outputs["out"].itemsize == 2:
            arrays = _with_room_for_scores(arrays)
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

    def forward_tangent(self, call: Call, record: Record, given: Arrays, results: Arrays) -> None:
        arrays = given | results
        arrays = self._with_summary(arrays, record) if self._summarises else arrays
        launcher = self._find_launcher(call, record, arrays)
        self._advise_huge_pages(results)
        workspace = launcher.start(call.options, record) or self._refuse(call, record)
        self._finish_forward(call, launcher, workspace, results)
        launcher.release(workspace)

    def backward(self, call: Call, record: Record, upstream: Arrays, gradients: Arrays) -> None:
        arrays, bias_bytes = self._backward_arrays(call, upstream, gradients), (0, 0)
        arrays = self._with_summary(arrays, record) if self._summarises else arrays
        launcher = self._find_launcher(call, record, arrays)
        if max(map(_nbytes, gradients.values()), default=0) >= LARGE:
            self._advise_huge_pages(gradients)
        if (d_bias := gradients.get("bias")) is not None:
            bias_bytes = d_bias.nbytes, math.prod(d_bias.shape[-3:]) * d_bias.itemsize
            self._clear(d_bias)
        workspace = launcher.start(call.options, record, bias_bytes) or self._refuse(call, record)
        if workspace.unfinished or workspace.report.unseen_keys:
            self._finish_backward(call, launcher, workspace, gradients)
        for name in gradients.keys() - WRITTEN_IN_PLACE:
            shares, gradient = arrays[f"d_{name}"], self._memory.numpy(gradients[name])
            if name in PER_HEAD:
                self._sum_rows(shares, gradient, workspace)
            else:
                sum_copies(shares, gradient)
        launcher.release(workspace)

    def _finish_backward(
        self, call: Call, launcher: Launcher, workspace: Workspace, gradients: Arrays
    ) -> None:
        report = workspace.report
        for name in gradients.keys() & {"k", "v"} if report.unseen_keys else ():
            self._clear(gradients[name])
        launcher.finish(workspace)
        self._raise_fault(call, workspace.report)
        if report.spare_rows and "q" in gradients:
            self._memory.numpy(gradients["q"])[-report.spare_rows :] = 0
        if report.bias_copies:
            self._add_bias_copies(self._memory.numpy(gradients["bias"]), workspace)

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
        arrays = [
            storage(first, x, entries[x], record) for x in entries.keys() - {*INDICES, *OUTPUTS}
        ]
        # One kernel serves whichever of the outputs a call wants.
        arrays += [Storage(x, first.dtype if x == "out" else self._wide, True) for x in OUTPUTS]
        arrays.sort(key=lambda x: (_PLACES.get(x.name, len(_PLACES)), x.name))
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
        if structure.has("summary"):
            bare = Structure(structure.target, "float32", 1, 1, False, False, structure.arrays[:2])
            kernels[records.SUMMARISE] = summarise, bare
        if structure.has("d_out"):
            kernels[records.BACKWARD] = backward, structure
            return kernels
        tiled, few_rows = (forward, decode) if structure.has("v") else (weights, decode_weights)
        kernels[records.FORWARD] = forward_tangent if structure.has_tangents else tiled, structure
        # The backward pass must rebuild the very scores that `row_max` was taken from.
        if not training and not structure.has("seed"):
            kernels[records.DECODE] = few_rows, structure.on_vectors()
        return kernels

    def _with_summary(self, arrays: Arrays, record: Record) -> Arrays:
        mask, k_len = self._signature.entries["mask"], record[self._signature.sizes.k_len]
        return arrays | {"summary": allocate_summary(mask, record, k_len)}

    def _backward_arrays(self, call: Call, upstream: Arrays, gradients: Arrays) -> Arrays:
        """What the kernel reads of the forward pass, and what it writes for each gradient."""
        arrays = dict(upstream)
        for name, x in gradients.items():
            if name == "k" or name == "v":  # panels add to a total in the accumulator type
                arrays[f"{name}_total"] = x if x.itemsize > 2 else np.empty(x.shape, self._wide)
            elif name in PER_HEAD:
                x = np.empty(upstream["row_max"].shape, self._wide)
            elif name not in WRITTEN_IN_PLACE:
                self._clear(x)
                x = allocate_copies(call, name, self._memory.numpy(x))
            arrays[f"d_{name}"] = x
        return arrays

    def _clear(self, x: Array) -> None:
        ctypes.memset(self._memory.address(x), 0, x.nbytes)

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
            sums = np.add.reduceat(
                rows[: len(rows) - report.spare_rows], sequences.q_first[some], dtype=np.float64
            )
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

    def _check_entries(self, call: Call, record: Record) -> None:
        """The kernels pass over an entry that lies past the keys, so they do not rely on this."""
        if (entries := self._memory.numpy(call.inputs["key_indices"])).size:
            check_largest_entry(
                int(entries.max()), record[self._signature.sizes.k_len], call.options
            )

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
