"""The extents of a mask's rows or columns, with which the kernels skip what it hides."""

import math

import torch

from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels.arguments import Params, Sources
from tilewise.gpu.kernels.extents import ROWS, mask_extents
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.gpu.tiles import cdiv
from tilewise.problem.shapes import Strides


class MaskExtents:
    """Reads the mask once in its own shape, however many heads and sequences share it."""

    def __init__(self, geometry: Geometry, sources: Sources, by_key: bool) -> None:
        problem, params = geometry.problem, geometry.params
        self.params: Params = params
        self._launch = None
        strides = params.strides.mask
        # A tile of keys meets all the heads of a group, so they would need one extent.
        if strides is None or (by_key and strides.head and problem.group > 1):
            return
        if sources.lists is not None:  # only the listed pairs are read
            return
        rows, columns = problem.q_len, problem.k_len
        if by_key:
            strides = strides._replace(row=strides.column, column=strides.row)
            rows, columns = columns, rows
        steps = (*strides.batch, strides.head, strides.row)
        sizes = (*params.batch, params.heads, rows)
        own = [size if step != 0 else min(size, 1) for size, step in zip(sizes, steps, strict=True)]
        self._shape = (*own, 2)

        extents = self._allocate(sources)
        *batch, head, row, _ = map(Long, extents.expand(*sizes, 2).stride())
        with_extents = params.strides._replace(extents=Strides(tuple(batch), head, row, 0))
        self.params = params._replace(strides=with_extents)
        programs = math.prod(own[:-1]) * cdiv(own[-1], ROWS.value)
        fixed = strides, tuple(own[:-2]), own[-2], own[-1], columns
        spec = LaunchSpec(mask_extents, (programs, 1, 1), fixed, 8, geometry.aligned)
        self._launch = Launch(spec, (sources.mask, extents), geometry.chip)

    def __call__(self, sources: Sources) -> Sources:
        if self._launch is None:
            return sources
        extents = self._allocate(sources)
        self._launch(sources.mask, extents)
        return sources._replace(extents=extents)

    def _allocate(self, sources: Sources) -> torch.Tensor:
        return torch.empty(self._shape, dtype=torch.int32, device=sources.q.device)
