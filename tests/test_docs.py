"""The Python examples of the manual run.

A page's blocks share one namespace, in order. A block with `>>>` prompts is a doctest. One that
is no program, such as a signature, is fenced as `py` and not as `python`. The recipes are
separate programs, which test_recipes.py runs.
"""

import doctest
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [p for p in PAGES if BLOCK.search(p.read_text()) and p.name != "recipes.md"]
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)")
CODE = re.compile(r"```.*?```", re.DOTALL)


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=lambda p: p.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": page.stem}
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(1))
        if block[1].startswith(">>>"):
            test = doctest.DocTestParser().get_doctest(
                block[1], namespace, page.name, str(page), line
            )
            assert not doctest.DocTestRunner().run(test, clear_globs=False).failed
            namespace = test.globs
        else:
            exec(compile("\n" * line + block[1], page, "exec"), namespace)


def anchors(page):
    """The names by which GitHub links to the page's headings."""
    headings = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda p: p.name)
def test_the_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`]*`", "", CODE.sub("", page.read_text()))
    for path, anchor in LINK.findall(prose):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
