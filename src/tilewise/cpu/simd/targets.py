"""The instruction sets that kernels are shaped for."""

import functools
import os
from dataclasses import dataclass, replace

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]  # what the code may use, by LLVM's names
    pairs: bool = False  # bfloat16 is multiplied two at a time, without widening
    fast_with: tuple[str, ...] = ()  # further flags, of the CPUs on which this target pays

    def has(self, feature: str) -> bool:
        return feature in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# Of the CPUs with a bfloat16 dot product, only AMD's run it faster than float32. Intel's and
# Apple's run it at half the rate. Every AMD CPU has this flag, and no Intel CPU does.
_AMD = ("sse4a",)

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512_bf16", 64, 32, (*_AVX512, "avx512bf16"), pairs=True, fast_with=_AMD),
        Target("avx512", 64, 32, _AVX512),
        Target("avx2", 32, 16, _AVX2),
        Target("neon", 16, 32, ("neon",)),
        Target("portable", 16, 16, ()),
    )
}


@functools.cache
def host_features() -> frozenset[str]:
    """From the CPU's flags, not its name: a virtual machine may hide what the name implies."""
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return frozenset({"neon"})  # part of the architecture; not every system lists it
    return frozenset(name for name, on in llvm.get_host_cpu_features().items() if on)


def current_target() -> Target:
    """The fastest target on this machine, or the one that `TILEWISE_TARGET` names.

    A target that the machine lacks keeps its tile shapes and runs on the instructions at hand.
    """
    best = next(t for t in TARGETS.values() if host_features().issuperset(t.features + t.fast_with))
    name = os.environ.get("TILEWISE_TARGET") or best.name
    if name not in TARGETS:
        raise ValueError(f"TILEWISE_TARGET must be one of {', '.join(TARGETS)}, got {name!r}")
    target = TARGETS[name]
    native = host_features().issuperset(target.features)
    return target if native else replace(target, features=best.features)
