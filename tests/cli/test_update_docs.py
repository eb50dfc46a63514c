"""The manual's tables come from saved results."""

import json
import shutil
from dataclasses import replace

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
    monkeypatch.setattr("sys.argv", ["update_docs.py", str(tmp_path), "--docs", str(tmp_path)])
    return shutil.copy(update_docs.DOCS / "performance.md", tmp_path / "performance.md")


def test_the_later_run_of_a_row_replaces_its_table_and_nothing_else(page, tmp_path):
    before = page.read_text(encoding="utf-8")
    save(tmp_path / "bench-1.json", 0.987_65)
    save(tmp_path / "bench-2.json", 0.123_45)
    update_docs.main()
    after = page.read_text(encoding="utf-8")
    assert after.count("123.45 ms") == 2 and "987.65" not in after
    assert after.partition("<!-- begin sweep")[2] == before.partition("<!-- begin sweep")[2]
    assert "<svg" in (tmp_path / "speed.svg").read_text(encoding="utf-8")


def test_a_run_in_which_tilewise_failed_changes_nothing(page, tmp_path, capsys):
    before = page.read_bytes()
    save(tmp_path / "bench.json", 1, error="MismatchError")
    with pytest.raises(SystemExit):
        update_docs.main()
    assert "failed in encoder" in capsys.readouterr().err
    assert page.read_bytes() == before
