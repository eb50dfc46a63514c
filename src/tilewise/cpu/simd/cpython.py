"""Generated code as a built-in function of Python, which costs a third of a call through ctypes."""

import ctypes
from collections.abc import Callable
from typing import Any

from tilewise.cpu.simd.control import call
from tilewise.cpu.simd.memory import Index
from tilewise.cpu.simd.values import I64, Value, constant

# How a function takes its second parameter: as a tuple of the arguments, or as the only argument.
METH_VARARGS, METH_O = 1, 8


class _MethodDefinition(ctypes.Structure):
    """Python's `PyMethodDef`."""

    _fields_ = (
        *(("name", ctypes.c_char_p), ("code", ctypes.c_void_p)),
        *(("flags", ctypes.c_int), ("doc", ctypes.c_char_p)),
    )


def builtin(name: bytes, code: Any, flags: int) -> Callable[..., Any]:
    """`code` is compiled, takes two objects and returns a new reference, or 0 for an exception."""
    definition = _MethodDefinition(name, address_of(code), flags)
    create = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    # As the function's `self`, the definition lives as long as the function does.
    function: Callable[..., Any] = create(("PyCFunction_NewEx", ctypes.pythonapi))(
        ctypes.addressof(definition), definition, None
    )
    return function


def call_python(name: str, *arguments: Index) -> Value:
    """Call a function of Python's C API."""
    return call(constant(I64, address_of(getattr(ctypes.pythonapi, name))), *arguments)


def address_of(function: Any) -> int:
    """Of a foreign function, or 0 for None."""
    return ctypes.cast(function, ctypes.c_void_p).value or 0
