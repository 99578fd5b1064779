"""Every relative link and picture in the README and the manual leads to a file, and to a heading if it names one."""

import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", flags=re.MULTILINE | re.DOTALL)
INLINE_CODE = re.compile(r"`[^`\n]*`")
LINK_TARGET = re.compile(r"\]\(([^)\s]+)")
SOURCE_PATH = re.compile(r"`([\w/]+(?:\.py|\.js|/))`")
HEADING = re.compile(r"^#+ (.+)$", flags=re.MULTILINE)


def without_code_blocks(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """The anchors that GitHub gives to the page's headings."""
    headings = HEADING.findall(without_code_blocks(page))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    url = urlsplit(link)
    if url.scheme:
        return True  # other sites are not checked
    target = page.parent / url.path if url.path else page
    if not target.exists():
        return False
    if url.fragment and target.suffix == ".md":
        return url.fragment in anchors(target)
    return True


def broken_links(page):
    prose = INLINE_CODE.sub("", without_code_blocks(page))
    return [link for link in LINK_TARGET.findall(prose) if not leads_somewhere(page, link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_broken_link(page):
    assert broken_links(page) == []


@pytest.mark.parametrize("name", ["architecture.md", "contributing.md"])
def test_the_files_that_a_contributors_page_names_exist(name):
    paths = SOURCE_PATH.findall(without_code_blocks(ROOT / "docs" / name))
    missing = [path for path in paths if not (ROOT / "nbgpudiag" / path).exists() and not (ROOT / path).exists()]
    assert paths
    assert missing == []


def test_a_missing_picture_and_a_missing_heading_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# The `Run`\n[a](#the-run) [b](page.md#gone) ![c](gone.png) `steps[0](x)`\n")
    assert broken_links(page) == ["page.md#gone", "gone.png"]
