import json
import math
import subprocess
import sys

import pytest
import torch

import tilewise
from tilewise.cli import main
from tilewise.cli.check import gradients, tiled, variants


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def one_variant(monkeypatch):
    monkeypatch.setattr(variants, "VARIANTS", {"full": variants.VARIANTS["full"]})
    monkeypatch.setattr(gradients, "NAMES", ())


def test_every_variant_passes_in_every_dtype_without_torch():
    script = """
import sys
sys.modules["torch"] = None
from tilewise.cli import main
sys.exit(main())
"""
    command = [sys.executable, "-c", script, "check", "--json", "--seed", "7"]
    report = strict(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    assert (report["seed"], report["ok"]) == (7, True)
    assert len(report["kernels"]) == len(variants.VARIANTS) * 4
    assert all(0 < row["error"] <= row["tolerance"] for row in report["kernels"])
    assert report["kernels"][0]["shapes"]["q"] == [2, 4, 150, 64]
    future = report["tiled"][-1]
    assert (future["row_max"], future["row_sum"]) == (["-inf", "-inf"], [0, 0])


def test_the_table_shows_each_error_and_the_seed_fixes_it(one_variant, capsys):
    tables = []
    for seed in "112":
        assert main(["check", "--dtype", "float32", "--seed", seed]) == 0
        tables.append(capsys.readouterr().out.splitlines())
    assert tables[0] == tables[1]
    assert tables[0][:-2] != tables[2][:-2]
    assert tables[0][0].split()[-1] == "float32"
    assert 0 < float(tables[0][2].removeprefix("full")) < 1e-5
    assert tables[0][-1] == "All checks passed."


@pytest.mark.parametrize("fault", [1e-4, math.nan])
@pytest.mark.parametrize("result", [0, 1], ids=["out", "lse"])
def test_one_wrong_number_from_a_kernel_fails(one_variant, monkeypatch, capsys, result, fault):
    def faulty(attention=tilewise.attention, **arguments):
        results = attention(**arguments)
        results[result].flat[-1] += fault
        return results

    monkeypatch.setattr(tilewise, "attention", faulty)
    assert main(["check", "--dtype", "float32"]) == 1
    assert "FAILED" in capsys.readouterr().out.splitlines()[2]
    assert main(["check", "--dtype", "float32", "--json"]) == 1
    assert not strict(capsys.readouterr().out)["ok"]


def test_the_gradients_pass(monkeypatch, capsys):
    monkeypatch.setattr(variants, "VARIANTS", {})
    assert main(["check", "--dtype", "float32", "--json"]) == 0
    rows = strict(capsys.readouterr().out)["gradients"]
    assert all(0 < row["error"] <= row["tolerance"] for row in rows)
    assert {name for row in rows for name in row["shapes"]} == {*gradients.DIFFERENTIATED}


@pytest.mark.parametrize("fault", [1e-3, math.nan])
def test_one_wrong_number_in_a_gradient_fails(one_variant, monkeypatch, capsys, fault):
    def faulty(attention=tilewise.attention, **arguments):
        if "backend" not in arguments and getattr(v := arguments["v"], "requires_grad", False):
            v.register_hook(lambda d_v: d_v.put(torch.tensor(5), torch.tensor(fault), True))
        return attention(**arguments)

    monkeypatch.setattr(tilewise, "attention", faulty)
    monkeypatch.setattr(gradients, "NAMES", ["rules"])
    assert main(["check", "--dtype", "float32"]) == 1
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("rules"))
    assert "FAILED" in line


def test_a_wrong_tiled_reference_fails(one_variant, monkeypatch):
    monkeypatch.setattr(
        tiled,
        "tiled",
        lambda *arrays, **options: tilewise.reference.tiled(*arrays, scale=0.3, **options),
    )
    assert main(["check", "--dtype", "float32"]) == 1


@pytest.mark.parametrize("options", ["--seed -1", "--device cuda --dtype float64"])
def test_bad_options_get_one_line(options, capsys):
    assert main(["check", *options.split()]) == 2
    assert capsys.readouterr().err.startswith(f"tilewise check: {options.split()[0]}")
