import sys

import numpy as np
import pytest

import tilewise
from tilewise.cli import main


def facts(capsys):
    assert main(["info"]) == 0
    return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


def test_it_shows_versions_the_target_and_the_threads(capsys, monkeypatch):
    monkeypatch.setenv("TILEWISE_TARGET", "portable")
    shown = facts(capsys)
    assert (shown["tilewise"], shown["numpy"]) == (tilewise.__version__, np.__version__)
    assert shown["target"].startswith("portable")
    assert shown["TILEWISE_TARGET"] == "portable"
    assert shown["threads"] == str(tilewise.get_num_threads())


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"tilewise {tilewise.__version__}\n"


def test_it_needs_no_torch(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert facts(capsys)["GPU"] == "unknown without torch"
