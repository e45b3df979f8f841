"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

import fusedformer as ff

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page):
    """Blocks fenced as `py` are fragments that need several processes."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), flags=re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets_run_in_order(page):
    namespace = {}
    with ff.backend("torch"):  # the path that a reader without a GPU takes
        for snippet in snippets(page):
            exec(compile(snippet, str(page), "exec"), namespace)
    assert ff in namespace.values()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_local_links_exist(page):
    targets = re.findall(r"\]\((?!https?://)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
