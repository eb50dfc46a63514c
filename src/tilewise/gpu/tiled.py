"""A kernel with the largest tiles that fit, behind its Hopper kernel if it has one."""

from collections.abc import Callable
from typing import Any

import torch

from tilewise.gpu import hopper, tiles
from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels.arguments import Config
from tilewise.gpu.launch import Launch, LaunchSpec
from tilewise.gpu.tiles import Kernel, Tiles


class TiledKernel:
    def __init__(
        self,
        kernel: Kernel,
        geometry: Geometry,
        arrays: tuple[Any, ...],
        spec: Callable[[Tiles], LaunchSpec],
        may_specialise: bool,
    ) -> None:
        """`spec` leaves out the configs. With `may_specialise`, a Hopper kernel may serve."""
        config, first = geometry.config, geometry.tiles(kernel)
        self._hopper = (
            hopper.hopper_kernel(kernel, geometry, arrays, spec) if may_specialise else None
        )
        redo = None
        if self._hopper is not None:
            config, first = config.safe(), tiles.choose_redo(kernel, geometry.width)
            redo = hopper.SIGNALS
        for chosen in tiles.shrinking(first):
            general = spec(chosen)
            if (
                self._hopper is not None
            ):  # its few programs nearly always find nothing to redo, and end
                programs = min(general.grid[0], 2 * geometry.chip.processors)
                general = general._replace(grid=(programs, 1, 1))
            fixed = *general.fixed, *_paths(kernel, config, chosen)
            general = general._replace(fixed=fixed, warps=chosen.warps)
            self._general = Launch(general, (*arrays, redo), geometry.chip)
            if self._general.usable:
                break
        else:
            raise ValueError(f"no tile of the {kernel} kernel fits in this GPU's shared memory")
        self.shares = general.grid[2]  # of the sum, which the caller has to join

    def new_signals(self, like: torch.Tensor) -> torch.Tensor | None:
        return None if self._hopper is None else hopper.new_signals(like)

    def __call__(self, arrays: tuple[Any, ...], signals: torch.Tensor | None) -> None:
        """The different kernels of a pass may share their `signals`."""
        if self._hopper is None:
            self._general(*arrays, None)
        else:
            self._hopper(*arrays, signals)
            self._general(*arrays, signals)


def _paths(kernel: Kernel, config: Config, chosen: Tiles) -> tuple[Config, Config]:
    """Beside a fast path the safe one takes short steps, so as to need no more registers."""
    config = config._replace(queries=chosen.queries, keys=chosen.keys, stages=chosen.stages)
    if not config.fast or kernel == "dbias":
        return config, config.safe()
    if kernel == "dkv":
        return config, config.safe()._replace(queries=tiles.SMALLEST, stages=1)
    return config, config.safe()._replace(keys=tiles.SMALLEST, stages=1)
