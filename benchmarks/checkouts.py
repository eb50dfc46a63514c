"""Times the large workloads on another checkout of tilewise and on this one, in alternating turns.

    python benchmarks/checkouts.py OTHER [--only NAME ...] [--dtype D ...] [--seconds S]

Each checkout runs in a process of its own, and both use this checkout's workloads. A ratio is the
median, over the rounds, of this checkout's time over the other's, so below 1 is faster.
"""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from types import ModuleType

# tilewise is imported inside the functions, since a worker must first choose its checkout.
HERE = Path(__file__).resolve().parents[1]
FEWEST_ROUNDS = 3


def load(checkout):
    """Imports the library from `checkout`, and leads the benchmark's imports to this one."""
    sys.path.insert(0, str(checkout / "src"))
    import tilewise

    assert Path(tilewise.__file__).is_relative_to(checkout), tilewise.__file__
    for package in "tilewise.cli", "tilewise.cli.bench":  # their __init__ would load the commands
        sys.modules[package] = ModuleType(package)
        sys.modules[package].__path__ = [str(HERE.joinpath("src", *package.split(".")))]


def compare(w, workers, seconds):
    """Each round's median seconds in both checkouts. The one that goes first alternates."""
    from tilewise.cli.bench import timing
    from tilewise.cli.bench.contenders import ours
    from tilewise.cli.bench.wall_clock import clock

    contender, rounds = ours.contender(w), []
    for started in [worker.submit(timing.start, contender, clock) for worker in workers]:
        started.result()
    deadline = time.perf_counter() + seconds
    while len(rounds) < FEWEST_ROUNDS or time.perf_counter() < deadline:
        order = -1 if len(rounds) % 2 else 1
        turns = [worker.submit(timing.take_turn, contender).result() for worker in workers[::order]]
        rounds.append([median(turn) for turn in turns[::order]])
    for worker in workers:
        worker.submit(timing.finish)
    return rounds


def main():
    from comparison import Table

    from tilewise.cli.bench import suites
    from tilewise.cli.bench.report import duration
    from tilewise.cli.bench.workload import ITEM_BYTES

    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--only", nargs="+", default=["*"], help="patterns such as 'train-*'")
    parser.add_argument("--dtype", nargs="+", choices=ITEM_BYTES, default=["float32"])
    parser.add_argument("--seconds", type=float, default=2, help="of turns, for each workload")
    parser.add_argument("--save", metavar="FILE", help="write the rows here, as JSON")
    args = parser.parse_args()
    if not (args.other / "src" / "tilewise").is_dir():
        parser.error(f"{args.other} has no src/tilewise")
    workloads = [
        replace(w, dtype=dtype, via="torch")
        for dtype in args.dtype
        for w in suites.FIXED
        if not w.tiny and any(fnmatchcase(w.name, pattern) for pattern in args.only)
    ]
    if not workloads:
        parser.error("--only matches no large workload")

    def worker(checkout):
        return ProcessPoolExecutor(1, get_context("spawn"), load, (checkout.resolve(),))

    with worker(args.other) as other, worker(HERE) as this, Table(args.save) as table:
        for w in workloads:
            rounds = compare(w, [other, this], args.seconds)
            before, after = (duration(median(times)) for times in zip(*rounds, strict=True))
            change = median(new / old for old, new in rounds)
            row = {"workload": w.name, "dtype": w.dtype, "other": before, "this": after}
            table.add(row | {"ratio": f"{change:.3f}", "rounds": str(len(rounds))})


if __name__ == "__main__":
    main()
