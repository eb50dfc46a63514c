"""What a behaviour test needs to know of the back end that it runs on."""

import os
import zlib
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import torch

import tilewise

# Multiplies the number of seeds of every property test, for a deep run.
DEPTH = int(os.environ.get("TILEWISE_TEST_DEPTH", "1"))

NUMPY_DTYPES = {
    torch.bfloat16: ml_dtypes.bfloat16,
    torch.float8_e4m3fn: ml_dtypes.float8_e4m3fn,
}


@dataclass(frozen=True)
class Backend:
    name: str
    device: str = "cpu"

    @property
    def interpreted(self):
        """The interpreter takes milliseconds for a tile, so it gets small sizes and few seeds."""
        return self.name == "triton" and self.device == "cpu"

    @property
    def widest(self):
        return torch.float64 if self.name == "cpu" else torch.float32

    def generators(self, count, *salt):
        """Seeded generators: `count` on the CPU, and fewer for Triton."""
        share = 1 if self.name == "cpu" else 4
        stream = zlib.crc32(repr(salt).encode())
        seeds = range(max(count // share, 1) * DEPTH)
        return (np.random.default_rng([stream, seed]) for seed in seeds)

    def tensor(self, data, dtype=torch.float32):
        return torch.as_tensor(data, dtype=dtype).to(self.device, copy=True)

    def place(self, x, rng):
        """A differentiable copy of `x` with random strides, and NaN in the gaps and all around."""
        order = list(range(x.ndim))
        style = rng.choice(["compact", "padded", "any"], p=[0.5, 0.35, 0.15])
        if style != "compact":
            shuffled = x.ndim if style == "any" else max(x.ndim - 1, 0)
            order[:shuffled] = rng.permutation(shuffled)
        strides, span = [0] * x.ndim, int(rng.integers(1, 3)) if style == "any" else 1
        for axis in reversed(order):
            strides[axis] = span
            span *= max(x.shape[axis], 1) + (int(rng.integers(3)) if style != "compact" else 0)
        margin = 64 if style == "compact" else int(rng.integers(64, 68))
        filler = torch.nan if x.is_floating_point() else 1
        buffer = torch.full((span + 2 * margin,), filler, dtype=x.dtype, device=self.device)
        return buffer.as_strided(x.shape, strides, margin).copy_(x)

    def attention(self, *arrays, **options):
        return tilewise.attention(*arrays, backend=self.name, **options)

    def varlen_attention(self, *arrays, **options):
        return tilewise.varlen_attention(*arrays, backend=self.name, **options)

    def cached_attention(self, *arrays, **options):
        return tilewise.cached_attention(*arrays, backend=self.name, **options)


@dataclass(frozen=True)
class NumPyBackend(Backend):
    """The CPU back end on NumPy arrays, whose strides may also be negative."""

    name: str = "cpu"

    def place(self, x, rng):
        axes = [axis for axis in range(x.ndim) if rng.random() < 0.2]
        flipped = super().place(as_torch(np.flip(as_numpy(x), axes)), rng)
        return np.flip(as_numpy(flipped), axes) if axes else as_numpy(flipped)


def as_numpy(x):
    """A view of a CPU tensor, in any dtype."""
    if x.dtype in NUMPY_DTYPES:
        bits = {1: torch.int8, 2: torch.int16}[x.itemsize]
        return x.detach().view(bits).numpy().view(NUMPY_DTYPES[x.dtype])
    return x.detach().numpy()


def as_torch(x):
    """A tensor or an array as a CPU tensor of the same dtype."""
    if torch.is_tensor(x):
        return x.cpu()
    x = np.array(x, order="C")
    return torch.from_numpy(x.view(f"i{x.itemsize}")).view(getattr(torch, x.dtype.name))
