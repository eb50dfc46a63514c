"""Each program in docs/recipes.md runs on its own.

A recipe that begins with `pip install` needs other packages or a download. `make recipes` runs
those, each in a new process, and `make test` runs the rest.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
SECTIONS = re.split(r"^## ", PAGE.read_text(encoding="utf-8"), flags=re.MULTILINE)[1:]


def programs(installs):
    return [
        pytest.param(program, id=section.partition("\n")[0])
        for section in SECTIONS
        if ("pip install" in section) == installs
        for program in re.findall(r"^```python\n(.*?)^```$", section, re.MULTILINE | re.DOTALL)
    ]


@pytest.mark.parametrize("program", programs(installs=False))
def test_a_recipe_runs(program, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(program, {"__name__": "__main__"})


@pytest.mark.recipes
@pytest.mark.parametrize("program", programs(installs=True))
def test_a_recipe_for_another_package_runs(program, tmp_path):
    (tmp_path / "recipe.py").write_text(program, encoding="utf-8")
    subprocess.run([sys.executable, "recipe.py"], cwd=tmp_path, check=True)
