"""Random NumPy arrays for a workload."""

import copy
import math
from functools import cache, cached_property

import ml_dtypes
import numpy as np

from tilewise.cli.bench.arrays import Array
from tilewise.cli.bench.workload import Workload

PAGE = 16  # tokens
LINE = 64  # bytes; arrays start on a cache line, as those of torch and JAX do
POOL = 1_000_003  # a prime, so that the pool's period lines up with no axis
QUANTISED_SPREAD = 24  # five standard deviations fit in an int8


@cache
def _pool(dtype: str, spread: float) -> Array:
    """Normal values to repeat: drawing a gigabyte afresh takes longer than timing it."""
    values = np.random.default_rng(0).standard_normal(POOL).clip(-5, 5) * spread
    return np.tile(values.astype(getattr(ml_dtypes, dtype, dtype)), 2)  # a period from any start


def _aligned(size: int, dtype: Array) -> Array:
    spare = np.empty(size + LINE, dtype)
    return spare[-spare.ctypes.data % LINE // spare.itemsize :][:size]


def aligned_copy(x: Array) -> Array:
    """A copy that starts on a cache line."""
    result = _aligned(x.size, x.dtype).reshape(x.shape)
    result[...] = x
    return result


class Inputs:
    """A workload's arrays, in its layout. `operands` are those that can have a gradient."""

    def __init__(self, workload: Workload, seed: int = 0) -> None:
        self.workload = w = workload
        self.rng = np.random.default_rng(seed)
        self.out_shape = self._shape(w.heads[0], w.rows, w.value_dim)
        self.block_table: Array = None
        self.operands = dict(zip("qkv", self._qkv(), strict=True))
        self.key_indices: Array = self.with_new_lists().key_indices if w.listed else None
        if w.bias:
            self.operands["bias"] = self.normal((1, w.heads[0], w.rows, w.keys))
        if w.sinks:
            self.operands["sinks"] = self.normal((w.heads[0],), "float32")
        self.slopes = np.geomspace(2**-1, 2**-8, w.heads[0], dtype=np.float32) if w.alibi else None
        self.scales = {
            name: self.rng.uniform(0.5, 1.5, x.shape[:-1]).astype(np.float32) / QUANTISED_SPREAD
            for name, x in self.operands.items()
            if w.quantised and name in ("k", "v")
        }

    @cached_property
    def tangents(self) -> dict[str, Array]:
        """A direction in which each operand moves."""
        return {name: self.normal(x.shape, x.dtype.name) for name, x in self.operands.items()}

    def normal(self, shape: tuple[int, ...], dtype: str | None = None, spread: float = 1) -> Array:
        pool, size = _pool(dtype or self.workload.dtype, spread), math.prod(shape)
        x, values = _aligned(size, pool.dtype), pool[self.rng.integers(POOL) :][:POOL]
        for start in range(0, size, POOL):
            x[start : start + POOL] = values[: size - start]
        return x.reshape(shape)

    def with_new_lists(self) -> "Inputs":
        """The same arrays with new `key_indices`, which are spread evenly and then shuffled."""
        w, inputs = self.workload, copy.copy(self)
        count, blocks = (n // (w.key_block or 1) for n in (w.listed, w.keys - w.rows))
        bounds = np.arange(count + 1) * blocks // count
        entries = self.rng.integers(bounds[:-1], bounds[1:], (w.batch, w.heads[1], w.rows, count))
        inputs.key_indices = self.rng.permuted(entries, axis=-1)
        return inputs

    def for_call(self, n: int) -> "Inputs":
        """The same arrays, with the lengths that they have in step `n` of a decoding loop."""
        inputs = copy.copy(self)
        inputs.workload = self.workload.call(n)
        return inputs

    def head(self, x: Array, sequence: int, head: int) -> Array:
        """A (rows, size) view of one head of an operand, output or gradient that is not paged."""
        w = self.workload
        if w.layout == "packed":
            return x[w.cu_seqlens[sequence] : w.cu_seqlens[sequence + 1], head]
        return x[sequence, :, head] if w.layout in ("bshd", "fused") else x[sequence, head]

    def kv_head(self, name: str, sequence: int, head: int) -> Array:
        """(length, size): one head of "k" or "v", gathered and dequantised, in float64."""

        def tokens(x: Array) -> Array:
            if self.block_table is None:
                x = self.head(x, sequence, head)
            else:
                x = np.concatenate(x[self.block_table[sequence], head])
            return x[: self.workload.k_lens[sequence]].astype(np.float64)

        values = tokens(self.operands[name])
        return values * tokens(self.scales[name])[:, None] if self.scales else values

    def _shape(self, heads: int, length: int, size: int) -> tuple[int, ...]:
        w = self.workload
        if w.layout == "packed":
            return int(w.cu_seqlens[-1]), heads, size
        if w.layout in ("bshd", "fused"):
            return w.batch, length, heads, size
        return w.batch, heads, length, size

    def _qkv(self) -> list[Array]:
        w = self.workload
        (q_heads, kv_heads), sizes = w.heads, (w.dim, w.value_dim)
        shapes = [self._shape(kv_heads, w.keys, size) for size in sizes]
        q_shape = self._shape(q_heads, w.rows, w.dim)
        if w.layout == "fused":
            ends = np.cumsum([heads * size for *_, heads, size in (q_shape, *shapes)])
            parts = np.split(self.normal((w.batch, w.keys, ends[-1])), ends[:-1], axis=-1)
            return [x.reshape(shape) for x, shape in zip(parts, (q_shape, *shapes), strict=True)]
        if w.layout == "paged":
            pages = -(-w.k_lens // PAGE)
            used = np.arange(pages.max()) < pages[:, None]
            self.block_table = np.zeros(used.shape, np.int32)
            self.block_table[used] = self.rng.permutation(used.sum())
            shapes = [(int(used.sum()), kv_heads, PAGE, size) for size in sizes]
        spread = QUANTISED_SPREAD if w.quantised else 1
        if w.latent:
            q, k = self.normal(q_shape), self.normal(shapes[0])
            return [q, k, k[..., : w.value_dim]]
        q, *kv = self.normal(q_shape), *(self.normal(s, w.quantised, spread) for s in shapes)
        return [q, *(aligned_copy(x.mT).mT if w.transposed else x for x in kv)]
