"""Stored types to and from float32, rounding to nearest even.

Where a target has no instruction the cast is spelled with integers, since LLVM's own would call a
runtime helper that the process may lack.
"""

import math

from tilewise.cpu.simd.lanes import join, section
from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import (
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    Type,
    Value,
    compute,
    constant,
    fma,
    intrinsic,
    maximum,
    minimum,
    shuffle,
    where,
)

# The type in which each dtype is loaded and stored.
STORAGE = {
    "float64": F64,
    "float32": F32,
    "bfloat16": U16,
    "float16": U16,
    "float8_e4m3fn": I8,
    "int8": I8,
    "int16": I16,
    "int32": I32,
    "int64": I64,
    "bool": U8,
    "uint8": U8,
    "uint16": U16,
    "uint32": U32,
    "uint64": U64,
}

# `widen` leaves float8 this many times too small, for the caller to fold into a scale.
FLOAT8_UNIT = 256.0
FLOAT32_MAX = (2 - 2**-23) * 2.0**127


def widen(stored: Value, dtype: str, to: Type) -> Value:
    if dtype == "bfloat16":
        stored = (stored.to(U32) << 16).view(F32)
    elif dtype == "float16":
        stored = _from_half(stored)
    elif dtype == "float8_e4m3fn":
        stored = _from_half(float8_to_half(stored))
    elif dtype == "float64" and to.bits < 64:  # what is finite stays so
        bounded = minimum(maximum(stored, -FLOAT32_MAX), FLOAT32_MAX)
        stored = where(abs(stored) < math.inf, bounded, stored)
    return stored.to(to)


def float8_to_half(stored: Value) -> Value:
    """The bits of a float16 that is `FLOAT8_UNIT` times too small."""
    # Under float16's sign, the exponent's top bit is to be 0 but for NaN, the one code whose
    # increment carries into it. The shift has left a copy of the sign there.
    bits = stored.to(I16) << 7
    return (bits ^ ((bits + 0x80) & 0x4000)).to(U16)


def narrow(x: Value, dtype: str) -> Value:
    """For int8 and float8, `x` must lie within their range."""
    if dtype in ("float64", "float32"):
        return x.to(STORAGE[dtype])
    if dtype == "int8":  # the addition rounds, and leaves the integer in the lowest bits
        rounder = 1.5 * 2 ** (52 if x.type.bits == 64 else 23)
        return (x + rounder).view(Type("int", x.type.bits)).to(I8)
    x = x.to(F32)
    if dtype == "bfloat16":
        return _to_bfloat(x)
    if dtype == "float16":
        return x.to(F16).view(U16) if _has_half() else _to_small(x, U16, 10, 0x7C00, 0x7E00)
    return _to_small(x, I8, 3, 0x7F, 0x7F)


def interleave(a: Value, b: Value) -> Value:
    """Two vectors of bfloat16 as one of pairs."""
    lanes = a.type.lanes
    return shuffle(a, b, [i // 2 + i % 2 * lanes for i in range(2 * lanes)]).view(U32)


def round_to_pairs(a: Value, b: Value) -> Value:
    """Two vectors of float32 as one of bfloat16 pairs."""
    both, lanes = _to_bfloat(join(a, b)), a.type.lanes
    return interleave(section(both, 0, lanes), section(both, lanes, lanes))


def dot_pairs(a: Value, b: Value, total: Value) -> Value:
    """`total` plus, in each lane, the dot product of two bfloat16 pairs."""
    if program().target.has("avx512bf16") and total.type.lanes == 16:
        return bfloat_intrinsic("x86.avx512bf16.dpbf16ps.512", total, a, b)
    if program().target.has("bf16") and total.type.lanes == 4:
        return bfloat_intrinsic("aarch64.neon.bfdot.v4f32.v8bf16", total, a, b)
    total = fma((a & 0xFFFF0000).view(F32), (b & 0xFFFF0000).view(F32), total)
    return fma((a << 16).view(F32), (b << 16).view(F32), total)


def bfloat_intrinsic(name: str, total: Value, a: Value, b: Value) -> Value:
    """Call an instruction that adds products of two vectors of pairs to `total`."""
    type = f"<{2 * a.type.lanes} x bfloat>"
    operands = (f"{type} {program().define(type, f'bitcast {x} to {type}')}" for x in (a, b))
    return intrinsic(name, total.type, total, *operands)


def _to_bfloat(x: Value) -> Value:
    lanes = x.type.lanes
    type, result = f"<{lanes} x bfloat>", U16.times(lanes)
    if program().target.has("avx512bf16") and lanes in (16, 32):
        call = f"cvtneps2bf16.512({x})"
        if lanes == 32:
            call = f"cvtne2ps2bf16.512({section(x, 16, 16)}, {section(x, 0, 16)})"
        name = program().define(type, f"call {type} @llvm.x86.avx512bf16.{call}")
        return compute(result, f"bitcast {type} {name} to {result}")
    if program().target.has("bf16") and lanes in (4, 8):
        name = program().define(type, f"fptrunc {x} to {type}")
        return compute(result, f"bitcast {type} {name} to {result}")
    bits = x.view(U32)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(x != x, 0x7FC0, rounded).to(U16)


def _has_half() -> bool:
    return program().target.has("f16c") or program().target.has("neon")


def _from_half(stored: Value) -> Value:
    if _has_half():
        return stored.view(F16).to(F32)
    bits = stored.to(U32)
    size = bits & 0x7FFF
    normal = (size << 13) + (112 << 23)  # 112 is the difference of the exponents' biases
    normal = where(size >= 0x7C00, normal | 0x7F800000, normal)
    subnormal = (size.to(I32).to(F32) * 2.0**-24).view(U32)
    return (where(size < 0x400, subnormal, normal) | ((bits ^ size) << 16)).view(F32)


def _to_small(x: Value, storage: Type, mantissa: int, overflow: int, nan: int) -> Value:
    """To a float with fewer bits of exponent, given its codes for overflow and NaN."""
    bias, dropped = 2 ** (storage.bits - mantissa - 2) - 1, 23 - mantissa
    size = abs(x).view(U32)
    rounded = size + (2 ** (dropped - 1) - 1) + ((size >> dropped) & 1)
    normal = minimum((rounded - ((127 - bias) << 23)) >> dropped, overflow)
    rounder = constant(x.type, 2.0 ** (dropped + 1 - bias))  # its last bit is the least subnormal
    subnormal = (abs(x) + rounder).view(U32) - rounder.view(U32)
    code = where(x != x, nan, where(size < ((128 - bias) << 23), subnormal, normal))
    return (code | ((x.view(U32) ^ size) >> (32 - storage.bits))).to(storage)
