"""The options of `tilewise bench`, and its loop over the workloads."""

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase
from importlib import import_module
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

from tqdm import tqdm

import tilewise
from tilewise.cli.bench import cpu, report, suites, sweep, timing
from tilewise.cli.bench.contenders import ours
from tilewise.cli.bench.results import Limits, Machine, Result
from tilewise.cli.bench.workload import ITEM_BYTES, Workload

PEERS = ("SDPA", "onnxruntime", "FlexAttention", "cuDNN", "flash", "efficient")  # the last on CUDA
BUDGET, QUICK_BUDGET = 2.0, 0.3  # seconds of timed calls for a workload


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer workloads, peers and rounds: about a minute")
    add("--only", nargs="+", metavar="NAME", help="workloads to run; patterns such as 'train-*'")
    add("--dtype", nargs="+", choices=ITEM_BYTES, help="default: all but float64; bfloat16 on CUDA")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--arrays", choices=("numpy", "torch", "jax"), help="default: torch if it is installed")
    add("--threads", type=_positive, metavar="N", help="for tilewise and every peer")
    add("--seconds", type=_seconds, metavar="S", help=f"for each workload (default: {BUDGET})")
    add("--peers", nargs="+", choices=PEERS, help="default: all that are installed")
    add("--no-peers", action="store_true", help="time tilewise alone")
    add("--sweep", action="store_true", help="random cases beside torch's SDPA, the worst first")
    add("--seed", type=int, default=0, metavar="N", help="of the sweep (default: 0)")
    add("--cases", type=_positive, default=200, metavar="N", help="in the sweep (default: 200)")
    add("--json", action="store_true", help="print JSON, not a Markdown table")
    add("--save", type=_file, metavar="FILE", help="also write the JSON here, after each workload")
    add("--chart", type=_file, metavar="FILE", help="draw a chart: .png, .svg or .pdf")


def run(args: Namespace) -> int:
    """The exit status is 1 if tilewise failed or gave a wrong answer, and 2 for bad options."""
    threads = args.threads or tilewise.get_num_threads()
    try:
        _check_options(args)
        workloads = _workloads(args, threads)
    except ValueError as error:
        print(f"tilewise bench: {error}", file=sys.stderr)
        return 2
    if args.device == "cuda":
        machine = import_module(f"{__package__}.cuda").machine()
    else:
        machine = (cpu.sweep_machine if args.sweep else cpu.machine)(threads)
    data = _measure(machine, workloads, args)
    markdown = report.sweep_markdown if args.sweep else report.markdown
    print(_json(data) if args.json else markdown(data))
    if args.sweep and not args.json:
        options = f"--seed {args.seed} --cases {args.cases} --threads {threads}"
        print(f"- To repeat a case: `tilewise bench --sweep {options} --only case-N`.")
    if args.chart:
        import_module(f"{__package__}.chart").save(data, args.chart)
    return int(any(row["error"] for row in data["results"]))


def _measure(machine: Machine, workloads: list[Workload], args: Namespace) -> report.Data:
    results, limits = [], Limits()
    default = QUICK_BUDGET if args.quick or args.sweep else BUDGET
    budget = default if args.seconds is None else args.seconds
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        for w in (bar := tqdm(workloads, leave=False, disable=None)):
            bar.set_description(f"{w.name} {w.dtype}")
            tilewise.set_num_threads(w.threads)
            if find_spec("torch"):
                import_module("torch").set_num_threads(w.threads)
            limits.update(machine.measure_limits(w.dtype))
            peers = [peer for peer in machine.peers(w) if _wanted(peer.column, args)]
            contenders = [ours.contender(w, args.device), *peers]
            results.append(Result(w, timing.measure(contenders, machine.clock, budget, process)))
            bar.write(f"{w.name} {w.dtype}: {report.progress(results[-1])}", sys.stderr)
            if args.save:
                args.save.write_text(_json(report.summarise(machine, results, limits)))
    return report.summarise(machine, results, limits)


def _wanted(column: str, args: Namespace) -> bool:
    if args.no_peers:
        return False
    if args.peers:
        return column in args.peers
    return not (
        args.quick and args.device == "cpu" and column == "FlexAttention"
    )  # slow to compile


def _workloads(args: Namespace, threads: int) -> list[Workload]:
    if args.sweep:
        missing = [package for package in ("jax", "transformers") if not find_spec(package)]
        drawn = (sweep.draw(args.seed, n, threads, missing) for n in range(args.cases))
        offered = [w for w in drawn if w.dtype in (args.dtype or ITEM_BYTES)]
    else:
        suite, dtypes = suites.CPU, ["float32", "bfloat16"] + ["float16"] * (not args.quick)
        if args.device == "cuda":
            suite, dtypes = suites.CUDA, ["bfloat16"]
        via = args.arrays or ("torch" if find_spec("torch") else "numpy")
        offered = [
            replace(w, dtype=dtype, via=via, threads=threads)
            for dtype in args.dtype or dtypes
            for w in suite
            if not ((w.train or w.derivative) and via == "numpy")
            and not (w.schedule and via == "jax")
            # FlexAttention compiles anew for each rule and dtype, which takes minutes in all.
            if args.dtype or dtype == dtypes[0] or not w.rule
        ]
    names = list(dict.fromkeys(w.name for w in offered))
    for pattern in args.only or ["*"]:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"--only {pattern!r} matches none of: {', '.join(names)}")
    patterns = args.only or (suites.QUICK if args.quick and not args.sweep else ["*"])
    return [w for w in offered if any(fnmatchcase(w.name, pattern) for pattern in patterns)]


def _check_options(args: Namespace) -> None:
    """Refuses now what would otherwise fail after minutes of timing."""
    cuda = args.device == "cuda"
    needs = {"torch": args.sweep or cuda, "matplotlib": args.chart, args.arrays or "numpy": True}
    for package, needed in needs.items():
        if needed and not find_spec(package):
            raise ValueError(f"these options need {package}: pip install {package}")
    if args.chart and args.chart.suffix not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart must end in .png, .svg or .pdf, got {args.chart.name!r}")
    if args.sweep and (cuda or args.arrays):
        raise ValueError("--sweep draws its own arrays, on the CPU: drop --arrays and --device")
    if cuda and args.arrays in ("numpy", "jax"):
        raise ValueError(f"--device cuda takes torch tensors, not --arrays {args.arrays}")
    if cuda and not import_module("torch").cuda.is_available():
        raise ValueError("--device cuda: torch finds no GPU")


def _json(data: report.Data) -> str:
    return json.dumps(data, indent=1, allow_nan=False)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected an integer of at least 1, got {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal():
        raise ArgumentTypeError(f"expected a number of seconds, got {text!r}")
    return float(text)


def _file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise ArgumentTypeError(f"expected a file in a folder that exists, got {text!r}")
    return Path(text)
