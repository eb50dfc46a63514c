"""What this machine can run, and whose design it is."""

import ctypes
import functools
import os
import pathlib
import re
import sys

import llvmlite.binding as llvm

ARM_DESIGN = "arm-design"  # a flag of our own, for the Neoverse and Cortex cores
_ARM_IMPLEMENTERS = ("0x41", "0x6d")  # Arm, and Microsoft, whose Cobalt is a Neoverse
_REQUEST_TILES = 158, 0x1023, 18  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


@functools.cache
def host_features() -> frozenset[str]:
    """From the CPU's flags, not its name: a virtual machine may hide what the name implies."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        cpuinfo = pathlib.Path("/proc/cpuinfo")
        return arm_features(cpuinfo.read_text() if cpuinfo.exists() else "")
    flags = frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)
    return flags - {"amx-tile"} if "amx-tile" in flags and not _request_tiles() else flags


def arm_features(cpuinfo: str) -> frozenset[str]:
    """From the text of Linux's /proc/cpuinfo, since LLVM does not report bfloat16."""
    flags = {"neon"}  # part of the architecture; not every system lists it
    if re.search(r"(?m)^Features\s*:.* bf16\b", cpuinfo):
        flags.add("bf16")
    if re.search(rf"(?m)^CPU implementer\s*: ({'|'.join(_ARM_IMPLEMENTERS)})$", cpuinfo):
        flags.add(ARM_DESIGN)
    return frozenset(flags)


def _request_tiles() -> bool:
    """Linux ends a process that uses AMX without asking. It may refuse, or be too old to know.

    A grant makes every signal stack larger, so a user who names another target is spared it.
    """
    if sys.platform != "linux" or (os.environ.get("TILEWISE_TARGET") or "amx") != "amx":
        return False
    return bool(ctypes.CDLL(None).syscall(*map(ctypes.c_long, _REQUEST_TILES)) == 0)
