"""The manual's tables come from saved results."""

import fnmatch
import json
import shutil
from dataclasses import replace
from itertools import chain

import pytest

from benchmarks import update_docs
from tilewise.cli.bench import cpu, report, suites
from tilewise.cli.bench.results import Limits, Result
from tilewise.cli.bench.timing import Timing


def save(path, seconds, error=None):
    timings = [Timing("tilewise", "", [] if error else [seconds], error), Timing("SDPA", "", [0.5])]
    results = [Result(w, timings) for w in (suites.FIXED[0], suites.CHANGING[0])]
    machine = replace(cpu.machine(2), description="x86_64 CPU (znver3, avx2), threads: 2")
    limits = Limits({"float32": 100e9, "read": 10e9})
    path.write_text(json.dumps(report.summarise(machine, results, limits)))


@pytest.fixture
def page(tmp_path, monkeypatch):
    (docs := tmp_path / "docs").mkdir()
    monkeypatch.setattr("sys.argv", ["update_docs.py", str(tmp_path), "--docs", str(docs)])
    shutil.copy(update_docs.DOCS.parent / "README.md", tmp_path)
    return shutil.copy(update_docs.DOCS / "performance.md", docs / "performance.md")


def test_the_later_run_of_a_row_replaces_its_table_and_nothing_else(page, tmp_path):
    before = page.read_text(encoding="utf-8")
    save(tmp_path / "bench-1.json", 0.987_65)
    save(tmp_path / "bench-2.json", 0.123_45)
    update_docs.main()
    after = page.read_text(encoding="utf-8")
    assert after.count("123.45 ms") == 2 and "987.65" not in after
    assert after.partition("<!-- begin sweep")[2] == before.partition("<!-- begin sweep")[2]
    assert "An encoder such as BERT" in page.with_name("speed.svg").read_text(encoding="utf-8")
    assert (tmp_path / "README.md").read_text(encoding="utf-8").count("4.1x to 4.1x") == 2


def test_a_run_keeps_the_figures_of_the_other_instruction_sets(page, tmp_path):
    def others():
        text, readme = (x.read_text(encoding="utf-8") for x in (page, tmp_path / "README.md"))
        table = update_docs.split(page, readme, "jobs")[1].strip().splitlines()
        column = [line.split("|")[2].strip(" -") for line in table]
        return column, [update_docs.split(page, text, x + "avx512_bf16")[1] for x in ("", "means ")]

    before = others()
    save(tmp_path / "bench.json", 0.1)
    update_docs.main()
    assert before[0][0] == "AVX-512" and others() == before


def test_the_readme_names_only_workloads_that_exist():
    patterns = [*update_docs.CHARTED, *chain(*update_docs.JOBS.values())]
    assert [p for p in patterns if not fnmatch.filter((w.name for w in suites.CPU), p)] == []


def test_a_run_in_which_tilewise_failed_changes_nothing(page, tmp_path, capsys):
    before = page.read_bytes()
    save(tmp_path / "bench.json", 1, error="MismatchError")
    with pytest.raises(SystemExit):
        update_docs.main()
    assert "failed in encoder" in capsys.readouterr().err
    assert page.read_bytes() == before
