"""The launches of a backward pass."""

import math
from functools import partial
from typing import Any

import torch

from tilewise.gpu import hopper
from tilewise.gpu.captured import CapturedGradients
from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels import terms
from tilewise.gpu.kernels.arguments import Gradients, Outputs, Sources
from tilewise.gpu.kernels.backward import key_gradients, query_gradients
from tilewise.gpu.kernels.bias import Broadcast, bias_gradient
from tilewise.gpu.kernels.terms import UpstreamArrays, UpstreamParams
from tilewise.gpu.launch import ALIGNMENT, Launch, LaunchSpec, Long, multiple
from tilewise.gpu.lists import uses_by_entry
from tilewise.gpu.masks import MaskExtents
from tilewise.gpu.tiled import TiledKernel
from tilewise.gpu.tiles import Kernel, Tiles, cdiv
from tilewise.problem.call import Arrays, is_captured

WAVES = 4  # The bias's gradient is split until each multiprocessor has this many programs.
TOGETHER = 256  # bytes of the widest head whose dk and dv both fit in the registers
VECTOR = ALIGNMENT // 4  # of float32
SHARED_BIAS = 2**20  # A bias of this many elements has tiles enough without a split.


class Backward:
    """The launches for one choice of gradients, built from the arrays of its first call."""

    def __init__(self, geometry: Geometry, sources: Sources, d_out: torch.Tensor) -> None:
        problem = self._problem = geometry.problem
        self._geometry = geometry
        self._batch_heads = (1 if problem.packed else geometry.count) * problem.q_heads
        regular = geometry.regular and geometry.is_regular("out", d_out)
        self._aligned = geometry.aligned | {"d_out"} if regular else geometry.aligned
        pitch = multiple(Long, VECTOR)(cdiv(problem.q_len, VECTOR) * VECTOR)
        self._up = UpstreamParams(geometry.strides("out", d_out, regular), pitch)
        self._apart = geometry.width * geometry.itemsize > TOGETHER and not geometry.config.slab
        self._extents = {
            side: MaskExtents(geometry, sources, side == "dkv") for side in ("dq", "dkv")
        }
        self._signalled = hopper.applies(geometry, sources)
        self._terms: Launch | None = None
        self._heads: Launch | None = None
        self._tiled: dict[tuple[Kernel, bool], TiledKernel] = {}
        self._captured: CapturedGradients | None = None
        self._listed_bias: CapturedGradients | None = None

    def __call__(
        self, sources: Sources, saved: Outputs, d_out: torch.Tensor, d_lse: Any, named: Arrays
    ) -> None:
        wanted = Gradients._make(map(named.get, Gradients._fields))
        shape = self._batch_heads, terms.PLANES.value, self._up.pitch
        upstream = UpstreamArrays(d_out, d_out.new_empty(shape, dtype=torch.float32))
        self._row_terms(upstream, saved, d_lse)
        signals = hopper.new_signals(d_out) if self._signalled else None
        if wanted.q is not None or wanted.alibi_slopes is not None:
            dq = self._or_scratch(wanted, "q", d_out)
            gradients = Gradients(dq, alibi_slopes=wanted.alibi_slopes)
            self._sweep("dq", sources, upstream, gradients, signals)
        by_key = sources
        if sources.lists is not None and (wanted.k is not None or wanted.v is not None):
            by_key = sources._replace(uses=uses_by_entry(self._problem, sources.lists))
        if self._apart:
            for gradients in Gradients(k=wanted.k), Gradients(v=wanted.v):
                if gradients.k is not None or gradients.v is not None:
                    self._sweep("dkv", by_key, upstream, gradients, signals)
        elif wanted.k is not None or wanted.v is not None:
            dk, dv = self._or_scratch(wanted, "k", d_out), self._or_scratch(wanted, "v", d_out)
            self._sweep("dkv", by_key, upstream, Gradients(None, dk, dv), signals)
        if wanted.sinks is not None or wanted.alibi_slopes is not None:
            gradients = Gradients(sinks=wanted.sinks, alibi_slopes=wanted.alibi_slopes)
            self._head_gradients(sources, upstream, gradients)
        if wanted.bias is not None:
            self._bias_gradient(sources, upstream, wanted.bias, signals)
        if sources.captured is not None:
            captured = {name: x for name, x in named.items() if is_captured(name)}
            if self._captured is None:
                self._captured = CapturedGradients(self._geometry, self._query_spec, captured)
            if captured:
                self._captured(self._extents["dq"](sources), upstream, captured)

    def _or_scratch(self, wanted: Gradients, name: str, like: torch.Tensor) -> torch.Tensor:
        gradient: torch.Tensor | None = getattr(wanted, name)
        return like.new_empty(self._problem.gradient_shape(name)) if gradient is None else gradient

    def _row_terms(self, *arrays: Any) -> None:
        if self._terms is None:
            geometry, problem = self._geometry, self._problem
            grid = self._batch_heads * cdiv(problem.q_len, terms.ROWS.value), 1, 1
            sizes = problem.q_len, problem.value_size
            fixed = geometry.params, self._up, *sizes, geometry.config.fused
            spec = LaunchSpec(terms.row_terms, grid, fixed, aligned=self._aligned)
            self._terms = Launch(spec, arrays, geometry.chip)
        self._terms(*arrays)

    def _head_gradients(self, *arrays: Any) -> None:
        if self._heads is None:
            geometry, problem = self._geometry, self._problem
            grid = geometry.count * problem.q_heads, 1, 1
            fixed = geometry.params, self._up, problem.packed
            self._heads = Launch(
                LaunchSpec(terms.head_gradients, grid, fixed), arrays, geometry.chip
            )
        self._heads(*arrays)

    def _sweep(
        self,
        side: Kernel,
        sources: Sources,
        upstream: UpstreamArrays,
        gradients: Gradients,
        signals: Any,
    ) -> None:
        arrays = self._extents[side](sources), upstream, gradients
        key = side, gradients.k is None
        if key not in self._tiled:
            spec = self._query_spec if side == "dq" else self._key_spec
            may_specialise = gradients.alibi_slopes is None
            self._tiled[key] = TiledKernel(side, self._geometry, arrays, spec, may_specialise)
        self._tiled[key](arrays, signals)

    def _bias_gradient(
        self, sources: Sources, upstream: UpstreamArrays, gradient: torch.Tensor, signals: Any
    ) -> None:
        problem, arrays = self._problem, (sources, upstream, gradient)
        if self._batch_heads * problem.q_len * problem.k_len == 0:
            gradient.zero_()
            return
        if sources.lists is not None:
            wanted = {"bias": gradient}
            if self._listed_bias is None:
                self._listed_bias = CapturedGradients(self._geometry, self._query_spec, wanted)
            self._listed_bias(sources, upstream, wanted)
            return
        if (tiled := self._tiled.get(("dbias", False))) is None:
            # The Hopper kernel sums over the batch and nothing else, where all sequences are alike.
            matrices = problem.q_heads, problem.q_len, problem.k_len
            shared = gradient.shape[-3:] == matrices and gradient.numel() == math.prod(matrices)
            may_specialise = (
                shared and sources.sequences is None and gradient.numel() >= SHARED_BIAS
            )
            spec = partial(self._bias_spec, divided=not may_specialise)
            tiled = self._tiled["dbias", False] = TiledKernel(
                "dbias", self._geometry, arrays, spec, may_specialise
            )
        if tiled.shares == 1:
            tiled(arrays, signals)
        else:
            shares = gradient.new_empty(tiled.shares, *gradient.shape)
            tiled((sources, upstream, shares), None)
            torch.sum(shares, 0, out=gradient)

    def _query_spec(self, tiles: Tiles) -> LaunchSpec:
        geometry, problem = self._geometry, self._problem
        streamed = problem.k_len // max(problem.group, 1)  # for each of the heads that share them
        grid = geometry.grid(problem.q_heads, problem.q_len, tiles.queries, streamed)
        if geometry.listed is not None:
            rows = geometry.list_rows(tiles.queries)
            grid = geometry.grid(problem.kv_heads, rows, tiles.queries, problem.k_len)
        programs = grid.batch_heads * grid.tiles, geometry.slabs(problem.head_size), 1
        fixed = self._extents["dq"].params, self._up, grid, geometry.config
        return LaunchSpec(query_gradients, programs, fixed, aligned=self._aligned)

    def _key_spec(self, tiles: Tiles) -> LaunchSpec:
        geometry, problem = self._geometry, self._problem
        streamed = problem.q_len * problem.group
        grid = geometry.grid(problem.kv_heads, problem.k_len, tiles.keys, streamed)
        programs = grid.batch_heads * grid.tiles, geometry.slabs(geometry.width), 1
        fixed = self._extents["dkv"].params, self._up, grid, geometry.config
        return LaunchSpec(key_gradients, programs, fixed, aligned=self._aligned)

    def _bias_spec(self, tiles: Tiles, divided: bool) -> LaunchSpec:
        geometry, problem, params = self._geometry, self._problem, self._geometry.params
        counts = cdiv(problem.q_len, tiles.queries), cdiv(problem.k_len, tiles.keys)
        sizes = *params.batch, params.heads, *counts
        shape = problem.specs["bias"].shape
        shape = (1,) * (len(sizes) - len(shape)) + shape
        owned = tuple(1 if own == 1 else size for own, size in zip(shape, sizes, strict=True))
        summed = tuple(size if own == 1 else 1 for own, size in zip(shape, sizes, strict=True))
        programs, members = math.prod(owned), math.prod(summed)
        shares = (
            min(max(WAVES * geometry.chip.processors // programs, 1), members) if divided else 1
        )
        divisor = VECTOR if shape[-1] % VECTOR == 0 else 1
        columns, size = multiple(int, divisor)(shape[-1]), multiple(Long, divisor)(math.prod(shape))
        broadcast = Broadcast(owned, summed, programs, members, shape[-2], columns, size)
        config = geometry.config._replace(sums_rows=shape[-2] == 1, sums_columns=shape[-1] == 1)
        fixed = params, self._up, broadcast, config
        return LaunchSpec(bias_gradient, (programs, 1, shares), fixed, aligned=self._aligned)
