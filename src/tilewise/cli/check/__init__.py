"""`tilewise check`: this machine's kernels and the tiled reference, against the dense oracle."""

from tilewise.cli.check.command import add_arguments, run

__all__ = ["add_arguments", "run"]
