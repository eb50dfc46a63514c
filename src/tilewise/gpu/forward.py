"""The launches of a forward pass: the append, the attention, and the join of split keys."""

import math

import torch
import triton

from tilewise.gpu import hopper, tiles
from tilewise.gpu.kernels import join
from tilewise.gpu.kernels.append import append
from tilewise.gpu.kernels.arguments import Sources, Structure, Writes
from tilewise.gpu.kernels.forward import forward
from tilewise.gpu.launch import Launch, Long, Program
from tilewise.gpu.masks import Survey
from tilewise.gpu.setting import Setting
from tilewise.problem.call import Outputs

DECODE_ROWS = 64  # up to this many rows for a KV head, memory is the limit and tiles are short
SPLIT_KEYS = 256  # the fewest keys that repay a split's start and its partial result
WAVES = 2  # programs for each multiprocessor, which splits make up
APPENDED = 16  # tokens for a program

_PARTIAL = Writes(out=0, lse=0, row_max=1, row_sum=1, unrounded=1)


class Forward:
    def __init__(self, setting: Setting, sources: Sources, outputs: Outputs) -> None:
        problem = self._problem = setting.problem
        self._setting, self._rows = setting, math.prod(problem.out_shape[:-1])
        self._unused = sources.q.new_empty(0, dtype=torch.float32)
        self._writes = Writes(*[int(x is not None) for x in outputs])
        self._survey = Survey(setting, sources, by_key=False)
        outputs = self._complete(outputs)

        rows = problem.group * problem.q_len // (max(setting.count, 1) if problem.packed else 1)
        first = setting.tiles("forward")
        if rows <= DECODE_ROWS:
            queries = max(triton.next_power_of_2(rows), tiles.SMALLEST)
            first = setting.tiles("decode")._replace(queries=queries)
        self._quick, signals = None, None
        if problem.q_len > DECODE_ROWS and rows > DECODE_ROWS:
            signals = hopper.new_signals(sources.q)
            self._quick = hopper.quick(
                "forward",
                setting,
                (sources, outputs, signals),
                lambda grid: (setting.layout, grid, self._writes),
            )
        first = tiles.REDONE["forward"] if self._quick else first
        arrays = self._survey(sources), outputs, self._quick and signals
        self._attend = setting.fitted(first, arrays, self._program, self._quick is not None)
        self._splits = self._attend.program.grid[2]
        grid = self._rows, triton.cdiv(problem.value_size, join.COLUMNS.value), 1
        program = Program(
            join.join, grid, (self._writes, self._splits, problem.value_size), 4, setting.aligned
        )
        self._join = Launch(program, (outputs, outputs), setting.chip)

    def __call__(self, sources: Sources, outputs: Outputs) -> None:
        sources, outputs = self._survey(sources), self._complete(outputs)
        if self._quick is not None:
            signals = hopper.new_signals(sources.q)
            self._quick(sources, outputs, signals)
            self._attend(sources, outputs, signals)
            return
        if self._splits == 1:
            self._attend(sources, outputs, None)
            return
        rows, empty = self._splits * self._rows, self._unused.new_empty
        unrounded = empty(rows * self._problem.value_size)
        parts = Outputs(outputs.out, self._unused, empty(rows), empty(rows), unrounded)
        self._attend(sources, parts, None)
        self._join(parts, outputs)

    def _complete(self, outputs: Outputs) -> Outputs:
        return Outputs(*[self._unused if x is None else x for x in outputs])

    def _program(self, structure: Structure) -> Program:
        setting, problem = self._setting, self._problem
        rows = problem.q_len * problem.group
        grid = setting.grid(problem.kv_heads, rows, structure.queries, problem.k_len)
        programs, slabs = grid.lanes * grid.tiles, setting.slabs(problem.value_size)
        keys = problem.k_len // (max(setting.count, 1) if problem.options.kind == "packed" else 1)
        keys = min(keys, problem.options.left + problem.options.right + structure.queries)
        splits = max(
            min(WAVES * setting.chip.processors // max(programs, 1), keys // SPLIT_KEYS), 1
        )
        splits = 1 if self._quick else splits
        writes = self._writes if splits == 1 else _PARTIAL
        fixed = (
            self._survey.layout,
            grid,
            writes,
            Long(self._rows),
            structure,
            setting.fallback(structure, "keys"),
        )
        return Program(forward, (programs, slabs, splits), fixed, aligned=setting.aligned)


def append_launch(setting: Setting, sources: Sources, new: tuple[torch.Tensor, ...]) -> Launch:
    problem = setting.problem
    strides = setting.strides("k_new", new[0]), setting.strides("v_new", new[1])
    axes = problem.axes["k_new"]
    grid = setting.grid(problem.kv_heads, new[0].shape[axes.index("s") - len(axes)], APPENDED, 0)
    fills = ["s" in problem.axes.get(name, "") for name in ("k_scale", "v_scale")]
    fixed = setting.layout, grid, strides, *fills, setting.structure._replace(keys=APPENDED)
    program = Program(append, (grid.lanes * grid.tiles, 1, 1), fixed, aligned=setting.aligned)
    return Launch(program, (sources, new), setting.chip)
