"""The options of `tilewise check`, and its table."""

import json
import math
import sys
from argparse import ArgumentParser, Namespace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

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
    show = (lambda *_: None) if args.json else _print_row

    show("variant", *dtypes)
    kernels = []
    for variant in variants.VARIANTS:
        row = [variants.check(variant, dtype, args.device, args.seed) for dtype in dtypes]
        show(variant, *map(_error, row))
        kernels += row

    show("")
    show("tiled reference", "in order", "reversed", "row_max", "row_sum")
    references = list(tiled.check(args.seed))
    for record in references:
        errors = (_error(record | {"error": error}) for error in record["errors"].values())
        ranges = ("{:.2g}..{:.2g}".format(*record[name]) for name in ("row_max", "row_sum"))
        show("{}, {} x {}".format(record["case"], *record["blocks"]), *errors, *ranges)

    records = kernels + references
    failed = sum(not record["ok"] for record in records)
    if args.json:
        report = {"seed": args.seed, "device": args.device, "ok": not failed}
        print(json.dumps(_strict(report | {"kernels": kernels, "tiled": references}), indent=1))
    else:
        print(f"\nEach figure is the largest absolute error of out and lse, with seed {args.seed}.")
        print(f"{failed} of {len(records)} checks FAILED." if failed else "All checks passed.")
    return int(failed > 0)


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


def _print_row(name: str, *cells: str) -> None:
    print(f"{name:<32}{''.join(f'{cell:>17}' for cell in cells)}".rstrip(), flush=True)


def _strict(x: Any) -> Any:
    """JSON has no NaN or infinity, so those become the strings "nan", "inf" and "-inf"."""
    if isinstance(x, dict):
        return {key: _strict(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return [_strict(value) for value in x]
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x
