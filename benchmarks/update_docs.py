"""Writes saved results into the tables of the README and docs/performance.md, and draws the chart.

    python benchmarks/update_docs.py FOLDER

FOLDER holds one machine's files from `--save`: `bench*.json` and `sweep.json` of `tilewise bench`,
and `SCRIPT*.json` of the other scripts. If a row was measured twice, the file that comes later in
the alphabet counts. A table that has no file stays as it is, and so do the means, the fixed
workloads and the README's column of every other instruction set.
"""

import argparse
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from statistics import geometric_mean

from tilewise.cli.bench import chart, report

DOCS = Path(__file__).resolve().parents[1] / "docs"
SCRIPTS = ("call_costs", "rule_costs", "weight_costs", "list_costs", "layouts", "models")
INSTRUCTION_SETS = {"avx2": "AVX2", "avx512_bf16": "AVX-512"}  # as the README heads its columns

# The jobs in the README's table, each with the patterns of the workloads that stand for it.
JOBS = {
    "Masks and biases that you write as Python functions": ["rule-*"],
    "Forward-mode and second derivatives": ["jvp", "gradient-penalty"],
    "Attending to a list of keys for each query": ["selected-*", "train-selected-*"],
    "Decoding a batch, or one long sequence": [
        *("decode", "decode-long", "decode-paged*", "decode-draft"),
        *("changing-kvcache-32", "changing-kvcache-256"),
    ],
    "Training with dropout, a learned bias, a window or packed batches": [
        *("train-dropout", "train-bias", "train-window", "train-packed"),
    ],
    "Inference with a window, padding or packed batches": [
        *("window", "padded", "packed", "documents", "changing-padded", "changing-packed"),
    ],
    "Plain or causal attention, in inference or training": [
        *("encoder", "vision", "prefill", "prefix", "train-encoder", "train-prefill"),
    ],
    "Decoding one short sequence": [
        *("decode-tiny", "changing-decode-*", "changing-append-*", "changing-kvcache-1"),
    ],
}
# The workloads in the README's chart, with their names there.
CHARTED = {
    "rule-neighbourhood-2d": "Neighbourhoods in an image (mask_mod)",
    "rule-t5": "T5's position bias (score_mod)",
    "train-dropout": "Training with dropout",
    "train-bias": "Training with a learned bias",
    "train-packed": "Training on packed sequences",
    "train-prefill": "Causal training on 4k tokens",
    "decode-paged": "Decoding 32 sequences from a paged cache",
    "decode-long": "Decoding one sequence of 128k tokens",
    "decode-tiny": "Decoding one sequence of 256 tokens",
    "window": "A sliding window",
    "prefill": "Reading a prompt of 4k tokens",
    "encoder": "An encoder such as BERT",
}


def read(folder, prefix):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{prefix}*.json"))]


def merged(runs):
    """Several runs of `tilewise bench` as one."""
    rows = {(row["name"], row["workload"]["dtype"]): row for run in runs for row in run["results"]}
    rates = sorted((rate, name) for run in runs for name, rate in run["limits"].items())
    limits = {name: rate for rate, name in rates}  # the highest of each stays
    return runs[0] | {"results": list(rows.values()), "limits": limits}


def target(data):
    """The instruction set of a run."""
    return re.search(r", (\w+)\)", data["machine"])[1]


def bench_blocks(data):
    groups, run = report.groups(data["results"]), report.describe_run(data)
    suites = {}
    for (suite, dtype), rows in groups.items():
        suites.setdefault(suite, {})[dtype] = rows
    blocks = {f"means {target(data)}": headline(suites)}
    if "fixed" in suites:
        tables = [
            f"#### {dtype}\n\n{report.table(rows)}" for dtype, rows in suites["fixed"].items()
        ]
        blocks[target(data)] = "\n\n".join([run, *tables])
    if "changing" in suites:
        blocks["changing"] = side_by_side(suites["changing"])
    if "rules" in suites:
        blocks["rules"] = report.table(suites["rules"]["float32"])
    if "selected" in suites:
        tables = [f"#### {x}\n\n{report.table(rows)}" for x, rows in suites["selected"].items()]
        blocks["selected"] = "\n\n".join(tables)
    if "derivatives" in suites:
        blocks["derivatives"] = side_by_side(suites["derivatives"])
    return blocks


def headline(suites):
    """The geometric mean of each suite and dtype."""
    lines = [
        {"workloads": report.TITLES[suite]}
        | {dtype: report.ratio(report.mean_speedup(rows)) for dtype, rows in by_dtype.items()}
        for suite, by_dtype in suites.items()
    ]
    return report.aligned(lines)


def side_by_side(by_dtype):
    """One table for all dtypes, of rows whose only peer is SDPA."""
    lines = {}
    for dtype, rows in by_dtype.items():
        for row in rows:
            cell = f"{report.duration(row['seconds'])} ({report.ratio(row['speedup'])})"
            lines.setdefault(row["name"], {"workload": row["name"]})[dtype] = cell
    return report.aligned(list(lines.values()))


def sweep_block(data):
    by_dtype = {}
    for row in data["results"]:
        if row["speedup"]:
            by_dtype.setdefault(row["workload"]["dtype"], []).append(row["speedup"])
    return report.aligned(
        [
            {
                "dtype": dtype,
                "cases": str(len(speedups)),
                "geometric mean": report.ratio(geometric_mean(speedups)),
                "worst": report.ratio(min(speedups)),
                "slower than SDPA": str(sum(speedup < 1 for speedup in speedups)),
            }
            for dtype, speedups in sorted(by_dtype.items())
        ]
    )


def script_block(runs):
    rows = {next(iter(row.values())): row for run in runs for row in run["rows"]}
    return f"{report.aligned(list(rows.values()))}\n\n{runs[0]['run']}"


def jobs_block(data, readme):
    """The README's table, with this run's least and greatest speed-up for each job."""
    table = split(readme, readme.read_text(encoding="utf-8"), "jobs")[1].strip().splitlines()
    heads, _, *cells = ([cell.strip() for cell in line.strip("|").split("|")] for line in table)
    lines = {job: {"Job": job} for job in JOBS}
    lines |= {row[0]: dict(zip(heads, row, strict=True)) for row in cells if row[0] in JOBS}
    column = INSTRUCTION_SETS.get(target(data), target(data))
    for job, patterns in JOBS.items():
        rows = [r for r in data["results"] if any(fnmatchcase(r["name"], p) for p in patterns)]
        if speedups := [row["speedup"] for row in rows if row["speedup"]]:
            lines[job][column] = f"{min(speedups):.1f}x to {max(speedups):.1f}x"
    return report.aligned(list(lines.values()))


def charted(data):
    """`data` with only the chart's workloads in float32, the fastest first."""
    rows = [
        row | {"name": CHARTED[row["name"]]}
        for row in data["results"]
        if row["name"] in CHARTED and row["workload"]["dtype"] == "float32" and row["speedup"]
    ]
    return data | {"results": sorted(rows, key=lambda row: -row["speedup"])}


def split(page, text, name):
    """The text before, between and after a block's two markers."""
    before, begin, rest = text.partition(f"<!-- begin {name} -->")
    block, end, after = rest.partition("<!-- end -->")
    if not end:
        raise SystemExit(f"{page} needs the lines <!-- begin {name} --> and <!-- end -->")
    return before + begin, block, end + after


def filled(page, blocks):
    """The text of the page, with each block between its two markers."""
    text = page.read_text(encoding="utf-8")
    for name, block in blocks.items():
        before, _, after = split(page, text, name)
        text = f"{before}\n\n{block}\n\n{after}"
    return text


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--docs", type=Path, default=DOCS, help="the folder of performance.md")
    args = parser.parse_args()
    bench, sweep = read(args.folder, "bench"), read(args.folder, "sweep")
    failed = [row["name"] for run in bench + sweep for row in run["results"] if row["error"]]
    if failed:
        parser.error(f"tilewise failed in {', '.join(failed)}")
    blocks = {name: script_block(runs) for name in SCRIPTS if (runs := read(args.folder, name))}
    blocks |= bench_blocks(merged(bench)) if bench else {}
    blocks |= {"sweep": sweep_block(merged(sweep))} if sweep else {}
    if not blocks:
        parser.error(f"{args.folder} holds no results")

    pages, readme = {args.docs / "performance.md": blocks}, args.docs.parent / "README.md"
    pages |= {readme: {"jobs": jobs_block(merged(bench), readme)}} if bench else {}
    for page, text in [(page, filled(page, blocks)) for page, blocks in pages.items()]:
        page.write_text(text, encoding="utf-8")
    if bench and (chosen := charted(merged(bench)))["results"]:
        chart.save(chosen, args.docs / "speed.svg")
    print(f"Updated: {', '.join(blocks)}.")


if __name__ == "__main__":
    main()
