"""The GPU back end's `Plan`."""

from collections.abc import Hashable

import torch

from tilewise.gpu.backward import Backward
from tilewise.gpu.chip import chip_of
from tilewise.gpu.forward import Forward, append_launch
from tilewise.gpu.geometry import Geometry
from tilewise.gpu.indices import SequenceTable
from tilewise.gpu.kernels.arguments import Sources
from tilewise.gpu.launch import ALIGNMENT, Launch
from tilewise.problem.backend import Memory
from tilewise.problem.call import Array, Call, Gradients, Outputs
from tilewise.problem.shapes import Problem

MAX_ROWS = 2**31 - 2**10  # of a group's heads together, with room in int32 for a last tile


class GpuPlan:
    """Keeps a pass for each thing that a plan's key leaves open: alignment, and what is wanted."""

    def __init__(self, problem: Problem, call: Call, memory: Memory) -> None:
        if problem.dtype == "float64":
            raise TypeError(
                "q must hold float32, bfloat16 or float16 on a GPU, got float64, "
                "which only the CPU back end has"
            )
        if problem.q_len * problem.group > MAX_ROWS:
            raise ValueError(f"q {problem.specs['q'].shape} has too many rows for one KV head")
        device = call.inputs.q.device
        self._problem, self._chip = problem, chip_of(device)
        self._device = device.index if device.type == "cuda" else -1
        self._table = SequenceTable(problem, call.indices, device, self._chip)
        self._forwards: dict[Hashable, tuple[Launch | None, Forward]] = {}
        self._backwards: dict[Hashable, Backward] = {}

    def forward(self, call: Call, outputs: Outputs) -> None:
        with torch.cuda.device(self._device):
            sources, new = self._sources(call), (call.inputs.k_new, call.inputs.v_new)
            aligned = _alignment(sources, outputs.out, outputs.unrounded)
            key = aligned, outputs.lse is None, outputs.row_max is None, outputs.unrounded is None
            if key not in self._forwards:
                geometry = self._geometry(sources, aligned)
                append = None if new[0] is None else append_launch(geometry, sources, new)
                self._forwards[key] = append, Forward(geometry, sources, outputs)
            append, forward = self._forwards[key]
            if append is not None:
                append(sources, new)
            forward(sources, outputs)

    def backward(
        self, call: Call, saved: Outputs, d_out: Array, d_lse: Array, gradients: Gradients
    ) -> None:
        with torch.cuda.device(self._device):
            sources = self._sources(call)
            aligned = _alignment(sources, saved.unrounded, d_out, *gradients[:4])
            dtypes = [
                x if x is None else x.dtype for x in (saved.unrounded, d_out, d_lse, *gradients)
            ]
            key = aligned, d_out.stride(), *dtypes
            if key not in self._backwards:
                self._backwards[key] = Backward(self._geometry(sources, aligned), sources, d_out)
            self._backwards[key](sources, saved, d_out, d_lse, gradients)

    def _sources(self, call: Call) -> Sources:
        q, k, v, mask, bias, sinks, slopes, seed, _, _, k_scale, v_scale = call.inputs
        if k.dtype is torch.float8_e4m3fn:
            k = k.view(torch.uint8)
        if v.dtype is torch.float8_e4m3fn:
            v = v.view(torch.uint8)
        tables = self._table(call.indices)
        return Sources(q, k, v, mask, bias, sinks, slopes, seed, k_scale, v_scale, *tables)

    def _geometry(self, sources: Sources, aligned: tuple[bool, ...]) -> Geometry:
        return Geometry(self._problem, sources, self._table.common, self._chip, aligned[0])


def _alignment(sources: Sources, *others: torch.Tensor | None) -> tuple[bool, ...]:
    """Of q, k, v and the `others` together, of the mask, and of the bias."""
    q, k, v, mask, bias = sources[:5]
    addresses = q.data_ptr() | k.data_ptr() | v.data_ptr()
    for x in others:
        if x is not None:
            addresses |= x.data_ptr()
    return (
        addresses % ALIGNMENT == 0,
        mask is None or mask.data_ptr() % ALIGNMENT == 0,
        bias is None or bias.data_ptr() % ALIGNMENT == 0,
    )
