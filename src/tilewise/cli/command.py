"""Parses the command line, and runs the command that it names."""

from argparse import ArgumentParser
from collections.abc import Sequence

from tilewise import __version__
from tilewise.cli import bench, check, info

COMMANDS = {
    "check": (check, "compare this machine's kernels and their gradients with the formula"),
    "bench": (bench, "time tilewise beside torch and onnxruntime, if they are installed"),
    "info": (info, "print what a bug report needs"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. `argv` defaults to the process's arguments."""
    parser = ArgumentParser(prog="tilewise", description="Exact attention, a tile at a time.")
    parser.add_argument("--version", action="version", version=f"tilewise {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return int(COMMANDS[args.command][0].run(args))
    except KeyboardInterrupt:
        return 130
