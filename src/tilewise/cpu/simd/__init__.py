"""Vector code from Python. Nothing here knows about attention.

Running a Python function under `jit.compile_kernel` traces it: an operator on a `Value` emits an
LLVM instruction, `for i in loop(...)` emits a loop, and a plain `for` or `if` is resolved while
tracing, so it unrolls or specialises.
"""
