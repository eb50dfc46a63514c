"""The user's line that an error in a rule names."""

import linecache
import os
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

LIBRARIES = ("tilewise.rules.", "numpy.", "torch.", "jax.")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f'  File "{self.file}", line {self.number}\n    {source}'.rstrip()


def innermost(stack: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """The first of these files and lines that is outside the tracer and the frameworks."""
    folders = tuple(
        sys.modules[name].__path__[0] + os.sep
        for name in (prefix.rstrip(".") for prefix in LIBRARIES)
        if name in sys.modules
    )
    return next((line for line in stack if not line[0].startswith(folders)), None)


def defined(function: Any) -> tuple[str, int] | None:
    code = getattr(function, "__code__", None)
    return None if code is None else (code.co_filename, code.co_firstlineno)


def at(message: str, line: tuple[str, int] | None) -> str:
    return message if line is None else f"{message}\n{Line(*line)}"
