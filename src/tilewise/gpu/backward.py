"""The launches of a backward pass."""

import math
from typing import Any

import torch
import triton

from tilewise.gpu import hopper, tiles
from tilewise.gpu.kernels import terms
from tilewise.gpu.kernels.arguments import Sources, Structure
from tilewise.gpu.kernels.backward import key_gradients, query_gradients
from tilewise.gpu.kernels.bias import Broadcast, bias_gradient
from tilewise.gpu.kernels.terms import Upstream, UpstreamLayout
from tilewise.gpu.launch import ALIGNMENT, Launch, Long, Program, multiple
from tilewise.gpu.masks import Survey
from tilewise.gpu.setting import Setting
from tilewise.problem.call import Gradients, Outputs

WAVES = 4  # programs for each multiprocessor, which shares of the bias's gradient make up


class Backward:
    """Each launch is built when it is first needed, from the arrays that it is then given."""

    def __init__(self, setting: Setting, sources: Sources, d_out: torch.Tensor) -> None:
        problem = self._problem = setting.problem
        self._setting = setting
        self._lanes = (1 if problem.packed else setting.count) * problem.q_heads
        regular = setting.regular and setting.is_regular("out", d_out)
        self._aligned = setting.aligned | {"d_out"} if regular else setting.aligned
        pitch = multiple(Long, ALIGNMENT)(triton.cdiv(problem.q_len, ALIGNMENT) * ALIGNMENT)
        self._up = UpstreamLayout(setting.strides("out", d_out, regular), pitch)
        self._surveys = {side: Survey(setting, sources, side == "dkv") for side in ("dq", "dkv")}
        self._launches: dict[str, Launch] = {}
        self._sweeps: dict[str, tuple[hopper.Quick | None, Launch]] = {}

    def __call__(
        self, sources: Sources, saved: Outputs, d_out: torch.Tensor, d_lse: Any, wanted: Gradients
    ) -> None:
        shape = self._lanes, terms.PLANES.value, self._up.pitch
        upstream = Upstream(d_out, d_out.new_empty(shape, dtype=torch.float32))
        self._run("terms", upstream, saved._replace(out=None, lse=None), d_lse)
        if wanted.q is not None or wanted.alibi_slopes is not None:
            gradients = Gradients(
                self._or_scratch(wanted, "q", d_out), alibi_slopes=wanted.alibi_slopes
            )
            self._sweep("dq", sources, upstream, gradients)
        if wanted.k is not None or wanted.v is not None:
            gradients = Gradients(None, *[self._or_scratch(wanted, name, d_out) for name in "kv"])
            self._sweep("dkv", sources, upstream, gradients)
        if wanted.sinks is not None or wanted.alibi_slopes is not None:
            gradients = Gradients(sinks=wanted.sinks, alibi_slopes=wanted.alibi_slopes)
            self._run("heads", sources, upstream, gradients)
        if wanted.bias is not None:
            self._bias_gradient(sources, upstream, wanted.bias)

    def _or_scratch(self, wanted: Gradients, name: str, like: torch.Tensor) -> torch.Tensor:
        gradient = getattr(wanted, name)
        return like.new_empty(self._problem.gradient_shape(name)) if gradient is None else gradient

    def _run(self, name: str, *arrays: Any) -> None:
        if name not in self._launches:
            self._launches[name] = self._build(name, arrays)
        self._launches[name](*arrays)

    def _sweep(
        self, name: tiles.Kernel, sources: Sources, upstream: Upstream, gradients: Gradients
    ) -> None:
        setting, arrays = self._setting, (self._surveys[name](sources), upstream, gradients)
        if name not in self._sweeps:
            quick, signals = None, hopper.new_signals(sources.q)
            if gradients.alibi_slopes is None:
                quick = hopper.quick(
                    name, setting, (*arrays, signals), lambda grid: (setting.layout, self._up, grid)
                )
            program = self._query_program if name == "dq" else self._key_program
            general = setting.fitted(
                tiles.REDONE[name] if quick else setting.tiles(name),
                (*arrays, quick and signals),
                program,
                quick is not None,
            )
            self._sweeps[name] = quick, general
        quick, general = self._sweeps[name]
        if quick is None:
            general(*arrays, None)
        else:
            signals = hopper.new_signals(sources.q)
            quick(*arrays, signals)
            general(*arrays, signals)

    def _bias_gradient(self, sources: Sources, upstream: Upstream, gradient: torch.Tensor) -> None:
        if "dbias" not in self._launches:
            self._launches["dbias"] = self._build("dbias", (sources, upstream, gradient))
        launch = self._launches["dbias"]
        programs, _, count = launch.program.grid
        if programs == 0 or count == 0:
            gradient.zero_()
        elif count == 1:
            launch(sources, upstream, gradient)
        else:
            shares = gradient.new_empty(count, *gradient.shape)
            launch(sources, upstream, shares)
            torch.sum(shares, 0, out=gradient)

    def _build(self, name: str, arrays: tuple[Any, ...]) -> Launch:
        setting, problem = self._setting, self._problem
        if name == "dbias":
            return setting.fitted(setting.tiles("dbias"), arrays, self._bias_program)
        if name == "terms":
            grid = self._lanes * triton.cdiv(problem.q_len, terms.ROWS.value), 1, 1
            fixed = setting.layout, self._up, problem.q_len, problem.value_size
            program = Program(terms.row_terms, grid, fixed, aligned=self._aligned)
        else:
            grid = setting.count * problem.q_heads, 1, 1
            program = Program(
                terms.head_gradients, grid, (setting.layout, self._up, problem.packed)
            )
        return Launch(program, arrays, setting.chip)

    def _query_program(self, structure: Structure) -> Program:
        setting, problem = self._setting, self._problem
        grid = setting.grid(problem.q_heads, problem.q_len, structure.queries, problem.k_len)
        programs = grid.lanes * grid.tiles, setting.slabs(problem.head_size), 1
        fixed = (
            self._surveys["dq"].layout,
            self._up,
            grid,
            structure,
            setting.fallback(structure, "keys"),
        )
        return Program(query_gradients, programs, fixed, aligned=self._aligned)

    def _key_program(self, structure: Structure) -> Program:
        setting, problem = self._setting, self._problem
        streamed = problem.q_len * problem.group
        grid = setting.grid(problem.kv_heads, problem.k_len, structure.keys, streamed)
        programs = grid.lanes * grid.tiles, setting.slabs(setting.width), 1
        fixed = (
            self._surveys["dkv"].layout,
            self._up,
            grid,
            structure,
            setting.fallback(structure, "queries"),
        )
        return Program(key_gradients, programs, fixed, aligned=self._aligned)

    def _bias_program(self, structure: Structure) -> Program:
        setting, problem, layout = self._setting, self._problem, self._setting.layout
        tiles = (
            triton.cdiv(problem.q_len, structure.queries),
            triton.cdiv(problem.k_len, structure.keys),
        )
        sizes = *layout.batch, layout.heads, *tiles
        shape = problem.specs["bias"].shape
        shape = (1,) * (len(sizes) - len(shape)) + shape
        owned = tuple(1 if own == 1 else size for own, size in zip(shape, sizes, strict=True))
        summed = tuple(size if own == 1 else 1 for own, size in zip(shape, sizes, strict=True))
        programs, members = math.prod(owned), math.prod(summed)
        shares = min(max(WAVES * setting.chip.processors // max(programs, 1), 1), members)
        width = multiple(int, 4)(shape[-1]) if shape[-1] % 4 == 0 else shape[-1]
        size = (multiple(Long, 4) if shape[-1] % 4 == 0 else Long)(math.prod(shape))
        broadcast = Broadcast(owned, summed, members, shape[-2], width, size)
        fixed = layout, self._up, broadcast, shape[-2] == 1, shape[-1] == 1, structure.careful()
        return Program(bias_gradient, (programs, 1, shares), fixed, aligned=self._aligned)
