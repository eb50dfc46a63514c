"""Values that are the first columns of the keys, as in a latent cache, and are packed only once.

A call's structure does not say whether two arrays overlap, so each task finds that out for itself.
"""

import operator
from functools import reduce

from tilewise.cpu.kernels.matmul import Matrix
from tilewise.cpu.kernels.pack import PackedKeys
from tilewise.cpu.kernels.panel import Panel
from tilewise.cpu.kernels.structure import LATENT_WIDTH
from tilewise.cpu.kernels.sweep import Chunk
from tilewise.cpu.kernels.task import Task
from tilewise.cpu.simd.control import when
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import Value, where


def values_are_keys(task: Task) -> Value | None:
    """Whether v is a view of k's first columns, or None if the kernel does not ask."""
    structure = task.structure
    if structure.head_size <= LATENT_WIDTH or not structure.has("v"):
        return None
    k, v = task["k"], task["v"]
    alike = k.dtype == v.dtype and structure.has("k_scale") == structure.has("v_scale")
    if not alike or structure.value_size > structure.head_size:
        return None
    pairs = [(k, v), *([(task["k_scale"], task["v_scale"])] if structure.has("k_scale") else [])]
    same = [x.address() == y.address() for x, y in pairs]
    for axis in "page", "head", "row", "column":
        same += [getattr(x.strides, axis) == getattr(y.strides, axis) for x, y in pairs]
    return reduce(operator.and_, same)


def packed_keys_and_values(panel: Panel, size: int) -> tuple[PackedKeys, PackedKeys]:
    """For the forward pass's two products, with chunks of `size` keys."""
    # With bfloat16 pairs, the two products need differently packed rows.
    packs_alike = panel.structure.per_word == 1 and not panel.structure.reads_in_place("k")
    shared = values_are_keys(panel.task) if packs_alike else None
    keys = PackedKeys(panel, "k", size, along=True, across=shared is not None)
    if shared is None:
        return keys, PackedKeys(panel, "v", size, across=True)
    return keys, _LatentValues(panel, size, keys, shared)


class _LatentValues(PackedKeys):
    """Reads the packed keys if the values are `shared` with them, and else packs its own."""

    def __init__(self, panel: Panel, size: int, keys: PackedKeys, shared: Value) -> None:
        super().__init__(panel, "v", size)
        assert keys._across is not None
        packed, self._shared = keys._across, shared
        own = Matrix.allocate(panel.task, packed.pointer.element, size, packed.row_stride)
        address = where(shared, packed.pointer.address, own.pointer.address)
        self._across = Matrix(Pointer.at(address, packed.pointer.element), packed.row_stride)

    def pack(self, chunk: Chunk) -> None:
        with when(~self._shared):
            super().pack(chunk)
