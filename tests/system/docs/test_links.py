"""Whatever the manual points to exists, and the README leads to every page."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCE_FOLDERS = ("bench", "client", "common", "daemon", "include", "proto", "scripts", "tests")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The file and the anchor of each link that stays in the project."""
    for path, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        yield ((page.parent / path).resolve() if path else page), anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_source_paths_exist(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    paths = re.findall(rf"`((?:{'|'.join(SOURCE_FOLDERS)})/[\w./-]*)`", prose(page))
    assert broken + [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {readme, *(file for file, _ in links(readme))} == set()


def test_the_pages_that_the_sources_name_exist():
    named = {
        name
        for folder in SOURCE_FOLDERS
        for pattern in ("*.[ch]", "*.py", "CMakeLists.txt")
        for file in (ROOT / folder).rglob(pattern)
        for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []
