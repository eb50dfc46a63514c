"""Arrays that lie against an unreadable page.

The kernels use raw pointers, so an access outside such an array ends the process with SIGSEGV.
"""

import ctypes
import math
import mmap
from dataclasses import dataclass

import numpy as np
import torch

from tests.behaviour.backend import Backend


def fenced(shape, dtype, rng):
    """A compact tensor between two unreadable pages, touching one of them."""
    size = math.prod(shape) * dtype.itemsize
    room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, room + 2 * mmap.PAGESIZE), dtype=torch.uint8)
    for page in 0, mmap.PAGESIZE + room:
        address = ctypes.c_void_p(memory.data_ptr() + page)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    start = mmap.PAGESIZE + (room - size) * int(rng.integers(2))
    inside = memory[start : start + size].fill_(0xFF)  # NaN in every float type
    return inside.view(dtype).view(shape).detach()


@dataclass(frozen=True)
class FencedBackend(Backend):
    name: str = "cpu"

    def place(self, x, rng):
        order = rng.permutation(x.ndim).tolist() if rng.random() < 0.3 else list(range(x.ndim))
        target = fenced([x.shape[axis] for axis in order], x.dtype, rng)
        return target.permute(np.argsort(order).tolist()).copy_(x)
