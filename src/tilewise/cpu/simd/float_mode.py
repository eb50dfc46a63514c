"""A thread's floating-point mode: its rounding, and whether it takes subnormal numbers for 0."""

from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import I64, U32, Value, constant, intrinsic


def float_mode() -> Value:
    if program().architecture == "x86_64":
        register = Pointer(program().stack_slot("i32"), U32)
        program().emit(f"call void @llvm.x86.sse.stmxcsr(ptr {register.name})")
        return register.load().to(I64)
    if program().architecture in ("aarch64", "arm64"):
        return intrinsic("aarch64.get.fpcr", I64)
    return constant(I64, 0)


def set_float_mode(mode: Value) -> None:
    if program().architecture == "x86_64":
        register = Pointer(program().stack_slot("i32"), U32)
        register.store(mode.to(U32))
        program().emit(f"call void @llvm.x86.sse.ldmxcsr(ptr {register.name})")
    elif program().architecture in ("aarch64", "arm64"):
        program().emit(f"call void @llvm.aarch64.set.fpcr({mode})")
