"""The CPU back end's `Plan`."""

import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewise.cpu.backward_plan import BackwardPlan
from tilewise.cpu.kernels.append import append
from tilewise.cpu.kernels.decode import decode
from tilewise.cpu.kernels.forward import forward
from tilewise.cpu.kernels.structure import Storage
from tilewise.cpu.launch import Launch, compiled
from tilewise.cpu.operands import Operands
from tilewise.cpu.pages import LARGE, advise_huge_pages
from tilewise.cpu.schedule import Scheduler, append_schedule
from tilewise.cpu.summary import MaskSummary
from tilewise.cpu.threads import get_num_threads
from tilewise.problem.backend import Memory
from tilewise.problem.call import Array, Call, Gradients, Inputs, Outputs
from tilewise.problem.dtypes import accumulator
from tilewise.problem.sequences import check_pages, check_sequences, refuse_nan
from tilewise.problem.shapes import Problem, Strides

EMPTY_ROW = Outputs(out=0.0, lse=-math.inf, row_max=-math.inf, row_sum=0.0, unrounded=0.0)


class _Forward(NamedTuple):
    launches: list[Launch]  # all take the same addresses
    summary: MaskSummary | None  # None too if only `decode` runs, which reads the mask itself


class CpuPlan:
    def __init__(self, problem: Problem, call: Call, memory: Memory) -> None:
        self._problem, self._memory = problem, memory
        self._sequences = sequences = check_sequences(problem, call.indices)
        self._inputs = inputs = Operands(problem, sequences)
        names = [name for name in Inputs._fields if name in problem.specs]
        for name in names:
            shape, dtype = problem.specs[name]
            inputs.add(name, name, dtype, shape, memory.byte_strides(getattr(call.inputs, name)))
        self._pick: Callable[[Inputs], tuple[Array, ...]] = operator.attrgetter(*names)
        self._large = 8 * math.prod(problem.out_shape) >= LARGE
        used = int(sequences.q_len.sum()) if problem.packed else problem.q_len
        self._unused_rows = slice(used, None) if used < problem.q_len else None
        self._checked_table: bytes | None = None
        self._forward: dict[Hashable, _Forward] = {}
        self._backward: dict[Hashable, BackwardPlan] = {}

    def forward(self, call: Call, outputs: Outputs) -> None:
        address = self._memory.address
        key = get_num_threads(), outputs.row_max is not None
        launches, summary = self._forward.get(key) or self._plan_forward(*key)
        addresses = [0 if x is None else address(x) for x in self._pick(call.inputs) + outputs]
        block_table = call.indices.block_table
        if block_table is not None:
            contents = block_table.tobytes()
            if contents != self._checked_table:
                check_pages(self._problem, self._sequences, block_table)
                self._checked_table = contents
            addresses.append(block_table.ctypes.data)
        for name in self._problem.without_nan:
            new = self._memory.numpy(getattr(call.inputs, name))
            refuse_nan(self._problem, self._sequences, name, new)
        if call.inputs.mask is not None:
            flags = None if summary is None else summary.of(address(call.inputs.mask))
            addresses.append(0 if flags is None else flags.ctypes.data)
        if self._large:
            for x in outputs:
                if x is not None:
                    advise_huge_pages(address(x), x.nbytes)
        for launch in launches:
            launch.run(addresses)
        if self._unused_rows is not None:
            for x, value in zip(outputs, EMPTY_ROW, strict=True):
                if x is not None:
                    self._memory.numpy(x)[self._unused_rows] = value

    def only_launch(self) -> Callable[[Sequence[int]], None] | None:
        """`forward` as a function of the inputs' and outputs' addresses, if it is no more."""
        key = get_num_threads(), False
        launches, _ = self._forward.get(key) or self._plan_forward(*key)
        alone = len(launches) == 1 and not self._large and self._unused_rows is None
        return launches[0].run if alone else None

    def backward(
        self, call: Call, saved: Outputs, d_out: Array, d_lse: Array, gradients: Gradients
    ) -> None:
        memory, address, threads = self._memory, self._memory.address, get_num_threads()
        arrays = (saved.row_max, saved.row_sum, saved.unrounded, d_out, d_lse, *gradients)
        # All but `d_out` are contiguous, and have the shapes that the problem gives them.
        dtypes = [x if x is None else x.dtype for x in arrays]
        key = threads, memory.signature((d_out,)), *dtypes
        plan = self._backward.get(key)
        if plan is None:
            plan = self._backward[key] = BackwardPlan(self._inputs.copy(), arrays, memory, threads)
        plan.run([address(x) for x in self._pick(call.inputs)], arrays)

    def _plan_forward(self, threads: int, training: bool) -> _Forward:
        problem, operands = self._problem, self._inputs.copy()
        shape, wide = problem.out_shape, accumulator(problem.dtype)
        for name in Outputs._fields:
            if name in ("out", "unrounded"):
                operands.add(name, "out", problem.dtype if name == "out" else wide, shape)
            else:
                operands.add(name, "lse", wide, shape[:-1])
        if problem.page_size is not None:
            pages = problem.specs["block_table"].shape[1]
            operands.place(Storage("block_table", "int64", True), Strides((8 * pages,), 0, 0, 8))
        summary = MaskSummary(operands, threads) if "mask" in problem.specs else None

        structure, launches = operands.structure(), []
        if "k_new" in problem.specs:
            schedule = append_schedule(self._sequences, problem.head_size + problem.value_size)
            launches.append(
                operands.launch(
                    append, replace(structure, written=problem.written), schedule, threads
                )
            )
        scheduler = Scheduler(problem, self._sequences, structure)
        # The backward pass must rebuild the very scores that `row_max` was taken from.
        kernels = (forward,) if training or problem.options.dropout else (forward, decode)
        decodes = scheduler.decodes() * (decode in kernels)
        for kernel in kernels:
            compiled(kernel, structure)  # even if unused, so that no other length has to wait
            chosen = decodes if kernel is decode else 1 - decodes
            if chosen.any() and len((schedule := scheduler.forward(chosen, threads)).items):
                launches.append(operands.launch(kernel, structure, schedule, threads))
        plan = self._forward[threads, training] = _Forward(
            launches, None if decodes.all() else summary
        )
        return plan
