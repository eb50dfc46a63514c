"""The way into torch's OpenMP team."""

import ctypes
import sys

from tilewise.cpu.compiler import compiled_routine
from tilewise.cpu.simd.control import call
from tilewise.cpu.simd.cpython import address_of
from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.values import I64, constant

WINDOWS_RUNTIME = "libiomp5md.dll"


class _Location(ctypes.Structure):
    """LLVM's `ident_t`, which names the source of a parallel region."""

    _fields_ = (("words", ctypes.c_int32 * 4), ("source", ctypes.c_char_p))


_LOCATION = _Location((0, 2, 0, 0), b";tilewise;attention;0;0;;")  # 2 marks the C interface


def find_entry() -> int:
    """The address of `GOMP_parallel(function, argument, threads, 0)` for torch's team, or 0."""
    if sys.platform != "win32":
        runtime = ctypes.CDLL(sys.modules["torch"]._C.__file__)
        return address_of(getattr(runtime, "GOMP_parallel", None))
    # Loading the runtime by its name could start a second one, beside a torch that uses another.
    find_loaded = ctypes.WINFUNCTYPE(ctypes.c_void_p, ctypes.c_wchar_p)
    handle = find_loaded(("GetModuleHandleW", ctypes.windll.kernel32))(WINDOWS_RUNTIME)
    if not handle:
        return 0
    runtime = ctypes.CDLL(WINDOWS_RUNTIME, handle=handle)
    return entry_through(address_of(runtime["__kmpc_fork_call"]))


def entry_through(fork_call: int) -> int:
    """A `GOMP_parallel` for a runtime that has only `__kmpc_fork_call`, at this address.

    That function starts the calling thread's whole team, which is what `Team` asks for anyway.
    """
    microtask = address_of(compiled_routine(_microtask, _microtask, 4))

    def parallel(function: Pointer, argument: Pointer) -> None:
        shared = function.address, argument.address
        call(constant(I64, fork_call), ctypes.addressof(_LOCATION), len(shared), microtask, *shared)

    return address_of(compiled_routine((entry_through, fork_call), parallel, 2))


def _microtask(global_id: Pointer, team_id: Pointer, function: Pointer, argument: Pointer) -> None:
    call(function.address, argument.address)
