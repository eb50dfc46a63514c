"""The `tilewise` command."""

from tilewise.cli.command import main

__all__ = ["main"]
