"""What tile sizes and compilation need to know of a GPU."""

import functools
from typing import Any, NamedTuple

import torch
import triton


class Chip(NamedTuple):
    device: int  # its CUDA index; -1 for Triton's interpreter
    capability: int  # 90 is sm_90
    processors: int
    shared: int  # bytes of shared memory for a program
    cache: int  # bytes of L2

    @property
    def interpreted(self) -> bool:
        return self.device < 0


INTERPRETER = Chip(device=-1, capability=80, processors=2, shared=0, cache=1 << 16)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if triton.knobs.runtime.interpret:
        return INTERPRETER
    if device.type != "cuda" or torch.version.hip:
        raise ValueError(
            "backend='triton' needs tensors on an NVIDIA GPU, or TRITON_INTERPRET=1 set before "
            f"Triton is imported; q is on {device}"
        )
    gpu: Any = torch.cuda.get_device_properties(device)
    if gpu.major < 8:
        raise ValueError(f"q is on a {gpu.name}, and tilewise needs an Ampere GPU or a newer one")
    sizes = gpu.multi_processor_count, gpu.shared_memory_per_block_optin, gpu.L2_cache_size
    return Chip(device.index, 10 * gpu.major + gpu.minor, *sizes)
