"""The launches of a forward pass: the append, the attention, and the join of split keys."""

import math

import torch

from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels import join
from tilewise.gpu.kernels.append import append
from tilewise.gpu.kernels.arguments import Outputs, Sources, Writes
from tilewise.gpu.kernels.forward import Split, forward
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.gpu.masks import MaskExtents
from tilewise.gpu.tiled import TiledKernel
from tilewise.gpu.tiles import DECODE_ROWS, Kernel, Tiles, cdiv

SPLIT_KEYS = 256  # the fewest in a split, which has to repay its start and its partial result
ENOUGH_WARPS = 3.6  # With this many on each multiprocessor, the keys need no split.
WARPS = 8  # Otherwise they are split until each has this many.
MAX_SPLITS = 128  # about one for each multiprocessor, which saturates the memory
APPENDED = 16  # the tokens that one program appends

NewTokens = tuple[torch.Tensor, ...]  # keys to append, and values unless the cache is latent

_PARTIAL = Writes(out=0, lse=0, row_max=1, row_sum=1, unrounded=1)


class Forward:
    def __init__(
        self, geometry: Geometry, sources: Sources, new: NewTokens | None, outputs: Outputs
    ) -> None:
        problem = self._problem = geometry.problem
        self._geometry, self._rows = geometry, math.prod(problem.out_shape[:-1])
        self._unused = sources.q.new_empty(0, dtype=torch.float32)
        self._writes = Writes(*[int(x is not None) for x in outputs[:-1]])
        self._append = new and _append_launch(geometry, sources, new)
        self._extents = MaskExtents(geometry, sources, by_key=False)
        outputs = self._complete(outputs)

        decodes = geometry.rows <= DECODE_ROWS
        # Keys are split only where they far outnumber the queries. The Hopper kernel has no splits.
        scarce = self._rows < DECODE_ROWS * geometry.chip.processors
        self._may_split = decodes or (scarce and problem.k_len >= 8 * problem.q_len)
        may_specialise = not self._may_split and problem.q_len > DECODE_ROWS // 2
        may_specialise &= outputs.max is None
        arrays = self._extents(sources), outputs
        kernel: Kernel = "decode" if sources.k.itemsize > 1 else "quantised"
        self._attend = TiledKernel(
            kernel if decodes else "forward", geometry, arrays, self._spec, may_specialise
        )
        if self._may_split:  # also if these keys are too few, so that more of them compile nothing
            rows = join.rows_at_once(self._attend.shares)
            grid = (
                cdiv(self._rows, rows),
                cdiv(problem.value_size, join.COLUMNS.value),
                1,
            )
            fixed = (self._writes, self._attend.shares, self._rows, rows, problem.value_size)
            spec = LaunchSpec(join.join, grid, fixed, aligned=geometry.aligned)
            self._join = Launch(spec, (outputs, outputs), geometry.chip)

    def __call__(self, sources: Sources, new: NewTokens | None, outputs: Outputs) -> None:
        if self._append:
            self._append(sources, new)
        sources, outputs = self._extents(sources), self._complete(outputs)
        if self._attend.shares == 1:
            self._attend((sources, outputs), self._attend.new_signals(sources.q))
            return
        rows, empty = self._attend.shares * self._rows, self._unused.new_empty
        unrounded = empty(rows * self._problem.value_size)
        largest = None if outputs.max is None else empty(rows)
        parts = Outputs(outputs.out, self._unused, empty(rows), empty(rows), unrounded, largest)
        self._attend((sources, parts), None)
        self._join(parts, outputs)

    def _complete(self, outputs: Outputs) -> Outputs:
        """With an array for each of `Writes`, wanted or not."""
        return Outputs._make(
            [*(self._unused if x is None else x for x in outputs[:-1]), outputs.max]
        )

    def _spec(self, tiles: Tiles) -> LaunchSpec:
        geometry, problem = self._geometry, self._problem
        rows = problem.q_len * problem.group
        if geometry.listed is not None:
            rows = geometry.list_rows(tiles.queries)
        grid = geometry.grid(problem.kv_heads, rows, tiles.queries, problem.k_len)
        programs = grid.batch_heads * grid.tiles
        splits = self._splits(programs, tiles) if self._may_split and programs else 1
        writes = self._writes if splits == 1 else _PARTIAL
        fixed = self._extents.params, Split(writes, Long(self._rows)), grid, geometry.config
        shape = programs, geometry.slabs(problem.value_size), splits
        return LaunchSpec(forward, shape, fixed, aligned=geometry.aligned)

    def _splits(self, programs: int, tiles: Tiles) -> int:
        """From the capacity, since the lengths may lie on the device."""
        problem, processors = self._problem, self._geometry.chip.processors
        # A program that looks up pages has too few loads in flight to saturate the memory.
        if programs * tiles.warps >= ENOUGH_WARPS * processors and not problem.page_size:
            return 1
        keys = problem.k_len // (
            max(self._geometry.count, 1) if problem.options.kind == "packed" else 1
        )
        keys = min(keys, problem.options.left + problem.options.right + tiles.queries)
        if self._geometry.listed is not None:
            keys = self._geometry.listed
        wanted = WARPS * processors // (programs * tiles.warps)
        return max(min(wanted, keys // SPLIT_KEYS, MAX_SPLITS), 1)


def _append_launch(geometry: Geometry, sources: Sources, new: NewTokens) -> Launch:
    problem = geometry.problem
    strides = tuple(map(geometry.strides, ("k_new", "v_new"), new))
    grid = geometry.grid(problem.kv_heads, problem.new_len, APPENDED, 0)
    fills = tuple("s" in problem.axes.get(name, "") for name in ("k_scale", "v_scale"))
    fixed = geometry.params, grid, strides, fills, geometry.config._replace(keys=APPENDED)
    spec = LaunchSpec(
        append, (grid.batch_heads * grid.tiles, 1, 1), fixed, aligned=geometry.aligned
    )
    return Launch(spec, (sources, new), geometry.chip)
