"""The instruction sets that kernels are shaped for."""

import os
from dataclasses import dataclass, replace

from tilewise.cpu.simd.host import ARM_DESIGN, host_features


@dataclass(frozen=True)
class Target:
    name: str
    vector_bytes: int
    registers: int
    features: tuple[str, ...]  # what the code may use, by LLVM's names
    pairs: bool = False  # vectors of bfloat16 are multiplied two at a time, without widening
    matrix: str | None = None  # the matrix instructions for bfloat16: "amx" or "mmla"
    fast_with: tuple[str, ...] = ()  # further flags, of the CPUs on which this target pays
    short_tiles: bool = False  # see `structure.SHORT_VECTOR`

    def has(self, feature: str) -> bool:
        return feature in self.features


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AMX = (*_AVX512, "avx512bf16", "amx-tile", "amx-bf16")
# A flag does not say that an instruction is fast. Intel's bfloat16 dot product runs at half the
# rate of float32, and so do both the dot product and BFMMLA on Apple's chips.
_AMD = ("sse4a",)  # every AMD CPU has this flag, and no Intel CPU does
_ARM = (ARM_DESIGN,)
_ZEN_3 = (*_AMD, "vaes")  # or later

# Best first.
TARGETS = {
    target.name: target
    for target in (
        Target("amx", 64, 32, _AMX, matrix="amx"),
        Target("avx512_bf16", 64, 32, (*_AVX512, "avx512bf16"), pairs=True, fast_with=_AMD),
        Target("avx512", 64, 32, _AVX512),
        Target("avx2", 32, 16, _AVX2),
        Target("neon_bf16", 16, 32, ("neon", "bf16"), pairs=True, matrix="mmla", fast_with=_ARM),
        Target("neon", 16, 32, ("neon",)),
        Target("portable", 16, 16, ()),
    )
}


def current_target() -> Target:
    """The fastest target on this machine, or the one that `TILEWISE_TARGET` names.

    A target that the machine lacks keeps its tile shapes and runs on the instructions at hand.
    """
    best = next(t for t in TARGETS.values() if host_features().issuperset(t.features + t.fast_with))
    name = os.environ.get("TILEWISE_TARGET") or best.name
    if name not in TARGETS:
        raise ValueError(f"TILEWISE_TARGET must be one of {', '.join(TARGETS)}, got {name!r}")
    target = TARGETS[name]
    if name == "avx2" and host_features().issuperset(_ZEN_3):
        target = replace(target, short_tiles=True)
    native = host_features().issuperset(target.features)
    return target if native else replace(target, features=best.features)
