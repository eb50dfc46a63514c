"""Generated code, compiled once in a process: each kernel once for each structure."""

import os
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from tilewise.cpu.kernels.structure import Structure
from tilewise.cpu.kernels.task import Kernel, trace_thread
from tilewise.cpu.simd.jit import compile_kernel
from tilewise.cpu.simd.targets import TARGETS, Target


class Compiled(NamedTuple):
    function: Any
    scratch_bytes: int  # of each thread


_compiled: dict[Hashable, Compiled] = {}
# It is reentrant, because a signal handler may call tilewise, or fork, in the middle of a compile.
_compiling = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit another thread's half-done compile
    release = _compiling.release
    os.register_at_fork(before=_compiling.acquire, after_in_parent=release, after_in_child=release)


def compiled(kernel: Kernel, structure: Structure) -> Compiled:
    return _once(
        (kernel, structure), lambda x: trace_thread(kernel, structure, x), structure.target
    )


def compiled_routine(key: Hashable, trace: Callable[..., None], parameters: int = 1) -> Any:
    """Code that uses no vectors, and so is the same for every target."""
    return _once(key, trace, TARGETS["portable"], parameters).function


def _once(
    key: Hashable, trace: Callable[..., int | None], target: Target, parameters: int = 1
) -> Compiled:
    if key not in _compiled:
        with _compiling:
            if key not in _compiled:
                scratch = []
                function = compile_kernel(lambda *x: scratch.append(trace(*x)), target, parameters)
                _compiled[key] = Compiled(function, scratch[0] or 0)
    return _compiled[key]
