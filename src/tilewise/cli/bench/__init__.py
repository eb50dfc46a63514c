"""`tilewise bench`: times tilewise beside each installed peer."""

from tilewise.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
