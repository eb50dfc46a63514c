"""What the scripts here share: timing functions in turns, and a table that is saved row by row."""

import argparse
import json
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median

import tilewise
from tilewise.cli.bench import cpu
from tilewise.cli.bench.report import aligned, duration, ratio
from tilewise.cli.bench.wall_clock import seconds_of


def medians(*functions, rounds):
    """Each function's median seconds. They take turns, after one round that only warms them."""
    laps = [[seconds_of(function) for function in functions] for _ in range(rounds + 1)]
    return [median(column) for column in zip(*laps[1:], strict=True)]


def compared(what, seconds, baseline, baseline_seconds):
    """A row that sets one time beside another."""
    return {
        "what": what,
        "cost": duration(seconds),
        "compared with": baseline,
        "its cost": duration(baseline_seconds),
        "ratio": ratio(seconds / baseline_seconds),
    }


def memory(field):
    """This process's resident bytes on Linux: "VmRSS" for the present, "VmHWM" for the peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


class Table:
    """Rows of text. Each is shown and saved when it is added, and the whole table at the end."""

    def __init__(self, path, versions=""):
        self.path, self.rows = path, []
        machine = cpu.machine(tilewise.get_num_threads()).description
        self.run = f"{machine}; torch {version('torch')}{versions}."

    def __enter__(self):
        return self

    def add(self, row):
        print(*row.values(), sep=" | ", file=sys.stderr, flush=True)
        self.rows.append(row)
        if self.path:
            Path(self.path).write_text(json.dumps({"run": self.run, "rows": self.rows}, indent=1))

    def __exit__(self, *_):
        if self.rows:
            print(f"{aligned(self.rows)}\n\n{self.run}")


def run_parts(description, *parts):
    """The `main` of a script whose parts are functions that yield rows."""
    named = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=named, default=named)
    parser.add_argument("--save", metavar="FILE", help="write the rows here, as JSON")
    args = parser.parse_args()
    with Table(args.save) as table:
        for name in args.only:
            for row in named[name]():
                table.add(row)
