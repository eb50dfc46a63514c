"""A bar chart of the speed-up over the fastest peer, with a panel for each dtype."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from tilewise.cli.bench.report import Data

FASTER, SLOWER = "#2f6fb3", "#c4552d"
# Text stays text, which keeps an SVG small, and the same results give the same file.
SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "tilewise"}


def save(data: Data, path: Path) -> None:
    """Writes the format that the suffix names. Without peers, bars show the share of the limit."""
    compared = any(row["speedup"] for row in data["results"])
    key, draw = ("speedup", _speedups) if compared else ("share_of_limit", _shares)
    names = list(dict.fromkeys(row["name"] for row in data["results"]))
    dtypes = list(dict.fromkeys(row["workload"]["dtype"] for row in data["results"]))
    figure = Figure((5.5 + 3 * len(dtypes), 1.1 + 0.27 * len(names)), layout="constrained")
    panels = figure.subplots(1, len(dtypes), sharex=True, sharey=True, squeeze=False)[0]
    for dtype, panel in zip(dtypes, panels, strict=True):
        rows = [row for row in data["results"] if row["workload"]["dtype"] == dtype and row[key]]
        draw(panel, [names.index(row["name"]) for row in rows], [row[key] for row in rows])
        panel.axvline(1, color="0.25", linewidth=0.8)
        panel.set(xlabel=f"{dtype}; {data['machine']}" if len(dtypes) == 1 else dtype)
        panel.set_yticks(range(len(names)), names)
        panel.set_ylim(len(names) - 0.4, -0.6)
        panel.tick_params(left=False)
        panel.spines[["top", "right", "left"]].set_visible(False)
    what = "speed beside the fastest alternative" if compared else "share of the machine's limit"
    figure.suptitle(f"tilewise's {what}" + f"\n{data['machine']}" * (len(dtypes) > 1))
    with matplotlib.rc_context(SVG_SETTINGS):  # type: ignore[arg-type,unused-ignore]
        figure.savefig(path, dpi=150, metadata={"Date": None} if path.suffix == ".svg" else None)


def _speedups(panel: Axes, places: list[int], values: list[float]) -> None:
    """Bars start at 1 on a logarithmic axis, so twice as slow looks as large as twice as fast."""
    colours = [FASTER if value >= 1 else SLOWER for value in values]
    bars = panel.barh(places, [value - 1 for value in values], 0.7, 1, color=colours or None)
    panel.bar_label(bars, [f"{value:.1f}x" for value in values], padding=3)
    panel.set_xscale("log", base=2)
    panel.xaxis.set(major_locator=LogLocator(2), minor_locator=NullLocator())
    panel.xaxis.set_major_formatter("{x:g}x")
    panel.use_sticky_edges = False
    panel.margins(x=0.15)


def _shares(panel: Axes, places: list[int], values: list[float]) -> None:
    panel.bar_label(panel.barh(places, values, 0.7, color=FASTER), fmt="{:.0%}", padding=3)
    panel.xaxis.set_major_formatter("{x:.0%}")
