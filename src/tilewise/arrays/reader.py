"""Generated code that reads arrays' headers into a call record.

In Python, asking an array for its address, shape, strides, dtype and device takes longer than the
kernel takes for a few hundred keys. This code asks through the arrays' C interfaces: NumPy's ABI,
and DLPack's exchange API for a framework's tensors. `problem.record` describes what it writes.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilewise.cpu.compiler import compiled_routine
from tilewise.cpu.simd.control import Variable, call, loop, return_if, when
from tilewise.cpu.simd.memory import Index, Pointer
from tilewise.cpu.simd.values import I32, I64, U8, Value, constant, maximum, minimum, where
from tilewise.problem.record import FEW, HEADER

MAX_AXES = 64  # NumPy's own limit
ROOM = HEADER + 2 * MAX_AXES  # words that one array may need, in the record or in the structure
HEAD_SIZED = 3  # the first arrays, q, k and v, whose last size is part of the structure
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
def reader(tensor_type: type | None) -> Callable[[list[Any]], None]:
    """A function of a list of ints, NumPy arrays and instances of `tensor_type`.

    It appends two `bytes` to that list: their words of the record, and their structure. If the list
    holds anything else, or an int beyond int64, it appends nothing.
    """
    function = compiled_routine((reader, tensor_type), functools.partial(_read_all, tensor_type))
    return ctypes.cast(function, ctypes.PYFUNCTYPE(None, ctypes.py_object))  # keeps the GIL


def _read_all(tensor_type: type | None, items: Pointer) -> None:
    count = _python("PyList_Size", items.address)
    memory = _python("PyMem_Malloc", 8 * ROOM * (2 * count + 1))
    with when(memory == 0):
        _python("PyErr_NoMemory")
    return_if(memory == 0)
    spare = Pointer.at(memory, I64)  # for what the C interfaces write
    starts = (spare + ROOM).address, (spare + ROOM * (count + 1)).address
    record, structure = map(Variable, starts)

    def add(stream: Variable, word: Index) -> None:
        Pointer.at(stream.value, I64)[0] = word
        stream.value += 8

    def give_up_if(condition: Value) -> None:
        with when(condition):
            _python("PyMem_Free", memory)
        return_if(condition)

    for i in loop(0, count):
        item = _python("PyList_GetItem", items.address, i)
        kind = _word(item + (BODY - 8))
        with when(kind == id(int)):
            add(record, _python("PyLong_AsLongLongAndOverflow", item, memory))
            give_up_if(spare.view(I32).load() != 0)
            add(structure, -1)
        with when(kind != id(int)):
            header = _Header(*(Variable(-1) for _ in _Header._fields))
            with when(kind == id(np.ndarray)):
                _from_numpy(item, header)
            if tensor_type is not None:
                with when(_python("PyType_IsSubtype", kind, id(tensor_type)).to(I32) != 0):
                    give_up_if(call(_dlpack_function(tensor_type), item, memory).to(I32) != 0)
                    _from_dlpack(memory, header)
            give_up_if((header.rank.value < 0) | (header.rank.value > MAX_AXES))
            for word in _write_array(header, record, i < HEAD_SIZED):
                add(structure, word)

    for start, stream in zip(starts, (record, structure), strict=True):
        result = _python("PyBytes_FromStringAndSize", start, stream.value - start)
        give_up_if(result == 0)
        _python("PyList_Append", items.address, result)
        _python("Py_DecRef", result)
    _python("PyMem_Free", memory)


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


def _from_numpy(array: Value, header: _Header) -> None:
    """`PyArrayObject` and `PyArray_Descr`, as NumPy 2's ABI fixes them."""
    fields = Pointer.at(array + BODY, I64)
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


def _python(name: str, *arguments: Index) -> Value:
    """Call a function of Python's stable ABI."""
    address = ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value
    return call(constant(I64, address or 0), *arguments)


def _word(address: Value) -> Value:
    return Pointer.at(address, I64).load()
