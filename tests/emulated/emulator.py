"""Runs a kernel's machine code in an emulator, on the memory of this process.

The emulator starts with no memory. At each page fault it gets a copy of the pages around that
address, and at the end the bytes that it has changed are copied back. So tracing, the prologue and
the oracle all run at the host's speed, and an access outside the host's memory is still caught.
"""

import ctypes
import mmap
import os
import struct
import subprocess
from pathlib import Path

import numpy as np

from tilewise.cpu.simd import jit

PAGE = 4096
WINDOW = 32 * PAGE  # the most that one fault copies
MAX_CODE = 2**21
HERE = Path(__file__).parent


class Emulator:
    triple: str
    binutils: str  # the prefix of their names

    def __init__(self, folder):
        self.folder, self._code = folder, []

    def compile(self, body, target):
        """The address of a kernel, which is linked into this process but must not be called."""
        self._code.append(memory := mmap.mmap(-1, MAX_CODE))
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        (self.folder / "kernel.o").write_bytes(self.object_code(body, target))
        sections = "*(.text* .ltext* .rodata* .lrodata*)"
        (self.folder / "kernel.ld").write_text(f"SECTIONS {{ .all {start} : {{ {sections} }} }}")
        self.tool("ld", "-T", "kernel.ld", "-e", "kernel", "-o", "kernel", "kernel.o")
        self.tool("objcopy", "-O", "binary", "-j", ".all", "kernel", "kernel.bin")
        memory.write((self.folder / "kernel.bin").read_bytes())
        return struct.unpack_from("Q", (self.folder / "kernel").read_bytes(), 24)[0]  # ELF's entry

    def object_code(self, body, target):
        return jit.object_code(body, target, self.triple)

    def call(self, kernel, argument):
        copies = {}  # by address
        with self.running(kernel, argument) as guest:
            while (fault := guest.next_fault()) is not None:
                start, data = _pages_around(fault, copies)
                copies[start] = data
                guest.map(start, data)
            for start, data in copies.items():
                before, after = (np.frombuffer(x, np.uint8) for x in (data, guest.read(start)))
                own = np.ctypeslib.as_array((ctypes.c_uint8 * len(data)).from_address(start))
                np.copyto(own, after, where=before != after)

    def running(self, kernel, argument):
        """A context that gives a guest: an object with `next_fault`, `map` and `read`."""
        raise NotImplementedError

    def tool(self, name, *arguments):
        subprocess.run([self.binutils + name, *arguments], cwd=self.folder, check=True)


def _pages_around(address, copies):
    """(start, bytes) of the readable pages next to `address` in its window, none of them copied."""
    window, page = address // WINDOW * WINDOW, address // PAGE * PAGE
    assert not any(start <= page < start + len(data) for start, data in copies.items())
    assert _is_readable(page), f"the kernel touched {address:#x}, which is no memory of the host's"
    taken = {x for start, data in copies.items() for x in (start, start + len(data) - PAGE)}
    start, stop = page, page + PAGE
    while start > window and start - PAGE not in taken and _is_readable(start - PAGE):
        start -= PAGE
    while stop < window + WINDOW and stop not in taken and _is_readable(stop):
        stop += PAGE
    return start, ctypes.string_at(start, stop - start)


_libc, _probe = ctypes.CDLL(None), os.pipe()


def _is_readable(address):
    """The system refuses to write an unreadable byte to a pipe, where reading it would crash."""
    written = _libc.write(_probe[1], ctypes.c_void_p(address), ctypes.c_size_t(1))
    return written == 1 and len(os.read(_probe[0], 1)) == 1
