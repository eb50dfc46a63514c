"""The launches that sum the gradients of the arrays that `score_mod` reads.

Under `key_indices` they sum the bias's too, since a tile of it does not know who lists its keys.
"""

import torch

from tilewise.gpu.geometry import Geometry, as_argument
from tilewise.gpu.kernels.arguments import Sources
from tilewise.gpu.kernels.captured import BLOCK, Sums, captured_gradients, read_sums
from tilewise.gpu.kernels.terms import UpstreamArrays
from tilewise.gpu.launch import Launch, LaunchSpec, Long
from tilewise.gpu.rules import scored_arrays, with_array_gradients
from tilewise.gpu.tiled import SpecFor, TiledKernel
from tilewise.gpu.tiles import Tiles, cdiv
from tilewise.problem.call import Arrays


class CapturedGradients:
    """For one choice of wanted arrays, or the bias. Its tiles are those of `query_spec`."""

    def __init__(self, geometry: Geometry, query_spec: SpecFor, wanted: Arrays) -> None:
        problem, rules = geometry.problem, geometry.problem.options.rules
        self._geometry, self._query_spec, self._bias = geometry, query_spec, None
        if (bias := wanted.get("bias")) is not None:
            self._scored, self._rules = tuple(wanted), geometry.config.rules
            self._bias = as_argument(problem.strides("bias", bias.shape, bias.stride()))
        else:
            assert rules is not None
            self._scored = tuple(name for name in wanted if name in scored_arrays(rules))
            terms = self._scored and with_array_gradients(rules, self._scored).array_gradients
            self._rules = geometry.config.rules._replace(array_gradients=terms)
        self._kernel: TiledKernel | None = None

    def __call__(self, sources: Sources, upstream: UpstreamArrays, wanted: Arrays) -> None:
        for name in wanted.keys() - self._scored:
            wanted[name].zero_()
        if not self._scored:
            return
        size, zeros = sum(wanted[name].numel() for name in self._scored), upstream.terms.new_zeros
        totals = zeros(size + 1, dtype=torch.int64)
        sums = Sums(zeros(size, dtype=torch.int32), totals, totals[size:], 0, self._bias)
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
        config = config.safe()._replace(rules=self._rules)
        return LaunchSpec(captured_gradients, (grid[0], 1, 1), (*fixed, config), warps, aligned)
