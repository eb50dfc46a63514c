"""A Neoverse V1, the core of Graviton 3, under qemu-user."""

import os
import struct
import subprocess
import tempfile
from contextlib import contextmanager

from tests.emulated.emulator import HERE, Emulator

CPU = "neoverse-v1"


class Qemu(Emulator):
    triple, binutils = "aarch64-unknown-linux-gnu", "aarch64-linux-gnu-"

    def __init__(self, folder):
        super().__init__(folder)
        # QEMU may end with status 1 after this list.
        known = subprocess.run(["qemu-aarch64", "-cpu", "help"], capture_output=True, check=False)
        assert CPU.encode() in known.stdout, f"this QEMU has no {CPU}; Debian 13's has it"
        self.tool("as", "-o", "guest.o", HERE / "arm.s")
        self.tool("ld", "-Ttext=0x7000000000", "-o", "guest", "guest.o")  # far from any heap

    @contextmanager
    def running(self, kernel, argument):
        command = ["qemu-aarch64", "-cpu", CPU, self.folder / "guest"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        with (
            tempfile.TemporaryFile(buffering=0) as memory,
            subprocess.Popen(command, pass_fds=[memory.fileno()], **pipes) as process,
        ):
            try:
                process.stdin.write(struct.pack("2Q", kernel, argument))
                yield _Guest(process, memory)
            finally:
                process.kill()


class _Guest:
    """Its pages lie in a file that both sides have open."""

    def __init__(self, process, memory):
        self._process, self._memory, self._places = process, memory, {}

    def next_fault(self):
        if address := self._process.stdout.read(8):
            return int.from_bytes(address, "little")
        assert self._process.wait() == 0, "the kernel crashed"
        return None

    def map(self, start, data):
        offset = self._memory.tell()
        self._memory.write(data)
        self._places[start] = len(data), offset
        self._process.stdin.write(
            struct.pack("4Q", start, len(data), self._memory.fileno(), offset)
        )

    def read(self, start):
        return os.pread(self._memory.fileno(), *self._places[start])
