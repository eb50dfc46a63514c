"""When the Hopper kernels apply, and their launches."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tilewise.gpu import tiles
from tilewise.gpu.kernels.arguments import Grid, Sources, Structure
from tilewise.gpu.kernels.hopper.backward import hopper_key_gradients, hopper_query_gradients
from tilewise.gpu.kernels.hopper.forward import hopper_forward
from tilewise.gpu.kernels.hopper.pipeline import ROWS
from tilewise.gpu.launch import Launch, Program
from tilewise.gpu.setting import Setting

KERNELS = {"forward": hopper_forward, "dq": hopper_query_gradients, "dkv": hopper_key_gradients}
NARROWEST = 64  # columns of a tile: a row of 128 bytes, as the widest swizzle needs
MAX_STRIDE = 2**39  # in elements, for TMA

_ROLES = {"q": "q", "k": "k", "v": "v", "bias": "bias", "d_out": "out"}


class Quick:
    """A Hopper kernel. It takes the arrays of its general twin, with `signals` for the alarm."""

    def __init__(self, launch: Launch, views: list[dict[str, Any] | None]) -> None:
        self.launch, self._views = launch, views

    def __call__(self, *arrays: Any) -> None:
        # The launcher reads only these fields of a descriptor, whose own checks take microseconds.
        pairs = zip(_operands(arrays).values(), self._views, strict=True)
        self.launch(*[view and SimpleNamespace(base=x, **view) for x, view in pairs], *arrays)


def new_signals(like: torch.Tensor) -> torch.Tensor:
    """The alarm, and the counter from which the programs take their work."""
    return like.new_zeros(2, dtype=torch.int32)


def quick(
    kernel: tiles.Kernel,
    setting: Setting,
    arrays: tuple[Any, ...],
    fixed: Callable[[Grid], tuple[Any, ...]],
) -> Quick | None:
    """The Hopper kernel for these arrays, if there is one. `fixed` gives its other arguments."""
    chosen = tiles.choose_quick(kernel, setting.chip, setting.width, arrays[0].bias is not None)
    if chosen is None or not _applies(setting, arrays[0]):
        return None
    problem, by_key = setting.problem, kernel == "dkv"
    queries, keys = (chosen.queries, ROWS.value) if by_key else (ROWS.value, chosen.keys)
    head, value = (max(triton.next_power_of_2(n), NARROWEST) for n in setting.structure[:2])
    blocks = {"q": (queries, head), "k": (keys, head), "v": (keys, value)}
    blocks |= {"bias": (queries, keys), "d_out": (queries, value)}

    descriptors, views = [], []
    for name, x in _operands(arrays).items():
        view = None if x is None else _view(setting, name, x)
        if x is not None and view is None:
            return None
        views.append(view)
        descriptors.append(view and _descriptor(x, view, blocks[name]))

    if by_key:
        grid = setting.grid(
            problem.kv_heads, problem.k_len, chosen.keys, problem.q_len * problem.group
        )
    else:
        grid = setting.grid(
            problem.q_heads, problem.q_len, chosen.queries, problem.k_len // problem.group
        )
    programs = min(grid.lanes * grid.tiles, setting.chip.processors), 1, 1
    for stages in range(chosen.stages, 1, -1):
        structure: Structure = setting.structure._replace(
            queries=chosen.queries, keys=chosen.keys, stages=stages, turns=chosen.warps == 1
        )
        program = Program(KERNELS[kernel], programs, (*fixed(grid), structure), 4, setting.aligned)
        launch = Launch(program, (*descriptors, *arrays), setting.chip)
        if launch.fits:
            return Quick(launch, views)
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
        and problem.head_size % 8 == problem.value_size % 8 == 0
    )


def _operands(arrays: tuple[Any, ...]) -> dict[str, torch.Tensor]:
    sources, second = arrays[:2]
    operands = {"q": sources.q, "k": sources.k, "v": sources.v, "bias": sources.bias}
    if hasattr(second, "d_out"):
        operands["d_out"] = second.d_out
    return operands


def _view(setting: Setting, name: str, x: torch.Tensor) -> dict[str, Any] | None:
    """`x` as (sequences, heads, rows, columns), or None if TMA cannot read it."""
    problem, role = setting.problem, _ROLES[name]
    batch, head, row, _ = problem.strides(role, x.shape, x.stride())
    steps = [*(batch or (0,)), head, row]
    if not (setting.is_regular(role, x) and row and x.numel() and max(steps) < MAX_STRIDE):
        return None
    keyed = name in ("k", "v")
    sizes = (
        setting.count,
        *((problem.kv_heads, problem.k_len) if keyed else (problem.q_heads, problem.q_len)),
    )
    shape = [size if step else 1 for size, step in zip(sizes, steps, strict=True)]
    strides = [step or row for step in steps]
    return {"shape": [*shape, x.shape[-1]], "strides": [*strides, 1], "padding": "zero"}


def _descriptor(x: torch.Tensor, view: dict[str, Any], block: tuple[int, int]) -> TensorDescriptor:
    swizzle = min(block[1] * x.itemsize, 128)
    layout = gl.NVMMASharedLayout(swizzle, 8 * x.itemsize, rank=4)
    return TensorDescriptor(x, block_shape=[1, 1, *block], layout=layout, **view)
