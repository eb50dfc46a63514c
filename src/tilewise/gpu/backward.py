"""The launches of a backward pass."""

import math
from functools import partial
from typing import Any

import torch
import triton

from tilewise.gpu.kernels import terms
from tilewise.gpu.kernels.arguments import Sources
from tilewise.gpu.kernels.backward import key_gradients, query_gradients
from tilewise.gpu.kernels.bias import Broadcast, bias_gradient
from tilewise.gpu.kernels.terms import Upstream, UpstreamLayout
from tilewise.gpu.launch import ALIGNMENT, Launch, Long, Program, multiple
from tilewise.gpu.masks import Survey
from tilewise.gpu.setting import Setting
from tilewise.gpu.tiled import Tiled
from tilewise.gpu.tiles import Kernel, Tiles
from tilewise.problem.call import Gradients, Outputs

WAVES = 4  # programs for each multiprocessor, which shares of the bias's gradient make up
TOGETHER = 256  # bytes of the widest head whose dk and dv both fit in the registers
VECTOR = ALIGNMENT // 4  # of float32
SHARED_BIAS = 2**20  # elements, whose tiles give most multiprocessors one without any shares


class Backward:
    """Each launch is built when it is first needed, from the arrays that it is then given."""

    def __init__(self, setting: Setting, sources: Sources, d_out: torch.Tensor) -> None:
        problem = self._problem = setting.problem
        self._setting = setting
        self._lanes = (1 if problem.packed else setting.count) * problem.q_heads
        regular = setting.regular and setting.is_regular("out", d_out)
        self._aligned = setting.aligned | {"d_out"} if regular else setting.aligned
        pitch = multiple(Long, VECTOR)(triton.cdiv(problem.q_len, VECTOR) * VECTOR)
        self._up = UpstreamLayout(setting.strides("out", d_out, regular), pitch)
        self._surveys = {side: Survey(setting, sources, side == "dkv") for side in ("dq", "dkv")}
        self._launches: dict[Any, Launch] = {}
        self._tiled: dict[Any, Tiled] = {}

    def __call__(
        self, sources: Sources, saved: Outputs, d_out: torch.Tensor, d_lse: Any, wanted: Gradients
    ) -> None:
        problem, layout = self._problem, self._setting.layout
        shape = self._lanes, terms.PLANES.value, self._up.pitch
        upstream = Upstream(d_out, d_out.new_empty(shape, dtype=torch.float32))
        programs = self._lanes * triton.cdiv(problem.q_len, terms.ROWS.value)
        fixed = layout, self._up, problem.q_len, problem.value_size, self._setting.structure.fused
        self._run(
            terms.row_terms, programs, (upstream, saved._replace(out=None, lse=None), d_lse), fixed
        )

        if wanted.q is not None or wanted.alibi_slopes is not None:
            dq = self._or_scratch(wanted, "q", d_out)
            self._sweep("dq", sources, upstream, Gradients(dq, alibi_slopes=wanted.alibi_slopes))
        if wanted.k is not None or wanted.v is not None:
            dk, dv = (self._or_scratch(wanted, name, d_out) for name in "kv")
            setting = self._setting
            apart = setting.width * setting.itemsize > TOGETHER and not setting.structure.slab
            for gradients in (
                (Gradients(k=dk), Gradients(v=dv)) if apart else (Gradients(k=dk, v=dv),)
            ):
                self._sweep("dkv", sources, upstream, gradients)
        if wanted.sinks is not None or wanted.alibi_slopes is not None:
            arrays = (
                sources,
                upstream,
                Gradients(sinks=wanted.sinks, alibi_slopes=wanted.alibi_slopes),
            )
            programs = self._setting.count * problem.q_heads
            self._run(terms.head_gradients, programs, arrays, (layout, self._up, problem.packed))
        if wanted.bias is not None:
            self._bias_gradient(sources, upstream, wanted.bias)

    def _or_scratch(self, wanted: Gradients, name: str, like: torch.Tensor) -> torch.Tensor:
        gradient = getattr(wanted, name)
        return like.new_empty(self._problem.gradient_shape(name)) if gradient is None else gradient

    def _run(
        self, kernel: Any, programs: int, arrays: tuple[Any, ...], fixed: tuple[Any, ...]
    ) -> None:
        if kernel.fn not in self._launches:
            program = Program(kernel, (programs, 1, 1), fixed, aligned=self._aligned)
            self._launches[kernel.fn] = Launch(program, arrays, self._setting.chip)
        self._launches[kernel.fn](*arrays)

    def _sweep(
        self, side: Kernel, sources: Sources, upstream: Upstream, gradients: Gradients
    ) -> None:
        arrays = self._surveys[side](sources), upstream, gradients
        key = side, gradients.k is None
        if key not in self._tiled:
            program = self._query_program if side == "dq" else self._key_program
            twin = gradients.alibi_slopes is None
            self._tiled[key] = Tiled(side, self._setting, arrays, program, twin)
        self._tiled[key](*arrays)

    def _bias_gradient(self, sources: Sources, upstream: Upstream, gradient: torch.Tensor) -> None:
        problem = self._problem
        if self._lanes * problem.q_len * problem.k_len == 0:
            gradient.zero_()
            return
        if "dbias" not in self._tiled:
            # The Hopper kernel sums over the batch and nothing else, where all sequences are alike.
            matrices = problem.q_heads, problem.q_len, problem.k_len
            twin = gradient.shape[-3:] == matrices and gradient.numel() == math.prod(matrices)
            twin &= sources.sequences is None and gradient.numel() >= SHARED_BIAS
            program = partial(self._bias_program, divided=not twin)
            self._tiled["dbias"] = Tiled(
                "dbias", self._setting, (sources, upstream, gradient), program, twin
            )
        launch = self._tiled["dbias"]
        if launch.shares == 1:
            launch(sources, upstream, gradient)
        else:
            shares = gradient.new_empty(launch.shares, *gradient.shape)
            launch(sources, upstream, shares)
            torch.sum(shares, 0, out=gradient)

    def _query_program(self, tiles: Tiles) -> Program:
        setting, problem = self._setting, self._problem
        streamed = problem.k_len // problem.group  # for each of the heads that share them
        grid = setting.grid(problem.q_heads, problem.q_len, tiles.queries, streamed)
        programs = grid.lanes * grid.tiles, setting.slabs(problem.head_size), 1
        fixed = self._surveys["dq"].layout, self._up, grid
        return Program(query_gradients, programs, fixed, aligned=self._aligned)

    def _key_program(self, tiles: Tiles) -> Program:
        setting, problem = self._setting, self._problem
        streamed = problem.q_len * problem.group
        grid = setting.grid(problem.kv_heads, problem.k_len, tiles.keys, streamed)
        programs = grid.lanes * grid.tiles, setting.slabs(setting.width), 1
        fixed = self._surveys["dkv"].layout, self._up, grid
        return Program(key_gradients, programs, fixed, aligned=self._aligned)

    def _bias_program(self, tiles: Tiles, divided: bool) -> Program:
        setting, problem, layout = self._setting, self._problem, self._setting.layout
        counts = triton.cdiv(problem.q_len, tiles.queries), triton.cdiv(problem.k_len, tiles.keys)
        sizes = *layout.batch, layout.heads, *counts
        shape = problem.specs["bias"].shape
        shape = (1,) * (len(sizes) - len(shape)) + shape
        owned = tuple(1 if own == 1 else size for own, size in zip(shape, sizes, strict=True))
        summed = tuple(size if own == 1 else 1 for own, size in zip(shape, sizes, strict=True))
        programs, members = math.prod(owned), math.prod(summed)
        shares = min(max(WAVES * setting.chip.processors // programs, 1), members) if divided else 1
        divisor = VECTOR if shape[-1] % VECTOR == 0 else 1
        columns, size = multiple(int, divisor)(shape[-1]), multiple(Long, divisor)(math.prod(shape))
        broadcast = Broadcast(owned, summed, programs, members, shape[-2], columns, size)
        fixed = layout, self._up, broadcast, shape[-2] == 1, shape[-1] == 1
        return Program(bias_gradient, (programs, 1, shares), fixed, aligned=self._aligned)
