"""A kernel with the largest tiles that fit, behind its Hopper twin if it has one."""

from collections.abc import Callable
from typing import Any

import torch

from tilewise.gpu import hopper, tiles
from tilewise.gpu.kernels.arguments import Structure
from tilewise.gpu.launch import Launch, Program
from tilewise.gpu.setting import Setting
from tilewise.gpu.tiles import Kernel, Tiles


class Tiled:
    def __init__(
        self,
        kernel: Kernel,
        setting: Setting,
        arrays: tuple[Any, ...],
        program: Callable[[Tiles], Program],
        twin: bool,
    ) -> None:
        """`program` leaves out the structures. `twin` says whether the Hopper kernel may serve."""
        structure, first = setting.structure, setting.tiles(kernel)
        self._twin = hopper.twin(kernel, setting, arrays, program) if twin else None
        alarm = None
        if self._twin is not None:
            structure, first = structure.careful(), tiles.choose_redo(kernel, setting.width)
            alarm = hopper.new_signals(arrays[0].q)
        for chosen in tiles.shrinking(first):
            general = program(chosen)
            if self._twin is not None:  # its few programs nearly always find no alarm, and end
                programs = min(general.grid[0], 2 * setting.chip.processors)
                general = general._replace(grid=(programs, 1, 1))
            fixed = *general.fixed, *_paths(kernel, structure, chosen)
            general = general._replace(fixed=fixed, warps=chosen.warps)
            self._general = Launch(general, (*arrays, alarm), setting.chip)
            if self._general.usable:
                break
        else:
            raise ValueError(f"no tile of the {kernel} kernel fits in this GPU's shared memory")
        self.shares = general.grid[2]  # of the sum, which the caller has to join

    def new_signals(self, like: torch.Tensor) -> torch.Tensor | None:
        return None if self._twin is None else hopper.new_signals(like)

    def __call__(self, arrays: tuple[Any, ...], signals: torch.Tensor | None) -> None:
        """The different kernels of a pass may share their `signals`."""
        if self._twin is None:
            self._general(*arrays, None)
        else:
            self._twin(*arrays, signals)
            self._general(*arrays, signals)


def _paths(kernel: Kernel, structure: Structure, chosen: Tiles) -> tuple[Structure, Structure]:
    """Beside a quick path the careful one takes short steps, so as to need no more registers."""
    structure = structure._replace(queries=chosen.queries, keys=chosen.keys, stages=chosen.stages)
    if not structure.quick or kernel == "dbias":
        return structure, structure.careful()
    if kernel == "dkv":
        return structure, structure.careful()._replace(queries=tiles.SMALLEST, stages=1)
    return structure, structure.careful()._replace(keys=tiles.SMALLEST, stages=1)
