import re
from dataclasses import fields
from pathlib import Path

from seamline.graph import Builder
from seamline.options import Options

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def test_every_option_is_documented():
    assert [option.name for option in fields(Options) if f"`{option.name}`" not in text_of("docs/options.md")] == []


def test_the_readme_lists_every_page_and_every_link_leads_somewhere():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in text_of("README.md")] == []
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text_of(page))]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_link_to_a_heading_finds_it():
    def headings(page):
        titles = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    links = [(page, *link) for page in PAGES for link in re.findall(r"\]\(([\w/.-]*)#([^)]+)\)", text_of(page))]
    lost = [(page.name, name) for page, to, name in links if name not in headings(page.parent / to if to else page)]
    assert links and lost == []


def test_every_source_file_that_a_page_names_exists():
    sources = [f"/{path.relative_to(ROOT).as_posix()}" for path in ROOT.glob("[a-z]*/**/*.py")]
    named = {name for page in PAGES for name in re.findall(r"`([a-z_]+/[\w/]+\.py)`", text_of(page))}
    assert named and [name for name in named if not any(path.endswith(f"/{name}") for path in sources)] == []


def test_the_manual_lists_every_method_of_the_builder():
    page = (ROOT / "docs" / "builder.md").read_text("utf-8")
    assert [name for name in dir(Builder) if not name.startswith("_") and f"`{name}(" not in page] == []
