import ctypes

import numpy as np
import pytest

from tilewise.cpu.simd.control import loop
from tilewise.cpu.simd.host import host_features
from tilewise.cpu.simd.jit import compile_kernel
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.targets import TARGETS
from tilewise.cpu.simd.values import Type

NATIVE = [name for name, target in TARGETS.items() if host_features().issuperset(target.features)]


def element(dtype):
    """A float of under 32 bits travels as its bits."""
    dtype = np.dtype(dtype)
    kind = "float" if dtype in ("float32", "float64") else "int" if dtype.kind == "i" else "uint"
    return Type(kind, 8 * dtype.itemsize)


class Machine:
    """Runs traced functions on NumPy arrays, with one target's instructions."""

    def __init__(self, target):
        self.target = target

    def lanes(self, dtype):
        return self.target.vector_bytes // np.dtype(dtype).itemsize

    def compile(self, body, *dtypes):
        """A function of contiguous arrays, for each of which `body` gets a pointer."""

        def traced(table):
            body(*(Pointer.at(table[i], element(dtype)) for i, dtype in enumerate(dtypes)))

        kernel = compile_kernel(traced, self.target)
        return lambda *arrays: kernel(
            (ctypes.c_int64 * len(arrays))(*(x.ctypes.data for x in arrays))
        )

    def run(self, body, *arrays):
        self.compile(body, *(x.dtype for x in arrays))(*arrays)

    def map(self, function, *arrays, to=None, lanes=None):
        """`function` of vectors, over the whole of some arrays of one length."""
        size = len(arrays[0])
        lanes = lanes or self.lanes("float64" if arrays[0].dtype == "float64" else "float32")
        padded = [np.resize(x, size + -size % lanes) for x in arrays]
        result = np.empty(len(padded[0]), to or arrays[0].dtype)

        def body(out, *sources):
            for i in loop(0, len(result), lanes):
                (out + i).store(function(*((x + i).load(lanes) for x in sources)))

        self.run(body, result, *padded)
        return result[:size]


@pytest.fixture(params=NATIVE)
def machine(request):
    """Each target whose instructions this CPU has."""
    return Machine(TARGETS[request.param])


@pytest.fixture
def host():
    return Machine(TARGETS[NATIVE[0]])
