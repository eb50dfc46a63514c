"""A run's results as JSON data, and that data as a Markdown table."""

import math
from importlib.metadata import version
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

from tilewise import __version__
from tilewise.cli.bench.contenders import ours
from tilewise.cli.bench.results import READ, Limits, Machine, Result

Data = dict[str, Any]

FASTEST = "fastest peer"


def summarise(machine: Machine, results: list[Result], limits: Limits) -> Data:
    """Strict JSON data: what is unknown is None, never NaN or infinite."""
    rows = [_row(machine, result, limits) for result in results]
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for column, peer in row["peers"].items():
            ratios.setdefault(column, []).append(peer["speedup"])
    ratios[FASTEST] = [row["speedup"] for row in rows]
    known = {column: [ratio for ratio in values if ratio] for column, values in ratios.items()}
    packages = filter(find_spec, ("torch", "onnxruntime"))
    return {
        "machine": machine.description,
        "versions": {"tilewise": __version__} | {name: version(name) for name in packages},
        "limits": limits.rates,
        "results": rows,
        "geometric_mean": {c: geometric_mean(r) if r else None for c, r in known.items()},
    }


def _row(machine: Machine, result: Result, limits: Limits) -> Data:
    w, seconds = result.workload, result.ours.seconds
    target = _finite(machine.target(result, limits))
    columns = dict.fromkeys(t.column for t in result.times if t.column != ours.COLUMN)
    return {
        "name": w.name,
        "workload": w.settings(),
        "seconds": _finite(seconds),
        "error": result.ours.error,
        "flops": w.flops,
        "bytes": w.bytes_read,
        "share_of_limit": result.speedup(limits.seconds(w)) if limits.rates else None,
        "speedup": result.speedup(result.fastest_peer),
        "target_seconds": target,
        "target_met": None if target is None else seconds <= target,
        "peers": {
            best.column: {
                "seconds": _finite(best.seconds),
                "speedup": result.speedup(best.seconds),
                "form": best.form,
                "errors": {
                    t.form: t.error for t in result.times if t.column == best.column and t.error
                },
            }
            for best in map(result.best, columns)
        },
    }


def _finite(seconds: float) -> float | None:
    return seconds if seconds < math.inf else None


def markdown(data: Data, sweep: bool = False) -> str:
    """The table, then what is needed to read it. A sweep starts with its worst case."""
    rows, means = data["results"], dict(data["geometric_mean"])
    if sweep:
        rows = sorted(rows, key=lambda row: row["speedup"] or 0)
    if len(means) <= 2:  # with one peer or none, the fastest needs no column
        del means[FASTEST]
    table = [_cells(row, [*means], sweep) for row in rows]
    if means:
        footer = {f"vs {column}": _ratio(mean) for column, mean in means.items()}
        table.append(dict.fromkeys(table[0], "") | {"workload": "geometric mean"} | footer)
    return "\n".join([*_aligned(table), "", *(f"- {note}" for note in _notes(data))])


def progress(result: Result) -> str:
    """Each column's time, for the line that is shown when a workload is done."""
    columns = map(result.best, dict.fromkeys(time.column for time in result.times))
    return ", ".join(f"{best.column} {best.error or _duration(best.seconds)}" for best in columns)


def _cells(row: Data, columns: list[str], sweep: bool) -> dict[str, str]:
    settings, seconds = row["workload"], row["seconds"]
    cells = {"workload": row["name"], "dtype": settings["dtype"]}
    cells["time"] = _duration(seconds) if seconds else "failed"
    if not sweep:
        work, unit = (row["bytes"], "GB/s") if "cold" in settings else (row["flops"], "GFLOP/s")
        if work / (seconds or 1) > 1e13:
            work, unit = work / 1e3, f"T{unit[1:]}"
        rated = seconds and "tiny" not in settings
        cells["rate"] = f"{work / seconds / 1e9:,.0f} {unit}" if rated else ""
        cells["of limit"] = f"{row['share_of_limit']:.0%}" if rated else ""
    peers = row["peers"] | {FASTEST: row}
    cells |= {f"vs {column}": _ratio(peers.get(column, {}).get("speedup")) for column in columns}
    cells["target"] = {True: "met", False: "missed", None: ""}[row["target_met"]]
    if seconds and row["target_met"] is False:
        cells["target"] += f" by {seconds / row['target_seconds'] - 1:.0%}"
    if sweep:
        shown = (k if v is True else f"{k}={v}" for k, v in settings.items() if k != "dtype")
        cells["case"] = " ".join(shown)
    return cells


def _notes(data: Data) -> list[str]:
    rows = data["results"]
    versions = ", ".join(f"{name} {number}" for name, number in data["versions"].items())
    notes = [f"{data['machine']}; {versions}."]
    if limits := [
        f"{name} {rate / 1e9:,.0f} {'GB/s' if name == READ else 'GFLOP/s'}"
        for name, rate in sorted(data["limits"].items())
    ]:
        notes.append(f"Limits measured in this run: {', '.join(limits)}.")
    if verdicts := [row["target_met"] for row in rows if row["target_met"] is not None]:
        notes.append(f"Targets met: {sum(verdicts)} of {len(verdicts)}.")
        notes.append(
            "A ratio is the peer's time over tilewise's. Peers may do less: they read a "
            "contiguous, unquantised cache, and all but FlexAttention skip sinks and softcap."
        )
    for row in rows:
        errors = {ours.COLUMN: row["error"]}
        for column, peer in row["peers"].items():
            errors |= {f"{column} ({form})": error for form, error in peer["errors"].items()}
        where = f"{row['name']}, {row['workload']['dtype']}"
        notes += [f"{where}: {who} failed. {error}" for who, error in errors.items() if error]
    return notes


def _aligned(table: list[dict[str, str]]) -> list[str]:
    widths = {name: max(len(name), *(len(row[name]) for row in table)) for name in table[0]}
    left = {name: name in ("workload", "dtype", "target", "case") for name in widths}
    rule = {name: "-" * (n - 1) + ("-" if left[name] else ":") for name, n in widths.items()}

    def line(row: dict[str, str]) -> str:
        cells = (f"{row[name]:{'<' if left[name] else '>'}{n}}" for name, n in widths.items())
        return f"| {' | '.join(cells)} |"

    return [line({name: name for name in widths}), line(rule), *map(line, table)]


def _duration(seconds: float) -> str:
    """
    >>> _duration(0.01234), _duration(8e-6)
    ('12.34 ms', '8.0 µs')
    """
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def _ratio(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else ""
