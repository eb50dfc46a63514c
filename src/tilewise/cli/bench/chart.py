"""A bar chart of the speed-up over the fastest peer, with a panel for each dtype."""

from pathlib import Path

from matplotlib.figure import Figure

from tilewise.cli.bench.report import Data

COLOURS = {"fixed": "#2f6fb3", "changing": "#3d9970", "rules": "#b3682f"}


def save(data: Data, path: Path) -> None:
    """Writes the format that the suffix names. Without peers, bars show the share of the limit."""
    compared = any(row["speedup"] for row in data["results"])
    key, label = ("speedup", "{:.1f}x") if compared else ("share_of_limit", "{:.0%}")
    names = list(dict.fromkeys(row["name"] for row in data["results"]))
    dtypes = list(dict.fromkeys(row["workload"]["dtype"] for row in data["results"]))
    figure = Figure((3 + 2.6 * len(dtypes), 1.2 + 0.22 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharey=True, squeeze=False)[0]
    for dtype, panel in zip(dtypes, panels, strict=True):
        rows = [row for row in data["results"] if row["workload"]["dtype"] == dtype and row[key]]
        places, values = [names.index(row["name"]) for row in rows], [row[key] for row in rows]
        bars = panel.barh(places, values, color=[COLOURS[row["suite"]] for row in rows] or None)
        panel.bar_label(bars, fmt=label, padding=3, size=8)
        panel.axvline(1, color="0.25", linewidth=0.8, linestyle="--")
        panel.set(title=dtype, xmargin=0.18, ylim=(len(names) - 0.4, -0.6))
        panel.set_yticks(range(len(names)), names)
        panel.spines[["top", "right"]].set_visible(False)
    what = "speed relative to the fastest peer" if compared else "share of the machine's limit"
    figure.suptitle(f"tilewise: {what}")
    figure.supxlabel(data["machine"], size=9)
    figure.savefig(path, dpi=150)
