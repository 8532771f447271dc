"""The manual's code runs, and the docstrings' examples print what they show."""

import doctest
import importlib
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import jaxlsq

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
RECIPES = ROOT / "docs" / "recipes.md"
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if page != RECIPES]
MODULES = [module.name for module in pkgutil.walk_packages(jaxlsq.__path__, "jaxlsq.")]


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A snippet may write files, draw and turn on x64."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    x64 = jax.config.jax_enable_x64
    yield
    jax.config.update("jax_enable_x64", x64)


@pytest.mark.parametrize(
    "section", RECIPES.read_text("utf-8").split("\n## ")[1:], ids=lambda text: text.partition("\n")[0]
)
def test_recipe(section, tmp_path):
    """As a program of its own, which checks its own result."""
    (tmp_path / "recipe.py").write_text(BLOCK.search(section)[1], "utf-8")
    finished = subprocess.run([sys.executable, "recipe.py"], capture_output=True, env=os.environ | {"PYTHONUTF8": "1"})
    assert finished.returncode == 0, finished.stderr.decode()


@pytest.mark.parametrize("page", [*PAGES, RECIPES], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text("utf-8"))):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_page(page):
    text, namespace = page.read_text("utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        # The blank lines make a traceback point into the page.
        source = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(source, str(page), "exec"), namespace)


def test_docstrings():
    modules = map(importlib.import_module, MODULES)
    results = [doctest.testmod(module, optionflags=doctest.NORMALIZE_WHITESPACE) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
