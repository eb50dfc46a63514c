"""`tilewise check`: compares this machine's kernels with the formula."""

from tilewise.cli.check.command import add_arguments, run

__all__ = ["add_arguments", "run"]
