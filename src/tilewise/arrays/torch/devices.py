"""Which devices and dtypes tilewise can serve. A drop-in leaves the others to torch."""

import functools
import os
import shutil

import torch
from torch import Tensor

_GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CPU_DTYPES = (*_GPU_DTYPES, torch.float64)


def why_unserved(x: Tensor) -> str | None:
    """Why tilewise cannot serve tensors with the device and dtype of `x`, or None if it can.

    Under `torch.compile` the answer is a constant of the graph.

    >>> why_unserved(torch.zeros(4, 8)) is None
    True
    >>> why_unserved(torch.zeros(4, 8, device="meta"))
    'tilewise has no back end for meta'
    """
    if x.is_cpu:
        return None if x.dtype in _CPU_DTYPES else f"tilewise does not compute in {x.dtype}"
    if not x.is_cuda:
        return f"tilewise has no back end for {x.device}"
    if x.dtype not in _GPU_DTYPES:
        return f"tilewise does not compute in {x.dtype} on a GPU"
    return _why_gpu_unserved(x.device)


def _why_gpu_unserved(device: torch.device) -> str | None:
    return _probe_gpu(device)


# `torch.compiler.assume_constant_result` would set the same mark, but takes seconds to import.
_why_gpu_unserved._dynamo_marked_constant = True  # type: ignore[attr-defined]


@functools.cache
def _probe_gpu(device: torch.device) -> str | None:
    try:
        import triton

        from tilewise.gpu.chip import chip_of

        if chip_of(device).interpreted:
            return None
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not (triton.knobs.build.impl or any(map(shutil.which, compilers))):
            return f"Triton needs a C compiler, and cannot find {' or '.join(compilers)}"
        triton.runtime.driver.active.get_current_target()  # builds Triton's own C module
    except Exception as error:  # if Triton cannot start, torch's own operations still work
        return f"tilewise cannot run on {device}: {error}"
    return None
