"""A general kernel with the largest tiles that fit, run after its Hopper kernel if it has one."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tilewise.gpu import hopper, tiles
from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels.arguments import Config
from tilewise.gpu.launch import Launch, LaunchSpec
from tilewise.gpu.tiles import Kernel, Tiles

SpecFor = Callable[[Tiles], LaunchSpec]


class TiledKernel:
    def __init__(
        self,
        kernel: Kernel,
        geometry: Geometry,
        arrays: tuple[Any, ...],
        spec: SpecFor,
        may_specialise: bool,
    ) -> None:
        """`spec` gives the general kernel's launch, which ends with a `Config` without tiles.

        With `may_specialise`, a Hopper kernel may serve.
        """
        self._hopper = hopper.choose(kernel, geometry, arrays, spec) if may_specialise else None
        behind = self._hopper is not None
        first = tiles.choose_redo(kernel, geometry.width) if behind else geometry.tiles(kernel)
        for chosen in tiles.shrinking(first):
            function, grid, (*fixed, config), _, aligned = spec(chosen)
            # Its few programs nearly always find nothing to redo. Their number is odd, so that the
            # jobs of one head, which lie an even number apart, go to different programs.
            if behind:
                grid = min(grid[0], 2 * geometry.chip.processors - 1), 1, 1
            config = _with_tiles(config, kernel, chosen, behind)
            general = LaunchSpec(function, grid, (*fixed, config), chosen.warps, aligned)
            redo = hopper.SIGNALS if behind else None
            self._general = Launch(general, (*arrays, redo), geometry.chip)
            if self._general.usable:
                break
        else:
            raise ValueError(f"no tile of the {kernel} kernel fits in this GPU's shared memory")
        self.shares = grid[2]  # of the sum, which the caller has to join

    def new_signals(self, like: torch.Tensor) -> torch.Tensor | None:
        return None if self._hopper is None else hopper.new_signals(like)

    def __call__(self, arrays: tuple[Any, ...], signals: torch.Tensor | None) -> None:
        """The different kernels of a pass may share their `signals`."""
        if self._hopper is None:
            self._general(*arrays, None)
        else:
            self._hopper(*arrays, signals)
            self._general(*arrays, signals)


@functools.cache
def _with_tiles(config: Config, kernel: Kernel, chosen: Tiles, only_safe: bool) -> Config:
    """Beside a fast path the safe one takes short steps, so as to need no more registers."""
    config = config._replace(queries=chosen.queries, keys=chosen.keys, stages=chosen.stages)
    safe = config.safe()
    if only_safe or not config.fast:
        return safe._replace(fallback=safe)
    if kernel == "dkv":
        safe = safe._replace(queries=tiles.SMALLEST, stages=1)
    elif kernel != "dbias":
        safe = safe._replace(keys=tiles.SMALLEST, stages=1)
    return config._replace(fallback=safe)
