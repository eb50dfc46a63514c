"""From a traced Python function to machine code."""

import ctypes
import mmap
from collections.abc import Callable, Container
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from tilewise.cpu.simd.memory import Pointer
from tilewise.cpu.simd.program import ZERO_BYTES, ZEROS, Program
from tilewise.cpu.simd.targets import Target
from tilewise.cpu.simd.values import I64

Body = Callable[..., None]  # traces a function of pointers

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

# Kernels have most of their subroutines in common, so each of those is compiled only once.
_subroutines: set[str] = set()
_engines: list[Any] = []  # which own the code
_zeros = np.frombuffer(mmap.mmap(-1, ZERO_BYTES, access=mmap.ACCESS_READ), np.uint8)
llvm.add_symbol(ZEROS, _zeros.ctypes.data)
# They are never freed, since a daemon thread may still be in a kernel while Python shuts down.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_zeros))


def compile_kernel(body: Body, target: Target, parameters: int = 1) -> Any:
    """A foreign function of so many addresses. It releases the GIL while it runs."""
    machine = _machine(target, llvm.get_process_triple())
    program = _trace(body, target, machine, parameters)
    known = _subroutines.intersection(program.subroutines)
    engine = llvm.create_mcjit_compiler(_module(program, machine, {ZEROS, *known}), machine)
    engine.finalize_object()
    _engines.append(engine)
    for name in program.subroutines.keys() - known:
        llvm.add_symbol(name, engine.get_function_address(name))
        _subroutines.add(name)
    prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * parameters)
    return prototype(engine.get_function_address("kernel"))


def assembly(body: Body, target: Target, triple: str) -> str:
    """The code for any machine, to read or to test."""
    machine = _machine(target, triple)
    return str(machine.emit_assembly(_module(_trace(body, target, machine), machine)))


def object_code(body: Body, target: Target, triple: str) -> bytes:
    """The code for any machine, as an object file for an emulator."""
    machine = _machine(target, triple)
    return bytes(machine.emit_object(_module(_trace(body, target, machine), machine)))


def _machine(target: Target, triple: str) -> Any:
    features = ",".join(f"+{feature}" for feature in target.features)
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)


def _trace(body: Body, target: Target, machine: Any, parameters: int = 1) -> Program:
    program = Program(target, machine.triple)
    with program.entry("kernel", parameters) as arguments:
        body(*(Pointer(argument, I64) for argument in arguments))
    return program


def _module(program: Program, machine: Any, compiled: Container[str] = ()) -> Any:
    module = llvm.parse_assembly(program.text(compiled), llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The trace is already vectorised and unrolled as it should be, so only tidy it up.
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options())
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, builder)
    return module
