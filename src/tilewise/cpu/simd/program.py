"""The LLVM module that a trace writes, held as text."""

import hashlib
import itertools
import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tilewise.cpu.simd.targets import Target

# Read-only zeros. Code may compare their address, so all of a kernel must use the same ones.
ZEROS, ZERO_BYTES = "tilewise.zeros", 8192

_REGISTER = re.compile(r"%v\d+")
_LOCAL = re.compile(r"[%\n][vb](\d+)")  # a register, or a label where it is used or set


@dataclass
class _Function:
    slots: list[str] = field(default_factory=list)  # allocas, which must open the function
    lines: list[str] = field(default_factory=list)
    defined: set[str] = field(default_factory=set)


class Program:
    """A kernel and its subroutines. Subroutines of one name have the same code in every program."""

    def __init__(self, target: Target, triple: str) -> None:
        self.target, self.architecture = target, triple.partition("-")[0]
        self._names = itertools.count()
        self._types: dict[str, str] = {}
        self._open: list[_Function] = []
        self._globals: dict[str, None] = {}  # an ordered set
        self.subroutines: dict[str, tuple[str, str]] = {}  # (header, body) by name

    def text(self, compiled: Container[str] = ()) -> str:
        """The names in `compiled` are in the process already, and get no new code or data."""
        linkage = "available_externally dso_local" if ZEROS in compiled else "internal"
        zeros = f"@{ZEROS} = {linkage} constant [{ZERO_BYTES} x i8] zeroinitializer, align 64"
        subroutines = [
            f"declare {header}" if name in compiled else f"define {header} {body}"
            for name, (header, body) in self.subroutines.items()
        ]
        # Without a minimum width, LLVM may split 512-bit vectors in two.
        attributes = 'attributes #0 = { noinline nounwind "min-legal-vector-width"="512" }'
        return "\n".join([zeros, *subroutines, *self._globals, attributes, "!0 = !{}"])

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
            signature = f"i64 @{name}({', '.join(f'ptr {x}' for x in arguments)})"
            self.declare(f"define {signature} #0 {self._close('i64 0')}")
        finally:
            _tracing.reset(token)

    @contextmanager
    def subroutine(self, name: str) -> Iterator[None]:
        """Trace a function that is called here, with the outer values it uses as arguments."""
        function = _Function()
        self._open.append(function)
        yield
        body = self._close("void")
        used = dict.fromkeys(_REGISTER.findall(body))
        arguments = ", ".join(f"{self._types[v]} {v}" for v in used if v not in function.defined)
        digest = _digest(f"{self.target.features} {arguments} {body}")
        # Each call site in a kernel has its own copy, whose branches are predicted on their own.
        names = (f"{name}.{digest}.{copy}" for copy in itertools.count())
        name = next(x for x in names if x not in self.subroutines)
        signature = f"fastcc void @{name}({arguments})"
        self.subroutines[name] = f"dso_local {signature} #0", body
        self.emit(f"call {signature}")

    def _register(self, type: str) -> str:
        name = f"%v{next(self._names)}"
        self._types[name] = type
        self._open[-1].defined.add(name)
        return name

    def _close(self, result: str) -> str:
        """The body of the innermost open function."""
        function = self._open.pop()
        return "\n".join(["{", *function.slots, *function.lines, f"ret {result}", "}"])


def _digest(text: str) -> str:
    """A hash that ignores how the registers and labels are numbered."""
    parts = _LOCAL.split(text)
    ranks = {number: str(rank) for rank, number in enumerate(dict.fromkeys(parts[1::2]))}
    parts[1::2] = [ranks[number] for number in parts[1::2]]
    return hashlib.sha256("%".join(parts).encode()).hexdigest()[:32]


_tracing: ContextVar[Program] = ContextVar("tracing")
program = _tracing.get
