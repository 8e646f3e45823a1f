"""The manual's code runs, its links lead somewhere, and each docstring's example is true."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

import equipact as eq

ROOT = Path(__file__).parents[1]
SOURCES = [path for path in sorted(ROOT.glob("src/**/*.py")) if ">>>" in path.read_text("utf-8")]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
# Their blocks need trained runs, which the tests in tests/train and tests/ssl make.
TESTED_ELSEWHERE = ("potential", "classifier", "encoder", "potentials", "self-supervised")
TESTED_ELSEWHERE += ("masks",)


def relative(path):
    return str(path.relative_to(ROOT))


def python_blocks(page):
    """A block whose first line says that it downloads something is left out."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [block for block in blocks if not block.startswith("# Downloads")]


RUNNABLE = [page for page in PAGES if python_blocks(page) and page.stem not in TESTED_ELSEWHERE]


@pytest.mark.parametrize("page", RUNNABLE, ids=relative)
def test_code_runs_and_its_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks(page)), {"__name__": "page"})


@pytest.mark.parametrize("page", PAGES, ids=relative)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("source", SOURCES, ids=relative)
def test_docstring_examples(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    name = ".".join(source.relative_to(ROOT / "src").with_suffix("").parts)
    module = importlib.import_module(name.removesuffix(".__init__"))
    assert doctest.testmod(module, extraglobs={"eq": eq, "torch": torch}).failed == 0
