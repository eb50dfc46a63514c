"""The options of `tilewise check`, and its tables."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from importlib import import_module
from importlib.util import find_spec
from itertools import groupby
from typing import Any

from tabulate import tabulate
from tqdm import tqdm

from tilewise.cli.check import tiled, variants
from tilewise.cli.check.variants import TOLERANCES, Record


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's options."""
    add = parser.add_argument
    add("--seed", type=int, default=0, metavar="N", help="of the inputs (default: 0)")
    add("--dtype", nargs="+", choices=TOLERANCES, help="default: all that the device has")
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--json", action="store_true", help="print the seed, shapes and errors as JSON")


def run(args: Namespace) -> int:
    """The exit status is 1 on a mismatch, and 2 for bad options."""
    if message := _bad_option(args):
        print(f"tilewise check: {message}", file=sys.stderr)
        return 2
    dtypes = args.dtype or [x for x in TOLERANCES if x != "float64" or args.device == "cpu"]
    checks = {"kernels": (variants.check, list(variants.VARIANTS))}
    if find_spec("torch"):
        gradients = import_module(f"{__package__}.gradients")
        checks["gradients"] = gradients.check, gradients.NAMES
    jobs = [(part, name) for part, (_, names) in checks.items() for name in names]
    parts: dict[str, list[Record]] = {"kernels": [], "gradients": []}
    for part, name in tqdm(jobs, "Compiling and checking", leave=False, disable=None):
        parts[part] += [checks[part][0](name, dtype, args.device, args.seed) for dtype in dtypes]
    parts["tiled"] = list(tiled.check(args.seed))

    records = [record for part in parts.values() for record in part]
    failed = sum(not record["ok"] for record in records)
    if args.json:
        report = {"seed": args.seed, "device": args.device, "ok": not failed}
        print(json.dumps(_strict(report | parts), indent=1))
    else:
        print(*_tables(parts), sep="\n\n")
        print(f"\nThe inputs were drawn with seed {args.seed}.")
        print(f"{failed} of {len(records)} checks FAILED." if failed else "All checks passed.")
    return int(failed > 0)


def _tables(parts: dict[str, list[Record]]) -> Iterator[str]:
    yield _by_dtype("largest error of out and lse", parts["kernels"])
    if parts["gradients"]:
        yield _by_dtype("relative error of the gradients", parts["gradients"])
    else:
        yield "The gradients were not checked, because that needs torch."
    yield _table(
        {"error of the tiled reference": "{}, {} x {}".format(record["case"], *record["blocks"])}
        | {order: _error(record | {"error": error}) for order, error in record["errors"].items()}
        | {name: "{:.2g}..{:.2g}".format(*record[name]) for name in ("row_max", "row_sum")}
        for record in parts["tiled"]
    )


def _by_dtype(title: str, records: list[Record]) -> str:
    return _table(
        {title: variant} | {record["dtype"]: _error(record) for record in row}
        for variant, row in groupby(records, lambda record: record["variant"])
    )


def _table(rows: Iterable[dict[str, str]]) -> str:
    return str(tabulate(rows, "keys", disable_numparse=True))


def _bad_option(args: Namespace) -> str | None:
    if args.seed < 0:
        return f"--seed must be 0 or more, got {args.seed}"
    if args.device == "cuda":
        if "float64" in (args.dtype or ()):
            return "--device cuda has no float64"
        if not (find_spec("torch") and import_module("torch").cuda.is_available()):
            return "--device cuda needs torch and a GPU that it can find"
    return None


def _error(record: Record) -> str:
    return f"{'' if record['ok'] else 'FAILED '}{record['error']:.1e}"


def _strict(x: Any) -> Any:
    """JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf"."""
    if isinstance(x, dict):
        return {key: _strict(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_strict(value) for value in x]
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x
