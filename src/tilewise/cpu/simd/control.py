"""Traced loops, branches and variables."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from tilewise.cpu.simd.program import program
from tilewise.cpu.simd.values import I64, Number, Type, Value, compute, constant


class Variable:
    """A value that a loop or a branch may change. LLVM keeps it in a register."""

    def __init__(self, initial: Number, type: Type = I64) -> None:
        self.type = initial.type if isinstance(initial, Value) else type
        self._slot = program().stack_slot(str(self.type))
        self.value = initial

    @property
    def value(self) -> Value:
        return compute(self.type, f"load {self.type}, ptr {self._slot}")

    @value.setter
    def value(self, number: Number) -> None:
        program().emit(f"store {constant(self.type, number)}, ptr {self._slot}")


@contextmanager
def when(condition: Value | bool, rare: bool = False) -> Iterator[None]:
    """A `rare` block is moved out of the way, and has the last claim to registers."""
    if condition is True:
        yield
        return
    body, end = program().label(), program().label()
    test = condition if isinstance(condition, Value) else "i1 false"
    weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rare else ""
    program().emit(f"br {test}, label %{body}, label %{end}{weights}\n{body}:")
    yield
    program().emit(f"br label %{end}\n{end}:")


def return_if(condition: Value | bool, result: Value | int = 0) -> None:
    """Leave the compiled function with this int64. It is not for use within a `subroutine`."""
    with when(condition):
        program().emit(f"ret {constant(I64, result)}\n{program().label()}:")


@contextmanager
def repeat_while(condition: Callable[[], Value]) -> Iterator[None]:
    body, end = program().label(), program().label()
    program().emit(f"br {condition()}, label %{body}, label %{end}\n{body}:")
    yield
    program().emit(f"br {condition()}, label %{body}, label %{end}\n{end}:")


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """`range` at run time: the Python loop over this runs once, and traces the body."""
    if isinstance(start, int) and isinstance(stop, int) and start >= stop:
        return
    index = Variable(start)
    with repeat_while(lambda: index.value < stop):
        i = index.value
        yield i
        index.value = i + step


def call(function: Value, *arguments: Value | int) -> Value:
    """Call the C function at this address. Its arguments and its result are whole words."""
    callee = program().define("ptr", f"inttoptr {function} to ptr")
    return compute(I64, f"call i64 {callee}({', '.join(str(constant(I64, x)) for x in arguments)})")


def subroutine() -> AbstractContextManager[None]:
    """Make the block a function of its own, which has all the registers to itself.

    In the assembly it bears the name of the Python function that traced it.
    """
    return program().subroutine(sys._getframe(1).f_code.co_name)
