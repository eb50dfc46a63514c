"""Finds the kernels that NVIDIA's assembler has got wrong.

Where products of two widths share scratch memory on Hopper, ptxas 12.8 can drop the instructions
that begin a matrix descriptor. The product then reads shared memory at an arbitrary address. The
fault shows in the machine code, as a uniform register that is read before anything writes it.
"""

import re
import subprocess
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

_VERDICT = "tilewise-unset-registers.txt"  # kept beside the kernel, since the disassembler is slow
_INSTRUCTION = re.compile(r"\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*) ([^;]*);")
_WRITTEN = re.compile(r"(?:U?P\w, )?UR(\d+)(?:,|\s*$)")


def is_miscompiled(kernel: Any) -> bool:
    """Whether Triton's compiled `kernel` has a descriptor that is built from unset registers."""
    if "wgmma.mma_async" not in kernel.asm["ptx"]:
        return False
    cache = get_cache_manager(kernel.hash)
    if (path := cache.get_file(_VERDICT)) is None:
        cubin = kernel.metadata_group[f"{kernel.name}.cubin"]
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", cubin]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        path = cache.put("\n".join(unset_reads(sass)), _VERDICT, binary=False)
    with open(path) as file:
        return bool(file.read())


def unset_reads(sass: str) -> list[str]:
    """The instructions that read a uniform register which no earlier one writes."""
    written: set[int] = set()
    found = []
    for name, operands in _INSTRUCTION.findall(sass):
        target = _WRITTEN.match(operands)
        read = {int(n) for n in re.findall(r"UR(\d+)", operands[target.end() if target else 0 :])}
        if name.startswith("HGMMA"):  # Of the four that it names, every form reads the last two.
            read = {n + offset for n in read for offset in (2, 3)}
        if read - written:
            found.append(f"{name} {operands}")
        if target:
            first = int(target[1])
            written |= {first, first + 1} if ".64" in name or "WIDE" in name else {first}
    return found
