"""Every link between the pages leads to a file, and to a heading that is in it.

Their tables of figures are those in benchmarks/results.json.
"""

import re

import pytest
from markdown_it import MarkdownIt

from benchmarks.publish import filled
from tests.helpers import ROOT

PAGES = [
    page
    for folder in (".", "benchmarks", "converters", "docs", "examples")
    for page in sorted((ROOT / folder).glob("*.md"))
]


def parse(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


def anchors(page):
    tokens = parse(page)
    titles = [
        tokens[i + 1].content for i, token in enumerate(tokens) if token.type == "heading_open"
    ]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for block in parse(page):
        for token in block.children or ():
            if (link := token.attrGet("href") or token.attrGet("src")) and "://" not in link:
                yield link


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_its_tables_are_the_saved_results(page):
    assert filled(text := page.read_text("utf-8")) == text


def test_the_readme_leads_to_every_page():
    linked = {link.partition("#")[0] for link in links(ROOT / "README.md")}
    assert {f"docs/{page.name}" for page in ROOT.glob("docs/*.md")} <= linked
