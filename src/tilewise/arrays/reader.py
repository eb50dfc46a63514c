"""Generated code that reads arrays' headers into a call record.

In Python, asking an array for its address, shape, strides, dtype and device takes longer than the
kernel takes for a few hundred keys. This code asks through the arrays' C interfaces: NumPy's ABI,
and DLPack's exchange API for a framework's tensors. `problem.record` describes what it writes.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewise.cpu.compiler import compiled_routine
from tilewise.cpu.simd.control import Variable, call, loop, return_if, when
from tilewise.cpu.simd.cpython import METH_VARARGS, builtin, call_python
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import I32, I64, U8, Value, constant, maximum, minimum, where
from tilewise.problem.record import FEW, HEADER

MAX_AXES = 64  # NumPy's own limit
RECORD_WORDS, STRUCTURE_WORDS = HEADER + 2 * MAX_AXES, 7  # the most that one array needs
DLTENSOR_WORDS, SPARE = 6, 9
BODY = object.__basicsize__  # where a Python object's own fields start; its type comes just before


class _Header(NamedTuple):
    """An array's description as its framework keeps it."""

    dtype: Variable  # any code that tells the dtypes apart
    device: Variable
    address: Variable
    rank: Variable
    sizes: Variable  # the address of as many int64
    strides: Variable
    stride_unit: Variable  # in bytes
    itemsize: Variable


@functools.cache
def reader(tensor_type: type | None) -> Callable[..., bytes | None]:
    """`Memory.write` for the framework whose arrays are NumPy's or of `tensor_type`."""
    code = compiled_routine((reader, tensor_type), functools.partial(_write, tensor_type), 2)
    return builtin(b"write", code, METH_VARARGS)


def _write(tensor_type: type | None, _: Pointer, arguments: Pointer) -> None:
    """`write(record, *dicts)`. A result of 0 tells Python that an exception has been set."""
    parts, count = call_python("PyTuple_Size", arguments.address), Variable(0)
    for part in loop(1, parts):
        count.value += call_python(
            "PyDict_Size", call_python("PyTuple_GetItem", arguments.address, part)
        )
    return_if(call_python("PyErr_Occurred") != 0)
    memory = call_python(
        "PyMem_Malloc", 8 * (SPARE + count.value * (STRUCTURE_WORDS + RECORD_WORDS))
    )
    with when(memory == 0):
        return_if(True, call_python("PyErr_NoMemory"))
    spare = Pointer.at(memory, I64)  # for what the C functions write
    structure = _Words(spare + SPARE)
    record = _Words(spare + SPARE + count.value * STRUCTURE_WORDS)

    def finish_if(condition: Value | bool, result: Value | int) -> None:
        with when(condition):
            call_python("PyMem_Free", memory)
            return_if(True, result)

    def decline_if(condition: Value) -> None:
        with when(condition):
            call_python("Py_IncRef", id(None))
            finish_if(True, id(None))

    for key, item in _items(arguments.address, parts, spare + DLTENSOR_WORDS):
        structure.add(name := call_python("PyObject_Hash", key))
        kind = Pointer.at(item + (BODY - 8), I64).load()
        with when(kind == id(int)):
            record.add(call_python("PyLong_AsLongLongAndOverflow", item, memory))
            decline_if(spare.view(I32).load() != 0)
            structure.add(-1)
        with when(kind != id(int)):
            header = _Header(*(Variable(-1) for _ in _Header._fields))
            with when(kind == id(np.ndarray)):
                _from_numpy(item, header)
            if tensor_type is not None:
                with when(call_python("PyType_IsSubtype", kind, id(tensor_type)).to(I32) != 0):
                    failed = call(_dlpack_function(tensor_type), item, memory).to(I32) != 0
                    with when(failed):  # DLPack lacks its dtype or its device
                        call_python("PyErr_Clear")
                    decline_if(failed)
                    _from_dlpack(memory, header)
            decline_if((header.rank.value < 0) | (header.rank.value > MAX_AXES))
            # Only the head sizes are structural. Another array's last size may be a length.
            for word in _write_array(header, record.end, (name == hash("q")) | (name == hash("v"))):
                structure.add(word)

    spare[0], spare[1] = call_python("PyTuple_GetItem", arguments.address, 0), record.as_bytes()
    finish_if(spare[1] == 0, 0)
    appended = call_python("PyObject_Vectorcall", id(array.array.frombytes), memory, 2, 0)
    for reference in spare[1], appended:
        call_python("Py_DecRef", reference)
    finish_if(appended == 0, 0)
    finish_if(True, structure.as_bytes())


class _Words:
    """A list of words that grows at its end."""

    def __init__(self, start: Pointer) -> None:
        self._start, self.end = start.address, Variable(start.address)

    def add(self, word: Index) -> None:
        Pointer.at(self.end.value, I64)[0] = word
        self.end.value += 8

    def as_bytes(self) -> Value:
        return call_python("PyBytes_FromStringAndSize", self._start, self.end.value - self._start)


def _items(arguments: Value, parts: Value, spare: Pointer) -> Iterator[tuple[Value, Value]]:
    """(key, value) for the items of the dicts that follow the record."""
    cursor, key, value = (spare + i for i in range(3))
    for part in loop(1, parts):
        items, cursor[0] = call_python("PyTuple_GetItem", arguments, part), 0
        for _ in loop(0, call_python("PyDict_Size", items)):
            call_python("PyDict_Next", items, cursor.address, key.address, value.address)
            yield key[0], value[0]


def _write_array(header: _Header, record: Variable, head_sized: Value) -> list[Value]:
    """Add an array to the record, and return the words of its structure."""
    dtype, device, address, rank, sizes, strides, unit, itemsize = (x.value for x in header)
    words = Pointer.at(record.value, I64)
    low, high, size, stride = (
        Variable(address),
        Variable(address + itemsize),
        *map(Variable, (0, 0)),
    )
    # Two bits for each axis hold its size up to FEW, and one says whether any is a broadcast view.
    classes, expanded, empty = [Variable(0), Variable(0)], Variable(0), Variable(0)
    for axis in loop(0, rank):
        words[HEADER + axis] = size.value = Pointer.at(sizes, I64)[axis]
        words[HEADER + rank + axis] = stride.value = Pointer.at(strides, I64)[axis] * unit
        reach = (size.value - 1) * stride.value
        low.value, high.value = low.value + minimum(reach, 0), high.value + maximum(reach, 0)
        for bit, word in enumerate(classes):
            word.value = word.value << 1 | minimum(size.value, FEW) >> bit & 1
        expanded.value |= ((size.value > 1) & (stride.value == 0)).to(I64)
        empty.value |= (size.value == 0).to(I64)
    words[0] = address
    words[1], words[2] = (where(empty.value != 0, 0, end.value) for end in (low, high))
    record.value += 8 * (HEADER + 2 * rank)
    flags = rank << 2 | expanded.value << 1 | (stride.value == itemsize).to(I64)
    return [flags, dtype, device, *(x.value for x in classes), where(head_sized, size.value, 0)]


def _from_numpy(x: Value, header: _Header) -> None:
    """`PyArrayObject` and `PyArray_Descr`, as NumPy 2's ABI fixes them."""
    fields = Pointer.at(x + BODY, I64)
    descriptor = Pointer.at(fields[5] + BODY, I64)
    header.address.value, header.sizes.value, header.strides.value = fields[0], fields[2], fields[3]
    header.rank.value = (fields + 1).view(I32).load().to(I64)
    header.dtype.value = descriptor[1]  # its kind, its byte order and its number
    header.stride_unit.value, header.itemsize.value = 1, descriptor[3]


def _from_dlpack(tensor: Value, header: _Header) -> None:
    """A `DLTensor`."""
    fields = Pointer.at(tensor, I64)
    rank, dtype = ((fields + 2).view(I32)[i].to(I64) for i in range(2))
    header.address.value, header.device.value = fields[0] + fields[5], fields[1]
    header.rank.value, header.dtype.value = rank, dtype
    header.sizes.value, header.strides.value = fields[3], fields[4]
    header.stride_unit.value = header.itemsize.value = (dtype >> 8).to(U8).to(I64) // 8


def _dlpack_function(tensor_type: Any) -> Value:
    """`dltensor_from_py_object_no_sync`, the sixth word of the type's `DLPackExchangeAPI`."""
    prototype = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.py_object, ctypes.c_char_p)
    contents = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))
    return constant(I64, contents(tensor_type.__dlpack_c_exchange_api__, b"dlpack_exchange_api")[5])
