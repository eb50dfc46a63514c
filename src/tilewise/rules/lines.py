"""Finds the line of the user's code to show in an error about a rule."""

import linecache
import os
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

# Each operation of a rule skips the stack frames of these. `innermost` skips all of tilewise.
LIBRARIES = ("tilewise.rules.", "numpy.", "torch.", "jax.")


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.number).strip()
        return f'  File "{self.file}", line {self.number}\n    {source}'.rstrip()


def innermost(stack: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """The first of these files and lines that is outside tilewise and the frameworks."""
    folders = tuple(
        sys.modules[name].__path__[0] + os.sep
        for name in (prefix.partition(".")[0] for prefix in LIBRARIES)
        if sys.modules.get(name)
    )
    return next((line for line in stack if not line[0].startswith(folders)), None)


def or_caller(line: tuple[str, int] | None) -> tuple[str, int] | None:
    """The line of the user's call, if `line` is in one of tilewise's wrappers around a rule."""
    here = sys._getframe()
    stack = [(frame.f_code.co_filename, number) for frame, number in traceback.walk_stack(here)]
    return line and innermost([line, *stack])


def defined(function: Any) -> tuple[str, int] | None:
    code = getattr(function, "__code__", None)
    return None if code is None else (code.co_filename, code.co_firstlineno)


def at(message: str, line: tuple[str, int] | None) -> str:
    return message if line is None else f"{message}\n{Line(*line)}"
