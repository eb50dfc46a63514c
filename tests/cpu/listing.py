"""The assembly of traced code, for any target and system."""

import re
from dataclasses import dataclass, replace

from tilewise.cpu.kernels.task import trace_thread
from tilewise.cpu.simd import jit

_LABEL = re.compile(r'^"?([\w.$]+)"?:')
_LOCAL = re.compile(r"\.?L")
# How each architecture and code model names a function that it calls.
_REFERENCE = re.compile(
    r"(?:^(?:callq|jmp|bl|b) |^movabsq \$|:abs_g\d\w*:|^adrp \w+, (?::got:)?)([A-Za-z_.][\w.$]*)"
)
_BRANCH = re.compile(r"(?:j\w+|b|b\.\w+|[ct]bn?z) (?:.*, )?(\.?L\w+)$")


@dataclass(frozen=True)
class Listing:
    lines: list[str]  # labels and instructions, with single spaces

    @staticmethod
    def of(body, target, triple):
        text = re.sub(r"(?m)(# |//|;).*", "", jit.assembly(body, target, triple))
        lines = (" ".join(line.split()).rstrip(" #") for line in text.splitlines())
        return Listing([x for x in lines if _LABEL.match(x) or x[:1].isalpha()])

    @staticmethod
    def of_kernel(planned, target, triple):
        kernel, structure = planned.kernel, replace(planned.structure, target=target)
        return Listing.of(
            lambda argument: trace_thread(kernel, structure, argument), target, triple
        )

    def outside_symbols(self):
        """Those that the process would have to provide."""
        defined = {match[1] for line in self.lines if (match := _LABEL.match(line))}
        return {name for line in self.lines for name in _REFERENCE.findall(line)} - defined

    def inner_loops(self, function):
        """The instructions of each loop of one block, in the subroutines that `function` traced."""
        current, label, block = "", None, []
        for line in self.lines:
            if match := _LABEL.match(line):
                label, block = match[1], []
                current = current if _LOCAL.match(label) else label
                continue
            block.append(line)
            branch = _BRANCH.match(line)
            if branch and branch[1] == label and current.strip("_").startswith(function.strip("_")):
                yield list(block)
