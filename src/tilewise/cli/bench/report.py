"""A run's results as JSON data, and that data as Markdown tables."""

import math
from collections.abc import Iterable
from importlib.metadata import version
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

from tabulate import tabulate

from tilewise import __version__
from tilewise.cli.bench.contenders import ours
from tilewise.cli.bench.results import READ, Limits, Machine, Result

Data = dict[str, Any]

FASTEST = "fastest peer"
TITLES = {
    "fixed": "fixed lengths",
    "changing": "new lengths on every call",
    "rules": "rules",
    "derivatives": "other derivatives",
    "selected": "selected keys",
}
TEXT_COLUMNS = ("dtype", "case", "compared with")  # aligned to the left, like the first column


def summarise(machine: Machine, results: list[Result], limits: Limits) -> Data:
    """Strict JSON data: what is unknown is None, never NaN or infinite."""
    rows = [_row(result, limits) for result in results]
    packages = filter(find_spec, ("torch", "onnxruntime"))
    return {
        "machine": machine.description,
        "versions": {"tilewise": __version__} | {name: version(name) for name in packages},
        "limits": limits.rates,
        "results": rows,
        "geometric_means": [
            {"suite": suite, "dtype": dtype, "rows": len(group), "speedup": mean_speedup(group)}
            for (suite, dtype), group in groups(rows).items()
        ],
    }


def _row(result: Result, limits: Limits) -> Data:
    w = result.workload
    rated = limits.rates and not (w.tiny or w.schedule)
    return {
        "name": w.name,
        "suite": w.suite,
        "workload": w.settings(),
        "seconds": _finite(result.ours.seconds),
        "samples": len(result.ours.samples),
        "error": result.ours.error,
        "flops": w.flops,
        "bytes": w.bytes_read,
        "share_of_limit": result.speedup(limits.seconds(w)) if rated else None,
        "speedup": result.speedup(result.fastest_peer),
        "peers": {column: _peer(result, column) for column in result.columns[1:]},
    }


def _peer(result: Result, column: str) -> Data:
    best = result.best(column)
    return {
        "seconds": _finite(best.seconds),
        "samples": len(best.samples),
        "speedup": result.speedup(best.seconds),
        "form": best.form,
        "errors": {t.form: t.error for t in result.timings if t.column == column and t.error},
    }


def _finite(seconds: float) -> float | None:
    return seconds if seconds < math.inf else None


def groups(rows: list[Data]) -> dict[tuple[str, str], list[Data]]:
    """The rows by suite and dtype. No mean is taken over more than one such group."""
    found: dict[tuple[str, str], list[Data]] = {}
    for row in rows:
        found.setdefault((row["suite"], row["workload"]["dtype"]), []).append(row)
    return found


def mean_speedup(rows: Iterable[Data]) -> float | None:
    """The geometric mean of the speed-ups that are known."""
    known = [row["speedup"] for row in rows if row.get("speedup")]
    return geometric_mean(known) if known else None


def markdown(data: Data) -> str:
    """A table for each suite and dtype, then what is needed to read them."""
    tables = [
        f"{dtype}, {TITLES[suite]}\n\n{table(rows)}"
        for (suite, dtype), rows in groups(data["results"]).items()
    ]
    return "\n\n".join([*tables, _notes(data)])


def sweep_markdown(data: Data) -> str:
    """One table, which starts with the worst case."""
    cases = []
    for row in sorted(data["results"], key=lambda row: row["speedup"] or 0):
        settings = dict(row["workload"])
        cells = {"workload": row["name"], "dtype": settings.pop("dtype"), "time": _time(row)}
        case = " ".join(k if v is True else f"{k}={v}" for k, v in settings.items())
        cases.append(cells | {"vs SDPA": ratio(row["speedup"]), "case": case})
    return f"{aligned(cases)}\n\n{_notes(data)}"


def table(rows: list[Data]) -> str:
    """The rows of one suite and dtype, and their geometric means."""
    columns = list(dict.fromkeys(column for row in rows for column in row["peers"]))
    peers = {column: [row["peers"].get(column, {}) for row in rows] for column in columns}
    if len(peers) > 1:
        peers[FASTEST] = rows
    lines = [{"workload": row["name"], "time": _time(row)} | _rates(row) for row in rows]
    lines.append({"workload": "geometric mean"})
    for column, cells in peers.items():
        speedups = [*(cell.get("speedup") for cell in cells), mean_speedup(cells)]
        for line, speedup in zip(lines, speedups, strict=True):
            line[f"vs {column}"] = ratio(speedup)
    return aligned(lines if peers and len(rows) > 1 else lines[:-1])


def _time(row: Data) -> str:
    return duration(row["seconds"]) if row["seconds"] else "failed"


def _rates(row: Data) -> dict[str, str]:
    if not row["share_of_limit"]:
        return {"rate": "", "of limit": ""}
    work, unit = (row["bytes"], "B/s") if "cold" in row["workload"] else (row["flops"], "FLOP/s")
    rate = work / row["seconds"]
    shown = f"{rate / 1e12:,.0f} T{unit}" if rate > 1e13 else f"{rate / 1e9:,.0f} G{unit}"
    return {"rate": shown, "of limit": f"{row['share_of_limit']:.0%}"}


def describe_run(data: Data) -> str:
    """The machine, the versions and the measured limits, as sentences."""
    versions = ", ".join(f"{name} {number}" for name, number in data["versions"].items())
    limits = ", ".join(
        f"{rate / 1e9:,.0f} {'GB/s' if name == READ else f'GFLOP/s in {name}'}"
        for name, rate in sorted(data["limits"].items())
    )
    return f"{data['machine']}; {versions}." + (f" Measured limits: {limits}." if limits else "")


def _notes(data: Data) -> str:
    notes = [describe_run(data)]
    notes += [
        f"{mean['dtype']}, {TITLES[mean['suite']]}: {ratio(mean['speedup'])} the {FASTEST} "
        f"(the geometric mean of {mean['rows']})."
        for mean in data["geometric_means"]
        if mean["speedup"]
    ]
    if any(row["peers"] for row in data["results"]):
        notes.append(
            "Times are medians. A ratio is the time of the peer's fastest form over tilewise's. "
            "Peers may do less: they skip sinks and softcap, and read a plain contiguous cache."
        )
    for row in data["results"]:
        errors = {ours.COLUMN: row["error"]}
        for column, peer in row["peers"].items():
            errors |= {f"{column} ({form})": error for form, error in peer["errors"].items()}
        where = f"{row['name']}, {row['workload']['dtype']}"
        notes += [f"{where}: {who} failed. {error}" for who, error in errors.items() if error]
    return "\n".join(f"- {note}" for note in notes)


def progress(result: Result) -> str:
    """Each column's time, for the line that is shown when a workload is done."""
    columns = map(result.best, result.columns)
    return ", ".join(f"{best.column} {best.error or duration(best.seconds)}" for best in columns)


def aligned(lines: list[dict[str, str]]) -> str:
    """A Markdown table of the lines' columns, without those that are empty throughout."""
    names = dict.fromkeys(name for line in lines for name in line)
    columns = {name: [line.get(name, "") for line in lines] for name in names}
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    sides = ["left", *("left" if name in TEXT_COLUMNS else "right" for name in list(columns)[1:])]
    return str(tabulate(columns, "keys", "pipe", disable_numparse=True, colalign=sides))


def duration(seconds: float) -> str:
    """A time in the unit that suits it.

    >>> duration(0.01234), duration(8e-6)
    ('12.34 ms', '8.0 µs')
    """
    return f"{seconds * 1e6:.1f} µs" if abs(seconds) < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def ratio(value: float | None) -> str:
    return f"{value:.2f}x" if value else ""
