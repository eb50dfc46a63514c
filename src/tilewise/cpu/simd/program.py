"""The LLVM module that a trace writes, held as text."""

import itertools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilewise.cpu.simd.targets import Target

_REGISTER = re.compile(r"%v\d+")


@dataclass
class _Function:
    slots: list[str] = field(default_factory=list)  # allocas, which must open the function
    lines: list[str] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)


class Program:
    def __init__(self, target: Target, triple: str) -> None:
        self.target, self.architecture = target, triple.partition("-")[0]
        self._names = itertools.count()
        self._types: dict[str, str] = {}
        self._open: list[_Function] = []
        self._globals: dict[str, None] = {}  # an ordered set

    def text(self) -> str:
        # Without a minimum width, LLVM may split 512-bit vectors in two.
        attributes = 'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }'
        return "\n".join([*self._globals, attributes, "!0 = !{}"])

    def declare(self, text: str) -> None:
        self._globals[text] = None

    def label(self) -> str:
        return f"b{next(self._names)}"

    def emit(self, line: str) -> None:
        self._open[-1].lines.append(line)

    def define(self, type: str, expression: str) -> str:
        name = self._register(type)
        self._open[-1].lines.append(f"{name} = {expression}")
        return name

    def stack_slot(self, type: str) -> str:
        name = self._register("ptr")
        self._open[-1].slots.append(f"{name} = alloca {type}")
        return name

    @contextmanager
    def entry(self, name: str, parameters: int = 1) -> Iterator[list[str]]:
        """Trace `int64 name(ptr, ...)`; yields the arguments."""
        token = _tracing.set(self)
        try:
            self._open.append(_Function())
            arguments = [self._register("ptr") for _ in range(parameters)]
            yield arguments
            self._close(f"i64 @{name}({', '.join(f'ptr {x}' for x in arguments)})", "i64 0")
        finally:
            _tracing.reset(token)

    @contextmanager
    def subroutine(self, name: str) -> Iterator[None]:
        """Trace a function that is called here, with the outer values it uses as arguments."""
        function = _Function()
        self._open.append(function)
        yield
        used = dict.fromkeys(_REGISTER.findall("\n".join(function.lines)))
        arguments = [f"{self._types[v]} {v}" for v in used if v not in function.defined]
        signature = f"fastcc void @{name}.{self.label()}({', '.join(arguments)})"
        self._close(f"internal {signature}", "void")
        self.emit(f"call {signature}")

    def _register(self, type: str) -> str:
        name = f"%v{next(self._names)}"
        self._types[name] = type
        self._open[-1].defined.add(name)
        return name

    def _close(self, signature: str, result: str) -> None:
        function = self._open.pop()
        body = "\n".join([*function.slots, *function.lines])
        self.declare(f"define {signature} #0 {{\n{body}\nret {result}\n}}")


_tracing: ContextVar[Program] = ContextVar("tracing")
program = _tracing.get
