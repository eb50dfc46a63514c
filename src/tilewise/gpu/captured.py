"""The launches that sum the gradients of the arrays that `score_mod` reads."""

import torch

from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels.arguments import Sources
from tilewise.gpu.kernels.captured import BLOCK, Sums, captured_gradients, read_sums
from tilewise.gpu.kernels.terms import UpstreamArrays
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.gpu.rules import scored_arrays, with_array_gradients
from tilewise.gpu.tiled import SpecFor, TiledKernel
from tilewise.gpu.tiles import Tiles, cdiv
from tilewise.problem.call import Arrays


class CapturedGradients:
    """For one choice of wanted arrays. Its tiles of queries are those of `query_spec`."""

    def __init__(self, geometry: Geometry, query_spec: SpecFor, wanted: Arrays) -> None:
        rules = geometry.problem.options.rules
        assert rules is not None
        self._geometry, self._rules, self._query_spec = geometry, rules, query_spec
        self._scored = tuple(name for name in wanted if name in scored_arrays(rules))
        self._kernel: TiledKernel | None = None

    def __call__(self, sources: Sources, upstream: UpstreamArrays, wanted: Arrays) -> None:
        for name in wanted.keys() - self._scored:
            wanted[name].zero_()
        if not self._scored:
            return
        size, zeros = sum(wanted[name].numel() for name in self._scored), upstream.terms.new_zeros
        totals = zeros(size + 1, dtype=torch.int64)
        sums = Sums(zeros(size, dtype=torch.int32), totals, totals[size:], adding=0)
        if self._kernel is None:
            arrays = sources, upstream, sums
            self._kernel = TiledKernel("captured", self._geometry, arrays, self._spec, False)
        self._kernel((sources, upstream, sums), None)
        self._kernel((sources, upstream, sums._replace(adding=1)), None)

        start = 0
        for gradient in (wanted[name] for name in self._scored):
            size = gradient.numel()
            spec = LaunchSpec(read_sums, (cdiv(size, BLOCK.value), 1, 1), (Long(start), Long(size)))
            Launch(spec, (sums, gradient), self._geometry.chip)(sums, gradient)
            start += size

    def _spec(self, tiles: Tiles) -> LaunchSpec:
        _, grid, (*fixed, config), warps, aligned = self._query_spec(tiles)
        config = config.safe()._replace(rules=with_array_gradients(self._rules, self._scored))
        return LaunchSpec(captured_gradients, (grid[0], 1, 1), (*fixed, config), warps, aligned)
