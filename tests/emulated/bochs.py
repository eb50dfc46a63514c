"""A Sapphire Rapids Xeon under Bochs 3.0, with no operating system, driven through its debugger."""

import os
import struct
import subprocess
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from tests.emulated.emulator import HERE, PAGE, Emulator
from tilewise.cpu.simd import casts
from tilewise.cpu.simd.lanes import join, section
from tilewise.cpu.simd.values import compute

HIGH, ROOT, MAILBOX = 0xFFFF800000000000, 0x1000, 0x3000  # as in x86.s
FREE = 2**21  # the first physical address that the ROM leaves alone
PRESENT_AND_WRITABLE = 3
SETTINGS = """
romimage: file=rom
vgaromimage: file=blank
cpu: model=sapphire_rapids, reset_on_triple_fault=0
memory: guest=512, host=512
magic_break: enabled=1
display_library: term
sound: driver=dummy
speaker: enabled=0
panic: action=fatal
log: log
"""


class Bochs(Emulator):
    triple, binutils = "x86_64-unknown-linux-gnu", "x86_64-linux-gnu-"

    def __init__(self, folder):
        super().__init__(folder)
        self.tool("as", "-o", "rom.o", HERE / "x86.s")
        self.tool("objcopy", "-O", "binary", "-j", ".text", "rom.o", "rom")
        (folder / "settings").write_text(SETTINGS)
        (folder / "blank").write_bytes(bytes(512))  # for the video ROM, which never runs

    def object_code(self, body, target):
        """Bochs 3.0 gets a few instructions wrong, so those are spelled in another way.

        Its `vcvtne2ps2bf16` converts one source twice, and its `vdpbf16ps` misreads the offset of a
        vector in memory. It refuses a gather whose indices lie in one of the upper 16 registers,
        and it decodes `sttilecfg` only with VEX.W set.
        """
        features = (*target.features, "prefer-no-gather", "prefer-no-scatter")
        convert, multiply = casts._to_bfloat, casts.bfloat_intrinsic

        def in_halves(x):
            if x.type.lanes != 32:
                return convert(x)
            return join(convert(section(x, 0, 16)), convert(section(x, 16, 16)))

        def from_registers(name, total, *operands):
            pinned = (compute(x.type, f'call {x.type} asm "", "=v,0"({x})') for x in operands)
            return multiply(name, total, *pinned)

        with mock.patch.multiple(casts, _to_bfloat=in_halves, bfloat_intrinsic=from_registers):
            code = super().object_code(body, replace(target, features=features))
        return code.replace(bytes.fromhex("c4e27949"), bytes.fromhex("c4e2f949"))

    @contextmanager
    def running(self, kernel, argument):
        command = ["bochs", "-q", "-debugger", "-f", "settings"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        terminal = os.environ | {"TERM": "vt100"}
        with subprocess.Popen(
            command, cwd=self.folder, env=terminal, bufsize=0, **pipes
        ) as process:
            try:
                yield _Guest(process, self.folder, kernel, argument)
            finally:
                process.kill()


class _Guest:
    """The host keeps the guest's page tables."""

    def __init__(self, process, folder, kernel, argument):
        self._process, self._folder, self._places, self._free = process, folder, {}, FREE
        self._command("continue")
        self._write(MAILBOX, struct.pack("2Q", kernel, argument))
        self._tables = {(): ROOT}  # by the indices that lead to each

    def next_fault(self):
        self._command("continue")
        return int.from_bytes(self._read(MAILBOX + 16, 8), "little") or None

    def map(self, start, data):
        frame = self._allocate(len(data))
        self._write(frame, data)
        self._places[start] = frame, len(data)
        indices = tuple(start >> shift & 511 for shift in (39, 30, 21, 12))
        self._point(indices, range(frame, frame + len(data), PAGE))

    def read(self, start):
        return self._read(*self._places[start])

    def _point(self, indices, frames):
        """Fill in a run of entries of one table, and make that table if there is none."""
        path, index = indices[:-1], indices[-1]
        if path not in self._tables:
            self._tables[path] = self._allocate(PAGE)
            self._point(path, [self._tables[path]])
        entries = b"".join(struct.pack("Q", frame | PRESENT_AND_WRITABLE) for frame in frames)
        self._write(self._tables[path] + 8 * index, entries)

    def _allocate(self, size):
        self._free += size
        return self._free - size

    def _write(self, physical, data):
        """The debugger loads at most a page from a file."""
        offsets = range(0, len(data), PAGE)
        for offset in offsets:
            (self._folder / f"at{offset}").write_bytes(data[offset : offset + PAGE])
        self._command("\n".join(f'loadmem "at{x}" {HIGH + physical + x:#x}' for x in offsets))

    def _read(self, physical, size):
        self._command(f'writemem "data" {HIGH + physical:#x} {size}')
        return (self._folder / "data").read_bytes()

    def _command(self, text):
        """A sum follows each command, and its result shows that the command is done."""
        self._process.stdin.write(f"{text}\ncalc 123456788 + 1\n".encode())
        output = b""
        while b"123456789" not in output:
            more = self._process.stdout.read(4096)
            assert more, output.decode() + (self._folder / "log").read_text()[-3000:]
            output += more
