"""When the Hopper kernels apply, and their launches."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewise.gpu import tiles
from tilewise.gpu.kernels.arguments import Grid, Sources
from tilewise.gpu.kernels.hopper.backward import hopper_key_gradients, hopper_query_gradients
from tilewise.gpu.kernels.hopper.bias import hopper_bias_gradient
from tilewise.gpu.kernels.hopper.forward import hopper_forward
from tilewise.gpu.kernels.hopper.pipeline import ROWS
from tilewise.gpu.kernels.terms import Upstream
from tilewise.gpu.launch import Launch, Program
from tilewise.gpu.setting import Setting
from tilewise.gpu.tiles import Kernel, Scoring, Tiles

KERNELS = {
    "forward": hopper_forward,
    "dq": hopper_query_gradients,
    "dkv": hopper_key_gradients,
    "dbias": hopper_bias_gradient,
}
NARROWEST = 64  # columns of a tile: a row of 128 bytes, as the widest swizzle needs
MAX_STRIDE = 2**39  # in elements, for TMA

_AXES = "q", "k", "v", "bias", "out"  # of the operands
View = dict[str, Any]  # the fields of a descriptor but for its array and its block


class Twin:
    """A Hopper kernel. It takes the arrays of the general one, and then the signals."""

    def __init__(self, launch: Launch, descriptors: list[TensorDescriptor | None]) -> None:
        self._launch = launch
        self._views = [x and {n: v for n, v in vars(x).items() if n != "base"} for x in descriptors]

    def __call__(self, *arrays: Any) -> None:
        # The launcher only reads a descriptor's fields, and a real one is slow to check itself.
        descriptors = [
            view and SimpleNamespace(base=x, **view)
            for x, view in zip(_operands(arrays), self._views, strict=True)
        ]
        self._launch(*descriptors, *arrays)


def new_signals(like: torch.Tensor) -> torch.Tensor:
    """The alarm, and for each kernel of a pass a counter from which its programs take work."""
    return like.new_zeros(4, dtype=torch.int32)


def twin(
    kernel: Kernel, setting: Setting, arrays: tuple[Any, ...], program: Callable[[Tiles], Program]
) -> Twin | None:
    """The Hopper kernel for these arrays, if there is one. `program` is the general kernel's."""
    sources, operands = arrays[0], dict(zip(_AXES, _operands(arrays), strict=False))
    busy = setting.structure.softcap or sources.alibi_slopes is not None or sources.seed is not None
    scoring: Scoring = "busy" if busy else "plain" if sources.bias is None else "bias"
    chosen = tiles.choose_twin(kernel, setting.chip, setting.width, scoring)
    if chosen is None or not _applies(setting, sources):
        return None
    views = {name: _view(setting, name, x) for name, x in operands.items() if x is not None}
    if None in views.values():
        return None
    blocks = _blocks(kernel, setting, chosen)
    descriptors = [
        _descriptor(x, view, blocks[name]) if (view := views.get(name)) else None
        for name, x in operands.items()
    ]

    general = program(chosen)
    problem, grid = setting.problem, general.fixed[-1]
    if kernel == "forward":  # here a tile holds one head
        streamed = problem.k_len // problem.group
        grid = setting.grid(problem.q_heads, problem.q_len, chosen.queries, streamed)
    elif kernel == "dbias":  # a tile of keys takes the place of a sequence
        key_tiles = triton.cdiv(problem.k_len, chosen.keys)
        query_tiles = triton.cdiv(problem.q_len, chosen.queries)
        grid = Grid(problem.q_heads, problem.q_heads * key_tiles, query_tiles, 1, key_tiles)
    programs = min(grid.lanes * grid.tiles, setting.chip.processors), 1, 1
    held = scoring == "plain" and setting.width <= NARROWEST  # the registers have room
    for stages in range(chosen.stages, 1, -1):
        structure = setting.structure._replace(
            queries=chosen.queries, keys=chosen.keys, stages=stages, held=held
        )
        fixed = *general.fixed[:2], grid, structure
        own = Program(KERNELS[kernel], programs, fixed, aligned=general.aligned)
        launch = Launch(own, (*descriptors, *arrays, new_signals(sources.q)), setting.chip)
        if launch.usable:
            return Twin(launch, descriptors)
    return None


def _applies(setting: Setting, sources: Sources) -> bool:
    """Not to a cache, whose unused slots would arrive with the last tile and raise the alarm."""
    problem = setting.problem
    return (
        setting.structure.quick
        and setting.regular
        and problem.options.kind != "cached"
        and len(problem.batch) <= 1
        and sources.mask is None
        and (sources.bias is None or sources.bias.itemsize <= 4)
    )


def _operands(arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """What TMA reads."""
    sources, second = arrays[:2]
    operands = sources.q, sources.k, sources.v, sources.bias
    return (*operands, second.d_out) if type(second) is Upstream else operands


def _blocks(kernel: Kernel, setting: Setting, chosen: Tiles) -> dict[str, tuple[int, int]]:
    queries = chosen.queries if kernel == "dkv" else ROWS.value
    keys = chosen.keys if kernel in ("forward", "dq") else ROWS.value
    sizes = setting.problem.head_size, setting.problem.value_size
    head, value = (max(triton.next_power_of_2(size), NARROWEST) for size in sizes)
    blocks = {"q": (queries, head), "k": (keys, head), "v": (keys, value)}
    return blocks | {"bias": (queries, keys), "out": (queries, value)}


def _view(setting: Setting, name: str, x: torch.Tensor) -> View | None:
    """`x` as (sequences, heads, rows, columns), or None if TMA cannot read it."""
    problem = setting.problem
    batch, head, row, _ = problem.strides(name, x.shape, x.stride())
    steps = [*(batch or (0,)), head, row]
    if not (setting.is_regular(name, x) and row and x.numel() and max(steps) < MAX_STRIDE):
        return None
    of_keys = name in ("k", "v")
    sizes = (problem.kv_heads, problem.k_len) if of_keys else (problem.q_heads, problem.q_len)
    shape = [size if step else 1 for size, step in zip((setting.count, *sizes), steps, strict=True)]
    strides = [step or row for step in steps]
    return {"shape": [*shape, x.shape[-1]], "strides": [*strides, 1], "padding": "zero"}


def _descriptor(x: torch.Tensor, view: View, block: tuple[int, int]) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(block[1] * x.itemsize, 128), 8 * x.itemsize, rank=4)
    return TensorDescriptor(x, block_shape=[1, 1, *block], layout=layout, **view)
