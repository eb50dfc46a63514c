import re
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from tilewise.requirements import OLDEST, require


def test_the_oldest_versions_are_those_that_pip_is_told():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = " ".join(map(" ".join, project["optional-dependencies"].values()))
    bounds = re.findall(r"(\w+)>=(\d+)\.(\d+)", extras)
    assert {(name, (int(a), int(b))) for name, a, b in bounds} == set(OLDEST.items())


@pytest.mark.parametrize("version", ["2.9.1+cu128", "1.13.0", "2.10.0a0+git1234"])
def test_an_old_dependency_is_named_with_the_version_to_install(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    with pytest.raises(ImportError, match=f"torch 2.11 or later but found {re.escape(version)}"):
        require("torch")


@pytest.mark.parametrize("version", ["2.11.0", "2.11.0.dev20260101+cpu", "2.100.0", "3.0"])
def test_a_new_enough_dependency_passes(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(__version__=version))
    require("torch")
