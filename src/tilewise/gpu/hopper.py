"""When the Hopper kernels apply, and their launches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from triton.experimental.gluon import language as gl

from tilewise.gpu import tiles
from tilewise.gpu.geometry import Geometry
from tilewise.gpu.kernels.arguments import Config, Grid, Sources
from tilewise.gpu.kernels.hopper.backward import hopper_key_gradients, hopper_query_gradients
from tilewise.gpu.kernels.hopper.bias import hopper_bias_gradient
from tilewise.gpu.kernels.hopper.forward import hopper_forward
from tilewise.gpu.kernels.hopper.pipeline import ROWS
from tilewise.gpu.kernels.schedule import COUNTERS, HEAD_FLAGS
from tilewise.gpu.kernels.terms import UpstreamArrays
from tilewise.gpu.launch import Descriptor, Launch, LaunchSpec
from tilewise.gpu.tiles import Kernel, ScoreCost, Tiles, cdiv, next_power_of_2

KERNELS = {
    "forward": hopper_forward,
    "dq": hopper_query_gradients,
    "dkv": hopper_key_gradients,
    "dbias": hopper_bias_gradient,
}
NARROWEST = 64  # columns of a tile: a row of 128 bytes, as the widest swizzle needs
MAX_STRIDE = 2**39  # in elements, for TMA
# Pairs times head size. Below this, the general kernel ends before the host would have made the
# descriptors and the two further launches that a Hopper kernel needs.
LEAST_WORK = 2**31

_AXES = "q", "k", "v", "bias", "out"  # of the operands
View = tuple[list[int], list[int]]  # an operand's shape and strides

# Stands in for `new_signals` when compiling.
SIGNALS = torch.empty(0, dtype=torch.int32, device="cpu")


class HopperKernel:
    """A warp-specialised kernel. It takes the arrays of the general one, and then the signals."""

    def __init__(self, launch: Launch, descriptors: list[Descriptor | None]) -> None:
        self._launch = launch
        self._fields = [x and (x.shape, x.strides, x.block_shape, x.layout) for x in descriptors]

    def __call__(self, *arrays: Any) -> None:
        descriptors = [
            fields and Descriptor(x, *fields)
            for x, fields in zip(_operands(arrays), self._fields, strict=True)
        ]
        self._launch(*descriptors, *arrays)


def new_signals(like: torch.Tensor) -> torch.Tensor:
    """The flags that ask for a redo, and the counters from which a pass's kernels take jobs."""
    return like.new_zeros(1 + COUNTERS.value + HEAD_FLAGS.value, dtype=torch.int32)


def choose(
    kernel: Kernel,
    geometry: Geometry,
    arrays: tuple[Any, ...],
    spec: Callable[[Tiles], LaunchSpec],
) -> HopperKernel | None:
    """The Hopper kernel for these arrays, if there is one. `spec` is the general kernel's."""
    sources = arrays[0]
    if not applies(geometry, sources):
        return None
    operands = dict(zip(_AXES, _operands(arrays), strict=False))
    costly = geometry.config.softcap or sources.alibi_slopes is not None or sources.seed is not None
    cost: ScoreCost = "costly" if costly else "plain" if sources.bias is None else "bias"
    chosen = tiles.choose_hopper(kernel, geometry.width, cost)
    if chosen is None:
        return None
    views = {name: _view(geometry, name, x) for name, x in operands.items() if x is not None}
    if None in views.values():
        return None
    blocks = _blocks(kernel, geometry.config, chosen)
    descriptors = [
        _descriptor(x, view, blocks[name]) if (view := views.get(name)) else None
        for name, x in operands.items()
    ]

    general = spec(chosen)
    problem, (_, second, grid, _) = geometry.problem, general.fixed
    if kernel == "forward":  # here a tile holds one head
        second, streamed = second.writes, problem.k_len // problem.group
        grid = geometry.grid(problem.q_heads, problem.q_len, chosen.queries, streamed)
    elif kernel == "dbias":  # a tile of keys takes the place of a sequence
        key_tiles = cdiv(problem.k_len, chosen.keys)
        query_tiles = cdiv(problem.q_len, chosen.queries)
        grid = Grid(problem.q_heads, problem.q_heads * key_tiles, query_tiles, 1, key_tiles)
    programs = min(grid.batch_heads * grid.tiles, geometry.chip.processors), 1, 1
    in_registers = cost == "plain" and geometry.width <= NARROWEST  # the registers have room
    for stages in range(chosen.stages, 1, -1):
        fixed = (
            geometry.params,
            second,
            grid,
            _config(geometry.config, chosen, stages, in_registers),
        )
        own = LaunchSpec(KERNELS[kernel], programs, fixed, aligned=general.aligned)
        launch = Launch(own, (*descriptors, *arrays, SIGNALS), geometry.chip)
        if launch.usable:
            return HopperKernel(launch, descriptors)
    return None


@functools.cache
def _config(config: Config, chosen: Tiles, stages: int, in_registers: bool) -> Config:
    return config._replace(
        queries=chosen.queries, keys=chosen.keys, stages=stages, in_registers=in_registers
    )


def applies(geometry: Geometry, sources: Sources) -> bool:
    """Whether a Hopper kernel may run. Never on a cache, whose unused slots would force a redo."""
    problem = geometry.problem
    keys = problem.k_len // max(geometry.count, 1) if problem.packed else problem.k_len
    return (
        geometry.chip.capability == 90
        and math.prod(problem.out_shape[:-1]) * keys * geometry.width >= LEAST_WORK
        and geometry.config.fast
        and geometry.regular
        and problem.options.kind != "cached"
        and sources.lists is None
        and len(problem.batch) <= 1
        and sources.mask is None
        and sources.captured is None
        and (sources.bias is None or sources.bias.itemsize <= 4)
    )


def _operands(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """What TMA reads."""
    sources, second = arrays[:2]
    operands = sources.q, sources.k, sources.v, sources.bias
    return (*operands, second.d_out) if type(second) is UpstreamArrays else operands


@functools.cache
def _blocks(kernel: Kernel, config: Config, chosen: Tiles) -> dict[str, tuple[int, int]]:
    queries = chosen.queries if kernel == "dkv" else ROWS.value
    keys = chosen.keys if kernel in ("forward", "dq") else ROWS.value
    sizes = config.head_size, config.value_size
    head, value = (max(next_power_of_2(size), NARROWEST) for size in sizes)
    blocks = {"q": (queries, head), "k": (keys, head), "v": (keys, value)}
    return blocks | {"bias": (queries, keys), "out": (queries, value)}


def _view(geometry: Geometry, name: str, x: torch.Tensor) -> View | None:
    """`x` as (sequences, heads, rows, columns), or None if TMA cannot read it."""
    problem = geometry.problem
    batch, head, row, _ = geometry.by_role(name, x)
    sequence = batch[0] if batch else 0
    regular = name in geometry.aligned if name != "out" else geometry.is_regular(name, x)
    if not (regular and row and x.numel() and max(sequence, head, row) < MAX_STRIDE):
        return None
    of_keys = name in ("k", "v")
    heads, rows = (problem.kv_heads, problem.k_len) if of_keys else (problem.q_heads, problem.q_len)
    shape = [geometry.count if sequence else 1, heads if head else 1, rows, x.shape[-1]]
    return shape, [sequence or row, head or row, row, 1]


def _descriptor(x: torch.Tensor, view: View, block: tuple[int, int]) -> Descriptor:
    return Descriptor(x, *view, [1, 1, *block], _shared_layout(block[1], x.itemsize))


@functools.cache
def _shared_layout(columns: int, itemsize: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(columns * itemsize, 128), 8 * itemsize, rank=4)
