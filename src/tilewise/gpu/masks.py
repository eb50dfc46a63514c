"""The extents of a mask's rows or columns, with which the kernels skip what it hides."""

import math

import torch
import triton

from tilewise.gpu.kernels.arguments import Layout, Sources
from tilewise.gpu.kernels.survey import ROWS, survey
from tilewise.gpu.launch import Launch, Long, Program
from tilewise.gpu.setting import Setting
from tilewise.problem.shapes import Strides


class Survey:
    """Reads the mask once in its own shape, however many heads and sequences share it."""

    def __init__(self, setting: Setting, sources: Sources, by_key: bool) -> None:
        problem, layout = setting.problem, setting.layout
        self.layout: Layout = layout
        self._launch = None
        strides = layout.strides.mask
        # A tile of keys meets all the heads of a group, so they would need one extent.
        if strides is None or (by_key and strides.head and problem.group > 1):
            return
        rows, columns = problem.q_len, problem.k_len
        if by_key:
            strides = strides._replace(row=strides.column, column=strides.row)
            rows, columns = columns, rows
        steps = (*strides.batch, strides.head, strides.row)
        sizes = (*layout.batch, layout.heads, rows)
        own = [size if step != 0 else min(size, 1) for size, step in zip(sizes, steps, strict=True)]
        self._shape = (*own, 2)

        extents = self._allocate(sources)
        *batch, head, row, _ = map(Long, extents.expand(*sizes, 2).stride())
        with_extents = layout.strides._replace(extents=Strides(tuple(batch), head, row, 0))
        self.layout = layout._replace(strides=with_extents)
        programs = math.prod(own[:-1]) * triton.cdiv(own[-1], ROWS.value)
        fixed = strides, tuple(own[:-2]), own[-2], own[-1], columns
        program = Program(survey, (programs, 1, 1), fixed, 8, setting.aligned)
        self._launch = Launch(program, (sources.mask, extents), setting.chip)

    def __call__(self, sources: Sources) -> Sources:
        if self._launch is None:
            return sources
        extents = self._allocate(sources)
        self._launch(sources.mask, extents)
        return sources._replace(extents=extents)

    def _allocate(self, sources: Sources) -> torch.Tensor:
        return torch.empty(self._shape, dtype=torch.int32, device=sources.q.device)
